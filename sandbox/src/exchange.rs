//! `vmrun diff`, `apply`, `sync` and `push`, on a sandbox that is running or stopped.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vmrun_workspace::{Merged, Workspace};

use crate::shares::Shared;
use crate::state::Record;
use crate::supervisor::control::Order;
use crate::{Folders, Handle, advise};

impl Handle {
    /// Fails for a sandbox whose project is the user's own folder.
    pub fn require_clone(&self) -> Result<Record> {
        let record = self.record()?;
        if record.workspace.shared {
            return Err(advise(
                format!("the sandbox {} works in your own files", self.name),
                "`git diff` shows its changes",
            ));
        }
        Ok(record)
    }

    /// Fails for a sandbox whose project is not the user's.
    pub fn require_own_project(&self) -> Result<Record> {
        let (name, record) = (&self.name, self.require_clone()?);
        if record.workspace.review.is_some() {
            let hint = format!("`vmrun diff {name}` shows what changed, and `vmrun cp` copies files");
            return Err(advise(
                format!("the sandbox {name} holds a pull request, which is kept apart from your work"),
                hint,
            ));
        }
        Ok(record)
    }

    /// The project as it is now, or as it was last saved.
    pub fn latest(&self) -> Result<Workspace> {
        self.ask::<()>(&Order::Save)?;
        self.workspace()
    }

    /// The same, with its branch brought up to date if it is running.
    pub fn returned(&self) -> Result<Workspace> {
        self.ask::<()>(&Order::Return)?;
        self.workspace()
    }

    /// As it was last saved.
    pub fn workspace(&self) -> Result<Workspace> {
        Ok(Workspace::open(self.record()?.workspace, &self.folder.join("repository"))?)
    }

    /// Also gives the folder that holds whatever was replaced.
    pub fn apply(&self, named: &[PathBuf]) -> Result<(Merged, PathBuf)> {
        let record = self.require_own_project()?;
        let named =
            named.iter().map(|path| from_root(path, record.workspace.project.root())).collect::<Result<Vec<_>>>()?;
        require_no_live_writer(&self.folders, record.workspace.project.root())?;
        let backup = self.folders.data.join(format!("replaced/{}-{}", self.name, crate::since_epoch().as_millis()));
        if let Some(merged) = self.ask(&Order::Apply { named: named.clone(), backup: backup.clone() })? {
            return Ok((merged, backup));
        }
        let (sandbox, mut record) = self.lock()?;
        let mut workspace = sandbox.workspace(&record)?;
        let merged = workspace.apply(&named, &backup)?;
        // For a folder that is no repository, this is how work comes back.
        if record.all_saved && !workspace.state.project.is_repository() {
            record.unreturned = !workspace.give_back(&record.branch)?.is_complete();
        }
        record.workspace = workspace.state;
        sandbox.write(&record)?;
        Ok((merged, backup))
    }

    /// Gives `None` for a stopped sandbox, which must be started with [`crate::Task::Sync`].
    pub fn sync(&self) -> Result<Option<Merged>> {
        self.require_own_project()?;
        self.ask(&Order::Sync)
    }
}

/// A guest that can write there could swap a folder for a link between our look at a path and our use of it.
pub(crate) fn require_no_live_writer(folders: &Folders, place: &Path) -> Result<()> {
    for other in Handle::all(folders)?.iter().filter(|other| other.is_running()) {
        let record = other.record()?;
        if let Some(folder) = record
            .shares
            .iter()
            .filter_map(Shared::writable_folder)
            .find(|folder| place.starts_with(folder) || folder.starts_with(place))
        {
            let message = format!("the sandbox {} is running, and can write in {}", other.name, folder.display());
            return Err(advise(message, format!("`vmrun stop {}` ends it", other.name)));
        }
    }
    Ok(())
}

/// A path that the user typed, from the project's root. It need not exist. Outside the project, a relative path is
/// taken from its root.
pub(crate) fn from_root(path: &Path, root: &Path) -> Result<OsString> {
    let here = std::env::current_dir().ok().filter(|here| here.starts_with(root)).unwrap_or_else(|| root.into());
    let whole = tidied(&here.join(path));
    let inside = whole.strip_prefix(root).ok().filter(|inside| !inside.as_os_str().is_empty());
    Ok(inside.with_context(|| format!("{} is not a path inside the project", path.display()))?.into())
}

/// Without `.` and `..`, by the text alone.
pub(crate) fn tidied(path: &Path) -> PathBuf {
    let mut whole = PathBuf::new();
    for part in path.components() {
        if part == std::path::Component::ParentDir {
            whole.pop();
        } else {
            whole.push(part)
        }
    }
    whole
}
