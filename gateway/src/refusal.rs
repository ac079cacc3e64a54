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
    pub remedy: Option<Remedy>,
}

/// The narrowest rule that would let something through.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Remedy {
    Allow(Rule),
    Tunnel(Rule),
}

impl Remedy {
    /// The flag that a start takes, ready for a shell.
    pub fn flag(&self) -> String {
        match self {
            Self::Allow(rule) => format!("--allow {}", rule.for_shell()),
            Self::Tunnel(rule) => format!("--tunnel {}", rule.for_shell()),
        }
    }
}

impl Refusal {
    pub fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), remedy: None }
    }

    pub fn denied_by(rule: &Rule) -> Self {
        Self::new(format!("the rule `deny {rule}` forbids it"))
    }

    pub(crate) fn private(target: &Target) -> Self {
        Self::new("it is a private address, or one of the host's own")
            .unless(Rule::for_host(target.host.clone(), target.port))
    }

    pub(crate) fn unless(self, allow: Rule) -> Self {
        Self { remedy: Some(Remedy::Allow(allow)), ..self }
    }

    pub(crate) fn unless_tunnelled(self, target: &Target) -> Self {
        Self { remedy: Some(Remedy::Tunnel(Rule::for_host(target.host.clone(), target.port))), ..self }
    }

    pub fn flag(&self) -> Option<String> {
        self.remedy.as_ref().map(Remedy::flag)
    }

    pub(crate) fn message(&self, target: &Target) -> String {
        let advice = match &self.remedy {
            Some(Remedy::Allow(rule)) => {
                format!(" The user can allow it, outside the sandbox, with: vmrun net allow {}", rule.for_shell())
            }
            Some(remedy) => format!(" The user can allow it by starting vmrun with {}", remedy.flag()),
            None => String::new(),
        };
        format!("vmrun refused a request to {}: {}.{advice}", target.host, self.reason)
    }
}

/// A reply of the gateway's own. Many clients show only the status line, so the message goes there too.
pub fn text_reply(status: StatusCode, message: &str) -> Response<Body> {
    let mut reply = Response::new(whole_body(format!("{message}\n")));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    if let Ok(phrase) = ReasonPhrase::try_from(message.as_bytes()) {
        reply.extensions_mut().insert(phrase);
    }
    reply
}
