//! `--share` and `--mount`: which folders may be shared, and what the VMM and the guest are told of them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::UNIX_EPOCH;
use std::{fmt, fs};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vmrun_protocol::{Bind, DISK_FOLDER, Mounts, SHARED_GIT_FOLDER, SHARES_FOLDER};
use vmrun_vmm::share::{self, Identity, Share, Treatment};
use vmrun_workspace::{ShareRules, Workspace};

use crate::{Folders, advise};

/// Folders in the home that hold credentials, or programs and settings that run as the user.
const PRIVATE_FOLDERS: [&str; 16] = [
    ".ssh",
    ".aws",
    ".azure",
    ".gnupg",
    ".kube",
    ".docker",
    ".config",
    ".claude",
    ".codex",
    ".gemini",
    ".password-store",
    ".pki",
    ".mozilla",
    ".local/share/keyrings",
    ".local/bin",
    ".cargo/bin",
];
const SYSTEM_FOLDERS: [&str; 6] = ["/dev", "/proc", "/sys", "/etc", "/run/user", "/run/vmrun"];

/// Where the guest holds on to what set-up has put in the clone, while the share covers that.
const PREBUILT_FOLDER: &str = "/run/vmrun/prebuilt";

/// `SRC[:DST][:rw]`.
#[derive(Debug, Clone, PartialEq)]
pub struct Mount {
    source: String,
    target: Option<String>,
    writable: bool,
}

impl FromStr for Mount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let writable = text.ends_with(":rw");
        let paths = text.strip_suffix(":rw").or(text.strip_suffix(":ro")).unwrap_or(text);
        match paths.split(':').collect::<Vec<_>>()[..] {
            [source] if !source.is_empty() => Ok(Self { source: source.into(), target: None, writable }),
            [source, target] if !source.is_empty() && target.starts_with('/') => {
                Ok(Self { source: source.into(), target: Some(target.into()), writable })
            }
            _ => Err("expected SRC[:DST][:rw], where DST is an absolute path".into()),
        }
    }
}

impl Mount {
    /// Takes a relative source as starting from `folder`.
    pub(crate) fn start_from(&mut self, folder: &Path) {
        if !self.source.starts_with("~/") {
            self.source = folder.join(&self.source).to_string_lossy().into();
        }
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [Some(&*self.source), self.target.as_deref(), self.writable.then_some("rw")];
        formatter.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(":"))
    }
}

vmrun_gateway::stored_as_text!(Mount);

/// A folder that a sandbox has, as it is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shared {
    folder: OsString,
    identity: Identity,
    target: OsString,
    /// `None` if it is read-only.
    shadow: Option<OsString>,
    /// It is the project.
    is_project: bool,
    rules: ShareRules,
    hidden: BTreeSet<Identity>,
}

impl Shared {
    /// Checks a folder that the user named. `shadow` is where its guest-only files will be kept.
    pub(crate) fn mount(mount: &Mount, folders: &Folders, shadow: PathBuf) -> Result<Self> {
        let source =
            mount.source.strip_prefix("~/").map_or_else(|| mount.source.clone().into(), |rest| folders.home.join(rest));
        let folder = source.canonicalize().with_context(|| {
            crate::Advice::new(format!("cannot share {}", source.display()), "correct --mount, or make the folder")
        })?;
        let target = mount.target.as_ref().map_or_else(|| folder.clone(), PathBuf::from);
        if target.parent().is_none()
            || SYSTEM_FOLDERS.iter().any(|system| target.starts_with(system) || Path::new(system).starts_with(&target))
        {
            return Err(advise(
                format!("cannot mount at {}, which the sandbox's system needs", target.display()),
                "give another place, as in SRC:/data",
            ));
        }
        Self::new(folder, target, mount.writable.then_some(shadow), folders)
    }

    pub(crate) fn project(root: &Path, place: &Path, folders: &Folders, shadow: PathBuf) -> Result<Self> {
        Ok(Self { is_project: true, ..Self::new(root.into(), place.into(), Some(shadow), folders)? })
    }

    fn new(folder: PathBuf, target: PathBuf, shadow: Option<PathBuf>, folders: &Folders) -> Result<Self> {
        if let Some(reason) = reason_to_refuse(&folder, folders, shadow.is_some()) {
            return Err(advise(
                format!("cannot share {}: {reason}", folder.display()),
                "share a narrower folder, or a copy of what is needed",
            ));
        }
        let (identity, shadow) = (Identity::of(&folder)?, shadow.map(Into::into));
        Ok(Self {
            folder: folder.into(),
            identity,
            target: target.into(),
            shadow,
            is_project: false,
            rules: ShareRules::default(),
            hidden: BTreeSet::new(),
        })
    }

    /// Brings the rules up to date before a start.
    pub(crate) fn prepare(&mut self, workspace: &Workspace) -> Result<()> {
        let folder = Path::new(&self.folder);
        if Identity::of(folder).ok() != Some(self.identity) {
            return Err(advise(
                format!("{} is no longer the folder that was shared", folder.display()),
                "put it back, or start a new sandbox",
            ));
        }
        let Some(shadow) = self.shadow.as_ref().map(Path::new) else { return Ok(()) };
        let is_first = !shadow.exists();
        fs::create_dir_all(shadow)?;
        if self.is_project {
            workspace.update_share_rules(&mut self.rules)?;
            self.hidden.extend(self.rules.paths.iter().filter_map(|path| Identity::of(&folder.join(path)).ok()));
            for (path, contents) in if is_first { workspace.stand_ins(&self.rules)? } else { Vec::new() } {
                // The guest's view leaves the host's folder at the first part of the path that is hidden.
                let path = Path::new(&path);
                let hidden = path.ancestors().filter(|part| self.rules.hides(part.as_os_str().as_bytes())).last();
                let Some(parent) = hidden.and_then(Path::parent) else { continue };
                let Ok(identity) = Identity::of(&folder.join(parent)) else { continue };
                let place = shadow.join(identity.shadow_name()).join(path.strip_prefix(parent)?);
                place.parent().map(fs::create_dir_all).transpose()?;
                fs::write(&place, contents)?;
                // The time tells a stand-in from what the guest has written.
                fs::File::open(place)?.set_modified(UNIX_EPOCH)?;
            }
        }
        Ok(())
    }

    /// The guest's own files that are kept from the folder because of their names, unlike ignored build output.
    pub(crate) fn guests_secret_files(&self) -> Vec<String> {
        let folders = self.shadow.iter().flat_map(fs::read_dir).flatten().flatten();
        let entries = folders.flat_map(|folder| fs::read_dir(folder.path())).flatten().flatten();
        let is_work = |entry: &fs::DirEntry| {
            let is_written = entry
                .metadata()
                .is_ok_and(|found| found.is_file() && found.modified().is_ok_and(|time| time != UNIX_EPOCH));
            is_written && ShareRules::default().hides(entry.file_name().as_bytes())
        };
        entries.filter(is_work).take(100).map(|entry| entry.path().to_string_lossy().into()).collect()
    }

    /// Refuses a mount that would show any of these paths.
    pub(crate) fn check_against(&self, denied: &[PathBuf]) -> Result<()> {
        let folder = Path::new(&self.folder);
        let mut denied = denied.iter().map(|path| path.canonicalize().unwrap_or_else(|_| path.clone()));
        match denied.find(|path| folder.starts_with(path) || path.starts_with(folder)) {
            Some(path) => Err(advise(
                format!(
                    "cannot share {}: your settings say that {} is not to be read",
                    folder.display(),
                    path.display()
                ),
                "share another folder; `vmrun config` shows where never-mount is set",
            )),
            None => Ok(()),
        }
    }

    pub(crate) fn writable_folder(&self) -> Option<&Path> {
        self.shadow.as_ref().map(|_| self.folder.as_ref())
    }

    /// For a copy of the sandbox, which starts with no guest-only files.
    pub(crate) fn move_shadow(&mut self, sandbox: &Path) {
        self.shadow = self.shadow.as_ref().and_then(|shadow| Some(sandbox.join(Path::new(shadow).file_name()?).into()));
    }

    /// The folders that the file server needs, each with whether it writes there.
    pub(crate) fn access(&self) -> impl Iterator<Item = (OsString, bool)> {
        std::iter::once(&self.folder).chain(&self.shadow).map(|folder| (folder.clone(), self.shadow.is_some()))
    }

    pub(crate) fn for_server(self) -> Share {
        let Self { folder, identity, shadow, rules, hidden, .. } = self;
        let rules =
            Box::new(move |path: &[u8]| Treatment { hidden: rules.hides(path), protected: rules.protects(path) });
        Share {
            folder: folder.into(),
            identity,
            shadow: shadow.map(Into::into),
            rules,
            hidden: hidden.into_iter().collect(),
        }
    }
}

fn reason_to_refuse(folder: &Path, folders: &Folders, writable: bool) -> Option<&'static str> {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
    let overlaps = |other: &Path| real(other).starts_with(folder) || folder.starts_with(real(other));
    let program = std::env::current_exe().ok().filter(|_| writable);
    [
        (!folder.is_dir(), "it is not a folder"),
        (real(&folders.home).starts_with(folder), "it is or holds your home folder"),
        (SYSTEM_FOLDERS.iter().any(|system| overlaps(system.as_ref())), "it belongs to the system"),
        (
            [&folders.cache, &folders.data, &folders.config_file()].iter().any(|own| overlaps(own)),
            "vmrun keeps its own files there",
        ),
        (
            PRIVATE_FOLDERS.iter().any(|name| overlaps(&folders.home.join(name))),
            "credentials or your own programs are kept there",
        ),
        (folder.iter().any(|part| part == ".git"), "it is part of a git repository's own folder"),
        (program.is_some_and(|program| program.starts_with(folder)), "it holds this vmrun program"),
    ]
    .into_iter()
    .find_map(|(applies, reason)| applies.then_some(reason))
}

/// What the guest must do to put the shares in place. The project is first, so that mounts can lie inside it.
pub(crate) fn guest_mounts(shares: &[Shared]) -> Mounts {
    let bind =
        |source: PathBuf, target: PathBuf, read_only| Bind { source: source.into(), target: target.into(), read_only };
    let mut binds = Vec::new();
    for (index, share) in shares.iter().enumerate() {
        let target = Path::new(&share.target);
        // The share covers the clone, whose repository goes on serving from another place.
        binds.extend(share.is_project.then(|| bind(target.join(".git"), SHARED_GIT_FOLDER.into(), false)));
        let has_folder = |path: &&OsString| Path::new(&share.folder).join(path).parent().is_some_and(Path::is_dir);
        let aside = |path| Path::new(PREBUILT_FOLDER).join(path);
        let prebuilt = || share.rules.prebuilt_folders.iter().filter(has_folder);
        binds.extend(prebuilt().map(|path| bind(target.join(path), aside(path), false)));
        binds.push(bind(Path::new(SHARES_FOLDER).join(index.to_string()), target.into(), share.shadow.is_none()));
        binds.extend(prebuilt().map(|path| bind(aside(path), target.join(path), false)));
        let own = share.rules.build_folders.iter().filter(has_folder);
        binds.extend(own.map(|path| bind(Path::new(DISK_FOLDER).join("built").join(path), target.join(path), false)));
    }
    Mounts { tag: share::TAG.into(), replay_time: share::REPLAY_TIME, binds }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f6_the_wrong_folder_is_never_shared() {
        let temporary = tempfile::tempdir().unwrap();
        let home = temporary.path().join("home");
        let folders = Folders {
            config_home: home.join("c"),
            cache: home.join("x/cache"),
            data: home.join("data"),
            home: home.clone(),
        };
        ["work/.git", ".ssh/sub", "x/cache", "data/sandboxes"]
            .iter()
            .for_each(|name| fs::create_dir_all(home.join(name)).unwrap());
        std::os::unix::fs::symlink(home.join(".ssh"), home.join("work/keys")).unwrap();
        let mount = |text: &str| Shared::mount(&text.parse().unwrap(), &folders, temporary.path().join("shadow"));
        assert!(mount("~/work:/data:rw").is_ok());
        for text in [
            "/:/data",
            "~/",
            "~/..",
            "~/.ssh/sub",
            "~/work/keys",
            "~/work/.git",
            "~/x",
            "~/data/sandboxes",
            "/proc:/data",
            "~/work:/",
            "~/absent",
        ] {
            assert!(mount(text).is_err(), "{text}");
        }
    }
}
