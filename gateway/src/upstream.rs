//! The way to real servers: one look-up, the address guard, the dial, TLS, and a pool of connections.

use std::future::Future;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::header::PROXY_AUTHORIZATION;
use hyper::rt::ReadBufCursor;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::live::Live;
use crate::{Body, BoxError, Config, ConnectTo, Host, Refusal, Resolved, Target, mask, proxy};

/// What may wait in memory for a guest that reads slowly, on one connection and on one of its streams.
const READ_AHEAD_BYTES: usize = 128 << 10;
const HTTP2_WINDOWS: (u32, u32) = (8 << 20, 2 << 20);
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
    /// The certificates, in DER, that real servers are checked against. They are known once a name has been looked up.
    fn trust_roots(&self) -> Vec<Vec<u8>>;
}

pub struct Upstream {
    dialer: Arc<Dialer>,
    http1: Client<Connector, Body>,
    /// For guests that speak HTTP/2. It falls back to HTTP/1.1 if the server does.
    http2: Client<Connector, Body>,
    /// For guests that speak HTTP/2 without TLS, as gRPC does. They know that the server can.
    plain_http2: Client<Connector, Body>,
}

impl Upstream {
    pub fn new(policy: Arc<Live>, config: Config, network: Arc<dyn Network>) -> Self {
        let (proxies, tls) = (config.proxies.matcher(), OnceLock::new());
        let dialer = Arc::new(Dialer { policy, connect_to: config.connect_to, proxies, tls, network });
        let client = |protocols, only_http2| {
            Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_max_idle_per_host(MAX_IDLE_PER_HOST)
                .http1_preserve_header_case(true)
                .http1_max_buf_size(READ_AHEAD_BYTES)
                .http2_initial_connection_window_size(HTTP2_WINDOWS.0)
                .http2_initial_stream_window_size(HTTP2_WINDOWS.1)
                .http2_only(only_http2)
                .build(Connector { dialer: dialer.clone(), protocols, only_http2 })
        };
        let (http1, http2) = (client(&["http/1.1"], false), client(&["h2", "http/1.1"], false));
        Self { http1, http2, plain_http2: client(&[], true), dialer }
    }

    pub async fn dial(&self, target: &Target) -> Result<Box<dyn Stream>, BoxError> {
        Ok(timeout(CONNECT_TIME, self.dialer.dial(target, false)).await??.0)
    }

    /// A name that cannot be looked up is not known to be public.
    pub async fn leads_inward(&self, target: &Target) -> bool {
        let is_redirected =
            self.dialer.connect_to.iter().any(|entry| entry.apply(target).is_some_and(|(_, named)| named));
        !is_redirected && self.dialer.network.resolve(&target.host).await.as_ref().map_or(true, Resolved::leads_inward)
    }

    /// Sends one request. Redirects go back to the guest, and are judged when it follows them.
    pub fn send(
        &self,
        target: &Target,
        mut request: Request<Body>,
        http2: bool,
    ) -> Pending<Result<Response<Body>, BoxError>> {
        let is_plain = request.uri().scheme_str() == Some("http");
        let proxy = (is_plain && !http2).then(|| self.dialer.proxy_for(target, true)).flatten();
        let login = proxy.as_ref().and_then(Intercept::basic_auth);
        request.headers_mut().extend(login.map(|login| (PROXY_AUTHORIZATION, login.clone())));
        let client = match (http2, is_plain) {
            (false, _) => &self.http1,
            (true, false) => &self.http2,
            (true, true) => &self.plain_http2,
        };
        let sending = client.request(request);
        Box::pin(async move {
            let reply = sending.await?.map(|body| body.map_err(BoxError::from).boxed_unsync());
            Ok(proxy.as_ref().and_then(proxy::login).iter().fold(reply, mask::as_it_comes))
        })
    }
}

struct Dialer {
    policy: Arc<Live>,
    connect_to: Vec<ConnectTo>,
    proxies: Matcher,
    tls: OnceLock<Result<ClientConfig, rustls::Error>>,
    network: Arc<dyn Network>,
}

impl Dialer {
    /// Only for after a look-up.
    fn tls(&self, protocols: &[&str]) -> Result<TlsConnector, rustls::Error> {
        let shared = self.tls.get_or_init(|| {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(self.network.trust_roots().into_iter().map(Into::into));
            let builder = ClientConfig::builder_with_provider(crate::crypto()).with_safe_default_protocol_versions()?;
            Ok(builder.with_root_certificates(store).with_no_client_auth())
        });
        let mut config = shared.clone()?;
        config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
        Ok(Arc::new(config).into())
    }

    fn proxy_for(&self, target: &Target, plain_http: bool) -> Option<Intercept> {
        let uri = format!("{}://{}:{}", if plain_http { "http" } else { "https" }, target.host, target.port);
        let is_redirected = self.connect_to.iter().any(|entry| entry.apply(target).is_some());
        self.proxies.intercept(&uri.parse().ok()?).filter(|_| !is_redirected)
    }

    /// Also gives whether the stream ends at a proxy, which takes plain HTTP itself.
    async fn dial(&self, target: &Target, plain_http: bool) -> Result<(Box<dyn Stream>, bool), BoxError> {
        let redirected = self.connect_to.iter().find_map(|entry| entry.apply(target));
        let (place, named_by_user) = redirected.unwrap_or_else(|| (target.clone(), false));
        let resolved = self.network.resolve(&place.host).await;
        if resolved.as_ref().is_ok_and(Resolved::leads_inward)
            && !named_by_user
            && !self.policy.now().may_be_private(target)
        {
            return Err(Refusal::private(target).into());
        }
        // Behind a proxy, the host often cannot look up outside names at all. The proxy is then the only judge.
        let Some(proxy) = self.proxy_for(target, plain_http) else {
            return Ok((self.first_to_answer(resolved?, place.port).await?, false));
        };
        let stream = self.dial_proxy(proxy.uri()).await.map_err(|error| format!("the host's proxy fails: {error}"))?;
        Ok((if plain_http { stream } else { proxy::connect(stream, &proxy, target).await? }, plain_http))
    }

    async fn dial_proxy(&self, uri: &Uri) -> Result<Box<dyn Stream>, BoxError> {
        let (proxy, tls) = target_of(uri)?;
        let stream = self.first_to_answer(self.network.resolve(&proxy.host).await?, proxy.port).await?;
        Ok(if tls { Box::new(self.tls(&[])?.connect(proxy.host.bare().try_into()?, stream).await?) } else { stream })
    }

    async fn first_to_answer(&self, resolved: Resolved, port: u16) -> Result<Box<dyn Stream>, BoxError> {
        let mut addresses = resolved.addresses.into_iter();
        let mut attempts = JoinSet::new();
        let mut failure = io::Error::other("the name has no address");
        loop {
            if let Some(address) = addresses.next() {
                attempts.spawn(self.network.dial((address, port).into()));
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

/// Also gives whether it is reached over TLS.
fn target_of(uri: &Uri) -> Result<(Target, bool), BoxError> {
    let tls = uri.scheme_str() == Some("https");
    let host: Host = uri.host().unwrap_or_default().parse()?;
    Ok((Target { host, port: uri.port_u16().unwrap_or(if tls { 443 } else { 80 }) }, tls))
}

#[derive(Clone)]
struct Connector {
    dialer: Arc<Dialer>,
    protocols: &'static [&'static str],
    only_http2: bool,
}

impl Connector {
    /// `uri` was built from a checked target, so this reads back the same one.
    async fn connect(self, uri: Uri) -> Result<ServerStream, BoxError> {
        let (target, tls) = target_of(&uri)?;
        let (stream, is_proxy) = self.dialer.dial(&target, !tls && !self.only_http2).await?;
        if !tls {
            return Ok(ServerStream { stream: TokioIo::new(stream), http2: false, is_proxy });
        }
        let stream = self.dialer.tls(self.protocols)?.connect(target.host.bare().try_into()?, stream).await?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok(ServerStream { stream: TokioIo::new(Box::new(stream)), http2, is_proxy })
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
    is_proxy: bool,
}

impl Connection for ServerStream {
    fn connected(&self) -> Connected {
        if self.http2 { Connected::new().negotiated_h2() } else { Connected::new().proxy(self.is_proxy) }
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
