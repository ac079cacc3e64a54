//! A company's proxy, as the host's environment names it.

use http_body_util::Empty;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, StatusCode, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};

use crate::upstream::Stream;
use crate::{BoxError, Secret, Target};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Proxies {
    /// A proxy's URL may hold a password.
    http: Option<Secret>,
    https: Option<Secret>,
    exempt: String,
}

impl Proxies {
    pub const VARIABLES: [&str; 8] =
        ["http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"];

    /// Fails with the name of a variable whose proxy cannot be used. Going around a proxy is not ours to decide.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let named = |name: &str| {
            [name.to_owned(), name.to_uppercase()]
                .into_iter()
                .find_map(|name| Some((variable(&name).filter(|value| !value.trim().is_empty())?, name)))
        };
        let proxy = |name: &str| {
            let Some((url, name)) = named(name).or_else(|| named("all_proxy")) else { return Ok(None) };
            let found =
                Matcher::builder().all(url.trim()).build_lossy().intercept(&Uri::from_static("http://any.test"));
            let is_http = found.is_some_and(|proxy| matches!(proxy.uri().scheme_str(), Some("http" | "https")));
            Secret::new(&url).filter(|_| is_http).map(Some).ok_or(name)
        };
        let exempt = named("no_proxy").map(|(list, _)| list).unwrap_or_default();
        Ok(Self { http: proxy("http_proxy")?, https: proxy("https_proxy")?, exempt })
    }

    pub(crate) fn matcher(&self) -> Matcher {
        let [http, https] = [&self.http, &self.https].map(|url| url.as_ref().map_or("", Secret::expose));
        // A proxy's own loopback is not the host's.
        let exempt = format!("localhost,127.0.0.0/8,::1,{}", self.exempt);
        Matcher::builder().http(http).https(https).no(exempt).build_lossy()
    }
}

/// What a proxy's error page could echo.
pub(crate) fn login(proxy: &Intercept) -> Option<Secret> {
    Secret::new(proxy.basic_auth()?.to_str().ok()?.strip_prefix("Basic ")?)
}

/// Asks the proxy at the other end of `stream` for a tunnel to the target.
pub(crate) async fn connect(
    stream: Box<dyn Stream>,
    proxy: &Intercept,
    target: &Target,
) -> Result<Box<dyn Stream>, BoxError> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let place = format!("{}:{}", target.host, target.port);
    let mut request = Request::connect(&place).header(HOST, &place).body(Empty::<bytes::Bytes>::new())?;
    request.headers_mut().extend(proxy.basic_auth().map(|login| (PROXY_AUTHORIZATION, login.clone())));
    let reply = sender.send_request(request).await?;
    match reply.status() {
        status if status.is_success() => Ok(Box::new(TokioIo::new(hyper::upgrade::on(reply).await?))),
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
            Err("the host's proxy does not accept the login in HTTPS_PROXY".into())
        }
        status => Err(format!("the host's proxy answered {status}").into()),
    }
}
