//! The user's Docker logins. They are used by this process, and reach no machine.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use super::reference::DOCKER_HUB;
use crate::{About, Error};

/// The name under which a helper gives a token that is to be exchanged.
const TOKEN_NAME: &str = "<token>";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Login {
    pub(super) username: String,
    pub(super) secret: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Stored>,
    cred_helpers: BTreeMap<String, String>,
    creds_store: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    identitytoken: Option<String>,
}

impl Login {
    pub(super) fn is_refresh_token(&self) -> bool {
        self.username == TOKEN_NAME
    }
}

/// `folder` is Docker's: `~/.docker`, unless `DOCKER_CONFIG` moves it.
pub fn users_login(folder: &Path, registry: &str) -> Result<Option<Login>, Error> {
    let path = folder.join("config.json");
    let config: DockerConfig = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => serde_json::from_str(text.at(&path)?.trim_start_matches('\u{feff}')).at(&path)?,
    };
    let server = if registry == DOCKER_HUB { "https://index.docker.io/v1/" } else { registry };
    let host = |key: &str| key.rsplit("://").next().and_then(|rest| rest.split('/').next()).map(str::to_owned);
    if let Some(helper) =
        config.cred_helpers.get(server).or(config.creds_store.as_ref()).filter(|name| !name.is_empty())
    {
        // A helper that is locked or missing must not stand in the way of a public image.
        return Ok(ask(helper, server).ok().filter(|login| !login.secret.is_empty()));
    }
    let Some((_, stored)) = config.auths.into_iter().find(|(key, _)| host(key) == host(server)) else {
        return Ok(None);
    };
    let pair = String::from_utf8(BASE64_STANDARD.decode(stored.auth).at(&path)?).at(&path)?;
    let token = stored.identitytoken.as_deref().map(|token| (TOKEN_NAME, token));
    Ok(token.or(pair.split_once(':')).map(|(name, secret)| Login { username: name.into(), secret: secret.into() }))
}

fn ask(helper: &str, server: &str) -> io::Result<Login> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    // With `.` in the path, a project could supply the program.
    let path = env::var_os("PATH").unwrap_or_default();
    let path =
        env::join_paths(env::split_paths(&path).filter(|folder| folder.is_absolute())).map_err(io::Error::other)?;
    command.arg("get").current_dir("/").env("PATH", path).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::null()).spawn()?;
    let asked = child.stdin.take().map(|mut input| input.write_all(server.as_bytes())).transpose();
    let answer = child.wait_with_output()?.stdout;
    asked.and_then(|_| Ok(serde_json::from_slice(&answer)?))
}
