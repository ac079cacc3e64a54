//! The first stage: kernel file systems, drivers, the shared layers and the network.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit, setrlimit};
use vmrun_protocol::disk;

use crate::{disks, network};

/// Holds the boot modules, named so that they sort in the order to load them.
const MODULES_FOLDER: &str = "/modules";

pub fn run() -> Result<()> {
    mount_kernel_file_systems()?;
    // Commands inherit this. The kernel's default of 1024 is too low for builds and for the bridge.
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
    crate::helper::install().context("cannot put the helper in place")?;
    load_modules()?;
    disks::link_by_serial()?;
    for layer in [disk::BASE, disk::AGENT] {
        if disks::device(layer).exists() {
            disks::mount_layer(layer)?;
        }
    }
    network::start()
}

pub fn mount(
    source: impl AsRef<Path>,
    target: impl AsRef<Path>,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> Result<()> {
    let target = target.as_ref();
    fs::create_dir_all(target)
        .and_then(|()| Ok(rustix::mount::mount(source.as_ref(), target, kind, flags, options)?))
        .with_context(|| format!("cannot mount {kind} at {}", target.display()))
}

fn mount_kernel_file_systems() -> Result<()> {
    for (kind, target, options) in [
        ("proc", "/proc", c""),
        ("sysfs", "/sys", c""),
        ("cgroup2", "/sys/fs/cgroup", c""),
        ("devtmpfs", "/dev", c""),
        ("devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666"),
        ("tmpfs", "/dev/shm", c""),
        ("tmpfs", "/run/vmrun", c"mode=755"),
    ] {
        mount(kind, target, kind, MountFlags::NOSUID, options)?;
    }
    // What udev would do.
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    for device in ["/dev/fuse", "/dev/tty", "/dev/ptmx"].into_iter().filter(|device| Path::new(device).exists()) {
        fs::set_permissions(device, fs::Permissions::from_mode(0o666))?;
    }
    Ok(())
}

fn load_modules() -> Result<()> {
    let mut modules = fs::read_dir(MODULES_FOLDER)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
    }
    Ok(fs::remove_dir_all(MODULES_FOLDER)?)
}
