//! Shows the sandbox's changes, and merges them into the user's work tree.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::git::{Git, os_string, records};
use crate::tree::{Change, SUBMODULE};
use crate::{Error, Selection, Snapshot, Workspace, names};

/// The result of `apply` or `sync`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Merged {
    pub changed: Vec<String>,
    /// If there are any, nothing was changed.
    pub conflicts: Vec<String>,
    /// Paths that were left alone, each with the reason.
    pub skipped: Vec<(String, String)>,
    /// Whether files were replaced, and so copied to the backup folder.
    pub backed_up: bool,
}

#[derive(Serialize)]
pub struct ChangedFile {
    pub path: String,
    pub change: &'static str,
    /// Why it deserves a look, if it does.
    pub flag: Option<String>,
}

impl Workspace {
    /// Gives `consume` what the last save changed since the baseline, in the format that `options` choose.
    pub fn diff(&self, options: &[&str], consume: impl FnOnce(&mut dyn Read) -> io::Result<()>) -> Result<(), Error> {
        let tree = self.state.saved.as_ref().map_or(&self.state.baseline, |saved| &saved.tree);
        let call = self.private.call([&["diff-tree", "-r", "--no-ext-diff", "--no-textconv"], options].concat());
        call.arg(&self.state.baseline).arg(tree).read(|output| Ok(consume(output)?))
    }

    /// The same changes as a list.
    pub fn changed_files(&self) -> Result<Vec<ChangedFile>, Error> {
        let Some(saved) = &self.state.saved else { return Ok(Vec::new()) };
        let flags: HashMap<_, _> = self.flags(&self.state.baseline, &saved.tree)?.into_iter().collect();
        let describe = |change: Change| {
            let kind = if change.before.is_none() {
                "added"
            } else if change.after.is_none() {
                "deleted"
            } else {
                "modified"
            };
            ChangedFile { flag: flags.get(&change.shown()).cloned(), path: change.shown(), change: kind }
        };
        Ok(self.changes(&self.state.baseline, &saved.tree)?.into_iter().map(describe).collect())
    }

    /// Merges the last save into the user's work tree: all of it or, on a conflict, none. Protected, hidden and
    /// ignored paths change only if they are in `named`. What is replaced is first copied into `backup`.
    pub fn apply(&mut self, named: &[OsString], backup: &Path) -> Result<Merged, Error> {
        let Some(saved) = self.state.saved.clone() else { return Ok(Merged::default()) };
        let user = self.state.project.git(&self.folder)?;
        let is_named = |change: &Change| named.iter().any(|path| path.as_bytes() == change.path);
        let all = self.changes(&self.state.baseline, &saved.tree)?;
        if let Some(path) = named.iter().find(|path| !all.iter().any(|change| path.as_bytes() == change.path)) {
            return Err(Error::Unusable(format!(
                "the sandbox has not changed {}; name each file as `vmrun diff` shows it",
                path.display()
            )));
        }
        let ignored = ignored(&user, &all)?;
        let mut merged = Merged::default();
        for inner in self
            .state
            .inner
            .iter()
            .filter(|inner| inner.saved.as_ref().is_some_and(|saved| saved.tree != inner.baseline))
        {
            let reason = "it is a repository of its own, whose work comes back as a branch there";
            merged.skipped.push((inner.project.root().to_string_lossy().into(), reason.into()));
        }
        let mut theirs = Vec::new();
        for change in all {
            match self.reason_to_skip(&change, &ignored).filter(|_| !is_named(&change) || change.involves(SUBMODULE)) {
                Some(reason) => merged.skipped.push((change.shown(), reason.into())),
                None => theirs.push(change),
            }
        }

        // Our side is all that is on disk at those paths, whatever its name.
        let everything = Selection {
            include: theirs.iter().map(|change| os_string(&change.path)).collect(),
            ..Selection::default()
        };
        let snapshot = Snapshot::take(&self.state.project, &everything, &self.folder)?;
        let on_disk = snapshot.ignored.as_ref().map(|tree| self.changes(&self.empty_tree()?, tree)).transpose()?;
        let ours = self.with_changes(&snapshot.work, &on_disk.unwrap_or_default())?;
        let merge = self.merge(&ours, &theirs)?;
        merged.conflicts = merge.conflicts;
        merged.conflicts.extend(self.obstacles(&merge.changes));
        if merged.conflicts.is_empty() {
            merged.backed_up = self.check_out(&user, &merge.changes, backup)?;
            merged.changed = merge.changes.iter().map(Change::shown).collect();
            self.state.baseline = self.with_changes(&self.state.baseline, &theirs)?;
        }
        Ok(merged)
    }

    fn reason_to_skip(&self, change: &Change, ignored: &HashSet<Vec<u8>>) -> Option<&'static str> {
        let path = &change.path;
        [
            (change.involves(SUBMODULE), "it is a repository of its own"),
            (names::is_protected(path), "tools on this machine act on it unasked"),
            (
                self.state.selection.hides(path) || names::is_secret(path) && !self.state.selection.includes(path),
                "it is hidden from the sandbox",
            ),
            (self.unignores(change).unwrap_or(true), "it makes git stop ignoring something"),
            (ignored.contains(path), "git ignores it here"),
        ]
        .into_iter()
        .find_map(|(applies, reason)| applies.then_some(reason))
    }

    /// New files whose place is taken by something that git does not track, and would remove without a word.
    fn obstacles(&self, changes: &[Change]) -> Vec<String> {
        let root = self.state.project.root();
        let removed: HashSet<_> = changes
            .iter()
            .filter(|change| change.after.is_none())
            .map(|change| root.join(os_string(&change.path)))
            .collect();
        let is_blocked = |change: &&Change| {
            let path = root.join(os_string(&change.path));
            let mut folders = path.ancestors().skip(1).take_while(|folder| *folder != root);
            let is_in_the_way = |folder: &Path| {
                let is_other =
                    folder.symlink_metadata().is_ok_and(|found| !found.is_dir() || folder.join(".git").exists());
                is_other && !removed.contains(folder)
            };
            folders.any(is_in_the_way) || holds_more_than(&path, &removed)
        };
        changes.iter().filter(|change| change.before.is_none()).filter(is_blocked).map(Change::shown).collect()
    }

    /// Lets git write the files, from an index that holds only them. It follows no link, and checks that none has
    /// changed again before it writes any. Gives whether it replaced something.
    fn check_out(&self, user: &Git, changes: &[Change], backup: &Path) -> Result<bool, Error> {
        let empty = self.empty_tree()?;
        let before = self.edit_tree(&empty, changes.iter().map(|change| (&change.path[..], change.before.as_ref())))?;
        let after = self.with_changes(&empty, changes)?;
        let scratch = tempfile::tempdir_in(&self.folder)?;
        let git = user
            .with("GIT_OBJECT_DIRECTORY", self.folder.join("objects"))
            .with("GIT_INDEX_FILE", scratch.path().join("index"));
        let read_tree = |options: &[&str]| {
            git.call([&["read-tree", "--no-sparse-checkout", "--no-recurse-submodules"], options].concat()).output()
        };
        read_tree(&[before.as_str()])?;
        if before != empty {
            std::fs::create_dir_all(backup)?;
            git.call(["checkout-index", "--all"])
                .arg(os_string(&[b"--prefix=", backup.as_os_str().as_bytes(), b"/"].concat()))
                .output()?;
        }
        git.call(["update-index", "-q", "--ignore-missing", "--refresh"]).output()?;
        read_tree(&["-m", "-u", "--dry-run", before.as_str(), after.as_str()])?;
        if let Err(error) = read_tree(&["-m", "-u", before.as_str(), after.as_str()]) {
            // Some files may have been written before the one that failed.
            let _ = read_tree(&[after.as_str()]).and_then(|_| read_tree(&["--reset", "-u", before.as_str()]));
            return Err(error);
        }
        Ok(before != empty)
    }
}

/// Whether there is anything at `path` besides folders and the files in `removed`.
fn holds_more_than(path: &Path, removed: &HashSet<std::path::PathBuf>) -> bool {
    match path.symlink_metadata() {
        Err(_) => false,
        Ok(found) if !found.is_dir() => !removed.contains(path),
        Ok(_) => path.read_dir().map_or(true, |mut entries| {
            entries.any(|entry| entry.map_or(true, |entry| holds_more_than(&entry.path(), removed)))
        }),
    }
}

/// The new paths that the user's own patterns ignore.
fn ignored(user: &Git, changes: &[Change]) -> Result<HashSet<Vec<u8>>, Error> {
    let new: Vec<_> = changes.iter().filter(|change| change.before.is_none()).collect();
    if new.is_empty() {
        return Ok(HashSet::new());
    }
    // An index that holds just these paths lets git match them without looking at the disk.
    let scratch = tempfile::tempdir()?;
    let git = user.with("GIT_INDEX_FILE", scratch.path().join("index"));
    let lines = new.iter().filter_map(|change| {
        Some([format!("100644 {}\t", change.after.as_ref()?.oid).as_bytes(), &change.path, b"\0"].concat())
    });
    git.call(["update-index", "-z", "--add", "--index-info"]).feed(&lines.flatten().collect::<Vec<_>>())?;
    Ok(records(&git.call(["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]).output()?)
        .map(<[u8]>::to_vec)
        .collect())
}
