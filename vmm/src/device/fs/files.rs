//! Requests about open files.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, FileType, Mode, OFlags};
use rustix::io::{Errno, pread, pwrite};

use super::abi::{Allocate, KEEP_CACHE, MAX_TRANSFER_BYTES, NO_FLUSH, Name, Opened, Transfer};
use super::entries::permissions;
use super::{FileServer, Result, watch};

/// Of the guest's flags, only these reach the host. It sends the offset of each append itself.
const PASSED_FLAGS: OFlags = OFlags::ACCMODE.union(OFlags::TRUNC);

pub struct Handle {
    node: u64,
    file: OwnedFd,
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
        self.handles.get(&handle).map(|open| (open.node, &open.file)).ok_or(Errno::BADF)
    }

    fn check_room(&self) -> Result {
        if self.handles.len() < self.nodes.capacity / 5 { Ok(()) } else { Err(Errno::NFILE) }
    }

    /// The guest keeps its cached pages: it drops them by itself when it sees the file's time change.
    fn add_handle(&mut self, handle: Handle) -> Result {
        let flags = KEEP_CACHE | if watch::is_local(&handle.file) { NO_FLUSH } else { 0 };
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
        self.add_handle(Handle { node, file })
    }

    pub(super) fn create(&mut self, parent: u64, [flags, mode, ..]: [u32; 4], name: Name<'_>) -> Result {
        self.check_room()?;
        let flags = OFlags::from_bits_retain(flags);
        let exclusive = flags & OFlags::ACCMODE | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        match self.make(parent, name, |_, place| fs::openat(&place.folder, place.name, exclusive, permissions(mode))) {
            Ok((node, file)) => self.add_handle(Handle { node, file }),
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
}
