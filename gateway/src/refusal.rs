//! Why something was refused, in the words that both the agent and the user see.

use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde::{Deserialize, Serialize};

use crate::{Body, Rule, Target, whole_body};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub reason: String,
    /// The narrowest rule that would let it through.
    pub allow: Option<Rule>,
}

impl Refusal {
    pub(crate) fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), allow: None }
    }

    pub(crate) fn unless(self, allow: Rule) -> Self {
        Self { allow: Some(allow), ..self }
    }

    /// The flag that allows it, ready for a shell.
    pub fn flag(&self) -> Option<String> {
        let rule = self.allow.as_ref()?.to_string();
        Some(if rule.contains([' ', '[', '*']) { format!("--allow '{rule}'") } else { format!("--allow {rule}") })
    }

    pub(crate) fn message(&self, target: &Target) -> String {
        let advice = self.flag().map(|flag| format!(" The user can allow it by starting vmrun with {flag}"));
        format!("vmrun refused a request to {}: {}.{}", target.host, self.reason, advice.unwrap_or_default())
    }
}

/// A reply of the gateway's own. Many clients show only the status line, so the message goes there too.
pub fn text_reply(status: StatusCode, message: &str) -> Response<Body> {
    let mut reply = reply(status, "text/plain; charset=utf-8", format!("{message}\n"));
    if let Ok(phrase) = ReasonPhrase::try_from(message.as_bytes()) {
        reply.extensions_mut().insert(phrase);
    }
    reply
}

/// Agents show the message of a 400 in their provider's format and then stop. Other statuses make them retry.
pub fn model_reply(message: &str) -> Response<Body> {
    let body = serde_json::json!({"type": "error", "error": {"type": "invalid_request_error", "message": message}});
    reply(StatusCode::BAD_REQUEST, "application/json", body.to_string())
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Response<Body> {
    let mut reply = Response::new(whole_body(body));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}
