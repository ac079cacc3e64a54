//! The FUSE messages that are served, as in Linux's `include/uapi/linux/fuse.h`. Both sides are little-endian.

use rustix::fs::Statx;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR: u32 = 7;
pub const MINOR: u32 = 35;
pub const ROOT: u64 = 1;
pub const MAX_TRANSFER_BYTES: u32 = 1 << 20;

/// Asynchronous reads, `O_TRUNC` with the open, large writes, dropping pages when a file's time changes, attributes
/// with listings, look-ups in parallel, `max_pages`, and cached links.
pub const WANTED_FLAGS: u32 = 1 | 1 << 3 | 1 << 5 | 1 << 12 | 1 << 13 | 1 << 18 | 1 << 22 | 1 << 23;
pub const KEEP_CACHE: u32 = 1 << 1;
pub const NO_FLUSH: u32 = 1 << 5;

pub mod op {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const SETATTR: u32 = 4;
    pub const READLINK: u32 = 5;
    pub const SYMLINK: u32 = 6;
    pub const MKNOD: u32 = 8;
    pub const MKDIR: u32 = 9;
    pub const UNLINK: u32 = 10;
    pub const RMDIR: u32 = 11;
    pub const RENAME: u32 = 12;
    pub const LINK: u32 = 13;
    pub const OPEN: u32 = 14;
    pub const READ: u32 = 15;
    pub const WRITE: u32 = 16;
    pub const STATFS: u32 = 17;
    pub const RELEASE: u32 = 18;
    pub const FSYNC: u32 = 20;
    pub const FLUSH: u32 = 25;
    pub const INIT: u32 = 26;
    pub const FSYNCDIR: u32 = 30;
    pub const CREATE: u32 = 35;
    pub const DESTROY: u32 = 38;
    pub const BATCH_FORGET: u32 = 42;
    pub const FALLOCATE: u32 = 43;
    pub const READDIRPLUS: u32 = 44;
    pub const RENAME2: u32 = 45;
}

/// Which fields of a [`SetAttributes`] count.
pub mod set {
    pub const MODE: u32 = 1;
    pub const SIZE: u32 = 1 << 3;
    pub const ACCESSED: u32 = 1 << 4;
    pub const MODIFIED: u32 = 1 << 5;
    pub const HANDLE: u32 = 1 << 6;
    pub const ACCESSED_NOW: u32 = 1 << 7;
    pub const MODIFIED_NOW: u32 = 1 << 8;
}

macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

messages! {
    RequestHeader { length: u32, op: u32, unique: u64, node: u64, caller: [u32; 4] }
    ReplyHeader { length: u32, error: i32, unique: u64 }
    Attributes {
        inode: u64, size: u64, blocks: u64, seconds: [i64; 3], nanoseconds: [u32; 3], mode: u32, links: u32,
        owner: [u32; 2], device: u32, block_size: u32, flags: u32,
    }
    Entry { node: u64, generation: u64, valid_seconds: [u64; 2], valid_nanoseconds: [u32; 2], attributes: Attributes }
    AttributesReply { valid_seconds: u64, valid_nanoseconds: u32, padding: u32, attributes: Attributes }
    SetAttributes {
        valid: u32, padding: u32, handle: u64, size: u64, lock_owner: u64, seconds: [i64; 3], nanoseconds: [u32; 3],
        mode: u32, rest: [u32; 4],
    }
    Opened { handle: u64, flags: u32, padding: u32 }
    Transfer { handle: u64, offset: u64, size: u32, rest: [u32; 5] }
    Allocate { handle: u64, offset: u64, length: u64, mode: u32, padding: u32 }
    InitReply {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16, congestion: u16, max_write: u32,
        time_granularity: u32, max_pages: u16, padding: u16, rest: [u32; 8],
    }
    Space { blocks: [u64; 3], files: [u64; 2], block_size: u32, name_length: u32, fragment_size: u32, rest: [u32; 7] }
    Listed { inode: u64, next_offset: u64, name_length: u32, kind: u32 }
}

/// The guest's user and group, to whom everything seems to belong.
pub const OWNER: [u32; 2] = [1000, 1000];

impl From<&Statx> for Attributes {
    fn from(found: &Statx) -> Self {
        let times = [found.stx_atime, found.stx_mtime, found.stx_ctime];
        Self {
            // Shares from several file systems are one in the guest, and tools take equal numbers for one file.
            inode: found.stx_ino ^ u64::from(found.stx_dev_major << 8 ^ found.stx_dev_minor) << 44,
            size: found.stx_size,
            blocks: found.stx_blocks,
            seconds: times.map(|time| time.tv_sec),
            nanoseconds: times.map(|time| time.tv_nsec),
            mode: found.stx_mode.into(),
            links: found.stx_nlink,
            owner: OWNER,
            block_size: 128 << 10,
            ..Self::default()
        }
    }
}

/// What is left of a request.
pub struct Arguments<'a>(pub &'a [u8]);

impl<'a> Arguments<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T, Errno> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::INVAL)?;
        self.0 = rest;
        Ok(value)
    }

    pub fn string(&mut self) -> Result<&'a [u8], Errno> {
        let (string, rest) = self.0.split_at(self.0.iter().position(|&byte| byte == 0).ok_or(Errno::INVAL)?);
        self.0 = &rest[1..];
        Ok(string)
    }

    pub fn name(&mut self) -> Result<Name<'a>, Errno> {
        Name::new(self.string()?)
    }
}

/// One part of a path. It cannot lead out of its folder.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self, Errno> {
        match bytes {
            _ if bytes.len() > 255 => Err(Errno::NAMETOOLONG),
            b"" | b"." | b".." => Err(Errno::INVAL),
            _ if bytes.contains(&b'/') => Err(Errno::INVAL),
            _ => Ok(Self(bytes)),
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }
}
