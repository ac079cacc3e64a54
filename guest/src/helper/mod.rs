//! Init's program when it is not init. It is static, so it runs under any image. Its job is the name that it is called
//! by, or else its first argument.

mod adapt;
mod daemon;
mod layer;
mod runtime;
mod sudo;
mod tools;
mod users;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{chroot, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use vmrun_protocol::HELPER;

const MODPROBE: &str = "/run/vmrun/modprobe";

/// For the first stage, while the initramfs is the root.
pub fn install() -> io::Result<()> {
    File::create(HELPER)?;
    rustix::mount::mount_bind("/init", HELPER)?;
    // The modules are the base's, whatever the root is. A kernel that takes none has no such setting.
    symlink(HELPER, MODPROBE)?;
    let _ = fs::write("/proc/sys/kernel/modprobe", MODPROBE);
    Ok(())
}

pub fn run() -> ! {
    let mut arguments = std::env::args_os();
    let mut next_name = || Some(Path::new(&arguments.next()?).file_name()?.to_string_lossy().into_owned());
    let name = next_name().filter(|name| !Path::new(HELPER).ends_with(name)).or_else(next_name).unwrap_or_default();
    let result = act(&name, &arguments.collect::<Vec<_>>());
    std::process::exit(result.inspect_err(|error| eprintln!("{name}: {error:#}")).is_err().into())
}

fn act(name: &str, arguments: &[OsString]) -> Result<()> {
    // An image's copy for `sudo` is setuid, and must be good for nothing else.
    if name == "sudo" || rustix::process::getuid() != rustix::process::geteuid() {
        return sudo::run(arguments);
    }
    match (name, arguments) {
        ("unpack-layer", [root]) => enter(root).and_then(|()| layer::apply(io::stdin().lock(), Path::new("/"))),
        ("adapt-image", [root, user]) => adapt::run(root, user.to_str().context("the user's name is not UTF-8")?),
        ("dockerd", _) => daemon::run(),
        ("runc", _) => runtime::run(arguments),
        _ => tools::run(name, arguments),
    }
}

/// An image's links mean what they say only when it is the root.
fn enter(root: &OsString) -> Result<()> {
    fs::create_dir_all(root)?;
    chroot(root)?;
    Ok(std::env::set_current_dir("/")?)
}

/// Makes `path` a link, in place of any file and with any missing folders.
pub fn link(target: impl AsRef<Path>, path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    path.parent().map(fs::create_dir_all).transpose()?;
    let _ = fs::remove_file(path);
    symlink(target, path)
}
