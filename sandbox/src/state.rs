//! Sandboxes on disk. Each is a folder under `sandboxes/` in the data folder:
//!
//! | Name | Holds |
//! |---|---|
//! | `sandbox.json` | the [`Record`], in a numbered format |
//! | `disk` | the writable ext4 disk, which the host never interprets |
//! | `kernel`, `modules`, and each layer's name | its own links to what it boots from, so the cache can go |
//! | `repository` | the private git repository |
//! | `shadow-N` | what the guest made under hidden names in its Nth share |
//! | `checkpoints` | copies of the disk, each with a record of its own |
//! | `run.json`, `output.log`, `net.log` | the account of the latest run, and the logs |
//! | `control` | the socket on which a running sandbox takes orders |
//!
//! Whoever runs or changes a sandbox holds a lock on its folder.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vmrun_gateway::policy::Download;
use vmrun_workspace::Workspace;

use crate::settings::Settings;
use crate::shares::Shared;
use crate::stored::{self, Stored};
use crate::supervisor::control;
use crate::{Folders, advise};

pub(crate) const RECORD: &str = "sandbox.json";

/// Safe as a folder's name, as part of a branch's, and as a host name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(String);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_valid = text.len() <= 48
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        is_valid
            .then(|| Self(text.into()))
            .ok_or("a name is 1 to 48 letters, digits, `-` and `_`, and starts with a letter or digit")
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(&self.0)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    /// Seconds since 1970.
    pub created: u64,
    pub last_started: u64,
    /// The user chose its name.
    pub is_named: bool,
    /// The agent has been let sign in inside, so its disk may hold a token.
    pub holds_login: bool,
    /// What its runs that have ended spent on the model.
    pub dollars: f64,
    pub agent: Option<String>,
    /// The flags that it was started with, which a later start keeps.
    pub(crate) flags: Settings,
    /// Topmost first.
    pub(crate) layers: Vec<String>,
    /// Layers that are not part of the root.
    #[serde(default)]
    pub(crate) tools: Vec<String>,
    /// Those that its image sets.
    #[serde(default)]
    pub(crate) variables: BTreeMap<String, String>,
    /// Where the apt of its base downloads from.
    pub(crate) apt: Vec<Download>,
    /// Where the other package managers were last seen to download from.
    #[serde(default)]
    pub(crate) registries: Vec<Download>,
    /// The branch that work returns to.
    pub branch: String,
    /// Whether the disk may hold work of the project's that the user's repository does not.
    pub unreturned: bool,
    /// Whether the last save is known to be of the disk as it is now.
    pub all_saved: bool,
    pub(crate) shares: Vec<Shared>,
    pub workspace: vmrun_workspace::State,
}

impl Stored for Record {
    const FORMAT: u32 = 2;
}

impl Record {
    pub(crate) fn new(name: &Name, agent: Option<String>, flags: Settings, workspace: vmrun_workspace::State) -> Self {
        let (created, branch) = (crate::since_epoch().as_secs(), format!("vmrun/{name}"));
        Self {
            created,
            last_started: created,
            is_named: false,
            holds_login: false,
            dollars: 0.0,
            agent,
            flags,
            layers: Vec::new(),
            tools: Vec::new(),
            variables: BTreeMap::new(),
            apt: Vec::new(),
            registries: Vec::new(),
            branch,
            unreturned: false,
            all_saved: false,
            shares: Vec::new(),
            workspace,
        }
    }

    /// Gives `None` for a sandbox that never got as far as running anything.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        stored::read(&folder.join(RECORD))
    }

    /// Makes this the record of a new sandbox with the same disk.
    pub(crate) fn become_copy(&mut self, copy: &Sandbox) {
        let now = crate::since_epoch().as_secs();
        (self.created, self.last_started, self.dollars) = (now, now, 0.0);
        (self.branch, self.unreturned, self.all_saved) = (format!("vmrun/{}", copy.name), true, false);
        // The host has each port only once.
        self.flags.publish.clear();
        self.shares.iter_mut().for_each(|share| share.move_shadow(copy.folder()));
        self.workspace.forget_branch();
    }
}

/// A sandbox's folder, locked.
pub struct Sandbox {
    pub name: Name,
    folder: PathBuf,
    pub(crate) lock: File,
}

impl Sandbox {
    /// Locks the folder of that name, and makes it if there is none.
    pub(crate) fn claim(folders: &Folders, name: Name) -> Result<Self> {
        let folder = folder_of(folders, &name);
        let lock = loop {
            let made =
                fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder).and_then(|()| File::open(&folder));
            let lock = made.with_context(|| format!("cannot create {}", folder.display()))?;
            // A listing holds the lock for an instant.
            let mut tries = (0..10).map(|pause| {
                std::thread::sleep(std::time::Duration::from_millis(pause * 2));
                lock.try_lock()
            });
            match tries
                .find(|tried| !matches!(tried, Err(TryLockError::WouldBlock)))
                .unwrap_or(Err(TryLockError::WouldBlock))
            {
                Err(TryLockError::WouldBlock) => {
                    let hint = format!("`vmrun attach {name}` returns to it, and `vmrun stop {name}` ends it");
                    return Err(advise(format!("the sandbox {name} is running"), hint));
                }
                other => other.with_context(|| format!("cannot lock {}", folder.display()))?,
            }
            // The last holder may have removed the folder between our opening it and our locking it.
            if lock.metadata()?.nlink() > 0 {
                break lock;
            }
        };
        control::remove_socket(&folder);
        Ok(Self { name, folder, lock })
    }

    /// Locks a sandbox that must exist.
    pub fn open(folders: &Folders, name: Name) -> Result<Self> {
        if !folder_of(folders, &name).exists() {
            return Err(unknown(&name));
        }
        Self::claim(folders, name)
    }

    /// A new sandbox, named after `kind`.
    pub(crate) fn claim_new(folders: &Folders, kind: &str) -> Result<Self> {
        loop {
            let [a, b, c] = crate::random()?;
            let name = Name(format!("{kind}-{a:02x}{b:02x}{c:02x}"));
            if !folder_of(folders, &name).exists() {
                return Self::claim(folders, name);
            }
        }
    }

    /// For the supervisor, which is handed the lock.
    pub(crate) fn adopt(folders: &Folders, name: Name, lock: File) -> Self {
        Self { folder: folder_of(folders, &name), name, lock }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn record(&self) -> Result<Option<Record>> {
        Record::read(&self.folder)
    }

    pub fn workspace(&self, record: &Record) -> Result<Workspace> {
        Ok(Workspace::open(record.workspace.clone(), &self.path("repository"))?)
    }

    pub fn write(&self, record: &Record) -> Result<()> {
        stored::write(&self.path(RECORD), record)
    }

    /// Lets go of the lock, whoever else has its descriptor.
    pub(crate) fn release(&self) {
        control::remove_socket(&self.folder);
        let _ = self.lock.unlock();
    }

    /// Empties the folder of a sandbox whose first start was cut short.
    pub(crate) fn clear(&self) -> io::Result<()> {
        fs::read_dir(&self.folder)?.try_for_each(|entry| {
            let entry = entry?;
            if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }
        })
    }

    /// Gives the sandbox its own link to a blob of the cache. Across file systems, all sandboxes share one copy.
    pub(crate) fn pin(&self, name: &str, blob: &Path) -> Result<()> {
        let through_copy = |_| -> io::Result<()> {
            let copies = self.copies();
            let copy = copies.join(blob.file_name().unwrap_or_default());
            fs::hard_link(&copy, self.path(name)).or_else(|_| {
                fs::create_dir_all(&copies)?;
                fs::copy(blob, self.path(name))?;
                File::open(self.path(name))?.sync_all()?;
                let _ = fs::hard_link(self.path(name), copy);
                Ok(())
            })
        };
        fs::hard_link(blob, self.path(name))
            .or_else(through_copy)
            .with_context(|| format!("cannot keep {}", blob.display()))
    }

    fn copies(&self) -> PathBuf {
        self.folder.with_file_name(".copies")
    }

    pub fn remove(&self) -> Result<()> {
        // The record goes first, so that a removal that is cut short leaves nothing that looks like a sandbox.
        let _ = fs::remove_file(self.path(RECORD));
        fs::remove_dir_all(&self.folder).with_context(|| format!("cannot remove {}", self.folder.display()))
    }

    /// Removes what killed starts left behind, and copies of blobs that neither the cache nor a sandbox has.
    pub(crate) fn sweep(folders: &Folders) {
        let sandboxes = folders.data.join("sandboxes");
        for entry in fs::read_dir(&sandboxes).into_iter().flatten().flatten() {
            let is_old = entry
                .metadata()
                .and_then(|found| found.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() > 60));
            if is_old
                && !entry.path().join(RECORD).exists()
                && let Some(name) = entry.file_name().to_str().and_then(|name| name.parse().ok())
                && let Ok(sandbox) = Self::claim(folders, name)
                && matches!(sandbox.record(), Ok(None))
            {
                let _ = sandbox.remove();
            }
        }
        for copy in fs::read_dir(sandboxes.join(".copies")).into_iter().flatten().flatten() {
            if copy.metadata().is_ok_and(|found| found.nlink() == 1)
                && !folders.cache.join("blobs").join(copy.file_name()).exists()
            {
                let _ = fs::remove_file(copy.path());
            }
        }
    }
}

pub(crate) fn is_locked(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| matches!(folder.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

/// The space that the files under `path` take, leaving out those that have another link.
pub(crate) fn own_bytes(path: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata().ok()? {
        found if found.is_dir() => Some(own_bytes(&entry.path())),
        found => (found.nlink() == 1).then(|| found.blocks() * 512),
    };
    fs::read_dir(path).into_iter().flatten().flatten().filter_map(size).sum()
}

pub(crate) fn unknown(name: &Name) -> anyhow::Error {
    advise(format!("no sandbox is named {name}"), "`vmrun ls` lists them")
}

pub(crate) fn folder_of(folders: &Folders, name: &Name) -> PathBuf {
    folders.data.join("sandboxes").join(&name.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn h5_a_name_is_never_a_path() {
        assert!("api_2-b".parse::<Name>().is_ok());
        for name in ["", "..", "a/b", "-a", ".a", "a b", "a\n", &"a".repeat(49)] {
            assert!(name.parse::<Name>().is_err(), "{name:?}");
        }
    }

    #[test]
    fn a_record_of_each_format_opens_whole() {
        stored::assert_opens_whole::<Record>(include_str!("../testdata/sandbox-1.json"));
        stored::assert_opens_whole::<Record>(include_str!("../testdata/sandbox-2.json"));
    }

    #[test]
    fn one_holder_at_a_time_and_a_newer_format_is_left_alone() {
        let (_home, folders) = crate::folders::tests::temporary();
        let claim = || Sandbox::claim(&folders, "api".parse().unwrap());
        let first = claim().unwrap();
        assert_eq!(claim().err().unwrap().to_string(), "the sandbox api is running");
        assert!(first.record().unwrap().is_none());
        fs::write(first.path(RECORD), r#"{"format": 99}"#).unwrap();
        drop(first);
        assert!(claim().unwrap().record().unwrap_err().to_string().ends_with("from a newer vmrun"));
    }
}
