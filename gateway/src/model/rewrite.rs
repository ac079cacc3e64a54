//! Makes the request that the provider gets, so that it reads what we checked and sees one credential.

use std::io::{self, Read};
use std::time::Duration;

use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use http_body_util::LengthLimitError;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;

use super::{Format, Model};
use crate::loan::IDENTITY_HEADERS;
use crate::request::METHOD_OVERRIDES;
use crate::{Body, BoxError, Refusal, read_whole};

/// Anthropic's own limit is 32 MB.
const MAX_BODY_BYTES: usize = 40 << 20;
/// A zstd frame chooses how much memory its decoder takes. This is 16 MiB.
const MAX_ZSTD_WINDOW_LOG: u32 = 24;

/// A guest that stalls must not keep the few places for bodies for ever.
const READ_TIME: Duration = Duration::from_secs(300);

/// What the providers take beside the usual ones.
const ACCOUNT_HEADERS: [&str; 6] = [
    "anthropic-workspace-id",
    "chatgpt-account-id",
    "openai-organization",
    "openai-project",
    "x-amz-sso-bearer",
    "x-goog-user-project",
];

const DROPPED_HEADERS: [&str; 8] = [
    // These describe the body as it came.
    "content-encoding",
    "content-length",
    "expect",
    // These could split an echo of the credential past the mask.
    "range",
    "te",
    // These ask for a reply without some fields, which could be the usage.
    "x-codex-exclude",
    "x-codex-exclude-stream-fields",
    "x-goog-fieldmask",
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

/// Gives the decoded body. That is what is sent on, so that the provider cannot find anything else in the encoded one.
pub async fn read_body(head: &Parts, body: Body, permit: OwnedSemaphorePermit) -> Result<Bytes, BoxError> {
    let bytes = match tokio::time::timeout(READ_TIME, read_whole(body, MAX_BODY_BYTES)).await? {
        Ok(collected) => collected.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => return Err(too_large().into()),
        Err(error) => return Err(error),
    };
    let bytes = match head.headers.get(header::CONTENT_ENCODING).map(HeaderValue::as_bytes) {
        None | Some(b"identity") => bytes,
        Some(b"gzip") => decode(MultiGzDecoder::new(&bytes[..]))?,
        Some(b"zstd") => decode(zstd_decoder(&bytes)?)?,
        Some(_) => return Err(Refusal::new("its body has an encoding that cannot be checked").into()),
    };
    Ok(Bytes::from_owner(Held { bytes, _permit: permit }))
}

fn zstd_decoder(bytes: &[u8]) -> io::Result<impl Read> {
    let mut decoder = zstd::Decoder::with_buffer(bytes)?;
    decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
    Ok(decoder)
}

fn decode(decoder: impl Read) -> Result<Bytes, Refusal> {
    let mut plain = Vec::new();
    let read = decoder.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut plain);
    read.map_err(|_| Refusal::new("its body cannot be decompressed"))?;
    if plain.len() > MAX_BODY_BYTES { Err(too_large()) } else { Ok(plain.into()) }
}

fn too_large() -> Refusal {
    Refusal::new(format!("its body is over the limit of {} MiB", MAX_BODY_BYTES >> 20))
}

pub fn head(model: &Model, head: &mut Parts, has_body: bool) -> Result<(), BoxError> {
    keep_listed_query(head, &model.query)?;
    let headers = &mut head.headers;
    for name in DROPPED_HEADERS.into_iter().chain(METHOD_OVERRIDES) {
        headers.remove(name);
    }
    headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    if has_body {
        // The provider must read the body as we did.
        let is_aws = model.format == Format::Kiro && headers.contains_key("x-amz-target");
        let json = if is_aws { "application/x-amz-json-1.0" } else { "application/json" };
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(json));
    }
    let Some(credential) = &model.credential else { return Ok(()) };
    for name in IDENTITY_HEADERS.into_iter().chain(ACCOUNT_HEADERS) {
        headers.remove(name);
    }
    for (name, value) in &credential.account {
        headers.insert(HeaderName::try_from(name)?, value.try_into()?);
    }
    let mut value = HeaderValue::try_from(format!("{}{}", credential.prefix, credential.secret.expose()))?;
    value.set_sensitive(true);
    headers.insert(HeaderName::try_from(&credential.header)?, value);
    Ok(())
}

fn keep_listed_query(head: &mut Parts, listed: &[String]) -> Result<(), BoxError> {
    let Some(query) = head.uri.query() else { return Ok(()) };
    // An entry is a name, or a name with the one value that it may have.
    let is_listed = |pair: &&str| listed.iter().any(|entry| entry == pair || pair.split('=').next() == Some(entry));
    let kept = query.split(['&', ';']).filter(is_listed).collect::<Vec<_>>().join("&");
    let mut parts = head.uri.clone().into_parts();
    parts.path_and_query =
        Some(format!("{}{}{kept}", head.uri.path(), if kept.is_empty() { "" } else { "?" }).parse()?);
    head.uri = parts.try_into()?;
    Ok(())
}
