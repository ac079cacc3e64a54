//! `vmrun secret`: values under the names of variables, in the desktop's keyring or else in a private file. The file
//! lists them all, so that a start never opens the keyring for nothing.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result};
use secret_service::EncryptionType;
use secret_service::blocking::{Collection, SecretService};
use serde::{Deserialize, Serialize};
use vmrun_gateway::Secret;

use crate::stored::{self, Stored};
use crate::{Folders, advise, desktop};

#[derive(Default, Serialize, Deserialize)]
struct Index {
    secrets: BTreeMap<String, Kept>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kept {
    Keyring,
    File(String),
}

impl Stored for Index {
    const FORMAT: u32 = 1;
}

pub struct Secrets(PathBuf);

pub fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// The error does not repeat the name, which may be the secret typed in the wrong place.
pub fn check_name(name: &str) -> Result<()> {
    let unusable =
        || advise("that is not the name of a variable", "give a name such as API_TOKEN; the value is asked for");
    is_variable(name).then_some(()).ok_or_else(unusable)
}

impl Secrets {
    pub fn of(folders: &Folders) -> Self {
        Self(folders.data.join("secrets/index.json"))
    }

    /// The variable if it is set, and otherwise what is stored under its name.
    pub fn find(&self, name: &str) -> Result<Option<String>> {
        if let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) {
            return Ok(Some(value.to_string_lossy().into()));
        }
        match self.index()?.secrets.remove(name) {
            None => Ok(None),
            Some(Kept::File(value)) => Ok(Some(value)),
            Some(Kept::Keyring) => {
                let found = in_keyring(|keyring| {
                    let items = keyring.search_items(attributes(name))?;
                    Ok(String::from_utf8(items.first().context("it is no longer there")?.get_secret()?)?)
                });
                let hint = format!(
                    "unlock the keyring, set {name} in the environment, or run `vmrun secret set {name}` again"
                );
                found.map(Some).map_err(|error| advise(format!("cannot read {name} from the keyring: {error}"), hint))
            }
        }
    }

    /// Gives where it went.
    pub fn set(&self, name: &str, value: &str) -> Result<String> {
        check_name(name)?;
        let value = value.trim_start_matches('\u{feff}').trim();
        checked(name, value)?;
        stored::update(&self.0, |index: &mut Index| {
            let label = format!("vmrun: {name}");
            let kept = match in_keyring(|keyring| {
                Ok(keyring.create_item(&label, attributes(name), value.as_bytes(), true, "text/plain").map(drop)?)
            }) {
                Ok(()) => Kept::Keyring,
                Err(_) => Kept::File(value.into()),
            };
            let place = self.place(&kept);
            index.secrets.insert(name.into(), kept);
            Ok(place)
        })
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        stored::update(&self.0, |index: &mut Index| match index.secrets.remove(name) {
            None => Err(advise(format!("no secret is named {name}"), "`vmrun secret ls` lists them")),
            Some(Kept::File(_)) => Ok(()),
            Some(Kept::Keyring) => in_keyring(|keyring| {
                Ok(keyring.search_items(attributes(name))?.iter().try_for_each(|item| item.delete())?)
            })
            .map_err(|error| {
                advise(format!("cannot remove {name} from the keyring: {error}"), "unlock it, and try again")
            }),
        })
    }

    /// Each name, with where its value is.
    pub fn list(&self) -> Result<Vec<(String, String)>> {
        Ok(self.index()?.secrets.into_iter().map(|(name, kept)| (name, self.place(&kept))).collect())
    }

    fn index(&self) -> Result<Index> {
        Ok(stored::read(&self.0)?.unwrap_or_default())
    }

    fn place(&self, kept: &Kept) -> String {
        match kept {
            Kept::Keyring => "the desktop's keyring".into(),
            Kept::File(_) => self.0.display().to_string(),
        }
    }
}

pub(crate) fn checked(name: &str, value: &str) -> Result<Secret> {
    let unusable =
        || advise(format!("{name} is empty, or holds a space or a character that no key has"), "copy the key again");
    Secret::new(value).ok_or_else(unusable)
}

fn attributes(name: &str) -> HashMap<&str, &str> {
    [("application", "vmrun"), ("variable", name)].into()
}

fn in_keyring<T>(action: impl FnOnce(&Collection<'_>) -> Result<T>) -> Result<T> {
    anyhow::ensure!(desktop::has_session(), "there is no desktop session");
    let service = SecretService::connect(EncryptionType::Dh)?;
    let keyring = service.get_default_collection()?;
    if keyring.is_locked()? {
        keyring.unlock()?;
    }
    action(&keyring)
}

#[cfg(test)]
mod tests {
    #[test]
    fn secrets_of_format_1_open_whole() {
        crate::stored::assert_opens_whole::<super::Index>(include_str!("../testdata/secrets-1.json"));
    }
}
