//! A sandbox's only way out.
//!
//! The gateway takes byte streams that each begin with a destination. [`policy`] decides, in pure functions, and
//! the rest acts: `connection` tunnels or opens TLS, `request` judges and rewrites each HTTP request, and `upstream`
//! dials. It holds the secrets, and never opens a file or resolves a name itself.

mod address;
mod authority;
mod connection;
mod host;
mod mask;
mod model;
pub mod policy;
pub mod process;
mod refusal;
mod request;
mod rule;
mod secret;
#[cfg(test)]
mod tests;
mod upstream;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub use crate::address::Resolved;
pub use crate::host::Host;
pub use crate::refusal::Refusal;
pub use crate::rule::{ConnectTo, Rule};
pub use crate::secret::Secret;

/// Streams beyond this many are closed at once.
const MAX_STREAMS: usize = 1024;
/// Requests on all streams together. With HTTP/2, each stream carries many.
const MAX_REQUESTS: usize = 1024;
/// Model requests are read whole to be checked. This many may be in memory at a time.
const MAX_HELD_BODIES: usize = 8;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Config {
    pub policy: policy::Policy,
    pub connect_to: Vec<ConnectTo>,
    /// The certificates, in DER, that real servers are checked against.
    pub trust_roots: Vec<Vec<u8>>,
}

/// What became of one request or tunnel. It holds no header, query or body.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub host: Host,
    pub port: u16,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Reached,
    Refused(Refusal),
    /// It was allowed, but the server could not be reached or trusted.
    Failed(String),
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
    policy: Arc<policy::Policy>,
    authority: authority::Authority,
    upstream: upstream::Upstream,
    streams: Semaphore,
    requests: Arc<Semaphore>,
    held_bodies: Arc<Semaphore>,
    report: Box<dyn Fn(Event) + Send + Sync>,
}

impl Gateway {
    fn new(
        config: Config,
        network: Arc<dyn upstream::Network>,
        report: impl Fn(Event) + Send + Sync + 'static,
    ) -> Result<Arc<Self>, Error> {
        let policy = Arc::new(config.policy);
        Ok(Arc::new(Self {
            upstream: upstream::Upstream::new(policy.clone(), config.connect_to, config.trust_roots, network)?,
            policy,
            authority: authority::Authority::new()?,
            streams: Semaphore::new(MAX_STREAMS),
            requests: Arc::new(Semaphore::new(MAX_REQUESTS)),
            held_bodies: Arc::new(Semaphore::new(MAX_HELD_BODIES)),
            report: Box::new(report),
        }))
    }

    fn report(&self, target: &Target, outcome: Outcome) {
        (self.report)(Event { host: target.host.clone(), port: target.port, outcome });
    }
}

/// Where a connection leads. Policy, credentials and dialling all take this one value.
#[derive(Debug, Clone, PartialEq, Eq)]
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

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is a far larger C build")]
fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
