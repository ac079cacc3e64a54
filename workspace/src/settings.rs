//! The user's git configuration, of which the guest gets a short list of keys.

use std::path::Path;

use crate::git::{os_string, quote, records};
use crate::seed::INDEX_SETTINGS;
use crate::{Error, Project, Workspace};

/// The sections of the user's configuration that say how to reach a remote and log in.
const TRANSPORT_KEYS: [&str; 7] =
    ["credential.", "http.", "url.", "ssh.", "core.sshcommand", "core.askpass", "remote."];

#[derive(Default)]
pub struct Settings(Vec<(Vec<u8>, Vec<u8>)>);

impl Settings {
    /// They are read once for each time that the workspace is opened.
    pub fn of_user(workspace: &Workspace) -> Result<&Self, Error> {
        match workspace.settings.get() {
            Some(settings) => Ok(settings),
            None => Self::read(&workspace.state.project, &workspace.folder)
                .map(|read| workspace.settings.get_or_init(|| read)),
        }
    }

    pub fn read(project: &Project, private: &Path) -> Result<Self, Error> {
        let listed = project.git(private)?.call(["config", "--list", "-z"]).output()?;
        let entries = records(&listed).map(|record| {
            let mut parts = record.splitn(2, |&byte| byte == b'\n').map(<[u8]>::to_vec);
            (parts.next().unwrap_or_default(), parts.next().unwrap_or_else(|| b"true".into()))
        });
        Ok(Self(entries.collect()))
    }

    /// Each remote's name, with its first URL, which is the one that git fetches from.
    pub fn remote_urls(&self) -> Vec<(&str, &[u8])> {
        let named = self
            .0
            .iter()
            .filter_map(|(key, url)| Some((str::from_utf8(key).ok()?.strip_circumfix("remote.", ".url")?, &url[..])));
        let mut urls: Vec<_> = named.collect();
        urls.sort_by_key(|(name, _)| *name);
        urls.dedup_by_key(|(name, _)| *name);
        urls
    }

    /// All that says how to reach a remote and log in.
    pub fn transport(&self) -> Vec<(Vec<u8>, Vec<u8>)> {
        let is_transport = |key: &[u8]| {
            TRANSPORT_KEYS.iter().any(|start| key.starts_with(start.as_bytes()))
                && ![".fetch", ".mirror", ".promisor", ".partialclonefilter"]
                    .iter()
                    .any(|end| key.ends_with(end.as_bytes()))
        };
        self.0.iter().filter(|(key, _)| is_transport(key)).cloned().collect()
    }

    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rev().find(|(name, _)| name == key.as_bytes()).map(|(_, value)| &value[..])
    }

    /// Whether the repository may lack objects, which git would fetch when it needs them.
    pub fn is_partial(&self) -> bool {
        self.0
            .iter()
            .any(|(key, value)| key.ends_with(b".promisor") && value == b"true" || key == b"extensions.partialclone")
    }

    pub fn is_sparse(&self) -> bool {
        self.get("core.sparsecheckout") == Some(b"true")
    }

    /// Someone must be named, or the agent's first commit would fail.
    pub fn identity(&self) -> (&[u8], &[u8]) {
        let get = |key| self.get(key).filter(|value| !value.is_empty());
        (get("user.name").unwrap_or(b"vmrun"), get("user.email").unwrap_or(b"vmrun@localhost"))
    }

    pub fn global_ignores(&self) -> Vec<u8> {
        let home = std::env::home_dir().unwrap_or_default();
        let path = match self.get("core.excludesfile") {
            Some(path) => {
                path.strip_prefix(b"~/").map_or_else(|| os_string(path).into(), |rest| home.join(os_string(rest)))
            }
            None => {
                std::env::var_os("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), Into::into).join("git/ignore")
            }
        };
        std::fs::read(path).unwrap_or_default()
    }

    pub fn for_guest(&self, format: &str, branch: Option<&[u8]>) -> Vec<u8> {
        let (name, email) = self.identity();
        let mut text = [
            format.as_bytes(),
            INDEX_SETTINGS.as_bytes(),
            b"[user]\n\tname = ",
            &quote(name),
            b"\n\temail = ",
            &quote(email),
            b"\n",
        ]
        .concat();
        if self.is_sparse() {
            let cone = quote(self.get("core.sparsecheckoutcone").unwrap_or(b"false"));
            text.extend([&b"[core]\n\tsparseCheckout = true\n\tsparseCheckoutCone = "[..], &cone, b"\n"].concat());
        }
        for (key, value) in &self.0 {
            let dot = |byte: &u8| *byte == b'.';
            let (Some(first), Some(last)) = (key.iter().position(dot), key.iter().rposition(dot)) else { continue };
            let (section, subject, field) =
                (&key[..first], key.get(first + 1..last).unwrap_or_default(), &key[last + 1..]);
            let value = match (section, field) {
                (b"remote", b"url") if !subject.contains(&b':') => without_credentials(value),
                (b"remote", b"fetch" | b"promisor" | b"partialclonefilter") if !subject.contains(&b':') => {
                    value.clone()
                }
                (b"branch", b"remote" | b"merge") if Some(subject) == branch => without_credentials(value),
                _ => continue,
            };
            text.extend(
                [b"[", section, b" ", &quote(subject), b"]\n\t", field, b" = ", &quote(&value), b"\n"].concat(),
            );
        }
        text
    }
}

/// A token can be the password, the user name or part of the query. Only SSH's user name is no secret.
pub fn without_credentials(url: &[u8]) -> Vec<u8> {
    let url = String::from_utf8_lossy(url);
    let Some((scheme, rest)) = url.split_once("://") else { return url.as_bytes().into() };
    let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
    let user = login.split(':').next().filter(|user| scheme.ends_with("ssh") && !user.is_empty());
    let place = place.split(['?', '#']).next().unwrap_or_default();
    format!("{scheme}://{}{place}", user.map(|user| format!("{user}@")).unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn g2_a_remote_keeps_its_place_and_loses_its_token() {
        for (url, expected) in [
            ("https://me:c@n/ary@forge.test/a.git?token=canary", "https://forge.test/a.git"),
            ("https://canary@forge.test/a.git", "https://forge.test/a.git"),
            ("ssh://git:canary@forge.test:22/a", "ssh://git@forge.test:22/a"),
            ("git@forge.test:a/b.git", "git@forge.test:a/b.git"),
        ] {
            assert_eq!(without_credentials(url.as_bytes()), expected.as_bytes());
        }
    }
}
