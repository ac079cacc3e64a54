//! Requests to the model: the guest's credentials come off, the body is checked, and the user's key goes on.

mod anthropic;

use std::io::Read;

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::Method;
use hyper::body::Incoming;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;

use crate::policy::Model;
use crate::{Body, BoxError, Refusal, whole_body};

/// Anthropic's own limit is 32 MB.
const MAX_BODY_BYTES: usize = 40 << 20;

/// A guest that stalls must not keep the few places for bodies for ever.
const READ_TIME: std::time::Duration = std::time::Duration::from_secs(300);

/// Every header that carries someone's identity, and those that could split an echo of ours past the mask.
const DROPPED_HEADERS: [&str; 10] = [
    "api-key",
    "authorization",
    "content-encoding",
    "content-length",
    "cookie",
    "expect",
    "range",
    "te",
    "x-api-key",
    "x-http-method-override",
];

/// A body in memory, which gives its permit back when the last byte has been sent.
struct Held {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub async fn prepare(
    model: &Model,
    head: &mut Parts,
    body: Incoming,
    web_search: bool,
    permit: OwnedSemaphorePermit,
) -> Result<Body, BoxError> {
    let bytes = match tokio::time::timeout(READ_TIME, Limited::new(body, MAX_BODY_BYTES).collect()).await? {
        Ok(collected) => decode(head, collected.to_bytes())?,
        Err(error) if error.is::<LengthLimitError>() => return Err(too_large().into()),
        Err(error) => return Err(error),
    };
    if head.method != Method::GET || !bytes.is_empty() {
        anthropic::check(&bytes, web_search)?;
        // The provider must read the body as we did.
        head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    keep_listed_query(head, &model.query)?;
    for name in DROPPED_HEADERS {
        head.headers.remove(name);
    }
    head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let mut credential = HeaderValue::try_from(format!("{}{}", model.prefix, model.secret.expose()))?;
    credential.set_sensitive(true);
    head.headers.insert(HeaderName::try_from(&model.header)?, credential);
    Ok(whole_body(Bytes::from_owner(Held { bytes, _permit: permit })))
}

/// What is sent on is the decoded body, so that the provider cannot find anything else in the encoded one.
fn decode(head: &Parts, bytes: Bytes) -> Result<Bytes, Refusal> {
    match head.headers.get(header::CONTENT_ENCODING).map(HeaderValue::as_bytes) {
        None | Some(b"identity") => Ok(bytes),
        Some(b"gzip") => {
            let mut plain = Vec::new();
            let read = MultiGzDecoder::new(&bytes[..]).take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut plain);
            read.map_err(|_| Refusal::new("its body is not valid gzip"))?;
            if plain.len() > MAX_BODY_BYTES { Err(too_large()) } else { Ok(plain.into()) }
        }
        Some(_) => Err(Refusal::new("its body has an encoding that cannot be checked")),
    }
}

fn too_large() -> Refusal {
    Refusal::new(format!("its body is over the limit of {} MiB", MAX_BODY_BYTES >> 20))
}

fn keep_listed_query(head: &mut Parts, listed: &[String]) -> Result<(), BoxError> {
    let Some(query) = head.uri.query() else { return Ok(()) };
    let is_listed = |pair: &&str| listed.iter().any(|name| pair.split('=').next() == Some(name));
    let kept = query.split(['&', ';']).filter(is_listed).collect::<Vec<_>>().join("&");
    let mut parts = head.uri.clone().into_parts();
    parts.path_and_query =
        Some(format!("{}{}{kept}", head.uri.path(), if kept.is_empty() { "" } else { "?" }).parse()?);
    head.uri = parts.try_into()?;
    Ok(())
}
