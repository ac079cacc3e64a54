//! What the user has decided about one project. It is kept in the data folder, under the project's real path, so
//! that nothing in a repository can claim it.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use vmrun_gateway::Rule;

use crate::Folders;
use crate::settings::{OWN_FILE, ProjectFile};
use crate::stored::{self, Stored};

#[derive(Default, Serialize, Deserialize)]
pub struct Choices {
    /// The SHA-256 of the `vmrun.toml` that was approved.
    approved: Option<String>,
    /// The same for the project's other files, by their paths.
    #[serde(default)]
    approved_others: BTreeMap<String, String>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
}

impl Stored for Choices {
    const FORMAT: u32 = 1;
}

impl Choices {
    pub fn about(root: &Path, folders: &Folders) -> Result<Self> {
        Ok(stored::read(&path(root, folders))?.unwrap_or_default())
    }

    pub fn approves(&self, file: &ProjectFile) -> bool {
        let digest = if file.name == OWN_FILE { self.approved.as_ref() } else { self.approved_others.get(file.name) };
        digest == Some(&file.digest)
    }

    pub fn approve(&mut self, file: &ProjectFile) {
        match file.name {
            OWN_FILE => self.approved = Some(file.digest.clone()),
            name => drop(self.approved_others.insert(name.into(), file.digest.clone())),
        }
    }

    pub fn revoke(&mut self) {
        (self.approved, self.approved_others) = Default::default();
    }

    pub fn change(root: &Path, folders: &Folders, change: impl FnOnce(&mut Self)) -> Result<()> {
        stored::update(&path(root, folders), |choices| {
            change(choices);
            Ok(())
        })
    }
}

fn path(root: &Path, folders: &Folders) -> PathBuf {
    folders.data.join(format!("projects/{}.json", hex::encode(Sha256::digest(root.as_os_str().as_bytes()))))
}

/// What `vmrun net allow` and `deny` ask for.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum RuleChange {
    Allow(Rule),
    Deny(Rule),
}

impl RuleChange {
    /// A rule also takes back the same one of the other kind.
    pub fn apply(&self, allow: &mut Vec<Rule>, deny: &mut Vec<Rule>) {
        let (Self::Allow(rule) | Self::Deny(rule)) = self;
        allow.retain(|known| known != rule);
        deny.retain(|known| known != rule);
        if let Self::Allow(_) = self { allow } else { deny }.push(rule.clone());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn choices_of_format_1_open_whole() {
        crate::stored::assert_opens_whole::<super::Choices>(include_str!("../testdata/choices-1.json"));
    }
}
