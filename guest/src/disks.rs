//! Finds disks by serial number and mounts layers.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::mount::MountFlags;
use vmrun_protocol::{DISKS_FOLDER, LAYERS_FOLDER};

use crate::boot::mount;

/// Makes a link for each disk in [`DISKS_FOLDER`], and gives their serial numbers.
pub fn link_by_serial() -> Result<Vec<String>> {
    fs::create_dir_all(DISKS_FOLDER)?;
    let mut serials = Vec::new();
    for entry in fs::read_dir("/sys/block")? {
        let entry = entry?;
        if let Ok(serial) = fs::read_to_string(entry.path().join("serial")) {
            symlink(Path::new("/dev").join(entry.file_name()), device(&serial))?;
            serials.push(serial);
        }
    }
    Ok(serials)
}

pub fn device(serial: &str) -> PathBuf {
    Path::new(DISKS_FOLDER).join(serial)
}

pub fn layer_folder(serial: &str) -> PathBuf {
    Path::new(LAYERS_FOLDER).join(serial)
}

/// Mounts a layer unless the first stage has.
pub fn mount_layer(serial: &str) -> Result<()> {
    let folder = layer_folder(serial);
    if folder.exists() { Ok(()) } else { mount(device(serial), folder, "erofs", MountFlags::RDONLY, c"") }
}
