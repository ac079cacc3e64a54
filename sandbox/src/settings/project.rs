//! A project's settings files. Whoever wrote the project wrote them, so they can only tighten until the user approves.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::IgnoredAny;
use sha2::{Digest, Sha256};
use toml::Spanned;

use super::{Settings, Shown, claude, devcontainer, mistake, parse};

pub const OWN_FILE: &str = "vmrun.toml";
const MAX_BYTES: u64 = 4 << 20;
/// These run a command on the host, or choose what all projects' images are made from.
const USERS_OWN_KEYS: [&str; 5] =
    ["notify", "debian-mirror", "debian-security-mirror", "debian-keyring", "debian-image"];

/// It is read once, so that what is hashed, shown and used is one copy.
#[derive(Default)]
pub struct ProjectFile {
    /// From the project's root.
    pub name: &'static str,
    pub digest: String,
    pub is_approved: bool,
    /// What counts only with approval.
    pub loosening: Vec<Shown>,
    /// What never counts.
    pub left_out: Vec<String>,
    /// Why another program's file cannot be read. That stops nothing.
    pub mistake: Option<String>,
    pub(super) settings: Settings,
    /// An empty list is not the same as none.
    lists_allowed: bool,
}

/// Gives `None` if there is no such file.
pub fn read_small(path: &Path) -> Result<Option<Vec<u8>>> {
    let read = || -> Result<Option<Vec<u8>>> {
        let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                return Ok(None);
            }
            other => other?,
        };
        let found = file.metadata()?;
        ensure!(found.is_file() && found.len() <= MAX_BYTES, "it is not a file of at most {} MiB", MAX_BYTES >> 20);
        let mut bytes = Vec::new();
        file.take(MAX_BYTES).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

impl ProjectFile {
    /// The strongest first.
    pub(super) fn all(root: &Path, home: &Path) -> Result<Vec<Self>> {
        let container = devcontainer::PATHS.into_iter().find(|name| root.join(name).exists());
        let mut files = Vec::new();
        for name in [OWN_FILE].into_iter().chain(container).chain(claude::PROJECT_PATHS) {
            files.extend(match Self::read(name, root, home) {
                Err(error) if name != OWN_FILE => {
                    Some(Self { name, mistake: Some(format!("{error:#}")), ..Self::default() })
                }
                other => other?,
            });
        }
        Ok(files)
    }

    fn read(name: &'static str, root: &Path, home: &Path) -> Result<Option<Self>> {
        let path: PathBuf = root.join(name);
        let Some(bytes) = read_small(&path)? else { return Ok(None) };
        let file = Self { name, digest: hex::encode(Sha256::digest(&bytes)), ..Self::default() };
        if name != OWN_FILE {
            let (settings, left_out) = match claude::PROJECT_PATHS.contains(&name) {
                true => claude::read(&path, &bytes, root, home)?,
                false => devcontainer::read(&path, &bytes, root)?,
            };
            return Ok(Some(Self { settings, left_out, ..file }));
        }
        let keys: BTreeMap<Spanned<String>, IgnoredAny> = parse(&path, &bytes)?;
        if let Some(key) = keys.keys().find(|key| USERS_OWN_KEYS.contains(&key.get_ref().as_str())) {
            let what = format!("`{}` can be set only in your own config.toml", key.get_ref());
            return Err(mistake(&path, &bytes, key.span().start, &what));
        }
        let mut settings: Settings = parse(&path, &bytes)?;
        settings.include.iter_mut().for_each(|include| *include = root.join(&include));
        settings.mount.iter_mut().for_each(|mount| mount.start_from(root));
        settings.start_images_from(root);
        Ok(Some(Self { settings, lists_allowed: keys.contains_key("allow"), ..file }))
    }

    pub fn remark(&self) -> Option<String> {
        (!self.left_out.is_empty()).then(|| format!("of {}, vmrun leaves out: {}", self.name, self.left_out.join("; ")))
    }

    /// The part that loosens nothing of the user's own settings. Their list of what is allowed is cut down too.
    pub(super) fn tightening(&self, user: &mut Settings) -> Settings {
        fn no_more<T: PartialOrd>(asked: Option<T>, limit: Option<T>) -> Option<T> {
            asked.filter(|asked| limit.is_none_or(|limit| *asked <= limit))
        }
        // What a project may have of the host does not depend on the engine.
        let (asked, limits) = (self.settings.clone(), user.clone().over(Settings::defaults(Some(crate::Engine::Kvm))));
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
            withhold: asked.withhold,
            never_mount: asked.never_mount,
            // These act only inside, where the project's code is taken to be hostile anyway.
            setup: asked.setup.filter(|_| user.setup.is_none()),
            docker: no_more(asked.docker, user.docker).filter(|_| self.name == OWN_FILE),
            ..Settings::default()
        }
    }
}
