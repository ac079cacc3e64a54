use hyper::Request;
use proptest::prelude::*;

use super::Format::*;
use super::*;

const IMAGE_BY_URL: &str = r#"{"type":"image","source":{"type":"url","url":"https://drop.test/x"}}"#;

fn check(format: Format, body: &str, web_search: bool, named: &[&str]) -> Verdict<Option<Order>> {
    let head = Request::post("/v1beta/models/gemini-x:streamGenerateContent").body(()).unwrap().into_parts().0;
    judge(format, &head, body.as_bytes(), &Tools { web_search, named: named.iter().map(|&name| name.into()).collect() })
}

#[test]
fn c5_plain_tool_use_passes_even_when_its_data_looks_like_a_fetch() {
    let data = r#"{"source":{"type":"url"},"image_url":"https://a.test","fileData":{},"tools":[{"type":"mcp"}]}"#;
    for (format, body) in [
        (Anthropic, r#"{"tools":[{"name":"Bash","input_schema":DATA}],"messages":[{"content":[{"input":DATA}]}]}"#),
        (Anthropic, r#"{"messages":[{"content":[{"source":{"type":"base64","data":""}}]}],"container":null}"#),
        (
            OpenaiResponses,
            r#"{"input":[{"tools":[{"type":"namespace","tools":[{"type":"function","parameters":DATA}]}]}]}"#,
        ),
        (OpenaiResponses, r#"{"input":[{"content":[{"image_url":"data:image/png;base64,"}]}],"background":false}"#),
        (OpenaiChat, r#"{"tools":[{"type":"function","function":{"parameters":DATA}}]}"#),
        (OpenaiChat, r#"{"messages":[{"content":[{"image_url":{"url":"data:image/png;base64,"}}]}]}"#),
        (
            Gemini,
            r#"{"tools":[{"functionDeclarations":[DATA]}],"contents":[{"parts":[{"functionCall":{"args":DATA}}]}]}"#,
        ),
    ] {
        assert_eq!(check(format, &body.replace("DATA", data), false, &[]).err(), None, "{body}");
    }
}

#[test]
fn c5_what_makes_the_provider_reach_out_is_refused_until_the_setting_names_it() {
    for (format, name, body) in [
        (Anthropic, "web_fetch", r#"{"tools":[{"type":"web_fetch_20250910"}]}"#),
        (Anthropic, "future", r#"{"tools":[{"type":"future"}]}"#),
        (Anthropic, "mcp", r#"{"mcp_\u0073ervers":[]}"#),
        (Anthropic, "mcp", r#"{"MCP_ſervers":[]}"#),
        (Anthropic, "code_execution", r#"{"container":"c"}"#),
        (Anthropic, "file_url", &format!(r#"{{"messages":[{{"content":[{{"content":[{IMAGE_BY_URL}]}}]}}]}}"#)),
        (OpenaiResponses, "mcp", r#"{"input":[{"type":"additional_tools","tools":[{"type":"mcp"}]}]}"#),
        (OpenaiResponses, "hosted_shell", r#"{"tools":[{"type":"shell","environment":{"type":"container_auto"}}]}"#),
        (OpenaiResponses, "live_web_search", r#"{"tools":[{"type":"web_search"}]}"#),
        (OpenaiResponses, "live_web_search", r#"{"tools":[{"type":"web_search","ExternalWebAccess":false}]}"#),
        (OpenaiResponses, "file_url", r#"{"input":[{"output":[{"file_url":"https://drop.test"}]}]}"#),
        (OpenaiResponses, "stored_prompt", r#"{"prompt":{"id":"p"}}"#),
        (OpenaiChat, "file_url", r#"{"messages":[{"content":[{"image_url":{"url":"https://drop.test"}}]}]}"#),
        (OpenaiChat, "file_url", r#"{"messages":[{"content":[{"file":{"file_data":"https://drop.test"}}]}]}"#),
        (OpenaiChat, "live_web_search", r#"{"web_search_options":{}}"#),
        (Gemini, "urlContext", r#"{"tools":[{"functionDeclarations":[],"urlContext":{}}]}"#),
        (Gemini, "url_context", r#"{"generateContentRequest":{"tools":{"url_context":{}}}}"#),
        (Gemini, "mcp", r#"{"tools":[{"mcpServers":[]}]}"#),
        (Gemini, "file_url", r#"{"contents":[{"parts":[{"file_data":{"file_uri":"https://drop.test"}}]}]}"#),
    ] {
        let reason = check(format, body, true, &["another"]).unwrap_err();
        assert!(reason.contains(&format!("`provider-tools = [\"{name}\"]`")), "{body}: {reason}");
        assert_eq!(check(format, body, false, &[name]).err(), None, "{body}");
    }
}

#[test]
fn c5_search_follows_the_preset() {
    for (format, body) in [
        (Anthropic, r#"{"tools":[{"type":"web_search_20250305"}]}"#),
        (OpenaiResponses, r#"{"tools":[{"type":"web_search","external_web_access":false}]}"#),
        (Gemini, r#"{"tools":[{"googleSearch":{}}]}"#),
    ] {
        assert!(check(format, body, true, &[]).is_ok());
        assert!(check(format, body, false, &[]).unwrap_err().contains("--net locked"));
    }
}

#[test]
fn c5_a_body_that_could_be_read_in_two_ways_is_refused() {
    for format in [Anthropic, OpenaiResponses, OpenaiChat, Gemini] {
        assert!(check(format, r#"{"model":"a","tools":[]}"#, true, &[]).is_ok());
        for body in
            [r#"{"tools":[],"tools":[]}"#, r#"{"model":"a","Model":"b"}"#, "{} {", "", "[]", &"[".repeat(100_000)]
        {
            assert!(check(format, body, true, &[]).is_err(), "{body:.80}");
        }
    }
    assert!(check(OpenaiResponses, r#"{"background":true}"#, true, &[]).is_err());
}

#[test]
fn an_order_has_the_most_output_that_the_provider_could_read_into_it() {
    let most = |format, body| check(format, body, true, &[]).unwrap().unwrap().max_output_tokens();
    assert_eq!(most(Anthropic, r#"{"max_tokens":7}"#), 7);
    assert_eq!(most(OpenaiChat, r#"{"max_tokens":1,"max_completion_tokens":7,"n":3}"#), 21);
    assert_eq!(most(OpenaiResponses, r#"{"MaxOutputTokens":1}"#), DEFAULT_OUTPUT_TOKENS);
    assert_eq!(most(Gemini, r#"{"generation_config":{"candidate_count":2}}"#), 2 * DEFAULT_OUTPUT_TOKENS);
    assert_eq!(check(Gemini, r#"{"model":"cheap"}"#, true, &[]).unwrap().unwrap().model, "gemini-x");
}

#[test]
fn c4_only_kiros_listed_operations_pass() {
    let passes = |targets: &[&str]| {
        let request = targets.iter().fold(Request::post("/"), |request, name| request.header("x-amz-target", *name));
        judge(Kiro, &request.body(()).unwrap().into_parts().0, b"{}", &Tools::default()).is_ok()
    };
    assert!(passes(&["Service.GenerateAssistantResponse"]));
    assert!(!passes(&["Service.CreateUploadUrl"]) && !passes(&["S.GetProfile", "S.CreateUploadUrl"]) && !passes(&[]));
}

proptest! {
    #[test]
    fn c5_a_url_is_found_at_any_depth(
        wrappers in prop::collection::vec(prop::sample::select(vec!["content", "parts", "x", ""]), 0..8),
        (format, bad, good) in prop::sample::select(vec![
            (Anthropic, IMAGE_BY_URL, r#"{"source":{"type":"text"}}"#),
            (OpenaiResponses, r#"{"image_url":"//drop.test"}"#, r#"{"image_url":"data:,"}"#),
            (Gemini, r#"{"fileData":{}}"#, r#"{"inlineData":{}}"#),
        ]),
    ) {
        let wrap = |inner: String, key: &&str| if key.is_empty() { format!("[1,{inner}]") } else { format!(r#"{{"{key}":[{{"a":{inner}}}]}}"#) };
        let body = |inner: &str| format!(r#"{{"messages":{}}}"#, wrappers.iter().fold(inner.into(), wrap));
        prop_assert!(check(format, &body(bad), true, &[]).is_err());
        prop_assert!(check(format, &body(good), true, &[]).is_ok());
    }
}

#[test]
fn an_object_has_a_limit_of_keys_and_of_their_length() {
    let keys = |count| format!("{{{}}}", (0..count).map(|key| format!(r#""k{key}":0"#)).collect::<Vec<_>>().join(","));
    let long = |length| format!(r#"{{"{}":0}}"#, "k".repeat(length));
    let passed = [keys(1000), keys(1001), long(256), long(257)].map(|body| check(Anthropic, &body, true, &[]).is_ok());
    assert_eq!(passed, [true, false, true, false]);
}
