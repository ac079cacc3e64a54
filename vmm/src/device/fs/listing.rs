//! Listings of folders. The guest never opens one, which would cost it two requests even when it has the listing cached.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::fd::AsFd;

use rustix::fs::{self, Dir, Mode, OFlags};
use rustix::io::Errno;

use super::abi::{Entry, Listed, MAX_TRANSFER_BYTES, Name, Transfer};
use super::nodes::stat;
use super::{FileServer, Result};

/// In one folder, and in all the listings that are kept.
const MAX_LISTED_NAMES: usize = 2_000_000;
const MAX_LISTINGS: usize = 32;

/// What a folder held when it was last read from its start. It is kept only to save reading it again for each piece.
pub struct Listing {
    folder: u64,
    names: Vec<(u64, Vec<u8>)>,
}

/// It depends on the name alone, so a reader keeps its place whatever else is added or removed.
fn offset_after(name: &[u8]) -> u64 {
    match name {
        b"." => 1,
        b".." => 2,
        _ => (BuildHasherDefault::<DefaultHasher>::default().hash_one(name) >> 1).max(3),
    }
}

impl FileServer {
    /// Every name is looked up as it is listed, so a listing shows exactly what the rules let the guest reach.
    pub(super) fn list(&mut self, folder: u64, request: &Transfer) -> Result {
        let kept = self.listings.iter().position(|listing| listing.folder == folder);
        let kept = kept.and_then(|index| self.listings.remove(index)).filter(|_| request.offset != 0);
        let names = kept.map_or_else(|| self.names_in(folder), |listing| Ok(listing.names))?;
        let result = self.put_names(folder, &names, request);
        self.listings.push_front(Listing { folder, names });
        let mut total = 0;
        self.listings.truncate(MAX_LISTINGS);
        self.listings.retain(|listing| {
            total += listing.names.len();
            total <= MAX_LISTED_NAMES
        });
        result
    }

    fn put_names(&mut self, folder: u64, names: &[(u64, Vec<u8>)], request: &Transfer) -> Result {
        for &(next_offset, ref name) in &names[names.partition_point(|&(offset, _)| offset <= request.offset)..] {
            let end = self.reply.len() + (size_of::<Entry>() + size_of::<Listed>() + name.len()).next_multiple_of(8);
            if end > request.size.min(MAX_TRANSFER_BYTES) as usize {
                break;
            }
            let entry = match Name::new(name)
                .and_then(|name| self.nodes.place(folder, name))
                .and_then(|place| self.nodes.enter(&place))
            {
                Ok(entry) => entry,
                // With node 0 the guest takes only the name, and looks it up if it wants more.
                Err(Errno::INVAL) => {
                    Entry { attributes: (&stat(&self.nodes.get(folder)?.file, b"")?).into(), ..Entry::default() }
                }
                Err(Errno::NOENT) => continue,
                Err(_) => Entry::default(),
            };
            let name_length = name.len().try_into().map_err(|_| Errno::IO)?;
            self.put(&entry)?;
            self.put(&Listed {
                inode: entry.attributes.inode.max(1),
                next_offset,
                name_length,
                kind: entry.attributes.mode >> 12,
            })?;
            self.put(&name[..])?;
            self.reply.resize(end, 0);
        }
        Ok(())
    }

    /// The host's names that are not hidden, and those of the guest's own that stand in for hidden ones.
    fn names_in(&self, id: u64) -> Result<Vec<(u64, Vec<u8>)>> {
        let node = self.nodes.get(id)?;
        let shadow = self.nodes.shadow_of(node, false).ok();
        let mut names = Vec::new();
        for (folder, is_shadow) in [(Some(node.file.as_fd()), node.in_shadow), (shadow.as_ref().map(AsFd::as_fd), true)]
        {
            let Some(folder) = folder else { continue };
            for entry in Dir::new(fs::openat(folder, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)? {
                let name = entry?.file_name().to_bytes().to_vec();
                if names.len() >= MAX_LISTED_NAMES {
                    return Err(Errno::NOMEM);
                }
                if Name::new(&name)
                    .map_or(true, |name| self.nodes.place(id, name).is_ok_and(|place| place.in_shadow == is_shadow))
                {
                    names.push((offset_after(&name), name));
                }
            }
        }
        names.sort();
        names.dedup();
        Ok(names)
    }
}
