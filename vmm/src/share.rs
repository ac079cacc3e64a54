//! Host folders that a guest may see, and the rules that the file server enforces on them.

use std::collections::HashSet;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};
use serde::{Deserialize, Serialize};

/// The guest mounts the device by this name, and finds each share in a folder that is named by its index.
pub const TAG: &str = "shares";

/// A guest that sets only a file's modification time, to this many seconds and nanoseconds, changes nothing. That is
/// how its init raises an inotify event for a change that the host made.
pub const REPLAY_TIME: (i64, u32) = (1, 999_999_937);

pub struct Shares {
    pub list: Vec<Share>,
    /// Gets a record for each change that the host makes: `INDEX/PATH`, then NUL. Linux's virtio-fs has no way to be
    /// told, so the guest's init must refresh its caches. An empty record asks it to drop them all.
    pub changes: UnixStream,
}

pub type Rules = Box<dyn Fn(&[u8]) -> Treatment + Send>;

pub struct Share {
    pub folder: PathBuf,
    /// What `folder` was when the user chose it.
    pub identity: Identity,
    /// Holds what the guest creates under hidden names: see [`Identity::shadow_name`]. `None` makes the share read-only.
    pub shadow: Option<PathBuf>,
    /// Takes a path from the share's root.
    pub rules: Rules,
    /// Files and folders that are hidden under whatever name they come to have.
    pub hidden: HashSet<Identity>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Treatment {
    /// The host's file does not exist for the guest, which may have one of its own by that name.
    pub hidden: bool,
    /// It cannot be created, changed, removed, renamed or linked.
    pub protected: bool,
}

/// Tells one file from all others, also from a later one that gets its inode number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    inode: u64,
    /// Device numbers can change with a reboot, so one is used only on a file system without birth times.
    origin: (i64, u32),
}

impl Identity {
    pub fn of(path: &Path) -> io::Result<Self> {
        Ok(Self::from(&statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?))
    }

    /// The folder in the shadow that holds this folder's hidden names.
    pub fn shadow_name(self) -> String {
        format!("{}-{}-{}", self.inode, self.origin.0, self.origin.1)
    }
}

impl From<&Statx> for Identity {
    fn from(found: &Statx) -> Self {
        let has_birth = StatxFlags::from_bits_retain(found.stx_mask).contains(StatxFlags::BTIME);
        let origin = if has_birth {
            (found.stx_btime.tv_sec, found.stx_btime.tv_nsec)
        } else {
            (found.stx_dev_major.into(), found.stx_dev_minor)
        };
        Self { inode: found.stx_ino, origin }
    }
}
