//! `vmrun diff`, `apply` and `sync`, on a sandbox that is running or stopped.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use vmrun_workspace::{Merged, Project, Workspace};

use crate::state::{Name, Record, Sandbox};
use crate::supervisor::control::{self, Order};
use crate::{Folders, advise};

/// A sandbox that has a clone of its own.
pub struct Exchange {
    pub name: Name,
    folders: Folders,
    folder: PathBuf,
    root: PathBuf,
}

impl Exchange {
    /// With no name, the only sandbox of the project in the current folder.
    pub fn with(name: Option<Name>) -> Result<Self> {
        let folders = Folders::of_user()?;
        let name = name.map_or_else(|| only_sandbox(&folders), Ok)?;
        let folder = crate::state::folder_of(&folders, &name);
        let record = Record::read(&folder)?.ok_or_else(|| crate::state::unknown(&name))?;
        if record.workspace.shared {
            return Err(advise(format!("the sandbox {name} works in your own files"), "`git diff` shows its changes"));
        }
        Ok(Self { name, folders, folder, root: record.workspace.project.root().into() })
    }

    /// The project as it is now, or as it was last saved.
    pub fn latest(&self) -> Result<Workspace> {
        control::send(&self.folder, &Order::Save)?;
        let record = Record::read(&self.folder)?.ok_or_else(|| crate::state::unknown(&self.name))?;
        Ok(Workspace::open(record.workspace, &self.folder.join("repository"))?)
    }

    /// Also gives the folder that holds whatever was replaced.
    pub fn apply(&self, named: &[PathBuf]) -> Result<(Merged, PathBuf)> {
        let named = named.iter().map(|path| from_root(path, &self.root)).collect::<Result<Vec<_>>>()?;
        let backup = self.folders.data.join(format!("replaced/{}-{}", self.name, crate::since_epoch().as_millis()));
        if let Some(merged) =
            control::send(&self.folder, &Order::Apply { named: named.clone(), backup: backup.clone() })?
        {
            return Ok((merged, backup));
        }
        let sandbox = Sandbox::open(&self.folders, self.name.clone())?;
        let mut record = sandbox.record()?.ok_or_else(|| crate::state::unknown(&self.name))?;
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
        control::send(&self.folder, &Order::Sync)
    }
}

fn only_sandbox(folders: &Folders) -> Result<Name> {
    let project = Project::find(&std::env::current_dir()?)?;
    let mut all = Sandbox::list(folders)?;
    all.retain(|sandbox| sandbox.record.as_ref().is_ok_and(|record| record.workspace.project.root() == project.root()));
    match &all[..] {
        [only] => Ok(only.name.clone()),
        [] => Err(advise("this project has no sandbox", "`vmrun ls` lists those of all projects")),
        _ => {
            let names: Vec<_> = all.iter().map(|sandbox| sandbox.name.to_string()).collect();
            Err(advise(
                format!("this project has {} sandboxes", all.len()),
                format!("name one of them: {}", names.join(", ")),
            ))
        }
    }
}

/// A path that the user typed, from the project's root. It need not exist. Outside the project, a relative path is
/// taken from its root.
pub(crate) fn from_root(path: &Path, root: &Path) -> Result<OsString> {
    let here = std::env::current_dir().ok().filter(|here| here.starts_with(root)).unwrap_or_else(|| root.into());
    let mut whole = PathBuf::new();
    for part in here.join(path).components() {
        if part == std::path::Component::ParentDir {
            whole.pop();
        } else {
            whole.push(part)
        }
    }
    let inside = whole.strip_prefix(root).ok().filter(|inside| !inside.as_os_str().is_empty());
    Ok(inside.with_context(|| format!("{} is not a path inside the project", path.display()))?.into())
}
