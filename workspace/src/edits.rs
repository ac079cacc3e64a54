//! The short way in for a few unstaged edits: as plain files, which spares the guest from running git.

use std::fs;

use vmrun_protocol::{File, User};

use crate::git::{os_string, revisions};
use crate::{Error, Snapshot, Workspace};

const PLAIN_FILE: u32 = 0o10_0644;
const MAX_FILES: usize = 200;
/// They travel in one message.
const MAX_BYTES: u64 = 2 << 20;

impl Workspace {
    /// The files that turn the index into the work tree. `None` where that takes git: for a deletion, a link, a mode,
    /// a file that git converts on its way in or out, or too much.
    pub(crate) fn plain_edits(&self, snapshot: &Snapshot) -> Result<Option<Vec<File>>, Error> {
        let changes = self.changes(&snapshot.staged, &snapshot.work)?;
        if changes.len() > MAX_FILES {
            return Ok(None);
        }
        let (mut files, mut blobs, mut expected, mut room) = (Vec::new(), Vec::new(), Vec::new(), MAX_BYTES);
        for change in &changes {
            let is_plain = change.before.iter().chain(&change.after).all(|entry| entry.mode == PLAIN_FILE);
            let path = self.state.project.root().join(os_string(&change.path));
            let fits = path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() <= room);
            let Some(after) = change.after.as_ref().filter(|_| is_plain && fits) else { return Ok(None) };
            let Ok(contents) = fs::read(&path) else { return Ok(None) };
            room = room.saturating_sub(contents.len() as u64);
            expected.extend([format!("{} blob {}\n", after.oid, contents.len()).as_bytes(), &contents, b"\n"].concat());
            blobs.push(&after.oid);
            files.push(File::new(self.state.in_guest(&path), contents, User::Agent));
        }
        // This also finds a file that was edited again after it was recorded.
        let are_as_recorded =
            files.is_empty() || self.private.call(["cat-file", "--batch"]).feed(&revisions(blobs, []))? == expected;
        Ok(are_as_recorded.then_some(files))
    }
}
