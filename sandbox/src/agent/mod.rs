//! Agent profiles: what to install, how to start it with no dialog, and where its model is. `docs/agents.md` describes
//! their keys.

mod access;
mod command;
mod endpoint;
mod home;
mod host_login;
mod personal;
mod template;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use vmrun_gateway::Rule;
use vmrun_rootfs::npm::{Install, Package};

pub use self::access::{Access, SignIn};
pub use self::home::{Home, Setting};
use crate::{Folders, advise};

const PROFILES: [(&str, &str); 7] = [
    ("claude", include_str!("../../agents/claude.toml")),
    ("codex", include_str!("../../agents/codex.toml")),
    ("copilot", include_str!("../../agents/copilot.toml")),
    ("droid", include_str!("../../agents/droid.toml")),
    ("gemini", include_str!("../../agents/gemini.toml")),
    ("kiro", include_str!("../../agents/kiro.toml")),
    ("opencode", include_str!("../../agents/opencode.toml")),
];

/// Gives the value of one of the user's variables.
pub type LookUp<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Agent {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub built_in: bool,
    pub title: String,
    /// A shell script that prints the agent's last message from its records in the guest.
    pub last_message: Option<String>,
    pub install: Install,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    /// Requests that the agent makes by itself and does without, such as telemetry. They are denied, so nobody is asked.
    #[serde(default)]
    pub unwanted: Vec<Rule>,
    command: command::Commands,
    #[serde(default)]
    providers: Vec<access::Provider>,
    guest_login: Option<access::GuestLogin>,
    /// The file in which the agent reads what it is told about the sandbox.
    briefing: Option<String>,
    /// They answer the first-run dialogs.
    #[serde(default)]
    files: template::Files,
    #[serde(default)]
    personal: personal::Personal,
}

impl Agent {
    /// The user's own profile of that name, or else the built-in one.
    pub fn named(name: &str, folders: &Folders) -> Result<Self> {
        ensure!(is_name(name), "{name:?} cannot be an agent's name, which has lower-case letters, digits and dashes");
        let path = own_profiles(folders).join(format!("{name}.toml"));
        if let Some(text) = read_if_present(&path)? {
            return Self::parse(name, &text).with_context(|| format!("cannot use {}", path.display()));
        }
        let Some((_, text)) = PROFILES.iter().find(|(known, _)| *known == name) else {
            let hint = format!("choose from {}, or write {}", Self::names(folders)?.join(", "), path.display());
            return Err(advise(format!("no agent is called {name}"), hint));
        };
        let mut agent = Self { built_in: true, ..Self::parse(name, text)? };
        let updates = update_file(name, folders);
        if let (Some(package), Some(text)) = (&mut agent.install.npm, read_if_present(&updates)?) {
            let update: Package = serde_json::from_str(&text)
                .map_err(|_| advise(format!("{} is damaged", updates.display()), "delete it"))?;
            // A newer vmrun may bring a newer agent still.
            if update.supersedes(package) {
                *package = update;
            }
        }
        Ok(agent)
    }

    pub fn names(folders: &Folders) -> Result<Vec<String>> {
        let mut names: BTreeSet<_> = PROFILES.iter().map(|(name, _)| name.to_string()).collect();
        let folder = own_profiles(folders);
        if folder.exists() {
            let entries = fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?;
            let stems =
                entries.flatten().filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.into()));
            names.extend(stems.filter(|stem: &String| is_name(stem)));
        }
        Ok(names.into_iter().collect())
    }

    pub fn all(folders: &Folders) -> Result<Vec<Self>> {
        Self::names(folders)?.iter().map(|name| Self::named(name, folders)).collect()
    }

    /// Makes later starts use this version.
    pub(crate) fn record_update(&self, package: &Package, folders: &Folders) -> Result<()> {
        write_whole(&update_file(&self.name, folders), &serde_json::to_vec(package)?)
    }

    fn parse(name: &str, text: &str) -> Result<Self> {
        let agent = Self { name: name.into(), ..toml::from_str(text)? };
        agent.install.check().map_err(|mistake| anyhow!(mistake))?;
        agent.command.check()?;
        Ok(agent)
    }
}

/// A name becomes part of paths, and of sandboxes' names.
fn is_name(name: &str) -> bool {
    name.len() <= 32
        && name.starts_with(|first: char| first.is_ascii_lowercase())
        && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

fn own_profiles(folders: &Folders) -> PathBuf {
    folders.config_home.join("vmrun/agents")
}

fn update_file(name: &str, folders: &Folders) -> PathBuf {
    folders.data.join(format!("agents/{name}.json"))
}

fn read_if_present(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

fn write_whole(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let file = tempfile::NamedTempFile::new_in(folder)?;
        fs::write(&file, contents)?;
        Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
