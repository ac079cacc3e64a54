//! A base URL from the user's environment, which moves a provider's routes to another server.

use anyhow::{Result, anyhow};
use serde::Deserialize;
use url::{Host, Url};
use vmrun_gateway::{ConnectTo, Rule};

use super::LookUp;
use crate::advise;

/// The guest's loopback is its own, so it reaches the host's under this name.
const LOOPBACK_NAME: &str = "model.vmrun.internal";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BaseUrl {
    pub variable: String,
    pub default: Url,
}

pub struct Endpoint {
    /// As the guest must write it.
    pub url: Url,
    /// As the user wrote it.
    pub shown: String,
    pub connect_to: Option<ConnectTo>,
    replaces: String,
}

impl BaseUrl {
    /// Gives nothing unless the user has named another server.
    pub fn endpoint(&self, look_up: LookUp<'_>) -> Result<Option<Endpoint>> {
        let Some(text) = look_up(&self.variable).filter(|text| !text.trim().is_empty()) else { return Ok(None) };
        let variable = &self.variable;
        // The value is not repeated, since a wrong one may hold a password.
        let wrong = |how: &str| advise(format!("{variable} {how}"), format!("correct {variable}, or unset it"));
        let parsed = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = parsed.ok_or_else(|| wrong("is not a URL that begins with http:// or https://"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().or(url.fragment()).is_some() {
            return Err(wrong("has a user, a password or a query, which would go into the sandbox"));
        }
        if url.as_str().contains('*') {
            return Err(wrong("has a `*`"));
        }
        if without_slash(&url) == without_slash(&self.default) {
            return Ok(None);
        }
        let (shown, mut connect_to) = (without_slash(&url).to_owned(), None);
        if is_loopback(&url) {
            if url.scheme() == "https" {
                return Err(wrong("is on this machine's loopback, which a sandbox reaches only with http://"));
            }
            let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
            connect_to =
                Some(format!("{LOOPBACK_NAME}:{port}:{host}:{port}").parse().map_err(|why: String| wrong(&why))?);
            url.set_host(Some(LOOPBACK_NAME))?;
        }
        Ok(Some(Endpoint { url, shown, connect_to, replaces: place(&self.default) }))
    }
}

impl Endpoint {
    /// The same route at this server, if it lies under the default base URL.
    pub fn route(&self, route: &Rule) -> Option<Result<Rule>> {
        let text = route.to_string();
        let (methods, path) = text.split_once(&self.replaces)?;
        let moved = format!("{methods}{}{path}", place(&self.url));
        Some(moved.parse().map_err(|why| anyhow!("cannot use the base URL {}: {why}", self.shown)))
    }
}

pub fn without_slash(url: &Url) -> &str {
    url.as_str().trim_end_matches('/')
}

/// The URL as a rule writes it.
fn place(url: &Url) -> String {
    let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    format!("{host}:{port}{}", url.path().trim_end_matches('/'))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        None => false,
    }
}
