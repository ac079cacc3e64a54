//! One stream from the guest: its destination, and then a tunnel or HTTP, with or without TLS.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use vmrun_protocol::{Destination, frame};

use crate::policy::Handling;
use crate::upstream::Stream;
use crate::{BoxError, Gateway, Outcome, Refusal, Rule, Target};

const MAX_DESTINATION_BYTES: usize = 300;
const HANDSHAKE_TIME: Duration = Duration::from_secs(60);
/// How long a refused client on an unusual port has to begin a request. Many protocols wait for the server to speak.
const REFUSAL_TIME: Duration = Duration::from_millis(500);
const MAX_HEADER_BYTES: u32 = 128 << 10;
const MAX_REQUESTS_AT_ONCE: u32 = 128;
pub const COPY_BYTES: usize = 64 << 10;
const TLS_HANDSHAKE: u8 = 0x16;

impl Gateway {
    /// Serves the stream to its end. Whatever goes wrong, the guest sees it close.
    pub async fn serve(self: Arc<Self>, stream: impl Stream) {
        if let Ok(_permit) = self.streams.try_acquire() {
            let _ = self.route(BufReader::with_capacity(512, stream)).await;
        }
    }

    async fn route(self: &Arc<Self>, mut stream: BufReader<impl Stream>) -> Result<(), BoxError> {
        let target = timeout(HANDSHAKE_TIME, read_target(&mut stream)).await??;
        let handling = self.policy.handling(&target);
        if handling == Handling::Tunnel {
            return self.tunnel(stream, &target).await;
        }
        let expects_http = handling == Handling::Inspect || matches!(target.port, 80 | 443);
        let first = timeout(if expects_http { HANDSHAKE_TIME } else { REFUSAL_TIME }, stream.fill_buf()).await;
        if let Ok(first) = first
            && first?.is_empty()
        {
            return Ok(());
        }
        match stream.buffer() {
            [TLS_HANDSHAKE, ..] => self.serve_tls(stream, target).await,
            first @ [b'A'..=b'Z', ..] if !first.starts_with(b"SSH-") => self.serve_http(stream, target, false).await,
            _ => self.refuse(&target, Refusal::new("it does not speak HTTP, which only `--net open` lets through")),
        }
    }

    fn refuse(&self, target: &Target, refusal: Refusal) -> Result<(), BoxError> {
        self.report(target, Outcome::Refused(refusal));
        Ok(())
    }

    async fn tunnel(&self, mut stream: impl Stream, target: &Target) -> Result<(), BoxError> {
        let dialled = self.upstream.dial(target).await;
        self.report(target, dialled.as_ref().map_or_else(|error| Outcome::of(&**error), |_| Outcome::Reached));
        tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut dialled?, COPY_BYTES, COPY_BYTES).await?;
        Ok(())
    }

    async fn serve_tls(self: &Arc<Self>, stream: impl Stream, target: Target) -> Result<(), BoxError> {
        let hello = timeout(HANDSHAKE_TIME, LazyConfigAcceptor::new(Default::default(), stream)).await??;
        // Clients send no name when they dial an address.
        let names_agree = match hello.client_hello().server_name() {
            Some(name) => name.parse().as_ref() == Ok(&target.host),
            None => target.host.address().is_some(),
        };
        if !names_agree {
            return self
                .refuse(&target, Refusal::new("the TLS handshake names another host than the one that was dialled"));
        }
        match timeout(HANDSHAKE_TIME, hello.into_stream(self.authority.server_config(&target.host)?)).await? {
            Ok(stream) => self.serve_http(stream, target, true).await,
            Err(_) if self.policy.handling(&target) == Handling::Refuse => {
                let rule = Rule::for_host(target.host.clone(), target.port);
                self.refuse(&target, Refusal::new("this host is not allowed").unless(rule))
            }
            Err(error) => {
                let reason = format!("the program may not trust the sandbox's certificate authority ({error})");
                self.report(&target, Outcome::Failed(reason));
                Ok(())
            }
        }
    }

    async fn serve_http(self: &Arc<Self>, stream: impl Stream, target: Target, tls: bool) -> Result<(), BoxError> {
        let target = Arc::new(target);
        let service = service_fn(|request| {
            let (gateway, target) = (self.clone(), target.clone());
            async move { Ok::<_, Infallible>(gateway.answer(&target, tls, request).await) }
        });
        let mut server = auto::Builder::new(TokioExecutor::new());
        server.http1().max_buf_size(MAX_HEADER_BYTES as usize).preserve_header_case(true).auto_date_header(false);
        server.http2().max_header_list_size(MAX_HEADER_BYTES).max_concurrent_streams(MAX_REQUESTS_AT_ONCE);
        server.serve_connection_with_upgrades(TokioIo::new(stream), service).await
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

impl Outcome {
    /// What a failure to reach a server amounts to: the address guard's refusal, or else its deepest cause.
    pub(crate) fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        match (error.downcast_ref::<Refusal>(), error.source()) {
            (Some(refusal), _) => Self::Refused(refusal.clone()),
            (None, Some(source)) => Self::of(source),
            (None, None) => Self::Failed(error.to_string()),
        }
    }
}
