//! Finds changes that are valid, but that act on the host once they are checked out or pushed.

use std::collections::HashMap;

use crate::git::{Oid, records};
use crate::tree::{Change, LINK, SUBMODULE};
use crate::{Error, Workspace, names};

/// Each link takes a run of git to read. Past this many, the rest are flagged unread.
const MAX_LINKS_READ: usize = 200;
const MAX_LINK_BYTES: u64 = 4096;

impl Workspace {
    /// Paths, each with what is worth a look.
    pub(crate) fn flags(&self, from: &Oid, to: &Oid) -> Result<Vec<(String, String)>, Error> {
        let changes = self.changes(from, to)?;
        let mut spellings = HashMap::<_, Vec<u8>>::new();
        let mut clashes = Vec::new();
        if changes.iter().any(|change| change.before.is_none()) {
            for path in records(&self.private.call(["ls-tree", "-r", "-t", "-z", "--name-only", to.as_str()]).output()?)
            {
                if let Some(other) = spellings.insert(String::from_utf8_lossy(path).to_lowercase(), path.into()) {
                    clashes.extend([other, path.into()]);
                }
            }
        }
        let mut links_read = 0;
        let mut flags = Vec::new();
        for change in &changes {
            let (path, is_new) = (&change.path, change.before.is_none());
            let is_link = change.after.as_ref().is_some_and(|entry| entry.mode == LINK);
            links_read += usize::from(is_link);
            let reasons = [
                (
                    is_link && (links_read > MAX_LINKS_READ || self.leads_outside(change)?),
                    "a link that may lead out of the project",
                ),
                (names::is_protected(path), "hooks or settings that tools act on unasked"),
                (names::is_ci(path), "CI configuration"),
                (change.involves(SUBMODULE), "a submodule"),
                (
                    is_new && path.rsplit(|&byte| byte == b'/').next() == Some(b"HEAD"),
                    "its folder may be a bare repository",
                ),
                (is_new && String::from_utf8_lossy(path).contains(char::is_control), "a control character in its name"),
                (
                    is_new && clashes.iter().any(|clash| names::is_within(path, clash)),
                    "it differs from another path only in case",
                ),
            ];
            flags.extend(
                reasons.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| (change.shown(), reason.into())),
            );
        }
        Ok(flags)
    }

    fn leads_outside(&self, link: &Change) -> Result<bool, Error> {
        let Some(entry) = &link.after else { return Ok(false) };
        let target =
            self.private.call(["cat-file", "blob", entry.oid.as_str()]).stream(&mut std::io::empty(), |contents| {
                let mut start = Vec::new();
                std::io::Read::read_to_end(&mut std::io::Read::take(&mut *contents, MAX_LINK_BYTES), &mut start)?;
                std::io::copy(contents, &mut std::io::sink())?;
                Ok(start)
            })?;
        let parts: Vec<_> = target.split(|&byte| byte == b'/').filter(|part| !matches!(*part, b"" | b".")).collect();
        let ups = parts.iter().take_while(|part| **part == b"..").count();
        let depth = link.path.iter().filter(|&&byte| byte == b'/').count();
        // A `..` after a name climbs from wherever that name leads, which may itself be a link.
        let is_odd = |part: &&[u8]| *part == b".." || part.eq_ignore_ascii_case(b".git");
        Ok(target.starts_with(b"/") || ups > depth || parts[ups..].iter().any(is_odd))
    }
}
