//! Hides a secret that a server echoes. Each byte of it becomes `*`, so that lengths stay true.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Frame;
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, HeaderMap, HeaderValue};
use memchr::memmem;

use crate::{Body, BoxError, Secret};

pub fn reply(reply: Response<Body>, secret: &Secret) -> Result<Response<Body>, BoxError> {
    if reply.headers().get_all(CONTENT_ENCODING).iter().any(|encoding| encoding != "identity") {
        return Err("the reply is compressed, though it was asked not to be, and may hold the credential".into());
    }
    Ok(as_it_comes(reply, secret))
}

/// For a secret that only a middleman knows, and that the server therefore cannot have compressed.
pub fn as_it_comes(mut reply: Response<Body>, secret: &Secret) -> Response<Body> {
    reply.extensions_mut().remove::<ReasonPhrase>();
    mask_headers(reply.headers_mut(), secret);
    // A reply that is all headers must stay so: gRPC gives its errors that way.
    let ended = hyper::body::Body::is_end_stream(reply.body());
    reply.map(|inner| Masked { inner, masker: Masker::new(secret), trailers: None, ended }.boxed_unsync())
}

fn mask_headers(headers: &mut HeaderMap, secret: &Secret) {
    let lower_case = secret.expose().to_ascii_lowercase();
    let names: Vec<_> = headers.keys().filter(|name| name.as_str().contains(&lower_case)).cloned().collect();
    for name in names {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        let mut bytes = value.as_bytes().to_vec();
        if blank(&mut bytes, secret.expose().as_bytes()) {
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
        }
    }
}

/// Gives whether there was anything to hide.
fn blank(bytes: &mut [u8], secret: &[u8]) -> bool {
    let starts: Vec<_> = memmem::find_iter(bytes, secret).collect();
    starts.iter().for_each(|&start| bytes[start..start + secret.len()].fill(b'*'));
    !starts.is_empty()
}

pub struct Masker {
    secret: Secret,
    /// The end of what came so far, if the secret begins that way.
    held: Vec<u8>,
}

impl Masker {
    pub fn new(secret: &Secret) -> Self {
        Self { secret: secret.clone(), held: Vec::new() }
    }

    /// What was held back, once it is known that nothing follows.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let secret = self.secret.expose().as_bytes();
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend(chunk);
        blank(&mut bytes, secret);
        let mut starts = bytes.len().saturating_sub(secret.len())..bytes.len();
        if let Some(start) = starts.find(|&start| secret.starts_with(&bytes[start..])) {
            self.held = bytes.split_off(start);
        }
        bytes
    }
}

struct Masked {
    inner: Body,
    masker: Masker,
    trailers: Option<HeaderMap>,
    ended: bool,
}

impl hyper::body::Body for Masked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        while !self.ended {
            // On an error, what is held back is never sent.
            let frame = ready!(Pin::new(&mut self.inner).poll_frame(context)).transpose()?;
            let bytes = match frame.map(Frame::into_data) {
                Some(Ok(chunk)) => self.masker.push(&chunk),
                last => {
                    self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    self.ended = true;
                    self.masker.finish()
                }
            };
            if !bytes.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(bytes.into()))));
            }
        }
        Poll::Ready(self.trailers.take().map(|mut trailers| {
            mask_headers(&mut trailers, &self.masker.secret);
            Ok(Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.ended && self.trailers.is_none()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn c3_only_a_possible_beginning_is_held_back() {
        let mut masker = Masker::new(&Secret::new("sk-canary").unwrap());
        assert_eq!(masker.push(b"data: x\n\n"), b"data: x\n\n");
        assert_eq!(masker.push(b"a sk-can"), b"a ");
        assert_eq!(masker.push(b"ary sk-cat"), b"********* sk-cat");
    }

    proptest! {
        #[test]
        fn c3_the_result_is_the_same_however_the_stream_is_cut(chunks in prop::collection::vec("[ab]{0,5}", 0..12)) {
            let mut masker = Masker::new(&Secret::new("abaab").unwrap());
            let mut output: Vec<u8> = chunks.iter().flat_map(|chunk| masker.push(chunk.as_bytes())).collect();
            output.extend(masker.held);
            prop_assert_eq!(String::from_utf8(output).unwrap(), chunks.concat().replace("abaab", "*****"));
        }
    }
}
