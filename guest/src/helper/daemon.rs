//! Becomes Docker's daemon, with its listening socket on standard input.
//!
//! The daemon sees the sandbox's files, so that containers can mount them, but Docker's layer and the base as `/usr`.
//! Containers need no NAT, since every address leads to init's bridge.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::mount::{MountFlags, mount_bind_recursive};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use vmrun_protocol::{CA_BUNDLE, DISK_FOLDER, HELPER, disk};

use super::link;
use crate::boot::mount;
use crate::disks::layer_folder;
use crate::docker::FOLDER;
use crate::network::{CONTAINERS, OWN_ADDRESS};

/// Where sd_listen_fds(3) looks.
const LISTENER: i32 = 3;

pub fn run() -> Result<()> {
    ensure!(rustix::io::dup(rustix::stdio::stdin())?.into_raw_fd() == LISTENER, "a descriptor was left open");
    use_own_programs()?;
    // Docker's own name server needs iptables, inside each container's network.
    link("/usr/sbin/xtables-nft-multi", format!("{FOLDER}/bin/iptables"))?;
    link(HELPER, format!("{FOLDER}/bin/runc"))?;
    let [a, b] = CONTAINERS;
    let mut daemon = Command::new("dockerd");
    daemon.env_clear().env("PATH", format!("{FOLDER}/bin:/usr/sbin:/usr/bin")).env("SSL_CERT_FILE", CA_BUNDLE);
    daemon.env("LISTEN_FDS", "1").env("LISTEN_PID", std::process::id().to_string()).stdin(File::open("/dev/null")?);
    daemon.args(["--host=fd://", "--iptables=false", "--ip-masq=false", "--log-level=warn"]).args([
        format!("--data-root={DISK_FOLDER}/docker"),
        format!("--exec-root={FOLDER}"),
        format!("--pidfile={FOLDER}/pid"),
        format!("--dns={OWN_ADDRESS}"),
        format!("--bip={a}.{b}.0.1/24"),
        format!("--default-address-pool=base={a}.{b}.0.0/16,size=24"),
    ]);
    Err(daemon.exec().into())
}

#[allow(unsafe_code)]
fn use_own_programs() -> Result<()> {
    // SAFETY: the danger of `unshare` is a descriptor table that threads no longer share. This leaves it alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    // Projects may lie in these.
    let kept = ["/usr/local", "/usr/src"].map(|path| (path, File::open(path)));
    let lower = [disk::DOCKER, disk::BASE].map(|layer| layer_folder(layer).join("usr").display().to_string());
    mount("usr", "/usr", "overlay", MountFlags::RDONLY, &CString::new(format!("lowerdir={}", lower.join(":")))?)?;
    for (path, folder) in kept.into_iter().filter_map(|(path, folder)| Some((path, folder.ok()?))) {
        mount_bind_recursive(format!("/proc/self/fd/{}", folder.as_raw_fd()), path)?;
    }
    for folder in ["/bin", "/sbin", "/lib", "/lib64"].into_iter().filter(|folder| !Path::new(folder).is_symlink()) {
        fs::create_dir_all(folder)?;
        mount_bind_recursive(format!("/usr{folder}"), folder)?;
    }
    // The sandbox's `/run` is on its disk, where an earlier start's sockets would still be.
    mount("tmpfs", "/run/containerd", "tmpfs", MountFlags::empty(), c"")
}
