//! Comparing and editing trees in the private repository.

use std::io::{BufRead, BufReader};

use crate::git::{Git, Oid};
use crate::{Error, Workspace};

pub const LINK: u32 = 0o12_0000;
pub const SUBMODULE: u32 = 0o16_0000;

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    pub mode: u32,
    pub oid: Oid,
}

/// A path that differs between two trees. `None` means that it is absent.
#[derive(Debug, Clone)]
pub struct Change {
    pub path: Vec<u8>,
    pub before: Option<Entry>,
    pub after: Option<Entry>,
}

impl Change {
    pub fn shown(&self) -> String {
        String::from_utf8_lossy(&self.path).into()
    }

    pub fn involves(&self, mode: u32) -> bool {
        self.before.iter().chain(&self.after).any(|entry| entry.mode == mode)
    }
}

pub fn of(git: &Git, commit: &Oid) -> Result<Oid, Error> {
    git.call(["rev-parse", &format!("{commit}^{{tree}}")]).limited().oid()
}

/// Hands over one at a time, so that the caller can give up before they fill its memory.
pub fn each_change(
    git: &Git,
    from: &Oid,
    to: &Oid,
    mut take: impl FnMut(Change) -> Result<(), Error>,
) -> Result<(), Error> {
    if from == to {
        return Ok(());
    }
    let call = git.call(["diff-tree", "-r", "-z", "--no-abbrev"]).arg(from).arg(to).limited();
    call.read(|output| {
        let mut records = BufReader::new(output).split(0);
        while let (Some(line), Some(path)) = (records.next(), records.next()) {
            take(read_change(&line?, path?)?)?;
        }
        Ok(())
    })
}

fn read_change(line: &[u8], path: Vec<u8>) -> Result<Change, Error> {
    let entry = |mode: &str, oid: &str| {
        Some(Entry {
            mode: u32::from_str_radix(mode, 8).ok().filter(|&mode| mode != 0)?,
            oid: Oid::parse(oid.as_bytes()).ok()?,
        })
    };
    match String::from_utf8_lossy(line).trim_start_matches(':').split(' ').collect::<Vec<_>>()[..] {
        [old_mode, new_mode, old, new, _] => {
            Ok(Change { path, before: entry(old_mode, old), after: entry(new_mode, new) })
        }
        _ => Err(Error::Unusable("git's diff has a form that vmrun does not know".into())),
    }
}

impl Workspace {
    pub(crate) fn changes(&self, from: &Oid, to: &Oid) -> Result<Vec<Change>, Error> {
        let mut changes = Vec::new();
        each_change(&self.private, from, to, |change| {
            changes.push(change);
            Ok(())
        })?;
        Ok(changes)
    }

    pub(crate) fn tree_of(&self, commit: &Oid) -> Result<Oid, Error> {
        of(&self.private, commit)
    }

    pub(crate) fn empty_tree(&self) -> Result<Oid, Error> {
        self.private.call(["mktree"]).oid()
    }

    /// Sets or removes paths in a tree.
    pub(crate) fn edit_tree<'a>(
        &self,
        tree: &Oid,
        edits: impl IntoIterator<Item = (&'a [u8], Option<&'a Entry>)>,
    ) -> Result<Oid, Error> {
        let mut edits: Vec<_> = edits.into_iter().collect();
        if edits.is_empty() {
            return Ok(tree.clone());
        }
        // Removals go first, since a file may take the place of a folder.
        edits.sort_by_key(|(_, entry)| entry.is_some());
        let absent = format!("0 {}\t", "0".repeat(tree.as_str().len()));
        let lines = edits.into_iter().flat_map(|(path, entry)| {
            [
                entry.map_or_else(|| absent.clone(), |entry| format!("{:o} {}\t", entry.mode, entry.oid)).as_bytes(),
                path,
                b"\0",
            ]
            .concat()
        });
        let scratch = tempfile::tempdir_in(&self.folder)?;
        let git = self.private.with("GIT_INDEX_FILE", scratch.path().join("index"));
        git.call(["read-tree", tree.as_str()]).output()?;
        git.call(["update-index", "-z", "--add", "--replace", "--index-info"]).feed(&lines.collect::<Vec<_>>())?;
        git.call(["write-tree", "--missing-ok"]).oid()
    }

    /// `tree` with the later side of each change.
    pub(crate) fn with_changes(&self, tree: &Oid, changes: &[Change]) -> Result<Oid, Error> {
        self.edit_tree(tree, changes.iter().map(|change| (&change.path[..], change.after.as_ref())))
    }
}
