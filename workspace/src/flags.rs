//! Finds changes that are valid, but that act on the host once they are checked out or pushed.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read};

use crate::git::{Oid, records};
use crate::tree::{Change, Entry, LINK, SUBMODULE};
use crate::{Error, Workspace, names};

/// Each link or `.gitignore` takes a run of git to read. Past this many of a kind, the rest are flagged unread.
const MAX_READ: usize = 200;
const MAX_LINK_BYTES: u64 = 4096;
const MAX_IGNORE_BYTES: u64 = 1 << 20;

impl Workspace {
    /// Paths, each with what is worth a look.
    pub(crate) fn flags(&self, from: &Oid, to: &Oid) -> Result<Vec<(String, String)>, Error> {
        let changes = self.changes(from, to)?;
        let mut spellings = HashMap::<_, Vec<u8>>::new();
        let mut clashes = HashSet::new();
        if changes.iter().any(|change| change.before.is_none()) {
            for path in records(&self.private.call(["ls-tree", "-r", "-t", "-z", "--name-only", to.as_str()]).output()?)
            {
                if let Some(other) = spellings.insert(String::from_utf8_lossy(path).to_lowercase(), path.into()) {
                    clashes.extend([other, path.into()]);
                }
            }
        }
        let (mut links_read, mut ignores_read) = (0, 0);
        let mut flags = Vec::new();
        for change in &changes {
            let (path, is_new) = (&change.path, change.before.is_none());
            let is_link = change.after.as_ref().is_some_and(|entry| entry.mode == LINK);
            let is_ignore = is_ignore_file(change);
            links_read += usize::from(is_link);
            ignores_read += usize::from(is_ignore);
            let folders = path.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(end, _)| &path[..end]);
            let reasons = [
                (
                    is_link && (links_read > MAX_READ || self.leads_outside(change)?),
                    "a link that may lead out of the project",
                ),
                (names::is_protected(path), "hooks or settings that tools act on unasked"),
                (
                    is_ignore && (ignores_read > MAX_READ || self.unignores(change)?),
                    "it makes git stop ignoring something",
                ),
                (names::is_ci(path), "CI configuration"),
                (change.involves(SUBMODULE), "a submodule"),
                (
                    is_new && path.rsplit(|&byte| byte == b'/').next() == Some(b"HEAD"),
                    "its folder may be a bare repository",
                ),
                (is_new && String::from_utf8_lossy(path).contains(char::is_control), "a control character in its name"),
                (
                    is_new && folders.chain([&path[..]]).any(|start| clashes.contains(start)),
                    "it differs from another path only in case",
                ),
            ];
            flags.extend(
                reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| (change.shown(), reason.into())),
            );
        }
        Ok(flags)
    }

    /// Whether this is a `.gitignore` that loses a pattern or gains an exception. What the user has under it would then
    /// go into the next sandbox.
    pub(crate) fn unignores(&self, change: &Change) -> Result<bool, Error> {
        if !is_ignore_file(change) {
            return Ok(false);
        }
        let read = |entry: &Option<Entry>| {
            entry.as_ref().map_or(Ok(Vec::new()), |entry| self.start_of(entry, MAX_IGNORE_BYTES))
        };
        let (before, after) = (read(&change.before)?, read(&change.after)?);
        let patterns = |text: &[u8]| -> Vec<Vec<u8>> {
            let lines = text.trim_prefix("\u{feff}".as_bytes()).split(|&byte| byte == b'\n');
            lines
                .filter(|line| !line.trim_ascii().is_empty() && !line.starts_with(b"#"))
                .map(|line| line.trim_suffix(b"\r").into())
                .collect()
        };
        // The old patterns must all be there in their order, and the new ones may only ignore more.
        let mut old = patterns(&before).into_iter().peekable();
        let adds_exception =
            patterns(&after).iter().any(|pattern| old.next_if_eq(pattern).is_none() && pattern.starts_with(b"!"));
        Ok(adds_exception || old.peek().is_some() || change.involves(LINK) || after.len() as u64 == MAX_IGNORE_BYTES)
    }

    fn start_of(&self, entry: &Entry, limit: u64) -> Result<Vec<u8>, Error> {
        self.private.call(["cat-file", "blob", entry.oid.as_str()]).read(|contents| {
            let mut start = Vec::new();
            (&mut *contents).take(limit).read_to_end(&mut start)?;
            io::copy(contents, &mut io::sink())?;
            Ok(start)
        })
    }

    fn leads_outside(&self, link: &Change) -> Result<bool, Error> {
        let Some(entry) = &link.after else { return Ok(false) };
        let target = self.start_of(entry, MAX_LINK_BYTES)?;
        let parts: Vec<_> = target.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b".")).collect();
        let ups = parts.iter().take_while(|part| **part == b"..").count();
        let depth = link.path.iter().filter(|&&byte| byte == b'/').count();
        // A `..` after a name climbs from wherever that name leads, which may itself be a link.
        let is_odd = |part: &&[u8]| *part == b".." || part.eq_ignore_ascii_case(b".git");
        Ok(target.starts_with(b"/") || ups > depth || parts[ups..].iter().any(is_odd))
    }
}

fn is_ignore_file(change: &Change) -> bool {
    change.path.rsplit(|&byte| byte == b'/').next() == Some(b".gitignore") && !change.involves(SUBMODULE)
}
