//! A three-way merge, file by file, with git's own text merge and no driver from anyone's configuration.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use crate::git::Oid;
use crate::tree::{Change, Entry, LINK, SUBMODULE};
use crate::{Error, Workspace};

#[derive(Default)]
pub struct Merge {
    /// What must change on our side.
    pub changes: Vec<Change>,
    pub conflicts: Vec<String>,
}

impl Workspace {
    /// Merges `theirs`, which are changes from the baseline, with all that `ours` has changed since then.
    pub(crate) fn merge(&self, ours: &Oid, theirs: &[Change]) -> Result<Merge, Error> {
        let our_changes = self.changes(&self.state.baseline, ours)?;
        let by_path: HashMap<_, _> = our_changes.iter().map(|change| (&change.path, &change.after)).collect();
        let mut merge = Merge::default();
        for change in theirs {
            let before = by_path.get(&change.path).map_or(&change.before, |ours| *ours).clone();
            let after = match (&change.before, &before, &change.after) {
                (_, ours, theirs) if ours == theirs => continue,
                (base, ours, theirs) if base == ours => Some(theirs.clone()),
                (Some(base), Some(ours), Some(theirs)) => self.merge_file(base, ours, theirs)?.map(Some),
                _ => None,
            };
            match after {
                Some(after) => merge.changes.push(Change { path: change.path.clone(), before, after }),
                None => merge.conflicts.push(change.shown()),
            }
        }

        // One side may have made a file where the other made a folder.
        let files: BTreeMap<_, _> =
            our_changes.iter().chain(&merge.changes).map(|change| (&change.path[..], change.after.is_some())).collect();
        for (path, _) in files.iter().filter(|(_, exists)| **exists) {
            let mut folders = (0..path.len()).filter(|&end| path[end] == b'/').map(|end| &path[..end]);
            if folders.any(|folder| files.get(folder) == Some(&true)) {
                merge.conflicts.push(String::from_utf8_lossy(path).into());
            }
        }
        Ok(merge)
    }

    /// Gives `None` for a conflict, which a binary file or a link always is.
    fn merge_file(&self, base: &Entry, ours: &Entry, theirs: &Entry) -> Result<Option<Entry>, Error> {
        if [base, ours, theirs].iter().any(|entry| matches!(entry.mode, LINK | SUBMODULE)) {
            return Ok(None);
        }
        let mode = if ours.mode == base.mode { theirs.mode } else { ours.mode };
        if ours.oid == base.oid || theirs.oid == base.oid || ours.oid == theirs.oid {
            return Ok(Some(Entry { mode, oid: if ours.oid == base.oid { theirs } else { ours }.oid.clone() }));
        }
        let scratch = tempfile::tempdir_in(&self.folder)?;
        let mut call = self.private.call(["merge-file", "--stdout", "--quiet"]);
        for (name, entry) in [("ours", ours), ("base", base), ("theirs", theirs)] {
            let mut file = fs::File::create(scratch.path().join(name))?;
            let blob = self.private.call(["cat-file", "blob", entry.oid.as_str()]);
            blob.read(|contents| Ok(std::io::copy(contents, &mut file)?))?;
            call = call.arg(scratch.path().join(name));
        }
        match call.output() {
            Ok(merged) => Ok(Some(Entry {
                mode,
                oid: Oid::parse(&self.private.call(["hash-object", "-w", "--stdin"]).feed(&merged)?)?,
            })),
            Err(Error::Git { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
