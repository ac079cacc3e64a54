//! A stand-in for Anthropic's Messages API. It asks for one shell command, and then gives a final answer.

use serde_json::{Value, json};

use crate::mock::{Mock, head};

pub const HOST: &str = "api.anthropic.com";
pub const FINAL_ANSWER: &str = "The mock model is done.";

/// `before_answer` runs when the command's result has arrived, while the agent waits.
pub fn start(command: &str, before_answer: impl Fn() + Send + Sync + 'static) -> Mock {
    let input = json!({"command": command}).to_string();
    Mock::start(HOST, move |request, reply| {
        if request.line.split('?').next() != Some("POST /v1/messages") {
            return write!(reply, "HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        }
        let body: Value = serde_json::from_slice(&request.body)?;
        let offers_shell =
            body["tools"].as_array().is_some_and(|tools| tools.iter().any(|tool| tool["name"] == "Bash"));
        let has_result = body["messages"].to_string().contains(r#""type":"tool_result""#);
        let (block, delta, stop_reason) = if offers_shell && !has_result {
            let block = json!({"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}});
            (block, json!({"type": "input_json_delta", "partial_json": input}), "tool_use")
        } else {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": FINAL_ANSWER}), "end_turn")
        };
        let message = json!({
            "id": format!("msg_{}", request.body.len()), "type": "message", "role": "assistant", "model": body["model"],
            "content": [], "usage": {"input_tokens": 1, "output_tokens": 1},
        });
        write!(reply, "{}", head("text/event-stream"))?;
        if offers_shell && has_result {
            before_answer();
        }
        [
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "index": 0, "content_block": block}),
            json!({"type": "content_block_delta", "index": 0, "delta": delta}),
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 1}}),
            json!({"type": "message_stop"}),
        ]
        .iter()
        .try_for_each(|event| write!(reply, "event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap()))
    })
}
