//! The desk, between a guest and a provider that are both in memory. Time is simulated.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Frame;
use proptest::prelude::*;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::Format::*;
use super::*;

const KEY: &str = "sk-canary-0123456789";
/// A dollar for each token of input, ten for output, a half for a read and two for a write.
const PRICES: &str =
    "[models]\nm = { input = 1e5, output = 1e6, cache-read = 5e4, cache-write = 2e5 }\n[modes]\nten = 10";
const ASK: &str =
    r#"{"model":"m","speed":"ten","stream":true,"max_tokens":50,"stream_options":{"include_usage":true}}"#;
const START: &str = "event: message_start\ndata: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":7,\"output_tokens\":1}}}\n\n";
const TEXT: &str = "data: {\"type\":\"content_block_delta\",\"delta\":{\"text\":\"twelve bytes\"}}\n\n";
const END: &str = "data: {\"type\":\"message_delta\",\"usage\":{\"output_tokens\":30}}\n\n";

/// A provider's reply, which ends when its sender is dropped. An empty chunk breaks it.
struct Fed(mpsc::UnboundedReceiver<Vec<u8>>);

impl hyper::body::Body for Fed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = |chunk: Vec<u8>| if chunk.is_empty() { Err("reset".into()) } else { Ok(Frame::data(chunk.into())) };
        self.0.poll_recv(context).map(|chunk| chunk.map(frame))
    }
}

fn fed(chunks: &[impl AsRef<[u8]>]) -> (mpsc::UnboundedSender<Vec<u8>>, Response<Body>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    chunks.iter().for_each(|chunk| sender.send(chunk.as_ref().into()).unwrap());
    (sender, Response::new(Fed(receiver).boxed_unsync()))
}

fn model(format: Format) -> Model {
    let (secret, account) = (Secret::new(KEY).unwrap(), vec![("chatgpt-account-id".into(), "ours".into())]);
    let credential = Some(Credential { header: "authorization".into(), prefix: "Bearer ".into(), secret, account });
    let query = vec!["alt=sse".into()];
    Model { routes: Vec::new(), endpoint_named_by_user: false, plain_http: false, format, query, credential }
}

fn head(request: hyper::http::request::Builder) -> Parts {
    request.body(()).unwrap().into_parts().0
}

#[derive(Clone)]
struct Fixture {
    desk: Arc<Desk>,
    notices: Arc<Mutex<Vec<Notice>>>,
}

impl Fixture {
    fn new(budget: Option<f64>) -> Self {
        let notices = Arc::<Mutex<Vec<_>>>::default();
        let (kept, prices) = (notices.clone(), Prices::with_overrides(PRICES).unwrap());
        let desk = Desk::new(budget, prices, Tools::default(), move |notice| kept.lock().unwrap().push(notice));
        Self { desk: Arc::new(desk), notices }
    }

    /// The provider takes a second to begin its reply.
    async fn ask(&self, format: Format, body: &str, reply: Response<Body>) -> Result<Response<Body>, BoxError> {
        let send = |request: Request<Body>| async {
            request.into_body().collect().await?;
            sleep(Duration::from_secs(1)).await;
            Ok(reply)
        };
        let head = head(Request::post("https://model.test/models/m:streamGenerateContent"));
        self.desk.exchange(&model(format), head, whole_body(body.to_owned()), send).await
    }

    async fn read(&self, format: Format, chunks: &[impl AsRef<[u8]>]) -> Result<Bytes, BoxError> {
        let reply = fed(chunks).1;
        Ok(self.ask(format, ASK, reply).await?.into_body().collect().await?.to_bytes())
    }

    /// The notices so far, once all that can happen has.
    async fn notices(&self) -> Vec<Notice> {
        sleep(Duration::from_secs(100)).await;
        std::mem::take(&mut self.notices.lock().unwrap())
    }
}

fn usage([input_tokens, output_tokens, cache_read_tokens, cache_write_tokens]: [u64; 4], dollars: f64) -> Notice {
    Notice::Usage { model: "m".into(), input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, dollars }
}

/// Each used 10 tokens of input, 20 of output, 40 read from the cache and, but for Gemini, 5 written to it.
const REPLIES: [(Format, &str); 9] = [
    (
        Anthropic,
        "event: message_start\r\ndata: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":10,\"output_tokens\":1,\"cache_read_input_tokens\":40,\"cache_creation_input_tokens\":5,\"cache_creation\":{\"ephemeral_1h_input_tokens\":2}}}}\r\n\r\ndata: {\"type\":\"message_delta\",\"usage\":{\"output_tokens\":20}}\r\n\r\n",
    ),
    (
        Anthropic,
        r#" {"type":"message","usage":{"input_tokens":1,"output_tokens":5,"cache_read_input_tokens":40,"cache_creation_input_tokens":5,"iterations":[{"input_tokens":9,"output_tokens":15},{"input_tokens":1,"output_tokens":5}]}}"#,
    ),
    (
        OpenaiResponses,
        "data: {\"type\":\"response.created\",\"response\":{\"usage\":null,\"error\":null}}\n\ndata:{\"type\":\"response.incomplete\",\"response\":{\"usage\":{\"input_tokens\":55,\"output_tokens\":20,\"input_tokens_details\":{\"cached_tokens\":40,\"cache_write_tokens\":5}}}}",
    ),
    (
        OpenaiResponses,
        "{\n\"usage\":{\"input_tokens\":55,\"output_tokens\":20,\n\"input_tokens_details\":{\"cached_tokens\":40,\"cache_write_tokens\":5}}}\n",
    ),
    (
        OpenaiChat,
        "data: {\"choices\":[{\"delta\":{\"content\":\"\\ndata: {\\\"usage\\\":{}}\"}}]}\n\ndata: {\"usage\":{\"prompt_tokens\":55,\"completion_tokens\":20,\"prompt_tokens_details\":{\"cached_tokens\":40,\"cache_write_tokens\":5}}}\n\ndata: [DONE]\n\n",
    ),
    (
        OpenaiChat,
        r#"{"usage":{"prompt_tokens":55,"completion_tokens":2,"total_tokens":75,"prompt_tokens_details":{"cached_tokens":40,"cache_write_tokens":5}}}"#,
    ),
    (
        Gemini,
        "data: {\"usageMetadata\":{\"promptTokenCount\":48}}\r\n\r\ndata: {\"candidates\":[{\"finishReason\":\"STOP\"}],\"usageMetadata\":{\"promptTokenCount\":48,\"cachedContentTokenCount\":40,\"toolUsePromptTokenCount\":2,\"candidatesTokenCount\":5,\"thoughtsTokenCount\":15}}\r\n\r\n",
    ),
    (
        Gemini,
        r#"{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":50,"cachedContentTokenCount":40,"candidatesTokenCount":20}}"#,
    ),
    (
        Gemini,
        r#"[{},{"candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":50,"cachedContentTokenCount":40,"candidatesTokenCount":20}}]"#,
    ),
];

fn simulate<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(test)
}

proptest! {
    #[test]
    fn every_format_is_metered_and_unchanged_however_it_is_cut((format, reply) in prop::sample::select(&REPLIES[..]), size in 1..200usize) {
        let fixture = Fixture::new(Some(1e6));
        let chunks: Vec<_> = reply.as_bytes().chunks(size).collect();
        let (read, notices) = simulate(async { (fixture.read(format, &chunks).await.unwrap(), fixture.notices().await) });
        prop_assert_eq!(read, reply);
        prop_assert_eq!(notices, [if format == Gemini { usage([10, 20, 40, 0], 230.0) } else { usage([10, 20, 40, 5], 240.0) }]);
    }

    #[test]
    fn requests_in_parallel_pass_the_budget_by_less_than_one(budget in 1.0..5000.0, count in 1..60usize) {
        let fixture = Fixture::new(Some(budget));
        let notices = simulate(async {
            for _ in 0..count {
                let fixture = fixture.clone();
                tokio::spawn(async move { fixture.read(Anthropic, &[START, END]).await });
            }
            fixture.notices().await
        });
        let served = notices.iter().filter(|notice| **notice == usage([7, 30, 0, 0], 307.0)).count();
        let affordable = (1..).find(|&requests: &usize| requests as f64 * 307.0 >= budget).unwrap();
        prop_assert_eq!(served, count.min(affordable));
        prop_assert_eq!(&notices[served..], &[Notice::BudgetSpent][..usize::from(count >= affordable)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_budget_refuses_the_model_and_still_counts_tokens() {
    let fixture = Fixture::new(Some(0.0));
    let error = fixture.read(Anthropic, &[START, END]).await.unwrap_err();
    assert!(error.downcast_ref::<Refusal>().unwrap().reason.contains("budget is spent"));
    let head = head(Request::post("https://model.test/v1/messages/count_tokens"));
    let send = |_| async { Ok(fed(&["{}"]).1) };
    assert!(fixture.desk.exchange(&model(Anthropic), head, whole_body(ASK), send).await.is_ok());
    assert_eq!(fixture.notices().await, [Notice::BudgetSpent]);
}

#[tokio::test(start_paused = true)]
async fn events_are_not_held_up_and_hanging_up_saves_money_only_without_a_budget() {
    for (budget, expected) in [(Some(1e6), usage([7, 30, 0, 0], 307.0)), (None, usage([7, 4, 0, 0], 47.0))] {
        let fixture = Fixture::new(budget);
        let (provider, reply) = fed(&[START, TEXT]);
        let mut body = fixture.ask(Anthropic, ASK, reply).await.unwrap().into_body();
        for event in [START, TEXT] {
            assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), event);
        }
        drop(body);
        sleep(Duration::from_secs(5)).await;
        assert_eq!(provider.send(END.into()).is_ok(), budget.is_some());
        drop(provider);
        assert_eq!(fixture.notices().await, [expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_guest_that_leaves_before_the_reply_or_never_reads_it_pays_in_full() {
    let fixture = Fixture::new(Some(1e6));
    assert!(tokio::time::timeout(Duration::from_millis(10), fixture.read(Anthropic, &[START, END])).await.is_err());
    let reply = fed(&[&[START], &[TEXT; 20][..], &[END]].concat()).1;
    let unread = fixture.ask(Anthropic, ASK, reply).await.unwrap();
    assert_eq!(fixture.notices().await, vec![usage([7, 30, 0, 0], 307.0); 2]);
    assert!(unread.into_body().collect().await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_reply_without_usage_costs_its_limit_and_a_broken_one_what_it_showed() {
    let fixture = Fixture::new(Some(1e6));
    let padded_end = END.replace("\"type", &format!("{}\"type", " ".repeat(5 << 20)));
    let error = "data: {\"type\":\"error\",\"error\":{}}\n\n";
    for (chunks, expected) in [
        (&[TEXT][..], vec![usage([33, 50, 0, 0], 533.0)]),
        (&[START, &padded_end], vec![usage([7, 50, 0, 0], 507.0)]),
        (&[START, TEXT, ""], vec![usage([7, 4, 0, 0], 47.0)]),
        (&[START, TEXT, error], vec![usage([7, 4, 0, 0], 47.0)]),
        (&[error], vec![]),
    ] {
        assert_eq!(fixture.read(Anthropic, chunks).await.is_err(), chunks.contains(&""));
        assert_eq!(fixture.notices().await, expected);
    }
    let unreachable = |_| async { Err("no route".into()) };
    let head = head(Request::post("https://model.test/"));
    assert!(fixture.desk.exchange(&model(Anthropic), head, whole_body(ASK), unreachable).await.is_err());
    assert_eq!(fixture.notices().await, []);
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_metered_is_refused_only_under_a_budget() {
    for (format, body) in [(OpenaiChat, r#"{"stream":true}"#), (Other, "{}")] {
        for budget in [None, Some(1.0)] {
            assert_eq!(Fixture::new(budget).ask(format, body, fed(&["{}"]).1).await.is_ok(), budget.is_none());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_subscriptions_limit_is_told_from_a_mere_429() {
    let fixture = Fixture::new(None);
    let limit = vec![Notice::UsageLimit { resets_at: 1_800_000_000 }];
    for (format, status, body, expected) in [
        (Anthropic, "rejected", "{}", &limit),
        (Anthropic, "allowed", "{}", &vec![]),
        (OpenaiResponses, "", r#"{"error":{"type":"usage_limit_reached","resets_at":1800000000}}"#, &limit),
        (OpenaiResponses, "", r#"{"error":{"type":"rate_limit_exceeded"}}"#, &vec![]),
    ] {
        let reply = Response::builder()
            .status(429)
            .header("anthropic-ratelimit-unified-status", status)
            .header("anthropic-ratelimit-unified-reset", "1800000000");
        let reply = fixture.ask(format, ASK, reply.body(whole_body(body)).unwrap()).await.unwrap();
        assert_eq!(reply.into_body().collect().await.unwrap().to_bytes(), body);
        assert_eq!(&fixture.notices().await, expected);
    }
}

/// What the provider gets, and what the guest sees of that when it is echoed.
async fn echoed(model: &Model, request: hyper::http::request::Builder, body: Vec<u8>) -> Result<[String; 2], BoxError> {
    let (sender, sent) = tokio::sync::oneshot::channel();
    let send = |request: Request<Body>| async {
        let (head, body) = request.into_parts();
        let mut lines: Vec<_> =
            head.headers.iter().map(|(name, value)| format!("{name}={}", value.to_str().unwrap())).collect();
        lines.sort();
        let text = format!("{} {} {:?}", head.uri, lines.join(" "), body.collect().await?.to_bytes());
        sender.send(text.clone()).unwrap();
        Ok(Response::new(whole_body(text)))
    };
    let body = whole_body(body);
    let reply = Fixture::new(None).desk.exchange(model, head(request), body, send).await?;
    let seen = format!("{} {:?}", reply.status(), reply.into_body().collect().await?.to_bytes());
    Ok([sent.await.unwrap_or_default(), seen])
}

#[tokio::test]
async fn c1_the_provider_sees_one_identity_and_the_decoded_body() {
    let request = || {
        let names = ["authorization", "x-goog-api-key", "chatgpt-account-id", "openai-project", "x-goog-fieldmask"];
        let request = Request::post("https://model.test/x?key=theirs&alt=proto&alt=sse");
        names.iter().fold(request.header("content-encoding", "zstd"), |request, name| request.header(*name, "theirs"))
    };
    let body = zstd::encode_all(&b"{}"[..], 3).unwrap();
    let [sent, seen] = echoed(&model(Gemini), request(), body.clone()).await.unwrap();
    let headers = format!("authorization=Bearer {KEY} chatgpt-account-id=ours content-type=application/json");
    assert_eq!(sent, format!("https://model.test/x?alt=sse accept-encoding=identity {headers} b\"{{}}\""));
    assert!(seen.contains("Bearer ****") && !seen.contains(KEY));

    let signed_in = Model { credential: None, ..model(Gemini) };
    assert!(echoed(&signed_in, request(), body).await.unwrap()[0].contains("authorization=theirs"));
    let bomb = zstd::encode_all(&vec![b' '; 41 << 20][..], 1).unwrap();
    assert!(echoed(&signed_in, request(), bomb).await.unwrap_err().to_string().contains("over the limit"));
}

#[tokio::test]
async fn c6_plain_http_needs_a_base_url_that_says_so_and_a_websocket_is_turned_down() {
    for plain_http in [false, true] {
        let model = Model { endpoint_named_by_user: true, plain_http, ..model(Anthropic) };
        assert_eq!(echoed(&model, Request::post("http://model.test:443/"), "{}".into()).await.is_ok(), plain_http);
    }
    let [sent, seen] = echoed(&model(OpenaiResponses), Request::get("https://model.test/"), Vec::new()).await.unwrap();
    assert!(sent.is_empty() && seen.starts_with("426"));
}

#[tokio::test]
async fn a_refusal_is_in_the_providers_own_format() {
    for (format, pointer, kind) in [
        (Anthropic, "/type", "error"),
        (OpenaiChat, "/error/type", "invalid_request_error"),
        (Gemini, "/error/status", "INVALID_ARGUMENT"),
        (Kiro, "/__type", "ValidationException"),
    ] {
        let (head, body) = model(format).refusal("\"no\"").into_parts();
        let body: serde_json::Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap();
        assert_eq!((head.status.as_u16(), body.pointer(pointer).unwrap()), (400, &json!(kind)));
        assert_eq!(body.get("error").unwrap_or(&body)["message"], "\"no\"");
    }
}

#[tokio::test(start_paused = true)]
async fn n9_a_request_waits_while_too_many_are_held_or_under_way() {
    let (fixture, mut open) = (Fixture::new(None), Vec::new());
    let waits = async || {
        tokio::time::timeout(std::time::Duration::from_secs(9), fixture.read(Anthropic, &[START, END])).await.is_err()
    };
    let all = fixture.desk.held_bodies.try_acquire_many(8).unwrap();
    assert!(waits().await);
    drop(all);
    for _ in 0..32 {
        assert!(!waits().await);
        let (sender, reply) = fed(&[START]);
        open.push((sender, fixture.ask(Anthropic, ASK, reply).await.unwrap()));
    }
    assert!(waits().await);
}
