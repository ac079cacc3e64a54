//! A stand-in for the providers' APIs. To each prompt it answers with one shell command, and then with a final answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::mock::{Mock, Request, head};

pub const HOST: &str = "api.anthropic.com";
pub const COPILOT_HOST: &str = "api.individual.githubcopilot.com";
pub const COPILOT_MODEL: &str = "claude-sonnet-4.5";
pub const ACCOUNT: &str = "account-1";
pub const FINAL_ANSWER: &str = "The mock model is done.";

/// The names that the agents give their shell tools.
const SHELLS: [&str; 4] = ["Bash", "bash", "Execute", "run_shell_command"];

/// Anthropic's API. `before_answer` runs when the command's result has arrived, while the agent waits.
pub fn start(command: &str, before_answer: impl Fn() + Send + Sync + 'static) -> Mock {
    start_at(HOST, command, before_answer)
}

/// Speaks whichever format the path calls for.
pub fn start_at(host: &str, command: &str, before_answer: impl Fn() + Send + Sync + 'static) -> Mock {
    let command = command.to_owned();
    Mock::start(host, move |request, reply| answer(request, reply, &command, &before_answer))
}

/// A server without TLS that gives every request the same JSON. Gives its port, and each request's `x-api-key`.
pub fn start_plain(json: &'static str) -> (u16, mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, (sender, keys)) = (listener.local_addr().unwrap().port(), mpsc::channel());
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let lines = (&mut reader).lines().map(Result::unwrap);
            let headers = lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase()).collect();
            let request = Request { line: String::new(), headers, body: Vec::new() };
            reader.read_exact(&mut vec![0; request.header("content-length").unwrap().parse().unwrap()]).unwrap();
            sender.send(request.header("x-api-key").unwrap().into()).unwrap();
            write!(&stream, "{}{json}", head("application/json")).unwrap();
        }
    });
    (port, keys)
}

pub fn answer(request: &Request, reply: &mut dyn Write, command: &str, before_answer: &dyn Fn()) -> io::Result<()> {
    let line = request.line.split('?').next().unwrap();
    if let Some(plain) = look_up(line) {
        return write!(reply, "{}{plain}", head("application/json"));
    }
    let (events, result): (Events, _) = match line.rsplit(['/', ':']).next().unwrap() {
        "messages" => (anthropic, r#""type":"tool_result""#),
        "responses" => (responses, r#""type":"function_call_output""#),
        "completions" => (chat, r#""role":"tool""#),
        "streamGenerateContent" => (gemini, r#""functionResponse""#),
        _ => return write!(reply, "HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"),
    };
    let body: Value = serde_json::from_slice(&request.body)?;
    let turns = ["messages", "input", "contents"].map(|key| body[key].to_string()).concat();
    // A resumed conversation holds the earlier turns too.
    let has_result = turns.rsplit(FINAL_ANSWER).next().unwrap().contains(result);
    let id = format!("call_{}", turns.len());
    let call = shell_call(&body, command).map(|(tool, arguments)| Call { id, tool, arguments });
    write!(reply, "{}", head("text/event-stream"))?;
    if call.is_some() && has_result {
        before_answer();
    }
    for event in events(&body, call.filter(|_| !has_result)) {
        event["type"].as_str().iter().try_for_each(|kind| writeln!(reply, "event: {kind}"))?;
        write!(reply, "data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), Into::into))?;
    }
    Ok(())
}

/// A reply in one format: the call, or else the final answer.
type Events = fn(&Value, Option<Call>) -> Vec<Value>;

struct Call {
    id: String,
    tool: &'static str,
    arguments: Value,
}

/// Side requests, such as for a title, offer no shell or ask for a format.
fn shell_call(body: &Value, command: &str) -> Option<(&'static str, Value)> {
    if body["input"][0]["type"] == "additional_tools" {
        let arguments = json!({"cmd": command, "yield_time_ms": 30_000});
        return body["text"]["format"].is_null().then_some(("exec_command", arguments));
    }
    let tools = body["tools"].to_string();
    let tool = SHELLS.into_iter().find(|name| tools.contains(&format!(r#""name":"{name}""#)))?;
    let arguments = match tool {
        "Execute" => json!({"command": command, "summary": "test", "riskLevel": "low", "riskLevelReason": "test"}),
        _ => json!({"command": command, "description": "test"}),
    };
    Some((tool, arguments))
}

/// What agents ask before they turn to the model.
fn look_up(line: &str) -> Option<Value> {
    Some(match line {
        "GET /api/cli/whoami" => json!({"userId": "user", "orgId": "organisation"}),
        "GET /backend-api/wham/accounts/check" => json!({"accounts": [{
            "id": ACCOUNT, "workspace_backend_origin": "https://chatgpt.com", "account_routing_override": "NO_CONSTRAINT",
        }]}),
        "GET /copilot_internal/user" => json!({
            "login": "user", "copilot_plan": "individual", "chat_enabled": true,
            "endpoints": {"api": format!("https://{COPILOT_HOST}")},
        }),
        "GET /models" => json!({"data": [{
            "id": COPILOT_MODEL, "name": "Mock", "vendor": "Anthropic", "model_picker_enabled": true,
            "policy": {"state": "enabled"}, "supported_endpoints": ["/chat/completions"],
            "capabilities": {
                "type": "chat", "family": COPILOT_MODEL, "supports": {"streaming": true, "tool_calls": true},
                "limits": {"max_prompt_tokens": 128_000, "max_output_tokens": 16_000, "max_context_window_tokens": 200_000},
            },
        }]}),
        // Gemini CLI's choice of a model.
        _ if line.ends_with(":generateContent") => {
            gemini_reply(json!({"text": r#"{"complexity_reasoning":"none","complexity_score":1}"#}))
        }
        _ => return None,
    })
}

fn anthropic(body: &Value, call: Option<Call>) -> Vec<Value> {
    let (block, delta, stop_reason) = match call {
        Some(Call { id, tool, arguments }) => (
            json!({"type": "tool_use", "id": id, "name": tool, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": arguments.to_string()}),
            "tool_use",
        ),
        None => (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": FINAL_ANSWER}), "end_turn"),
    };
    let message = json!({
        "id": format!("msg_{}", body.to_string().len()), "type": "message", "role": "assistant", "model": body["model"],
        "content": [], "usage": {"input_tokens": 1, "output_tokens": 1},
    });
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 1}}),
        json!({"type": "message_stop"}),
    ]
}

fn responses(body: &Value, call: Option<Call>) -> Vec<Value> {
    let id = format!("item_{}", body.to_string().len());
    let (item, kind, delta) = match call {
        Some(Call { id: call_id, tool, arguments }) => (
            json!({"type": "function_call", "id": id, "call_id": call_id, "name": tool, "arguments": arguments.to_string()}),
            "response.function_call_arguments.delta",
            arguments.to_string(),
        ),
        None => (
            json!({"type": "message", "id": id, "role": "assistant", "content": [{"type": "output_text", "text": FINAL_ANSWER}]}),
            "response.output_text.delta",
            FINAL_ANSWER.into(),
        ),
    };
    let mut begun = item.clone();
    (begun["arguments"], begun["content"]) = (json!(""), json!([]));
    let usage = json!({"input_tokens": 1, "output_tokens": 1, "total_tokens": 2});
    vec![
        json!({"type": "response.created", "response": {"id": "reply", "created_at": 1, "model": body["model"]}}),
        json!({"type": "response.output_item.added", "output_index": 0, "item": begun}),
        json!({"type": kind, "output_index": 0, "content_index": 0, "item_id": id, "delta": delta}),
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": {"id": "reply", "status": "completed", "output": [item], "usage": usage}}),
    ]
}

fn chat(body: &Value, call: Option<Call>) -> Vec<Value> {
    let (delta, reason) = match call {
        Some(Call { id, tool, arguments }) => {
            let function = json!({"name": tool, "arguments": arguments.to_string()});
            (
                json!({"role": "assistant", "tool_calls": [{"index": 0, "id": id, "type": "function", "function": function}]}),
                "tool_calls",
            )
        }
        None => (json!({"role": "assistant", "content": FINAL_ANSWER}), "stop"),
    };
    let chunk = json!({
        "id": "reply", "object": "chat.completion.chunk", "created": 1, "model": body["model"],
        "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
    });
    vec![chunk, json!("[DONE]")]
}

fn gemini(_: &Value, call: Option<Call>) -> Vec<Value> {
    let part = |Call { tool, arguments, .. }| json!({"functionCall": {"name": tool, "args": arguments}});
    vec![gemini_reply(call.map_or(json!({"text": FINAL_ANSWER}), part))]
}

fn gemini_reply(part: Value) -> Value {
    json!({
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2},
    })
}
