//! Finds disks by serial number, mounts layers, and gives free space back.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::mount::MountFlags;
use vmrun_protocol::{DISK_FOLDER, DISKS_FOLDER, LAYERS_FOLDER};

use crate::boot::mount;

/// The kernel sets persistent memory up in the background. This is generous, for emulated hosts.
const PMEM_PATIENCE: Duration = Duration::from_secs(120);

/// Makes a link for each disk in [`DISKS_FOLDER`].
pub fn link_by_serial() -> Result<()> {
    fs::create_dir_all(DISKS_FOLDER)?;
    for entry in fs::read_dir("/sys/block")? {
        let entry = entry?;
        if let Ok(serial) = fs::read_to_string(entry.path().join("serial")) {
            symlink(Path::new("/dev").join(entry.file_name()), device(&serial))?;
        }
    }
    let deadline = Instant::now() + PMEM_PATIENCE;
    for (index, serial) in mapped_serials().iter().enumerate() {
        symlink(format!("/dev/pmem{index}"), device(serial))?;
        while File::open(device(serial)).is_err() {
            ensure!(Instant::now() < deadline, "the layer {serial} did not appear as persistent memory");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(())
}

/// The layers that are persistent memory, in the order of their devices. The kernel's command line names them.
fn mapped_serials() -> Vec<String> {
    std::env::var("PMEM_SERIALS").unwrap_or_default().split_terminator(',').map(Into::into).collect()
}

pub fn device(serial: &str) -> PathBuf {
    Path::new(DISKS_FOLDER).join(serial)
}

pub fn layer_folder(serial: &str) -> PathBuf {
    Path::new(LAYERS_FOLDER).join(serial)
}

/// Mounts a layer unless the first stage has. With DAX, its files take none of the guest's own memory.
pub fn mount_layer(serial: &str) -> Result<()> {
    let folder = layer_folder(serial);
    let options = if mapped_serials().iter().any(|mapped| mapped == serial) { c"dax=always" } else { c"" };
    if folder.exists() { Ok(()) } else { mount(device(serial), folder, "erofs", MountFlags::RDONLY, options) }
}

/// Discards all free space of the writable disk. Ext4 does that in the background too, but nothing waits for it.
/// Blocks count as free only once their deletion has been synced.
#[allow(unsafe_code)]
pub fn trim() {
    const FITRIM: libc::Ioctl = 0xc018_5879;
    // A `struct fstrim_range`: the start, the length, and the shortest run that is worth discarding.
    let mut range = [0, u64::MAX, 0];
    if let Ok(folder) = File::open(DISK_FOLDER) {
        // SAFETY: the call reads and writes the three numbers of `range`. Where it fails, the file only stays larger.
        unsafe { libc::ioctl(folder.as_raw_fd(), FITRIM, range.as_mut_ptr()) };
    }
}
