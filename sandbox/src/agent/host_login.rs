//! The access token of the agent's own sign-in on the host. It is read, and never refreshed: a refresh token works
//! once, so using it would sign the user out.

use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use serde_json::Value;
use vmrun_gateway::Secret;
use vmrun_gateway::model::Credential;

use super::read_if_present;
use crate::{advise, since_epoch};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct HostLogin {
    pub file: String,
    /// JSON pointers into that file.
    token: String,
    account: String,
    account_header: String,
    /// The host's command that signs in.
    renew: String,
}

pub struct Borrowed {
    pub credential: Credential,
    pub account: String,
    pub hours_left: Option<u64>,
}

impl HostLogin {
    pub fn read(&self, path: &Path) -> Result<Borrowed> {
        let unusable =
            |why: &str| advise(format!("{} {why}", path.display()), format!("run `{}` on this machine", self.renew));
        let text = read_if_present(path)?.ok_or_else(|| unusable("does not exist"))?;
        let login: Value = serde_json::from_str(&text).unwrap_or_default();
        let field = |pointer: &str| login.pointer(pointer)?.as_str();
        let found = || Some((field(&self.token)?, Secret::new(field(&self.token)?)?, field(&self.account)?));
        let (token, secret, account) = found().ok_or_else(|| unusable("holds no subscription's sign-in"))?;
        let seconds_left = expiry(token).map(|time| time.saturating_sub(since_epoch().as_secs()));
        if seconds_left == Some(0) {
            return Err(unusable("holds a token that has expired, and vmrun refreshes none"));
        }
        let credential = Credential {
            header: "authorization".into(),
            prefix: "Bearer ".into(),
            secret,
            account: vec![(self.account_header.clone(), account.into())],
        };
        Ok(Borrowed { credential, account: account.into(), hours_left: seconds_left.map(|seconds| seconds / 3600) })
    }
}

fn expiry(jwt: &str) -> Option<u64> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(jwt.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64()
}
