//! Requests about open files and folders.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{self, Dir, FallocateFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, pread, pwrite};

use super::abi::{
    Allocate, CACHE_LISTING, Entry, KEEP_CACHE, Listed, MAX_TRANSFER_BYTES, NO_FLUSH, Name, Opened, Transfer,
};
use super::entries::permissions;
use super::nodes::stat;
use super::{FileServer, Result};

/// In all open folders together.
const MAX_LISTED_NAMES: usize = 2_000_000;
/// Of the guest's flags, only these reach the host. It sends the offset of each append itself.
const PASSED_FLAGS: OFlags = OFlags::ACCMODE.union(OFlags::TRUNC);

pub enum Handle {
    File {
        node: u64,
        file: OwnedFd,
    },
    /// The names that it had when it was last read from its start.
    Folder(Vec<Vec<u8>>),
}

impl FileServer {
    /// Only regular files and folders are ever opened, so nothing on the host can block the server or be relayed.
    pub(super) fn reopen(&self, id: u64, flags: OFlags) -> Result<OwnedFd> {
        let writes = flags.intersects(PASSED_FLAGS);
        let node = if writes { self.nodes.writable(id)? } else { self.nodes.get(id)? };
        if node.kind != if flags.contains(OFlags::DIRECTORY) { FileType::Directory } else { FileType::RegularFile } {
            return Err(Errno::OPNOTSUPP);
        }
        fs::openat(&self.descriptors, node.file.as_raw_fd().to_string(), flags | OFlags::CLOEXEC, Mode::empty())
    }

    pub(super) fn file(&self, handle: u64) -> Result<(u64, &OwnedFd)> {
        match self.handles.get(&handle) {
            Some(Handle::File { node, file }) => Ok((*node, file)),
            _ => Err(Errno::BADF),
        }
    }

    fn check_room(&self) -> Result {
        if self.handles.len() < self.nodes.capacity / 5 { Ok(()) } else { Err(Errno::NFILE) }
    }

    /// The guest keeps its cached pages: it drops them by itself when it sees the file's time change.
    fn add_handle(&mut self, handle: Handle) -> Result {
        let flags = match &handle {
            Handle::Folder(_) => KEEP_CACHE | CACHE_LISTING,
            Handle::File { file, .. } if super::watch::is_local(file) => KEEP_CACHE | NO_FLUSH,
            Handle::File { .. } => KEEP_CACHE,
        };
        self.next_handle += 1;
        self.handles.insert(self.next_handle, handle);
        self.put(&Opened { handle: self.next_handle, flags, padding: 0 })
    }

    pub(super) fn open(&mut self, node: u64, flags: u32) -> Result {
        self.check_room()?;
        let flags = OFlags::from_bits_retain(flags) & PASSED_FLAGS;
        let file = self.reopen(node, flags)?;
        if !flags.is_empty() {
            self.nodes.note_own_change(node);
        }
        self.add_handle(Handle::File { node, file })
    }

    pub(super) fn create(&mut self, parent: u64, [flags, mode, ..]: [u32; 4], name: Name<'_>) -> Result {
        self.check_room()?;
        let flags = OFlags::from_bits_retain(flags);
        let exclusive = flags & OFlags::ACCMODE | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        match self.make(parent, name, |_, place| fs::openat(&place.folder, place.name, exclusive, permissions(mode))) {
            Ok((node, file)) => self.add_handle(Handle::File { node, file }),
            // The host has just made it. This error has the guest look the name up again, and open what is there.
            Err(Errno::EXIST) if !flags.contains(OFlags::EXCL) => Err(Errno::STALE),
            Err(error) => Err(error),
        }
    }

    pub(super) fn read(&mut self, request: &Transfer) -> Result {
        let mut bytes = std::mem::take(&mut self.reply);
        bytes.resize(request.size.min(MAX_TRANSFER_BYTES) as usize, 0);
        let mut filled = 0;
        // To the guest, a short read is the end of the file.
        while filled < bytes.len()
            && let length @ 1.. =
                pread(self.file(request.handle)?.1, &mut bytes[filled..], request.offset.saturating_add(filled as u64))?
        {
            filled += length;
        }
        bytes.truncate(filled);
        self.reply = bytes;
        Ok(())
    }

    pub(super) fn write(&mut self, request: &Transfer, data: &[u8]) -> Result {
        let (node, file) = self.file(request.handle)?;
        let written = pwrite(file, data.get(..request.size as usize).ok_or(Errno::INVAL)?, request.offset)?;
        self.nodes.note_own_change(node);
        self.put(&[u32::try_from(written).map_err(|_| Errno::IO)?, 0])
    }

    pub(super) fn allocate(&mut self, request: &Allocate) -> Result {
        let (node, file) = self.file(request.handle)?;
        fs::fallocate(
            file,
            FallocateFlags::from_bits(request.mode).ok_or(Errno::OPNOTSUPP)?,
            request.offset,
            request.length,
        )?;
        self.nodes.note_own_change(node);
        Ok(())
    }

    pub(super) fn sync_file(&self, handle: u64) -> Result {
        fs::fsync(self.file(handle)?.1)
    }

    pub(super) fn sync_folder(&self, node: u64) -> Result {
        fs::fsync(self.reopen(node, OFlags::DIRECTORY)?)
    }

    pub(super) fn open_folder(&mut self, node: u64) -> Result {
        self.check_room()?;
        self.nodes.get(node)?;
        self.add_handle(Handle::Folder(Vec::new()))
    }

    pub(super) fn release(&mut self, handle: u64) {
        if let Some(Handle::Folder(names)) = self.handles.remove(&handle) {
            self.listed_names -= names.len();
        }
    }

    /// Every name is looked up as it is listed, so a listing shows exactly what the rules let the guest reach.
    pub(super) fn list(&mut self, folder: u64, request: &Transfer) -> Result {
        let Some(Handle::Folder(names)) = self.handles.get_mut(&request.handle) else { return Err(Errno::BADF) };
        let mut names = std::mem::take(names);
        // The guest may have had the first part from its cache.
        if request.offset == 0 || names.is_empty() {
            self.listed_names -= names.len();
            names = self.names_in(folder)?;
            self.listed_names += names.len();
        }
        let result = self.put_names(folder, &names, request);
        self.handles.insert(request.handle, Handle::Folder(names));
        result
    }

    fn put_names(&mut self, folder: u64, names: &[Vec<u8>], request: &Transfer) -> Result {
        for (next_offset, name) in (1..).zip(names).skip(usize::try_from(request.offset).unwrap_or(usize::MAX)) {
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
    fn names_in(&self, id: u64) -> Result<Vec<Vec<u8>>> {
        let node = self.nodes.get(id)?;
        let shadow = self.nodes.shadow_of(node, false).ok();
        let mut names = Vec::new();
        for (folder, is_shadow) in [(Some(node.file.as_fd()), node.in_shadow), (shadow.as_ref().map(AsFd::as_fd), true)]
        {
            let Some(folder) = folder else { continue };
            for entry in Dir::new(fs::openat(folder, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)? {
                let name = entry?.file_name().to_bytes().to_vec();
                if self.listed_names + names.len() >= MAX_LISTED_NAMES {
                    return Err(Errno::NOMEM);
                }
                if Name::new(&name)
                    .map_or(true, |name| self.nodes.place(id, name).is_ok_and(|place| place.in_shadow == is_shadow))
                {
                    names.push(name);
                }
            }
        }
        names.sort();
        names.dedup();
        Ok(names)
    }
}
