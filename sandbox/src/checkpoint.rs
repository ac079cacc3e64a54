//! Copies of a sandbox's disk, to go back to or to start another sandbox from. The disk holds only what the sandbox
//! wrote and is copied without its holes, so that is what a copy costs, on any file system.

use std::fs::{self, File};
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use vmrun_protocol::{Reply, Request, frame};
use vmrun_workspace::{State, Workspace};

use crate::image::copy_sparse;
use crate::machine::{Link, silence};
use crate::state::{Name, Record, Sandbox};
use crate::stored::{self, Stored};
use crate::supervisor::control::Order;
use crate::{Handle, advise};

const FOLDER: &str = "checkpoints";
const FREEZE_TIME: Duration = Duration::from_secs(300);

/// `checkpoints/N.json`, which is written once `checkpoints/N.disk` is whole.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub number: u32,
    /// Seconds since 1970.
    pub time: u64,
    pub label: Option<String>,
    /// A rewind made it, of the present that it left.
    pub is_automatic: bool,
    /// That present had work which could not be brought back, and which is now only here.
    pub holds_work: bool,
    workspace: State,
}

impl Stored for Checkpoint {
    const FORMAT: u32 = 2;
}

fn path(folder: &Path, number: u32, extension: &str) -> PathBuf {
    folder.join(format!("{FOLDER}/{number}.{extension}"))
}

fn list(folder: &Path) -> Result<Vec<Checkpoint>> {
    let paths = fs::read_dir(folder.join(FOLDER)).into_iter().flatten().flatten().map(|entry| entry.path());
    let records = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
    let mut all = records.filter_map(|path| stored::read(&path).transpose()).collect::<Result<Vec<Checkpoint>>>()?;
    all.sort_by_key(|checkpoint| checkpoint.number);
    Ok(all)
}

/// `thaw` is called as soon as the disk has been read.
fn take(folder: &Path, workspace: &State, describe: impl FnOnce(&mut Checkpoint), thaw: impl FnOnce()) -> Result<u32> {
    let (number, time) = (list(folder)?.last().map_or(1, |last| last.number + 1), crate::since_epoch().as_secs());
    let mut checkpoint =
        Checkpoint { number, time, label: None, is_automatic: false, holds_work: false, workspace: workspace.clone() };
    describe(&mut checkpoint);
    fs::create_dir_all(folder.join(FOLDER))?;
    copy_disk(&folder.join("disk"), &path(folder, number, "disk"), thaw)?;
    stored::write(&path(folder, number, "json"), &checkpoint).map(|()| number)
}

/// A copy that fails, on a full disk say, leaves nothing behind.
fn copy_disk(from: &Path, to: &Path, once_read: impl FnOnce()) -> Result<()> {
    let _ = fs::remove_file(to);
    let copied = copy_sparse(from, to);
    once_read();
    copied.and_then(|()| Ok(File::open(to)?.sync_all()?)).inspect_err(|_| drop(fs::remove_file(to)))
}

/// The guest flushes its disk, and writes nothing more until the connection is dropped.
pub(crate) fn freeze(guest: &Link) -> Result<UnixStream> {
    let frozen = guest.send(&Request::Freeze)?;
    frozen.set_read_timeout(Some(FREEZE_TIME))?;
    frame::read::<Reply>(&frozen).map_err(silence)?.map_err(|message| anyhow!("{message:.300}"))?;
    Ok(frozen)
}

pub(crate) fn any_in(folder: &Path) -> bool {
    folder.join(FOLDER).exists()
}

pub(crate) fn of_running(
    sandbox: &Sandbox,
    workspace: &mut Workspace,
    guest: &Link,
    label: Option<String>,
) -> Result<u32> {
    // The disk is what counts. A project that cannot be saved just now is all the more worth a checkpoint.
    let _ = workspace.save(guest);
    let frozen = freeze(guest)?;
    take(sandbox.folder(), &workspace.state, |checkpoint| checkpoint.label = label, || drop(frozen))
}

impl Handle {
    pub fn checkpoints(&self) -> Result<Vec<Checkpoint>> {
        list(&self.folder)
    }

    /// Gives its number.
    pub fn checkpoint(&self, label: Option<String>) -> Result<u32> {
        self.require_clone()?;
        if let Some(number) = self.ask(&Order::Checkpoint(label.clone()))? {
            return Ok(number);
        }
        let (_lock, record) = self.lock()?;
        take(&self.folder, &record.workspace, |checkpoint| checkpoint.label = label, || ())
    }

    /// By its number or label, or else the latest that the user made.
    pub fn find_checkpoint(&self, wanted: Option<&str>) -> Result<Checkpoint> {
        let is_wanted = |checkpoint: &Checkpoint| match wanted {
            Some(wanted) => checkpoint.number.to_string() == wanted || checkpoint.label.as_deref() == Some(wanted),
            None => !checkpoint.is_automatic,
        };
        self.checkpoints()?.into_iter().rfind(is_wanted).ok_or_else(|| {
            let name = &self.name;
            let message = format!(
                "the sandbox {name} has no checkpoint{}",
                wanted.map(|wanted| format!(" {wanted}")).unwrap_or_default()
            );
            advise(message, format!("`vmrun checkpoint {name}` makes one, and with --list it shows them"))
        })
    }

    /// Returns a stopped sandbox to a checkpoint. Gives the number of the one that keeps the present.
    pub fn rewind(&self, to: Checkpoint) -> Result<u32> {
        let (sandbox, mut record) = self.lock()?;
        let describe =
            |present: &mut Checkpoint| (present.is_automatic, present.holds_work) = (true, record.unreturned);
        let present = take(&self.folder, &record.workspace, describe, || ())?;
        let disk = sandbox.path("disk.new");
        copy_disk(&path(&self.folder, to.number, "disk"), &disk, || ())?;
        (record.workspace, record.unreturned, record.all_saved) = (to.workspace.clone(), true, false);
        sandbox.write(&record)?;
        fs::rename(disk, sandbox.path("disk"))?;
        // Its work is the sandbox's own again.
        stored::write(&path(&self.folder, to.number, "json"), &Checkpoint { holds_work: false, ..to })?;
        Ok(present)
    }

    /// Makes a stopped sandbox that is a copy of a checkpoint, or of the present.
    pub fn fork(&self, from: Option<Checkpoint>, name: Option<Name>) -> Result<Self> {
        let record = self.require_clone()?;
        let is_named = name.is_some();
        let kind = record.agent.as_deref().unwrap_or("shell");
        let copy =
            name.map_or_else(|| Sandbox::claim_new(&self.folders, kind), |name| Sandbox::claim(&self.folders, name))?;
        if copy.record()?.is_some() {
            return Err(advise(format!("a sandbox is named {} already", copy.name), "choose another name"));
        }
        let filled = self.fill(&copy, Record { is_named, ..record }, from);
        filled.inspect_err(|_| drop(copy.remove())).context("cannot make the copy")?;
        Ok(Self::new(self.folders.clone(), copy.name))
    }

    fn fill(&self, copy: &Sandbox, mut record: Record, from: Option<Checkpoint>) -> Result<()> {
        copy.clear()?;
        record.workspace = match from {
            Some(from) => copy_disk(&path(&self.folder, from.number, "disk"), &copy.path("disk"), || ())
                .map(|()| from.workspace)?,
            None => {
                let present = self.find_checkpoint(Some(&self.checkpoint(None)?.to_string()))?;
                fs::remove_file(path(&self.folder, present.number, "json"))?;
                fs::rename(path(&self.folder, present.number, "disk"), copy.path("disk"))?;
                present.workspace
            }
        };
        for pinned in record.layers.iter().chain(&record.tools).map(String::as_str).chain(["kernel", "modules"]) {
            fs::hard_link(self.folder.join(pinned), copy.path(pinned))?;
        }
        copy_repository(&self.folder.join("repository"), &copy.path("repository"))?;
        record.become_copy(copy);
        copy.write(&record)
    }
}

/// Git never changes an object or a pack once it has its name, and those are the files that nobody may write to.
fn copy_repository(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        let copied = entry.metadata().and_then(|found| match found.is_dir() {
            true => copy_repository(&from, &to),
            false if found.permissions().readonly() => fs::hard_link(&from, &to),
            false => fs::copy(&from, &to).map(drop),
        });
        // A sandbox that runs makes and removes temporary files.
        copied.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
    }
    Ok(())
}
