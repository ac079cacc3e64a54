//! One stream from the guest: its destination, and then a tunnel or HTTP, with or without TLS.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use vmrun_protocol::{Destination, frame};

use crate::event::Entry;
use crate::policy::Handling;
use crate::relay::{self, Checks, TLS_HANDSHAKE};
use crate::upstream::Stream;
use crate::{BoxError, Gateway, Outcome, Refusal, Rule, Target};

const MAX_DESTINATION_BYTES: usize = 300;
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);
/// How long a client on an unusual port has to begin a request. Many protocols wait for the server to speak.
const SPEAK_TIME: Duration = Duration::from_secs(10);
/// The same, where it will be refused whatever it says.
const REFUSAL_TIME: Duration = Duration::from_millis(500);
const MAX_HEADER_BYTES: u32 = 128 << 10;
const MAX_REQUESTS_AT_ONCE: u32 = 128;

impl Gateway {
    /// Serves the stream to its end. Whatever goes wrong, the guest sees it close.
    pub async fn serve(self: Arc<Self>, stream: impl Stream) {
        let Ok(_permit) = self.streams.try_acquire() else { return };
        let mut stream = BufReader::with_capacity(512, stream);
        let Ok(Ok(target)) = timeout(HANDSHAKE_TIME, read_target(&mut stream)).await else { return };
        let withdrawn = self.policy.withdrawn(target.clone());
        tokio::select! { _ = self.route(stream, target) => {}, () = withdrawn => {} }
    }

    async fn route(self: &Arc<Self>, mut stream: BufReader<impl Stream>, target: Target) -> Result<(), BoxError> {
        let patience = match self.policy.now().handling(&target) {
            Handling::Tunnel(rule) => return self.tunnel(stream, &target, rule).await,
            _ if matches!(target.port, 80 | 443) => HANDSHAKE_TIME,
            Handling::Inspect => SPEAK_TIME,
            Handling::Refuse => REFUSAL_TIME,
        };
        if let Ok(first) = timeout(patience, stream.fill_buf()).await
            && first?.is_empty()
        {
            return Ok(());
        }
        match stream.buffer() {
            [TLS_HANDSHAKE, ..] => self.serve_tls(stream, target).await,
            first @ [b'A'..=b'Z', ..] if !first.starts_with(b"SSH-") => self.serve_http(stream, target, false).await,
            // Browsers open connections that they never use.
            [] if matches!(target.port, 80 | 443) => Ok(()),
            _ => self.refuse(&target, self.policy.now().refuse_raw(&target)),
        }
    }

    fn refuse(&self, target: &Target, refusal: Refusal) -> Result<(), BoxError> {
        self.report(target, Outcome::Refused(refusal));
        Ok(())
    }

    async fn tunnel(&self, stream: impl Stream, target: &Target, rule: String) -> Result<(), BoxError> {
        let entry = Entry::open(target, &self.report, None);
        let fail = |error: &BoxError| entry.note(|event| event.outcome = Outcome::of(&**error));
        let server = self.upstream.dial(target).await.inspect_err(fail)?;
        entry.note(|event| event.outcome = Outcome::Reached(rule));
        // An address, and the host's own loopback, are allowed under whatever name.
        let is_site = target.host.address().is_none() && target.host.bare() != "localhost";
        let checks = Checks { server_name: is_site.then(|| target.host.clone()), masks: Vec::new() };
        match relay::both_ways(stream, server, &entry, checks).await {
            Err(error) if error.is::<Refusal>() => fail(&error),
            _ => {}
        }
        Ok(())
    }

    async fn serve_tls(self: &Arc<Self>, stream: impl Stream, target: Target) -> Result<(), BoxError> {
        let hello = timeout(HANDSHAKE_TIME, LazyConfigAcceptor::new(Default::default(), stream)).await??;
        if let Err(refusal) = relay::check_name(hello.client_hello().server_name(), &target.host) {
            return self.refuse(&target, refusal);
        }
        let config =
            self.authority.server_config(&target.host, hello.client_hello().named_groups().unwrap_or_default())?;
        let error = match timeout(HANDSHAKE_TIME, hello.into_stream(config)).await? {
            Ok(stream) => return self.serve_http(stream, target, true).await,
            Err(error) => error,
        };
        let policy = self.policy.now();
        let distrust = Refusal::new(format!("the program may not trust the sandbox's certificate authority ({error})"));
        let outcome = match policy.handling(&target) {
            Handling::Refuse if !policy.is_unknown(&target) => Outcome::Refused(policy.refuse_raw(&target)),
            Handling::Refuse => {
                let rule = Rule::for_host(target.host.clone(), target.port).narrowed(&["GET", "HEAD"], None);
                Outcome::Refused(Refusal::new("this host is not allowed").unless(rule))
            }
            _ if policy.has_credential(&target) => Outcome::Failed(distrust),
            _ => Outcome::Failed(distrust.unless_tunnelled(&target)),
        };
        self.report(&target, outcome);
        Ok(())
    }

    async fn serve_http(self: &Arc<Self>, stream: impl Stream, target: Target, tls: bool) -> Result<(), BoxError> {
        let target = Arc::new(target);
        let has_asked = AtomicBool::new(false);
        let service = service_fn(|request| {
            has_asked.store(true, Ordering::Relaxed);
            let (gateway, target) = (self.clone(), target.clone());
            async move { Ok::<_, !>(gateway.answer(&target, tls, request).await) }
        });
        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http1().max_buf_size(MAX_HEADER_BYTES as usize).preserve_header_case(true).auto_date_header(false);
        server.http2().max_header_list_size(MAX_HEADER_BYTES).max_concurrent_streams(MAX_REQUESTS_AT_ONCE);
        match server.serve_connection_with_upgrades(TokioIo::new(stream), service).await {
            // Other protocols begin with a capital letter too.
            Err(_) if !tls && !has_asked.load(Ordering::Relaxed) => {
                self.refuse(&target, self.policy.now().refuse_raw(&target))
            }
            served => served,
        }
    }
}

async fn read_target(stream: &mut impl Stream) -> Result<Target, BoxError> {
    let mut header = [0; frame::HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let mut body = vec![0; frame::body_length(header, MAX_DESTINATION_BYTES)?];
    stream.read_exact(&mut body).await?;
    let Destination { host, port } = frame::decode(&body)?;
    Ok(Target { host: host.parse()?, port })
}
