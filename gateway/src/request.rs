//! One HTTP request: judged, written out anew for the server, and its reply streamed back.

use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, Scheme};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;

use crate::connection::COPY_BYTES;
use crate::policy::{Grant, narrowest};
use crate::refusal::{model_reply, text_reply};
use crate::{Body, BoxError, Gateway, Outcome, Refusal, Rule, Target, mask, model};

/// The most that a download's URL, and its headers, may carry out. Signed links to storage reach about 2,000 bytes.
const MAX_DOWNLOAD_URL_BYTES: usize = 4096;
const MAX_DOWNLOAD_HEADER_BYTES: usize = 2048;

/// The body of a read-only POST. A git fetch lists the objects that it wants and has, at 50 bytes each.
const MAX_QUERY_BODY_BYTES: usize = 16 << 20;

/// All that a download needs. Credentials, cookies and headers that override the method are not among them.
const DOWNLOAD_HEADERS: [&str; 17] = [
    "accept",
    "accept-encoding",
    "accept-language",
    "cache-control",
    "content-encoding",
    "content-length",
    "content-type",
    "git-protocol",
    "host",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "if-range",
    "if-unmodified-since",
    "pragma",
    "range",
    "user-agent",
];

/// Headers about one connection, which a proxy does not pass on (RFC 9110, section 7.6.1).
const HOP_HEADERS: [&str; 6] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "transfer-encoding", "upgrade"];

impl Gateway {
    pub async fn answer(&self, target: &Target, tls: bool, request: Request<Incoming>) -> Response<Body> {
        let (reply, outcome) = match self.forward(target, tls, request).await {
            Ok(reply) => (reply, Outcome::Reached),
            Err(error) => {
                let outcome = Outcome::of(&*error);
                (self.explain(target, &outcome), outcome)
            }
        };
        self.report(target, outcome);
        reply
    }

    fn explain(&self, target: &Target, outcome: &Outcome) -> Response<Body> {
        match outcome {
            Outcome::Refused(refusal) if self.policy.is_model_host(&target.host) => {
                model_reply(&refusal.message(target))
            }
            Outcome::Refused(refusal) => text_reply(StatusCode::FORBIDDEN, &refusal.message(target)),
            Outcome::Failed(cause) => {
                text_reply(StatusCode::BAD_GATEWAY, &format!("vmrun cannot reach {}: {cause}", target.host))
            }
            Outcome::Reached => unreachable!("an error is never a success"),
        }
    }

    async fn forward(
        &self,
        target: &Target,
        tls: bool,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, BoxError> {
        let permit = self.requests.clone().try_acquire_owned().map_err(|_| "the sandbox has too many requests open")?;
        let reply = self.exchange(target, tls, request).await?;
        // A request counts until the last byte of its reply.
        let holding_permit = move |error| {
            let _held = &permit;
            error
        };
        Ok(reply.map(|body| body.map_err(holding_permit).boxed_unsync()))
    }

    async fn exchange(
        &self,
        target: &Target,
        tls: bool,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, BoxError> {
        let (mut head, body) = request.into_parts();
        check_names(&head, target, tls)?;
        let grant = self.policy.judge(target, tls, head.method.as_str(), head.uri.path())?;
        let websocket =
            head.headers.get(header::UPGRADE).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"));
        let guest_upgrade = head.extensions.remove::<OnUpgrade>();
        let over_http2 = head.version == Version::HTTP_2;
        address_to(&mut head, target, tls)?;

        let streamed = |body: Incoming| body.map_err(BoxError::from).boxed_unsync();
        let body = match grant {
            Grant::AsItIs => {
                if websocket {
                    set_websocket(&mut head.headers);
                }
                streamed(body)
            }
            Grant::Download => {
                restrict_to_download(&mut head, target, body.is_end_stream())?;
                Limited::new(body, MAX_QUERY_BODY_BYTES).boxed_unsync()
            }
            Grant::Model(model) => {
                let permit = self.held_bodies.clone().acquire_owned().await?;
                model::prepare(model, &mut head, body, self.policy.web_search(), permit).await?
            }
        };

        let mut reply = self.upstream.send(Request::from_parts(head, body), over_http2).await?;
        remove_hop_headers(reply.headers_mut());
        // It would send clients to HTTP/3, which a guest cannot reach.
        reply.headers_mut().remove(header::ALT_SVC);
        *reply.version_mut() = Version::default();
        match (grant, guest_upgrade) {
            (Grant::AsItIs, Some(guest)) if websocket && reply.status() == StatusCode::SWITCHING_PROTOCOLS => {
                set_websocket(reply.headers_mut());
                tokio::spawn(join(guest, hyper::upgrade::on(&mut reply)));
                Ok(reply.map(streamed))
            }
            _ if reply.status() == StatusCode::SWITCHING_PROTOCOLS => {
                Err("the server switched protocols unasked".into())
            }
            (Grant::Model(model), _) => mask::reply(reply.map(streamed), &model.secret),
            _ => Ok(reply.map(streamed)),
        }
    }
}

/// Every name that the request gives must be the one that was dialled, or an allowed host could front for another.
fn check_names(head: &Parts, target: &Target, tls: bool) -> Result<(), Refusal> {
    if head.method == Method::CONNECT {
        return Err(Refusal::new("the sandbox needs no proxy, and CONNECT is not passed on"));
    }
    let from_headers =
        head.headers.get_all(header::HOST).iter().map(|value| Authority::try_from(value.as_bytes()).ok());
    let names: Vec<_> = from_headers.chain(head.uri.authority().cloned().map(Some)).collect();
    let is_target = |name: &Option<Authority>| {
        name.as_ref().is_some_and(|name| {
            !name.as_str().contains('@')
                && name.host().parse().as_ref() == Ok(&target.host)
                && name.port_u16().unwrap_or(default_port(tls)) == target.port
        })
    };
    if names.iter().all(is_target) {
        Ok(())
    } else {
        Err(Refusal::new("the request names another host than the one that was dialled"))
    }
}

fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

/// Gives the request the checked target as its only name. The client adds `Host` from it where that is needed.
fn address_to(head: &mut Parts, target: &Target, tls: bool) -> Result<(), BoxError> {
    let port = if target.port == default_port(tls) { String::new() } else { format!(":{}", target.port) };
    head.uri = Uri::builder()
        .scheme(if tls { Scheme::HTTPS } else { Scheme::HTTP })
        .authority(format!("{}{port}", target.host))
        .path_and_query(head.uri.path_and_query().map_or("/", |path| path.as_str()))
        .build()?;
    head.headers.remove(header::HOST);
    remove_hop_headers(&mut head.headers);
    if head.version == Version::HTTP_2 {
        // HTTP/2 may split cookies over several fields, which an HTTP/1 server would not join.
        let cookies: Vec<_> = head.headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if cookies.len() > 1 {
            head.headers.insert(header::COOKIE, HeaderValue::from_bytes(&cookies.join(&b"; "[..]))?);
        }
    }
    head.version = Version::HTTP_11;
    Ok(())
}

fn restrict_to_download(head: &mut Parts, target: &Target, has_no_body: bool) -> Result<(), Refusal> {
    let others: Vec<_> =
        head.headers.keys().filter(|name| !DOWNLOAD_HEADERS.contains(&name.as_str())).cloned().collect();
    for name in others {
        head.headers.remove(name);
    }
    let url_bytes = head.uri.path_and_query().map_or(0, |path| path.as_str().len());
    let header_bytes: usize = head.headers.values().map(|value| value.len() + 1).sum();
    let reason = if head.method != Method::POST && !has_no_body {
        "a download has no request body"
    } else if head.method == Method::POST && !is_plain_query(head) {
        "it only looks like a git fetch or an audit"
    } else if url_bytes > MAX_DOWNLOAD_URL_BYTES || header_bytes > MAX_DOWNLOAD_HEADER_BYTES {
        "its URL or its headers are too long for a download"
    } else {
        return Ok(());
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

fn remove_hop_headers(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let named: Vec<_> = listed.flat_map(|list| list.split(',')).map(|name| name.trim().to_ascii_lowercase()).collect();
    // A length beside a transfer coding is void, and must not outlive it.
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in named.iter().map(String::as_str).chain(HOP_HEADERS) {
        headers.remove(name);
    }
}

fn set_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

async fn join(guest: OnUpgrade, server: OnUpgrade) -> Result<(u64, u64), BoxError> {
    let (mut guest, mut server) = (TokioIo::new(guest.await?), TokioIo::new(server.await?));
    Ok(tokio::io::copy_bidirectional_with_sizes(&mut guest, &mut server, COPY_BYTES, COPY_BYTES).await?)
}
