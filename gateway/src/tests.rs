//! The gateway as a whole, between an in-memory guest and an in-memory server. Nothing is ever dialled.

mod changing;
mod fuzzing;
mod hostile;
mod lending;
mod passing;

use std::assert_matches;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, DuplexStream};
use vmrun_protocol::{Destination, frame};

use crate::authority::Authority;
use crate::model::{Credential, Format, Model};
use crate::policy::{Download, Policy, Preset};
use crate::upstream::{Network, Pending, Stream};
use crate::{Config, Event, Gateway, Host, Loan, Outcome, Proxies, Resolved, Secret};

const KEY: &str = "sk-canary-0123456789";
const PUBLIC: &str = "198.51.100.7";

#[derive(Default)]
struct Records {
    resolved: Vec<String>,
    dialled: Vec<SocketAddr>,
    /// Each request that the server got, with its body.
    requests: Vec<String>,
    events: Vec<Event>,
}

struct World {
    records: Arc<Mutex<Records>>,
    answers: Vec<IpAddr>,
    root: Vec<u8>,
    authority: Arc<Authority>,
    /// The name in the server's certificate, if it is not the one that is asked for.
    wrong_name: Option<Host>,
}

impl Network for World {
    fn resolve(&self, host: &Host) -> Pending<io::Result<Resolved>> {
        self.records.lock().unwrap().resolved.push(host.to_string());
        let addresses = host.address().map_or(self.answers.clone(), |address| vec![address]);
        let own_networks = vec!["2001:db8:1::5/64".parse().unwrap()];
        Box::pin(async { Ok(Resolved { addresses, own_networks }) })
    }

    fn trust_roots(&self) -> Vec<Vec<u8>> {
        vec![self.root.clone()]
    }

    fn dial(&self, address: SocketAddr) -> Pending<io::Result<Box<dyn Stream>>> {
        self.records.lock().unwrap().dialled.push(address);
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let (records, authority, wrong_name) = (self.records.clone(), self.authority.clone(), self.wrong_name.clone());
        tokio::spawn(async move {
            let mut stream = tokio::io::BufReader::new(ours);
            // As a proxy, it takes plain requests itself, and plays the server after a CONNECT.
            let is_tunnel = address.port() == 3128 && stream.fill_buf().await.unwrap().starts_with(b"CONNECT");
            if is_tunnel {
                let head = read_head(&mut stream).await;
                records.lock().unwrap().requests.push(head);
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            }
            match address.port() {
                80 | 3128 if !is_tunnel => serve(stream, records).await,
                7 => echo(stream).await,
                _ => {
                    let Ok(hello) = tokio_rustls::LazyConfigAcceptor::new(Default::default(), stream).await else {
                        return;
                    };
                    let name =
                        wrong_name.unwrap_or_else(|| hello.client_hello().server_name().unwrap().parse().unwrap());
                    if let Ok(stream) = hello.into_stream(authority.server_config(&name, &[]).unwrap()).await {
                        serve(stream, records).await;
                    }
                }
            }
        });
        Box::pin(async { Ok(Box::new(theirs) as Box<dyn Stream>) })
    }
}

async fn read_head(stream: &mut impl Stream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap().into());
    }
    head
}

async fn echo(stream: impl Stream) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let _ = tokio::io::copy(&mut reader, &mut writer).await;
}

/// Answers each request with a description of it.
async fn serve(stream: impl Stream, records: Arc<Mutex<Records>>) {
    let service = service_fn(|mut request: Request<Incoming>| {
        let records = records.clone();
        async move {
            let mut reply = Response::builder();
            if request.uri().path() == "/stream" && request.headers().contains_key("te") {
                let seen = format!("{:?} {}", request.version(), request.headers()["te"].to_str().unwrap());
                return Ok(reply.header("x-seen", seen).body(Either::Left(request.into_body())).unwrap());
            }
            if request.headers().contains_key("upgrade") {
                let upgrade = hyper::upgrade::on(&mut request);
                tokio::spawn(async { echo(TokioIo::new(upgrade.await.unwrap())).await });
                reply = reply.status(101).header("upgrade", "websocket");
            }
            let (head, body) = request.into_parts();
            let body = String::from_utf8_lossy(&body.collect().await.unwrap_or_default().to_bytes()).into_owned();
            let headers: String = head
                .headers
                .iter()
                .map(|(name, value)| format!("{name}: {}\n", String::from_utf8_lossy(value.as_bytes())))
                .collect();
            let text =
                format!("{:?} {} {}\n{headers}\n{body}", head.version, head.method, head.uri.path_and_query().unwrap());
            records.lock().unwrap().requests.push(text.clone());
            for (asked, answered) in [("x-api-key", "x-echo"), ("x-encode", "content-encoding")] {
                reply = head.headers.get(asked).into_iter().fold(reply, |reply, value| reply.header(answered, value));
            }
            let text = if head.uri.path() == "/token" { r#"{"token":"issued"}"#.into() } else { text };
            Ok::<_, !>(reply.body(Either::Right(Full::new(Bytes::from(text)))).unwrap())
        }
    });
    let server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
}

struct Setup {
    preset: Preset,
    allow: &'static [&'static str],
    tunnel: &'static [&'static str],
    loans: Vec<Loan>,
    variables: &'static [(&'static str, &'static str)],
    connect_to: &'static [&'static str],
    answers: Vec<&'static str>,
    wrong_name: Option<&'static str>,
    trusted: bool,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            preset: Preset::Balanced,
            allow: &[],
            tunnel: &[],
            loans: Vec::new(),
            variables: &[],
            connect_to: &[],
            answers: vec![PUBLIC],
            wrong_name: None,
            trusted: true,
        }
    }
}

struct Fixture {
    gateway: Arc<Gateway>,
    /// What the servers' certificates come from.
    servers: Arc<Authority>,
    records: Arc<Mutex<Records>>,
}

fn der(authority: &Authority) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(authority.certificate_pem().as_bytes()).unwrap()
}

impl Setup {
    fn start(self) -> Fixture {
        let model = Model {
            routes: vec!["POST model.test/v1/messages".parse().unwrap()],
            query: vec!["beta".into()],
            endpoint_named_by_user: false,
            plain_http: false,
            format: Format::Anthropic,
            credential: Some(Credential {
                header: "x-api-key".into(),
                prefix: String::new(),
                secret: Secret::new(KEY).unwrap(),
                account: Vec::new(),
            }),
        };
        let registry = Download { rule: "registry.test".parse().unwrap(), named_by_user: false };
        let (records, authority) = (Arc::<Mutex<Records>>::default(), Arc::new(Authority::new().unwrap()));
        let config = Config {
            policy: Policy {
                preset: self.preset,
                allow: self.allow.iter().map(|rule| rule.parse().unwrap()).collect(),
                tunnel: self.tunnel.iter().map(|rule| rule.parse().unwrap()).collect(),
                registries: vec![registry],
                models: vec![model],
                loans: self.loans,
                ..Policy::default()
            },
            proxies: Proxies::from_variables(|name| Some(self.variables.iter().find(|set| set.0 == name)?.1.into()))
                .unwrap(),
            connect_to: self.connect_to.iter().map(|entry| entry.parse().unwrap()).collect(),
            ..Config::default()
        };
        let answers = self.answers.iter().map(|address| address.parse().unwrap()).collect();
        let world = World {
            records: records.clone(),
            answers,
            root: if self.trusted { der(&authority) } else { der(&Authority::new().unwrap()) }.to_vec(),
            authority: authority.clone(),
            wrong_name: self.wrong_name.map(|name| name.parse().unwrap()),
        };
        let events = records.clone();
        let gateway =
            Gateway::new(config, Arc::new(world), move |event| events.lock().unwrap().events.push(event), drop)
                .unwrap();
        Fixture { gateway, servers: authority, records }
    }
}

impl Fixture {
    async fn open(&self, host: &str, port: u16) -> DuplexStream {
        let (mut guest, stream) = tokio::io::duplex(1 << 16);
        tokio::spawn(self.gateway.clone().serve(stream));
        guest.write_all(&frame::encode(&Destination { host: host.into(), port }).unwrap()).await.unwrap();
        guest
    }

    async fn open_tls(&self, host: &str, name: &str, protocol: &str) -> io::Result<impl Stream + use<>> {
        connect_tls(self.open(host, 443).await, &self.gateway.authority, name, protocol).await
    }

    async fn websocket(&self, host: &str) -> impl Stream + use<> {
        let mut stream = self.open_tls(host, host, "http/1.1").await.unwrap();
        let head = format!("GET / HTTP/1.1\r\nhost: {host}\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n");
        stream.write_all(head.as_bytes()).await.unwrap();
        assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 101"));
        stream
    }

    fn events(&self) -> Vec<Event> {
        self.records.lock().unwrap().events.clone()
    }

    /// Sends one request over TLS, and gives the whole reply.
    async fn ask(&self, host: &str, line: &str, headers: &str, body: impl AsRef<[u8]>) -> String {
        exchange(self.open_tls(host, host, "http/1.1").await.unwrap(), &request(host, line, headers, body.as_ref()))
            .await
    }

    fn requests(&self) -> Vec<String> {
        self.records.lock().unwrap().requests.clone()
    }

    fn dialled(&self) -> Vec<String> {
        self.records.lock().unwrap().dialled.iter().map(SocketAddr::to_string).collect()
    }

    fn assert_no_egress(&self) {
        let records = self.records.lock().unwrap();
        assert_eq!((&records.resolved[..], &records.dialled[..]), (&[][..], &[][..]));
    }
}

async fn connect_tls(
    stream: DuplexStream,
    trusted: &Authority,
    name: &str,
    protocol: &str,
) -> io::Result<impl Stream + use<>> {
    tls_client(crate::crypto(), trusted, protocol).connect(name.to_owned().try_into().unwrap(), stream).await
}

fn tls_client(
    crypto: Arc<rustls::crypto::CryptoProvider>,
    trusted: &Authority,
    protocol: &str,
) -> tokio_rustls::TlsConnector {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(der(trusted)).unwrap();
    let builder = rustls::ClientConfig::builder_with_provider(crypto).with_safe_default_protocol_versions();
    let mut config = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    Arc::new(config).into()
}

fn request(host: &str, line: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let length = if body.is_empty() { String::new() } else { format!("content-length: {}\r\n", body.len()) };
    [format!("{line} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n{length}{headers}\r\n").as_bytes(), body].concat()
}

async fn exchange(mut stream: impl Stream, bytes: &[u8]) -> String {
    let mut reply = Vec::new();
    let _ = (stream.write_all(bytes).await, stream.flush().await, stream.read_to_end(&mut reply).await);
    String::from_utf8_lossy(&reply).into()
}

#[tokio::test]
async fn n4_a_refused_host_is_never_looked_up_and_the_reply_says_how_to_allow_it() {
    let fixture = Setup { connect_to: &["drop.test:443:127.0.0.1:9"], ..Setup::default() }.start();
    let reply = fixture.ask("drop.test", "POST /x", "", "data").await;
    assert!(
        reply.starts_with("HTTP/1.1 403 vmrun refused") && reply.ends_with("vmrun net allow 'POST drop.test'\n"),
        "{reply}"
    );
    assert_eq!(exchange(fixture.open("drop.test", 22).await, b"SSH-2.0-x\r\n").await, "");
    assert_eq!(exchange(fixture.open("drop.test\0.registry.test", 80).await, b"GET / HTTP/1.0\r\n\r\n").await, "");
    fixture.assert_no_egress();
    assert!(fixture.records.lock().unwrap().events.iter().all(|event| matches!(event.outcome, Outcome::Refused(_))));

    let fixture =
        Setup { allow: &["drop.test"], connect_to: &["drop.test:443:127.0.0.1:9"], ..Setup::default() }.start();
    assert!(fixture.ask("drop.test", "POST /x", "", "data").await.starts_with("HTTP/1.1 200"));
    assert_eq!(fixture.dialled(), ["127.0.0.1:9"]);
}

#[tokio::test]
async fn n5_only_a_host_that_the_user_named_may_resolve_inward() {
    let inward = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 0.0.0.0 224.0.0.1 :: ::1 fe80::1 fd00::1 \
                  ::ffff:127.0.0.1 64:ff9b::a00:1 2002:c0a8:101:: 2001:db8:1::99";
    for address in inward.split(' ') {
        let fixture = Setup {
            allow: &["*.wild.test", "exact.test", "GET,HEAD asked.test"],
            answers: vec![PUBLIC, address],
            ..Setup::default()
        }
        .start();
        for host in ["registry.test", "a.wild.test", "asked.test"] {
            assert!(fixture.ask(host, "GET /", "", "").await.contains("it is a private address"), "{address}");
        }
        assert!(fixture.dialled().is_empty());
        assert!(fixture.ask("exact.test", "GET /", "", "").await.starts_with("HTTP/1.1 200"));
    }
}

#[tokio::test]
async fn n5_the_open_preset_tunnels_to_public_addresses_only() {
    let fixture = Setup { preset: Preset::Open, ..Setup::default() }.start();
    for (host, expected) in [("127.0.0.1", &b""[..]), ("any.test", b"\0\xff")] {
        let mut stream = fixture.open(host, 7).await;
        let mut echoed = Vec::new();
        let _ = (stream.write_all(b"\0\xff").await, stream.shutdown().await, stream.read_to_end(&mut echoed).await);
        assert_eq!(echoed, expected);
    }
    assert_eq!(fixture.dialled(), [format!("{PUBLIC}:7")]);
}

#[tokio::test]
async fn n6_every_name_in_a_request_must_be_the_one_that_was_dialled() {
    let fixture = Setup { allow: &["a.test", "b.test"], ..Setup::default() }.start();
    assert!(fixture.open_tls("a.test", "b.test", "http/1.1").await.is_err());
    for (host, line) in [
        ("b.test", "GET /"),
        ("a.test:8443", "GET /"),
        ("a.test", "GET https://b.test/"),
        ("a.test", "CONNECT a.test:443"),
    ] {
        let stream = fixture.open_tls("a.test", "a.test", "http/1.1").await.unwrap();
        assert!(exchange(stream, &request(host, line, "", b"")).await.starts_with("HTTP/1.1 403"), "{host} {line}");
    }
    fixture.assert_no_egress();

    let stream = fixture.open_tls("a.test", "a.test", "h2").await.unwrap();
    let (mut sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    for (url, status) in [("https://A.test./first", 200), ("https://b.test/second", 403)] {
        let reply = sender.send_request(Request::get(url).body(Full::<Bytes>::default()).unwrap()).await.unwrap();
        assert_eq!(reply.status(), status);
    }
    assert_eq!(fixture.requests(), ["HTTP/2.0 GET /first\n\n"]);
}

#[tokio::test]
async fn n8_a_registry_gets_downloads_without_credentials_and_nothing_else() {
    let fixture = Setup::default().start();
    let long = format!("GET /{}", "x".repeat(5000));
    for (line, body) in [("PUT /package", "tarball"), ("GET /package", "smuggled"), (&long, "")] {
        assert!(
            fixture
                .ask("registry.test", line, "authorization: Bearer theirs\r\n", body)
                .await
                .starts_with("HTTP/1.1 403")
        );
    }
    fixture.assert_no_egress();
    let headers = "Authorization: Bearer theirs\r\ncookie: a=b\r\nx-http-method-override: PUT\r\nupgrade: websocket\r\nrange: bytes=1-\r\n";
    fixture.ask("registry.test", "GET /@scope%2fname", headers, "").await;
    assert_eq!(fixture.requests(), ["HTTP/1.1 GET /@scope%2fname\nrange: bytes=1-\nhost: registry.test\n\n"]);
}

#[tokio::test]
async fn c1_c2_c3_the_model_sees_only_our_key_and_the_guest_never_does() {
    let fixture = Setup::default().start();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    gzip.write_all(br#"{"text":"placeholder"}"#).unwrap();
    let headers = "X-Api-Key: theirs\r\nx-api-key: theirs\r\nAuthorization: theirs\r\ncookie: theirs\r\ncontent-encoding: gzip\r\n";
    let reply =
        fixture.ask("MODEL.test", "POST /v1/messages?key=theirs&beta=true", headers, gzip.finish().unwrap()).await;
    let [seen] = &fixture.requests()[..] else { panic!("{reply}") };
    assert!(
        seen.starts_with("HTTP/1.1 POST /v1/messages?beta=true\n") && seen.ends_with("\n\n{\"text\":\"placeholder\"}"),
        "{seen}"
    );
    assert_eq!((seen.matches(KEY).count(), seen.contains("theirs")), (1, false));
    assert_eq!((reply.matches(&"*".repeat(KEY.len())).count(), reply.contains(KEY)), (2, false));

    let reply = fixture.ask("model.test", "POST /v1/messages", "x-encode: gzip\r\n", "{}").await;
    assert!(reply.starts_with("HTTP/1.1 502") && !reply.contains(KEY), "{reply}");
}

#[tokio::test]
async fn c4_c5_other_routes_and_fetching_tools_never_reach_the_model() {
    let fixture = Setup { preset: Preset::Locked, ..Setup::default() }.start();
    for (line, body) in
        [("POST /v1/files", "{}"), ("POST /v1/messages/../files", "{}"), ("POST /v1/messages", r#"{"mcp_servers":[]}"#)]
    {
        let reply = fixture.ask("model.test", line, "", body).await;
        assert!(reply.starts_with("HTTP/1.1 400") && reply.contains(r#""message":"vmrun refused"#), "{reply}");
    }
    fixture.assert_no_egress();
    assert!(fixture.ask("model.test", "POST /v1/messages", "", "{}").await.starts_with("HTTP/1.1 200"));
}

#[tokio::test]
async fn c6_the_key_goes_only_over_tls_that_proves_the_models_name() {
    for setup in
        [Setup { wrong_name: Some("other.test"), ..Setup::default() }, Setup { trusted: false, ..Setup::default() }]
    {
        let fixture = setup.start();
        assert!(fixture.ask("model.test", "POST /v1/messages", "", "{}").await.starts_with("HTTP/1.1 502"));
        assert!(fixture.requests().is_empty());
    }
    let fixture = Setup { allow: &["model.test"], ..Setup::default() }.start();
    exchange(fixture.open("model.test", 80).await, &request("model.test", "POST /v1/messages", "", b"{}")).await;
    fixture.ask("model.test", "POST /v1/files", "", "{}").await;
    fixture.ask("model.test", "POST /v1/messages", "", "{}").await;
    assert_eq!(fixture.requests().iter().map(|seen| seen.contains(KEY)).collect::<Vec<_>>(), [false, false, true]);
}

#[tokio::test]
async fn n8_an_api_call_cannot_pass_for_a_git_fetch() {
    let fixture = Setup::default().start();
    let git = "content-type: application/x-git-upload-pack-request\r\n";
    for (line, headers) in [
        ("POST /api/v4/projects/1/repository/files/git-upload-pack", git),
        ("POST /a/b.git/git-upload-pack?content=data", git),
        ("POST /a/b.git/git-upload-pack", "content-type: application/json\r\n"),
    ] {
        assert!(fixture.ask("gitlab.com", line, headers, "0000").await.starts_with("HTTP/1.1 403"), "{line}");
    }
    fixture.assert_no_egress();
    fixture.ask("gitlab.com", "POST /a/b.git/git-upload-pack", git, "0000").await;
    assert!(fixture.requests()[0].ends_with("\n\n0000"));
}

#[tokio::test]
async fn n9_requests_past_the_cap_are_turned_away_until_others_end() {
    let fixture = Setup::default().start();
    let others = fixture.gateway.requests.try_acquire_many(crate::MAX_REQUESTS.try_into().unwrap()).unwrap();
    assert!(fixture.ask("registry.test", "GET /", "", "").await.starts_with("HTTP/1.1 502"));
    fixture.assert_no_egress();
    drop(others);
    assert!(fixture.ask("registry.test", "GET /", "", "").await.starts_with("HTTP/1.1 200"));
    assert_eq!(fixture.gateway.requests.available_permits(), crate::MAX_REQUESTS);
}

#[tokio::test]
async fn n8_a_rule_that_only_reads_takes_no_body_and_no_websocket() {
    let fixture = Setup { allow: &["GET,HEAD a.test"], ..Setup::default() }.start();
    for (headers, body) in [("", "data"), ("connection: upgrade\r\nupgrade: websocket\r\n", "")] {
        assert!(fixture.ask("a.test", "GET /", headers, body).await.contains("its rule only reads"));
    }
    fixture.ask("a.test", "GET /", "x-http-method-override: POST\r\nauthorization: theirs\r\n", "").await;
    assert_matches!(&fixture.requests()[..], [seen] if seen.contains("theirs") && !seen.contains("POST"));
}

#[tokio::test]
async fn n5_under_open_a_narrow_rule_binds_only_a_private_host() {
    for (address, status) in [(PUBLIC, "HTTP/1.1 200"), ("10.0.0.1", "HTTP/1.1 403")] {
        let fixture =
            Setup { preset: Preset::Open, allow: &["a.test/docs/*"], answers: vec![address], ..Setup::default() }
                .start();
        assert!(fixture.ask("a.test", "GET /docs/a", "", "").await.starts_with("HTTP/1.1 200"));
        assert!(fixture.ask("a.test", "POST /admin", "", "").await.starts_with(status), "{address}");
    }
}
