//! Holds a request to what a download needs, so that little can leave in it and nobody's account is used.

use std::collections::VecDeque;
use std::sync::Mutex;

use http_body_util::{BodyExt, Limited};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Response};
use serde::Deserialize;

use crate::policy::narrowest;
use crate::{Body, BoxError, Refusal, Rule, Target, lock, whole_body};

/// The most that a download's URL, and its headers, may carry out. Signed links to storage reach about 2,000 bytes.
const MAX_URL_BYTES: usize = 4096;
const MAX_HEADER_BYTES: usize = 2048;
/// The body of a read-only POST. A git fetch lists the objects that it wants and has, at 50 bytes each.
const MAX_QUERY_BODY_BYTES: usize = 16 << 20;
const MAX_TOKEN_REPLY_BYTES: usize = 32 << 10;
const MAX_TOKENS: usize = 128;

/// All that a download needs. Credentials, cookies and headers that override the method are not among them.
const HEADERS: [&str; 16] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "if-range",
    "if-unmodified-since",
    "pragma",
    "range",
    "user-agent",
];

pub fn restrict(head: &mut Parts, target: &Target, body: Body) -> Result<Body, Refusal> {
    let others: Vec<_> = head.headers.keys().filter(|name| !HEADERS.contains(&name.as_str())).cloned().collect();
    for name in others {
        head.headers.remove(name);
    }
    let url_bytes = head.uri.path_and_query().map_or(0, |path| path.as_str().len());
    let header_bytes: usize = head.headers.values().map(|value| value.len() + 1).sum();
    let reason = if head.method != Method::POST && !hyper::body::Body::is_end_stream(&body) {
        "a download has no request body"
    } else if head.method == Method::POST && !is_plain_query(head) {
        "it only looks like a git fetch or an audit"
    } else if url_bytes > MAX_URL_BYTES || header_bytes > MAX_HEADER_BYTES {
        "its URL or its headers are too long for a download"
    } else {
        return Ok(Limited::new(body, MAX_QUERY_BODY_BYTES).boxed_unsync());
    };
    let host = Rule::for_host(target.host.clone(), target.port);
    Err(Refusal::new(reason).unless(narrowest(host, head.method.as_str(), head.uri.path())))
}

/// A forge's API takes file names in its paths and tokens in its queries, so a path's end alone proves nothing.
fn is_plain_query(head: &Parts) -> bool {
    let path = head.uri.path();
    let content_types: Vec<_> = head.headers.get_all(header::CONTENT_TYPE).iter().collect();
    let is_git = content_types == ["application/x-git-upload-pack-request"]
        && !path.contains('%')
        && !path.trim_start_matches('/').starts_with("api/");
    head.uri.query().is_none() && (is_git || !path.ends_with("/git-upload-pack"))
}

/// Container registries want a token even for public images. These are the ones that they gave to requests with no
/// identity, which makes them safe to pass on.
#[derive(Default)]
pub struct PullTokens(Mutex<VecDeque<String>>);

impl PullTokens {
    pub fn presented(&self, head: &Parts) -> Option<HeaderValue> {
        let value = head.headers.get(header::AUTHORIZATION)?;
        let token = value.to_str().ok()?.strip_prefix("Bearer ")?;
        lock(&self.0).iter().any(|known| known == token).then(|| value.clone())
    }

    pub async fn learn(&self, reply: Response<Body>) -> Result<Response<Body>, BoxError> {
        #[derive(Default, Deserialize)]
        struct Issued {
            token: Option<String>,
            access_token: Option<String>,
        }
        let (head, body) = reply.into_parts();
        let bytes = crate::read_whole(body, MAX_TOKEN_REPLY_BYTES).await?.to_bytes();
        let Issued { token, access_token } = serde_json::from_slice(&bytes).unwrap_or_default();
        let mut known = lock(&self.0);
        for token in token.into_iter().chain(access_token).filter(|_| head.status.is_success()) {
            known.push_front(token);
        }
        known.truncate(MAX_TOKENS);
        Ok(Response::from_parts(head, whole_body(bytes)))
    }
}
