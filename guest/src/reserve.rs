//! Room on a full disk, so that its sandbox can still be saved and started. Ext4 keeps 16 MiB back from everyone, root
//! included, and can be told to keep less.

use std::fs;

use vmrun_protocol::{DISK_FOLDER, disk};

use crate::disks;

const USUAL_BLOCKS: u64 = 4096;

pub enum Use {
    /// A start replaces a few files, and may have all of it.
    Start,
    /// The last save may have half, so that there is always some left for the next start.
    Save,
    None,
}

pub fn is_needed() -> bool {
    rustix::fs::statvfs(DISK_FOLDER).is_ok_and(|disk| disk.f_bavail < USUAL_BLOCKS)
}

/// Where it fails, whatever needed the room gives the error.
pub fn allow(purpose: Use) {
    let kept = match purpose {
        Use::Start => 0,
        Use::Save => USUAL_BLOCKS / 2,
        Use::None => USUAL_BLOCKS,
    };
    if let Ok(device) = fs::read_link(disks::device(disk::WRITABLE))
        && let Some(name) = device.file_name()
    {
        let _ = fs::write(format!("/sys/fs/ext4/{}/reserved_clusters", name.display()), kept.to_string());
    }
}
