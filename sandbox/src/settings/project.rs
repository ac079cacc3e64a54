//! A project's `vmrun.toml`. Whoever wrote the project wrote it, so it can only tighten until the user approves it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::IgnoredAny;
use sha2::{Digest, Sha256};
use toml::Spanned;

use super::{Settings, mistake, parse};

const MAX_BYTES: u64 = 256 << 10;
/// These run a command on the host, or choose what all projects' images are made from.
const USERS_OWN_KEYS: [&str; 5] =
    ["notify", "debian-mirror", "debian-security-mirror", "debian-keyring", "debian-image"];

/// It is read once, so that what is hashed, shown and used is one copy.
pub struct ProjectFile {
    pub path: PathBuf,
    pub digest: String,
    pub(super) settings: Settings,
    /// An empty list is not the same as none.
    lists_allowed: bool,
}

impl ProjectFile {
    pub(super) fn read(root: &Path) -> Result<Option<Self>> {
        let path = root.join("vmrun.toml");
        let read = || -> Result<Option<Vec<u8>>> {
            let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                other => other?,
            };
            let found = file.metadata()?;
            ensure!(found.is_file() && found.len() <= MAX_BYTES, "it is not a file of at most {} KiB", MAX_BYTES >> 10);
            let mut bytes = Vec::new();
            file.take(MAX_BYTES).read_to_end(&mut bytes)?;
            Ok(Some(bytes))
        };
        let Some(bytes) = read().with_context(|| format!("cannot read {}", path.display()))? else { return Ok(None) };
        let keys: BTreeMap<Spanned<String>, IgnoredAny> = parse(&path, &bytes)?;
        if let Some(key) = keys.keys().find(|key| USERS_OWN_KEYS.contains(&key.get_ref().as_str())) {
            let what = format!("`{}` can be set only in your own config.toml", key.get_ref());
            return Err(mistake(&path, &bytes, key.span().start, &what));
        }
        let mut settings: Settings = parse(&path, &bytes)?;
        settings.include.iter_mut().for_each(|include| *include = root.join(&include));
        settings.mount.iter_mut().for_each(|mount| mount.start_from(root));
        let (digest, lists_allowed) = (hex::encode(Sha256::digest(&bytes)), keys.contains_key("allow"));
        Ok(Some(Self { path, digest, settings, lists_allowed }))
    }

    /// The part that loosens nothing of the user's own settings. Their list of what is allowed is cut down too.
    pub(super) fn tightening(&self, user: &mut Settings) -> Settings {
        fn no_more<T: PartialOrd>(asked: Option<T>, limit: Option<T>) -> Option<T> {
            asked.filter(|asked| limit.is_none_or(|limit| *asked <= limit))
        }
        let (asked, limits) = (self.settings.clone(), user.clone().over(Settings::defaults()));
        if self.lists_allowed {
            user.allow.retain(|rule| asked.allow.contains(rule));
        }
        // A key that is not named here needs approval.
        Settings {
            timeout: no_more(asked.timeout, limits.timeout),
            budget: no_more(asked.budget, limits.budget),
            stall: no_more(asked.stall, limits.stall),
            cpus: no_more(asked.cpus, limits.cpus),
            memory: no_more(asked.memory, limits.memory),
            disk: no_more(asked.disk, limits.disk),
            share: no_more(asked.share, limits.share),
            save_interval: no_more(asked.save_interval, limits.save_interval),
            net: no_more(asked.net, limits.net),
            ask: no_more(asked.ask, limits.ask),
            allow_push: no_more(asked.allow_push, limits.allow_push),
            allow: user.allow.iter().filter(|_| self.lists_allowed).cloned().collect(),
            hide: asked.hide,
            deny: asked.deny,
            ..Settings::default()
        }
    }
}
