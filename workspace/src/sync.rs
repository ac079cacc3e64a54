//! Merges the user's newer work into the sandbox.

use std::io;

use vmrun_protocol::User;
use vmrun_protocol::process::{Command, Runner, View};

use crate::git::{os_string, revisions};
use crate::tree::{Change, SUBMODULE};
use crate::{Error, Merged, Snapshot, Workspace};

const SYNC_SCRIPT: &str = include_str!("../guest/sync.sh");

impl Workspace {
    /// Changes the guest's files: all that the user has changed since the baseline or, on a conflict, none. If the
    /// guest has made no commit of its own, its branch also moves up to the user's.
    pub fn sync(&mut self, guest: &dyn Runner) -> Result<Merged, Error> {
        let saved = self.save(guest)?.then(|| self.state.saved.clone()).flatten();
        let saved = saved.ok_or_else(|| Error::Unusable("the project has been deleted inside the sandbox".into()))?;
        let snapshot = Snapshot::take(&self.state.project, &self.state.selection, &self.folder)?;
        self.state.selection.check_history(&self.private, &snapshot.tips())?;
        let mut theirs = self.changes(&self.state.baseline, &snapshot.work)?;
        // A file that was applied by name is in the baseline, but a snapshot leaves it out. That is no change.
        let is_left_out = |change: &Change| {
            let path = os_string(&change.path);
            let is_on_disk =
                self.state.project.root().join(&path).symlink_metadata().is_ok_and(|found| !found.is_dir());
            snapshot.secrets.contains(&path) || change.after.is_none() && is_on_disk
        };
        theirs.retain(|change| !change.involves(SUBMODULE) && !is_left_out(change));
        let merge = self.merge(&saved.tree, &theirs)?;
        if !merge.conflicts.is_empty() {
            return Ok(Merged { conflicts: merge.conflicts, ..Merged::default() });
        }

        let is_newer = |head: &&_| {
            let older = self.state.head.iter();
            self.private
                .call(["rev-list", "--stdin", "-1"])
                .feed(&revisions(older, [*head]))
                .is_ok_and(|lost| lost.is_empty())
        };
        let follows = saved.head == self.state.head && snapshot.head != saved.head;
        let new_head = snapshot.head.as_ref().filter(|_| follows).filter(is_newer);
        let empty = self.empty_tree()?;
        let before =
            self.edit_tree(&empty, merge.changes.iter().map(|change| (&change.path[..], change.before.as_ref())))?;
        let after = self.with_changes(&empty, &merge.changes)?;
        let arguments = [&before, &after].into_iter().chain(new_head).map(|oid| oid.as_str().into());
        let command = Command::script(
            SYNC_SCRIPT,
            [self.path_from_tools("")].into_iter().chain(arguments),
            User::Agent,
            View::Tools,
        );
        let wanted = revisions([&before, &after].into_iter().chain(new_head), &self.state.given);
        self.with_pack(&wanted, |pack| guest.run(command, pack, &mut io::sink()))?;

        if let Some(head) = new_head {
            self.state.given.push(head.clone());
            self.state.head = Some(head.clone());
        }
        self.state.baseline = self.with_changes(&self.state.baseline, &theirs)?;
        // Files that the sandbox made, and that came back by `apply`, are still the sandbox's work.
        let earlier = std::mem::take(&mut self.state.untracked);
        let arrived = |change: &&Change| {
            theirs.iter().any(|theirs| theirs.path == change.path)
                || earlier.iter().any(|(path, _)| *path == change.path)
        };
        self.state.untracked = crate::untracked(self.changes(&snapshot.staged, &snapshot.work)?.iter().filter(arrived));
        self.save(guest)?;
        Ok(Merged { changed: merge.changes.iter().map(Change::shown).collect(), ..Merged::default() })
    }
}
