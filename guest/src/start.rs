//! The second stage: entropy, the clock, the root file system and the sandbox's own files.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, chown, chroot};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount_move};
use rustix::time::{ClockId, clock_settime};
use vmrun_protocol::{DISK_FOLDER, Start, disk};

use crate::boot::mount;
use crate::children::Children;
use crate::reserve::{self, Use};
use crate::{account, disks, docker, network};

const NEW_ROOT: &str = "/root-to-be";

pub fn run(start: &Start, children: &Arc<Children>) -> Result<()> {
    reseed(&start.seed).context("cannot reseed the random number generator")?;
    clock_settime(ClockId::Realtime, start.since_epoch.try_into()?).context("cannot set the clock")?;
    rustix::system::sethostname(start.hostname.as_bytes())?;
    let mut is_full = false;
    if !start.layers.is_empty() {
        mount_disk()?;
        is_full = reserve::is_needed();
        is_full.then(|| reserve::allow(Use::Start));
        mount_root(&start.layers)?;
        switch_root().context("cannot switch to the new root")?;
    }
    let needed_only_when_new = |step: Result<()>| match step {
        Err(error) if start.is_resumed => {
            eprintln!("{error:#}");
            Ok(())
        }
        other => other,
    };
    if start.layers.iter().any(|layer| layer == disk::IMAGE) {
        needed_only_when_new(account::take_from_image().context("cannot find the image's user"))?;
    }
    for file in network::files(&start.hostname).iter().chain(&start.files) {
        needed_only_when_new(write(file).with_context(|| format!("cannot write {}", file.path.display())))?;
    }
    if disks::device(disk::DOCKER).exists() {
        docker::offer(children.clone()).context("cannot set Docker up")?;
    }
    is_full.then(|| reserve::allow(Use::None));
    Ok(())
}

/// Makes the kernel's generator depend on the host's seed from this moment, so that copies of one guest differ.
#[allow(unsafe_code)]
fn reseed(seed: &[u8; 32]) -> std::io::Result<()> {
    const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    // A `struct rand_pool_info`: the bits to credit, the length, then the bytes.
    let pool = [&256i32.to_ne_bytes()[..], &32i32.to_ne_bytes(), seed].concat();
    let device = File::open("/dev/urandom")?;
    // SAFETY: the first call reads the header and the 32 bytes that it announces, all inside `pool`. The second
    // takes no argument.
    let failed = unsafe {
        libc::ioctl(device.as_raw_fd(), RNDADDENTROPY, pool.as_ptr()) != 0
            || libc::ioctl(device.as_raw_fd(), RNDRESEEDCRNG) != 0
    };
    if failed { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}

fn mount_disk() -> Result<()> {
    let device = disks::device(disk::WRITABLE);
    if device.exists() {
        // The disk is a sparse file, so its inode tables are zero already. Reading its bitmaps ahead would take 6 MiB.
        mount(device, DISK_FOLDER, "ext4", MountFlags::NOATIME, c"noinit_itable,no_prefetch_block_bitmaps,discard")
    } else {
        mount("tmpfs", DISK_FOLDER, "tmpfs", MountFlags::empty(), c"mode=755")
    }
}

fn mount_root(layers: &[String]) -> Result<()> {
    for folder in ["upper", "work"] {
        fs::create_dir_all(Path::new(DISK_FOLDER).join(folder))?;
    }
    layers.iter().try_for_each(|layer| disks::mount_layer(layer))?;
    let lower: Vec<_> = layers.iter().map(|layer| disks::layer_folder(layer).display().to_string()).collect();
    // Without `redirect_dir`, renaming a folder that a layer holds fails with EXDEV.
    let options =
        format!("lowerdir={},upperdir={DISK_FOLDER}/upper,workdir={DISK_FOLDER}/work,redirect_dir=on", lower.join(":"));
    mount("root", NEW_ROOT, "overlay", MountFlags::NOATIME, &CString::new(options)?)
}

/// `/run` and `/tmp` stay on the disk, as in a container: a project may live under either.
fn switch_root() -> Result<()> {
    for folder in ["/proc", "/sys", "/dev", "/run/vmrun"] {
        let target = format!("{NEW_ROOT}{folder}");
        fs::create_dir_all(&target)?;
        mount_move(folder, target)?;
    }
    std::env::set_current_dir(NEW_ROOT)?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

fn write(file: &vmrun_protocol::File) -> std::io::Result<()> {
    let path = Path::new(&file.path);
    if !file.replace && path.exists() {
        return Ok(());
    }
    let owner = Some(account::of(file.owner).id);
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        chown(folder, owner, owner)?;
    }
    // Removing first spares the overlay a copy of the old contents, and never writes through a link.
    let _ = fs::remove_file(path);
    let mode = if file.executable { 0o777 } else { 0o666 };
    File::options().write(true).create_new(true).mode(mode).open(path)?.write_all(&file.contents)?;
    chown(path, owner, owner)
}
