//! The way to real servers: one look-up, the address guard, the dial, TLS, and a pool of connections.

use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::rt::ReadBufCursor;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::policy::Policy;
use crate::{Body, BoxError, ConnectTo, Error, Host, Refusal, Resolved, Rule, Target};

const CONNECT_TIME: Duration = Duration::from_secs(60);
/// How long one address has to itself before the next is tried beside it (RFC 8305).
const HEAD_START: Duration = Duration::from_millis(250);
const MAX_IDLE_PER_HOST: usize = 32;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

pub type Pending<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The outside world. Tests put a recorder here.
pub trait Network: Send + Sync {
    fn resolve(&self, host: &Host) -> Pending<io::Result<Resolved>>;
    fn dial(&self, address: SocketAddr) -> Pending<io::Result<Box<dyn Stream>>>;
}

pub struct Upstream {
    dialer: Arc<Dialer>,
    http1: Client<Connector, Body>,
    /// For guests that speak HTTP/2. It falls back to HTTP/1.1 if the server does.
    http2: Client<Connector, Body>,
}

impl Upstream {
    pub fn new(
        policy: Arc<Policy>,
        connect_to: Vec<ConnectTo>,
        roots: Vec<Vec<u8>>,
        network: Arc<dyn Network>,
    ) -> Result<Self, Error> {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.into_iter().map(Into::into));
        let tls = ClientConfig::builder_with_provider(crate::crypto())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth();
        let dialer = Arc::new(Dialer { policy, connect_to, network });
        let client = |protocols: &[&str]| {
            let mut tls = tls.clone();
            tls.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_max_idle_per_host(MAX_IDLE_PER_HOST)
                .http1_preserve_header_case(true)
                .build(Connector { dialer: dialer.clone(), tls: Arc::new(tls).into() })
        };
        Ok(Self { http1: client(&["http/1.1"]), http2: client(&["h2", "http/1.1"]), dialer })
    }

    pub async fn dial(&self, target: &Target) -> Result<Box<dyn Stream>, BoxError> {
        timeout(CONNECT_TIME, self.dialer.dial(target)).await?
    }

    /// Sends one request. Redirects go back to the guest, and are judged when it follows them.
    pub async fn send(&self, request: Request<Body>, prefer_http2: bool) -> Result<Response<Incoming>, BoxError> {
        Ok(if prefer_http2 { &self.http2 } else { &self.http1 }.request(request).await?)
    }
}

struct Dialer {
    policy: Arc<Policy>,
    connect_to: Vec<ConnectTo>,
    network: Arc<dyn Network>,
}

impl Dialer {
    async fn dial(&self, target: &Target) -> Result<Box<dyn Stream>, BoxError> {
        let redirected = self.connect_to.iter().find_map(|entry| entry.apply(target));
        let (place, named_by_user) = redirected.unwrap_or_else(|| (target.clone(), false));
        let resolved = self.network.resolve(&place.host).await?;
        if resolved.leads_inward() && !named_by_user && !self.policy.may_be_private(target) {
            let rule = Rule::for_host(target.host.clone(), target.port);
            return Err(Refusal::new("it is a private address, or one of the host's own").unless(rule).into());
        }
        let mut addresses = resolved.addresses.into_iter();
        let mut attempts = JoinSet::new();
        let mut failure = io::Error::other("the name has no address");
        loop {
            if let Some(address) = addresses.next() {
                attempts.spawn(self.network.dial((address, place.port).into()));
            }
            match timeout(HEAD_START, attempts.join_next()).await {
                Ok(Some(attempt)) => match attempt? {
                    Ok(stream) => return Ok(stream),
                    Err(error) => failure = error,
                },
                Ok(None) => return Err(failure.into()),
                Err(_) => {}
            }
        }
    }
}

#[derive(Clone)]
struct Connector {
    dialer: Arc<Dialer>,
    tls: TlsConnector,
}

impl Connector {
    /// `uri` was built from a checked target, so this reads back the same one.
    async fn connect(self, uri: Uri) -> Result<ServerStream, BoxError> {
        let tls = uri.scheme_str() == Some("https");
        let host: Host = uri.host().unwrap_or_default().parse()?;
        let target = Target { host, port: uri.port_u16().unwrap_or(if tls { 443 } else { 80 }) };
        let stream = self.dialer.dial(&target).await?;
        if !tls {
            return Ok(ServerStream { stream: TokioIo::new(stream), http2: false });
        }
        let stream = self.tls.connect(target.host.bare().try_into()?, stream).await?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(ServerStream { stream: TokioIo::new(Box::new(stream)), http2 })
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = ServerStream;
    type Error = BoxError;
    type Future = Pending<Result<ServerStream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let connecting = timeout(CONNECT_TIME, self.clone().connect(uri));
        Box::pin(async { connecting.await? })
    }
}

/// A stream, and the protocol that its server chose.
struct ServerStream {
    stream: TokioIo<Box<dyn Stream>>,
    http2: bool,
}

impl Connection for ServerStream {
    fn connected(&self) -> Connected {
        if self.http2 { Connected::new().negotiated_h2() } else { Connected::new() }
    }
}

impl hyper::rt::Read for ServerStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl hyper::rt::Write for ServerStream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
