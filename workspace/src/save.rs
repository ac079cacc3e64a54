//! Takes the guest's work into the private repository. All that the guest says here is hostile input.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use vmrun_protocol::process::{Command, Runner, View};
use vmrun_protocol::{DISK_FOLDER, LAYERS_FOLDER, SANDBOX_FROM_TOOLS, SHARED_GIT_FOLDER, User, disk};

use crate::git::{Oid, os_string, revisions};
use crate::seed::INDEX_SETTINGS;
use crate::{Error, State, Workspace};

const SAVE_SCRIPT: &str = include_str!("../guest/save.sh");
const MAX_RECORDS: usize = 10_000;
const MAX_RECORD_BYTES: u64 = 5000;
/// What the file of one ref takes on the host's disk.
const REF_BYTES: u64 = 4096;

/// The guest's project at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    /// `None` if it has no commit, or no repository any more.
    pub(crate) head: Option<Oid>,
    /// The work tree, without ignored files.
    pub(crate) tree: Oid,
    /// Its branches and stashes.
    pub(crate) tips: Vec<Oid>,
    /// Repositories inside the project, whose files are not in `tree`.
    pub(crate) nested: Vec<OsString>,
}

impl Saved {
    pub(crate) fn commits(&self) -> impl Iterator<Item = &Oid> {
        self.head.iter().chain(&self.tips)
    }

    /// The commits, and then the tree.
    pub(crate) fn objects(&self) -> impl Iterator<Item = &Oid> {
        self.commits().chain([&self.tree])
    }
}

impl State {
    /// Records what a save would find in a guest that has changed nothing.
    fn save_as_given(&mut self) {
        let (head, tree) = (self.head.clone(), self.baseline.clone());
        self.saved = Some(Saved { head, tree, tips: Vec::new(), nested: Vec::new() });
        self.inner.iter_mut().for_each(Self::save_as_given);
    }
}

impl Workspace {
    /// Saves the guest's project. Gives `false` if it has been deleted, and then the last save still stands.
    pub fn save(&mut self, guest: &dyn Runner) -> Result<bool, Error> {
        if let Some(&untouched) = self.untouched.get()
            && guest.fingerprint(self.state.place())? == Some(untouched)
        {
            self.state.save_as_given();
            return Ok(true);
        }
        let state = &self.state;
        let arguments = [
            self.path_from_tools(""),
            self.path_from_tools(&format!("{LAYERS_FOLDER}/{}", disk::PROJECT)),
            Path::new(&self.path_from_tools(&format!("{DISK_FOLDER}/saves"))).join(".git").into(),
            format!("{}{INDEX_SETTINGS}", state.project.format_config()).into(),
            SANDBOX_FROM_TOOLS.into(),
            if state.shared { format!("{SANDBOX_FROM_TOOLS}{SHARED_GIT_FOLDER}").into() } else { OsString::new() },
        ];
        let earlier = state.saved.iter().flat_map(Saved::objects);
        let known = revisions(state.given.iter().chain([&state.baseline]).chain(earlier), []);

        let room = self.limits.pack_bytes.min(self.limits.stored_bytes.saturating_sub(state.stored_bytes));
        let mut received = Capped { file: tempfile::tempfile_in(&self.folder)?, room, overflowed: false };
        let ran =
            guest.run(Command::script(SAVE_SCRIPT, arguments, User::Root, View::Tools), &mut &known[..], &mut received);
        if received.overflowed {
            return Err(Error::Refused(format!("it is over the limit of {} MiB", room >> 20)));
        }
        ran?;
        received.file.rewind()?;
        let mut reader = BufReader::new(received.file);
        let Some(mut saved) = read_records(&mut reader)? else { return Ok(false) };
        let root = state.project.root();
        saved.nested.retain(|path| !state.inner.iter().any(|inner| inner.project.root() == root.join(path)));
        if self.state.saved.as_ref() != Some(&saved) {
            self.admit(&mut reader, &saved)?;
            let new_refs = self.keep_reachable(&saved)?;
            self.state.stored_bytes += room - received.room + REF_BYTES * new_refs as u64;
            let last_head = self.state.saved.replace(saved).and_then(|last| last.head);
            let earlier = &mut self.state.earlier_heads;
            earlier.extend(last_head.filter(|head| earlier.last() != Some(head)));
        }
        self.for_each_inner(|inner| inner.save(guest).map(drop))?;
        Ok(true)
    }

    /// Each commit that was ever a tip, and each work tree, gets a ref of its own, so that an agent that resets destroys nothing.
    /// Gives how many the last save did not have.
    fn keep_reachable(&self, saved: &Saved) -> Result<usize, Error> {
        let given = self.state.given.iter().chain([&self.state.baseline]).collect();
        let tips = &saved.objects().collect::<BTreeSet<_>>() - &given;
        if !tips.is_empty() {
            let updates: String = tips.iter().map(|tip| format!("update refs/saved/{tip} {tip}\n")).collect();
            self.private.call(["update-ref", "--stdin"]).feed(updates.as_bytes())?;
        }
        Ok(tips.difference(&self.state.saved.iter().flat_map(Saved::objects).collect()).count())
    }
}

fn read_records(reader: &mut impl BufRead) -> Result<Option<Saved>, Error> {
    let (mut head, mut tree, mut tips, mut nested) = (None, None, Vec::new(), Vec::new());
    for _ in 0..MAX_RECORDS {
        let mut record = Vec::new();
        reader.take(MAX_RECORD_BYTES).read_until(0, &mut record)?;
        let Some(record) = record.strip_suffix(b"\0") else { break };
        match record.splitn(2, |&byte| byte == b' ').collect::<Vec<_>>()[..] {
            [b"gone", _] => return Ok(None),
            [b"head", oid] => head = Some(Oid::parse(oid)?),
            [b"tree", oid] => tree = Some(Oid::parse(oid)?),
            [b"tip", oid] => tips.push(Oid::parse(oid)?),
            [b"nested", path] => nested.push(os_string(path)),
            [b""] if let Some(tree) = tree => return Ok(Some(Saved { head, tree, tips, nested })),
            _ => break,
        }
    }
    Err(Error::Refused("the sandbox's account of it makes no sense".into()))
}

/// Counts bytes as they arrive, so that a guest cannot fill the host's disk.
struct Capped {
    file: File,
    room: u64,
    overflowed: bool,
}

impl Write for Capped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.overflowed |= bytes.len() as u64 > self.room;
        self.room = self.room.checked_sub(bytes.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use proptest::prelude::*;

    use super::*;

    fn read(head: &str) -> Result<Option<Saved>, Error> {
        read_records(&mut format!("tree {}\0head {head}\0\0PACK", "a".repeat(40)).as_bytes())
    }

    #[test]
    fn g5_only_a_full_object_name_is_taken() {
        assert_eq!(read(&"b".repeat(40)).unwrap().unwrap().head.unwrap().as_str(), "b".repeat(40));
        for name in ["--upload-pack=x", "refs/heads/main", "HEAD~1", "bbbbbbb", &format!("{}^", "b".repeat(39))] {
            assert_matches!(read(name), Err(Error::Refused(_)), "{name}");
        }
    }

    #[test]
    fn an_account_has_a_limit_of_records_and_of_their_length() {
        let takes = |more: String| read_records(&mut format!("tree {}\0{more}\0", "a".repeat(40)).as_bytes()).is_ok();
        assert!(takes("nested a\0".repeat(MAX_RECORDS - 2)) && !takes("nested a\0".repeat(MAX_RECORDS)));
        assert!(takes(format!("nested {}\0", "a".repeat(4096))) && !takes(format!("nested {}\0", "a".repeat(5000))));
    }

    proptest! {
        #[test]
        fn no_account_is_taken_without_a_tree(noise in r"(head |tip |nested |[ab]{40}|\x00| ){0,12}") {
            prop_assert!(read_records(&mut noise.as_bytes()).is_err());
        }
    }

    #[test]
    fn fuzz_account_of_a_save() {
        let seed = format!("tree {0}\0head {0}\0tip {0}\0nested a\0\0PACK", "a".repeat(40));
        vmrun_fuzz::bytes("account_of_a_save", &[seed.as_bytes()], |mut bytes| {
            let saved = read_records(&mut bytes).ok().flatten();
            let mut names = saved.iter().flat_map(Saved::objects);
            assert!(names.all(|name| name.as_str().bytes().all(|byte| byte.is_ascii_hexdigit())));
        });
    }
}
