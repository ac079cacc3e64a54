//! A sandbox's only way out.
//!
//! The gateway takes byte streams that each begin with a destination. [`policy`] decides, in pure functions, and
//! the rest acts: `connection` tunnels or opens TLS, `request` judges and rewrites each HTTP request, and `upstream`
//! dials. It holds the secrets, and never opens a file or resolves a name itself.

mod address;
mod authority;
mod connection;
mod download;
mod event;
mod host;
mod live;
mod loan;
mod mask;
pub mod model;
mod path;
pub mod policy;
mod preset;
pub mod process;
mod proxy;
mod refusal;
mod relay;
mod request;
mod rule;
mod secret;
#[cfg(test)]
mod tests;
pub mod text;
mod upstream;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub use crate::address::Resolved;
pub use crate::event::{Event, Outcome};
pub use crate::host::Host;
pub use crate::loan::Loan;
pub use crate::proxy::Proxies;
pub use crate::refusal::{Refusal, Remedy};
pub use crate::rule::{ConnectTo, Rule, Tunnel};
pub use crate::secret::Secret;

/// Streams beyond this many are closed at once.
const MAX_STREAMS: usize = 1024;
/// Requests on all streams together. With HTTP/2, each stream carries many.
const MAX_REQUESTS: usize = 1024;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Config {
    pub policy: policy::Policy,
    pub connect_to: Vec<ConnectTo>,
    pub proxies: Proxies,
    /// In dollars.
    pub budget: Option<f64>,
    pub prices: model::Prices,
    /// The tools that may run at the model's provider, besides web search.
    pub provider_tools: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error("cannot talk to the supervisor")]
    Channel(#[from] std::io::Error),
}

struct Gateway {
    policy: Arc<live::Live>,
    authority: authority::Authority,
    upstream: upstream::Upstream,
    pull_tokens: download::PullTokens,
    streams: Semaphore,
    requests: Arc<Semaphore>,
    desk: model::Desk,
    report: event::Report,
}

impl Gateway {
    fn new(
        mut config: Config,
        network: Arc<dyn upstream::Network>,
        report: impl Fn(Event) + Send + Sync + 'static,
        notify: impl Fn(model::Notice) + Send + Sync + 'static,
    ) -> Result<Arc<Self>, Error> {
        let tools = model::Tools { web_search: config.policy.web_search(), named: config.provider_tools.clone() };
        let policy = Arc::new(live::Live::new(std::mem::take(&mut config.policy)));
        Ok(Arc::new(Self {
            desk: model::Desk::new(config.budget, config.prices.clone(), tools, notify),
            upstream: upstream::Upstream::new(policy.clone(), config, network),
            policy,
            authority: authority::Authority::new()?,
            pull_tokens: download::PullTokens::default(),
            streams: Semaphore::new(MAX_STREAMS),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            report: Arc::new(report),
        }))
    }

    fn report(&self, target: &Target, outcome: Outcome) {
        (self.report)(Event::new(target.host.clone(), target.port, outcome));
    }
}

/// Where a connection leads. Policy, credentials and dialling all take this one value.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Target {
    host: Host,
    port: u16,
}

type BoxError = Box<dyn std::error::Error + Send + Sync>;
type Body = http_body_util::combinators::UnsyncBoxBody<bytes::Bytes, BoxError>;

fn whole_body(bytes: impl Into<bytes::Bytes>) -> Body {
    use http_body_util::BodyExt;
    http_body_util::Full::new(bytes.into()).map_err(BoxError::from).boxed_unsync()
}

/// Fails with `LengthLimitError` past `limit`. It is boxed because the compiler cannot otherwise prove it `Send`.
fn read_whole(
    body: Body,
    limit: usize,
) -> upstream::Pending<Result<http_body_util::Collected<bytes::Bytes>, BoxError>> {
    Box::pin(http_body_util::BodyExt::collect(http_body_util::Limited::new(body, limit)))
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is a far larger C build")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
