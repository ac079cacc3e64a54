//! One HTTP request: judged, written out anew for the server, and its reply streamed back.

use std::pin::Pin;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, Scheme};
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;

use crate::event::{Entry, Way};
use crate::mask::Masker;
use crate::policy::Grant;
use crate::refusal::text_reply;
use crate::relay::{self, Checks};
use crate::{Body, BoxError, Event, Gateway, Outcome, Refusal, Rule, Target, download, loan, mask};

const MAX_LOGGED_CHARACTERS: usize = 200;

pub const METHOD_OVERRIDES: [&str; 3] = ["x-http-method", "x-http-method-override", "x-method-override"];

/// Headers about one connection, which a proxy does not pass on (RFC 9110, section 7.6.1).
const HOP_HEADERS: [&str; 6] =
    ["connection", "keep-alive", "proxy-authorization", "proxy-connection", "transfer-encoding", "upgrade"];

impl Gateway {
    pub async fn answer(&self, target: &Target, tls: bool, request: Request<Incoming>) -> Response<Body> {
        // A request counts until the last byte of its reply.
        let place = self.requests.clone().try_acquire_owned().ok();
        let has_place = place.is_some();
        let entry = Entry::open(target, &self.report, place);
        entry.note(|event| event.request = Some(logged(request.method(), request.uri())));
        let result = match has_place {
            true => self.exchange(target, tls, request, &entry).await,
            false => Err("the sandbox has too many requests open".into()),
        };
        result.map(|reply| reply.map(|body| entry.counted(Way::In, body))).unwrap_or_else(|error| {
            let outcome = Outcome::of(&*error);
            let reply = self.explain(target, &outcome);
            entry.note(|event| event.outcome = outcome);
            reply
        })
    }

    fn explain(&self, target: &Target, outcome: &Outcome) -> Response<Body> {
        match outcome {
            Outcome::Refused(refusal) if let Some(model) = self.policy.now().model_at(&target.host) => {
                model.refusal(&refusal.message(target))
            }
            Outcome::Refused(refusal) => text_reply(StatusCode::FORBIDDEN, &refusal.message(target)),
            Outcome::Failed(cause) => {
                text_reply(StatusCode::BAD_GATEWAY, &format!("vmrun cannot reach {}: {cause}", target.host))
            }
            Outcome::Reached(_) | Outcome::Held(_) => unreachable!("an error is neither"),
        }
    }

    async fn exchange(
        &self,
        target: &Target,
        tls: bool,
        request: Request<Incoming>,
        entry: &Entry,
    ) -> Result<Response<Body>, BoxError> {
        let (mut head, body) = request.into_parts();
        check_names(&head, target, tls)?;
        let (method, uri) = (head.method.clone(), head.uri.clone());
        let ask = || {
            if let Err(refusal) = self.policy.now().judge(target, tls, method.as_str(), uri.path()) {
                let event = Event::new(target.host.clone(), target.port, Outcome::Held(refusal));
                (self.report)(Event { request: Some(logged(&method, &uri)), ..event });
            }
        };
        self.policy.hold(target, ask).await;
        let policy = self.policy.now();
        let (grant, rule) = policy.judge(target, tls, method.as_str(), uri.path())?;
        entry.note(|event| event.outcome = Outcome::Reached(rule));

        if matches!(grant, Grant::IfPublic) && self.upstream.leads_inward(target).await {
            return Err(Refusal::private(target).into());
        }
        let may_upgrade = matches!(grant, Grant::AsItIs | Grant::IfPublic)
            || matches!(grant, Grant::Loan(loan) if !loan.downloads_only);
        let upgrade = take_upgrade(&mut head);
        if matches!(grant, Grant::Reading) && (upgrade.is_some() || !hyper::body::Body::is_end_stream(&body)) {
            let whole = Rule::for_host(target.host.clone(), target.port);
            return Err(Refusal::new("its rule only reads, and this would send data").unless(whole).into());
        }
        if matches!(grant, Grant::Reading) || policy.denials(target).next().is_some() {
            METHOD_OVERRIDES.iter().for_each(|&name| drop(head.headers.remove(name)));
        }
        let upgrade = upgrade.filter(|_| may_upgrade);
        let over_http2 = head.version == Version::HTTP_2;
        address_to(&mut head, target, tls)?;
        let pull_token = self.pull_tokens.presented(&head).filter(|_| matches!(grant, Grant::Download));
        let mut body = body.map_err(BoxError::from).boxed_unsync();
        if matches!(grant, Grant::Download | Grant::PullToken) || policy.has_credential(target) {
            entry.note(|event| event.dropped_credential = pull_token.is_none() && loan::brings_identity(&head));
            loan::remove_identity(&mut head, &target.host)?;
            body = without_trailers(body);
        }
        let send = |request: Request<Body>| {
            let sending = self.upstream.send(target, request.map(|body| entry.counted(Way::Out, body)), over_http2);
            let entry = entry.clone();
            async move {
                let mut reply = sending.await?;
                entry.note(|event| event.status = Some(reply.status().as_u16()));
                remove_hop_headers(reply.headers_mut());
                // It would send clients to HTTP/3, which a guest cannot reach.
                reply.headers_mut().remove(header::ALT_SVC);
                *reply.version_mut() = Version::default();
                Ok(reply)
            }
        };
        let body = match grant {
            Grant::AsItIs | Grant::IfPublic | Grant::Reading => body,
            Grant::Download | Grant::PullToken => download::restrict(&mut head, target, body)?,
            Grant::Loan(loan) => {
                let body = if loan.downloads_only { download::restrict(&mut head, target, body)? } else { body };
                loan.put_on(&mut head)?;
                body
            }
            Grant::Model(model) => {
                // Boxed, because the compiler cannot otherwise prove it `Send`.
                let exchange: Pin<Box<dyn Future<Output = _> + Send>> =
                    Box::pin(self.desk.exchange(model, head, body, send));
                return exchange.await;
            }
        };
        head.headers.extend(pull_token.map(|token| (header::AUTHORIZATION, token)));
        if let Grant::PullToken = grant {
            head.headers.remove(header::ACCEPT_ENCODING);
        }
        if let Some((protocol, _)) = &upgrade {
            set_upgrade(&mut head.headers, protocol);
        }

        let mut reply = send(Request::from_parts(head, body)).await?;
        if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
            let (protocol, guest) = upgrade.ok_or("the server switched protocols unasked")?;
            set_upgrade(reply.headers_mut(), &protocol);
            self.join(target, grant, [guest, hyper::upgrade::on(&mut reply)], entry.clone());
        }
        match grant {
            Grant::Loan(loan) => loan.forms().try_fold(reply, mask::reply),
            Grant::PullToken => self.pull_tokens.learn(reply).await,
            _ => Ok(reply),
        }
    }

    /// Carries a connection on after an upgrade.
    fn join(&self, target: &Target, grant: Grant<'_>, [guest, server]: [OnUpgrade; 2], entry: Entry) {
        let masks = match grant {
            Grant::Loan(loan) => loan.forms().map(Masker::new).collect(),
            _ => Vec::new(),
        };
        let joined = async move {
            let (guest, server) = (TokioIo::new(guest.await?), TokioIo::new(server.await?));
            relay::both_ways(guest, server, &entry, Checks { masks, server_name: None }).await
        };
        let withdrawn = self.policy.withdrawn(target.clone());
        tokio::spawn(async move {
            tokio::select! { _ = joined => {}, () = withdrawn => {} }
        });
    }
}

fn logged(method: &Method, uri: &Uri) -> (String, String) {
    (format!("{:.16}", method.as_str()), format!("{:.MAX_LOGGED_CHARACTERS$}", uri.path()))
}

/// The protocol that the guest asks to switch to. After a switch to HTTP/2 or TLS, requests would go unjudged.
fn take_upgrade(head: &mut Parts) -> Option<(HeaderValue, OnUpgrade)> {
    let guest = head.extensions.remove::<OnUpgrade>()?;
    let protocol = head.headers.get(header::UPGRADE)?;
    let name = protocol.to_str().ok()?.to_ascii_lowercase();
    (!["h2", "http/", "tls/"].iter().any(|unjudged| name.contains(unjudged))).then(|| (protocol.clone(), guest))
}

/// Some servers take trailers as headers, and so would take an identity there.
fn without_trailers(body: Body) -> Body {
    let emptied = |frame: hyper::body::Frame<_>| match frame.is_trailers() {
        true => hyper::body::Frame::trailers(HeaderMap::new()),
        false => frame,
    };
    body.map_frame(emptied).boxed_unsync()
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

fn set_upgrade(headers: &mut HeaderMap, protocol: &HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol.clone());
}
