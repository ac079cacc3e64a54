//! Requests about names and attributes.

use std::os::fd::AsRawFd;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};
use rustix::io::Errno;

use super::abi::{Attributes, AttributesReply, Entry, Name, ROOT, SetAttributes, Space, set};
use super::nodes::{Place, stat};
use super::{FileServer, Result};
use crate::share::REPLAY_TIME;

/// Never set-user-ID or set-group-ID, and never writable for the host's other users.
pub fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o1775)
}

impl FileServer {
    pub(super) fn look_up(&mut self, parent: u64, name: Name<'_>) -> Result {
        let entry = if parent == ROOT {
            self.nodes.enter_share(name)
        } else {
            self.nodes.place(parent, name).and_then(|place| self.nodes.enter(&place))
        };
        match entry {
            // Node 0 lets the guest remember that there is no such name, which is safe while it hears of new ones.
            Err(Errno::NOENT) if self.nodes.get(parent).is_ok_and(|parent| parent.watch.is_some()) => {
                self.put(&Entry { valid_seconds: [self.nodes.get(parent)?.valid.0; 2], ..Entry::default() })
            }
            entry => self.put(&entry?),
        }
    }

    pub(super) fn get_attributes(&mut self, id: u64) -> Result {
        let (attributes, (valid_seconds, valid_nanoseconds)) = if id == ROOT {
            (Attributes { inode: ROOT, mode: 0o04_0111, links: 2, ..Attributes::default() }, (3600, 0))
        } else {
            let node = self.nodes.get(id)?;
            ((&stat(&node.file, b"")?).into(), node.valid)
        };
        self.put(&AttributesReply { valid_seconds, valid_nanoseconds, padding: 0, attributes })
    }

    /// Owners never change: on the host, everything stays the user's.
    pub(super) fn set_attributes(&mut self, id: u64, wanted: &SetAttributes) -> Result {
        let asks = |field| wanted.valid & field != 0;
        if asks(set::MODIFIED) && (wanted.seconds[1], wanted.nanoseconds[1]) == REPLAY_TIME {
            return self.get_attributes(id);
        }
        let node = self.nodes.writable(id)?;
        let link = node.file.as_raw_fd().to_string();
        if asks(set::SIZE) && asks(set::HANDLE) {
            fs::ftruncate(self.file(wanted.handle)?.1, wanted.size)?;
        } else if asks(set::SIZE) {
            fs::ftruncate(self.reopen(id, OFlags::WRONLY)?, wanted.size)?;
        }
        if asks(set::MODE) && node.kind == FileType::Symlink {
            return Err(Errno::OPNOTSUPP);
        } else if asks(set::MODE) {
            fs::chmodat(&self.descriptors, &link, permissions(wanted.mode), AtFlags::empty())?;
        }
        if asks(set::ACCESSED | set::MODIFIED) {
            let time = |index: usize, field, now| Timespec {
                tv_sec: wanted.seconds[index],
                tv_nsec: if asks(now) {
                    UTIME_NOW
                } else if asks(field) {
                    wanted.nanoseconds[index].into()
                } else {
                    UTIME_OMIT
                },
            };
            let times = Timestamps {
                last_access: time(0, set::ACCESSED, set::ACCESSED_NOW),
                last_modification: time(1, set::MODIFIED, set::MODIFIED_NOW),
            };
            // This leads to the node itself, also when that is a symbolic link.
            fs::utimensat(&self.descriptors, &link, &times, AtFlags::empty())?;
        }
        self.nodes.note_own_change(id);
        self.get_attributes(id)
    }

    pub(super) fn read_link(&mut self, id: u64) -> Result {
        self.put(fs::readlinkat(&self.nodes.get(id)?.file, "", Vec::new())?.as_bytes())
    }

    pub(super) fn space(&mut self, id: u64) -> Result {
        let mut space = Space { block_size: 4096, name_length: 255, fragment_size: 4096, ..Space::default() };
        if let Ok(node) = self.nodes.get(id) {
            let found = fs::fstatvfs(&node.file)?;
            space.blocks = [found.f_blocks, found.f_bfree, found.f_bavail]
                .map(|count| count.saturating_mul(found.f_frsize) / 4096);
            space.files = [found.f_files, found.f_ffree];
        }
        self.put(&space)
    }

    /// Creates something with `make`, and tells the guest of it.
    pub(super) fn make<T>(
        &mut self,
        parent: u64,
        name: Name<'_>,
        make: impl FnOnce(&Self, &Place<'_>) -> Result<T>,
    ) -> Result<(u64, T)> {
        let place = self.nodes.place_to_change(parent, name)?;
        let made = make(self, &place)?;
        let entry = self.nodes.enter(&place)?;
        self.nodes.note_own_change(entry.node);
        self.put(&entry).map(|()| (entry.node, made))
    }

    /// The target is text for the guest to follow. The server never does.
    pub(super) fn make_link(&mut self, parent: u64, name: Name<'_>, target: &[u8]) -> Result {
        self.make(parent, name, |_, place| fs::symlinkat(target, &place.folder, place.name)).map(drop)
    }

    /// A pipe or socket works inside the guest, and is an empty name on the host.
    pub(super) fn make_node(&mut self, parent: u64, mode: u32, name: Name<'_>) -> Result {
        let kind @ (FileType::RegularFile | FileType::Fifo | FileType::Socket) = FileType::from_raw_mode(mode) else {
            return Err(Errno::PERM);
        };
        self.make(parent, name, |_, place| fs::mknodat(&place.folder, place.name, kind, permissions(mode), 0)).map(drop)
    }

    pub(super) fn make_folder(&mut self, parent: u64, mode: u32, name: Name<'_>) -> Result {
        self.make(parent, name, |_, place| fs::mkdirat(&place.folder, place.name, permissions(mode))).map(drop)
    }

    pub(super) fn make_hard_link(&mut self, source: u64, parent: u64, name: Name<'_>) -> Result {
        let link = |server: &Self, place: &Place<'_>| {
            let source = server.nodes.writable(source)?;
            if source.share != place.share {
                return Err(Errno::XDEV);
            }
            fs::linkat(
                &server.descriptors,
                source.file.as_raw_fd().to_string(),
                &place.folder,
                place.name,
                AtFlags::SYMLINK_FOLLOW,
            )
        };
        self.make(parent, name, link).map(drop)
    }

    pub(super) fn remove(&mut self, parent: u64, name: Name<'_>, is_folder: bool) -> Result {
        let place = self.nodes.place_to_change(parent, name)?;
        fs::unlinkat(&place.folder, place.name, if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() })?;
        self.nodes.watcher.note_own_removal(place.share, &place.path);
        Ok(())
    }

    pub(super) fn rename(&mut self, from: (u64, Name<'_>), to: (u64, Name<'_>), flags: u32) -> Result {
        let flags = RenameFlags::from_bits(flags)
            .filter(|flags| RenameFlags::NOREPLACE.contains(*flags))
            .ok_or(Errno::INVAL)?;
        let (from, to) = (self.nodes.place_to_change(from.0, from.1)?, self.nodes.place_to_change(to.0, to.1)?);
        self.nodes.prepare_move(&from, &to)?;
        fs::renameat_with(&from.folder, from.name, &to.folder, to.name, flags)?;
        self.nodes.watcher.note_own_removal(from.share, &from.path);
        self.nodes.note_move(&from.path, &to);
        Ok(())
    }
}
