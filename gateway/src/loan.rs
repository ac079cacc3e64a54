//! A credential that is lent for something other than the model. The guest's own come off, and this one goes on.

use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};

use crate::request::METHOD_OVERRIDES;
use crate::{BoxError, Host, Rule, Secret};

/// Where services take a caller's identity.
pub(crate) const IDENTITY_HEADERS: [&str; 10] = [
    "api-key",
    "authorization",
    "cookie",
    "deploy-token",
    "job-token",
    "private-token",
    "x-api-key",
    "x-auth-token",
    "x-goog-api-key",
    "x-jfrog-art-api",
];
const IDENTITY_PARAMETERS: [&str; 6] =
    ["access_token", "api_key", "apikey", "bearer_token", "job_token", "private_token"];
/// Forgejo takes `token` too. Elsewhere, signed links need that name.
const FORGEJO_HOST: &str = "codeberg.org";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Loan {
    /// What the user knows it by, such as a variable's name.
    pub name: String,
    /// The only requests that get it.
    pub routes: Vec<Rule>,
    /// Paths among those that do not.
    pub except: Vec<Rule>,
    pub header: String,
    /// What precedes the secret in the header, such as `Bearer `.
    pub prefix: String,
    pub secret: Secret,
    /// Another form in which a server could echo it: the password inside a basic login.
    pub decoded: Option<Secret>,
    /// It is for package reads, so its requests are held to what a download is.
    pub downloads_only: bool,
    /// The user's own configuration sends it over plain HTTP.
    pub without_tls: bool,
}

impl Loan {
    pub(crate) fn put_on(&self, head: &mut Parts) -> Result<(), BoxError> {
        // A reply that is compressed, or cut into ranges, could carry an echo past the mask.
        head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        for name in ["sec-websocket-extensions", "grpc-accept-encoding", "range"].into_iter().chain(METHOD_OVERRIDES) {
            head.headers.remove(name);
        }
        let mut credential = HeaderValue::try_from(format!("{}{}", self.prefix, self.secret.expose()))?;
        credential.set_sensitive(true);
        head.headers.insert(HeaderName::try_from(&self.header)?, credential);
        Ok(())
    }

    pub(crate) fn forms(&self) -> impl Iterator<Item = &Secret> {
        std::iter::once(&self.secret).chain(&self.decoded)
    }
}

/// Whether a request brings a credential of the guest's own, other than a placeholder of vmrun's.
pub(crate) fn brings_identity(head: &Parts) -> bool {
    let mut values = IDENTITY_HEADERS.iter().flat_map(|&name| head.headers.get_all(name));
    values.any(|value| !value.as_bytes().ends_with(b"outside-vmrun"))
}

/// Removes by name, whatever the value.
pub(crate) fn remove_identity(head: &mut Parts, host: &Host) -> Result<(), BoxError> {
    for name in IDENTITY_HEADERS {
        head.headers.remove(name);
    }
    // HTTP/1 sends only the trailers that this header announces.
    head.headers.remove(header::TRAILER);
    let Some(query) = head.uri.query() else { return Ok(()) };
    let is_identity = |pair: &str| {
        let name = percent_encoding::percent_decode_str(pair.split('=').next().unwrap_or_default());
        let name = name.decode_utf8_lossy().to_lowercase();
        IDENTITY_PARAMETERS.contains(&&*name) || name == "token" && host.bare() == FORGEJO_HOST
    };
    let kept: Vec<_> = query.split('&').filter(|pair| !pair.split(';').any(is_identity)).collect();
    let mut parts = head.uri.clone().into_parts();
    let mark = if kept.is_empty() { "" } else { "?" };
    parts.path_and_query = Some(format!("{}{mark}{}", head.uri.path(), kept.join("&")).parse()?);
    head.uri = parts.try_into()?;
    Ok(())
}
