//! A virtual machine, on KVM or under QEMU's emulator.
//!
//! Each [`device`] is written once. The [`kvm`] engine puts it behind virtio-mmio, and the [`emulated`] engine
//! behind vhost-user. Both engines open all that they need when they are built and start no thread until they run,
//! so that the caller can confine the process in between.

mod device;
pub mod emulated;
pub mod handoff;
pub mod kvm;
pub mod share;

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

type GuestRam = vm_memory::GuestMemoryMmap<()>;

/// APIC identifiers are one byte here, and 255 means all of them.
pub const MAX_CPUS: u8 = 254;

/// `panic=-1` turns a kernel panic into a reset, which ends the machine. Without `reboot=acpi`, Linux on a
/// hardware-reduced machine jumps into firmware that is not there. The watchdogs would wake an idle guest several times
/// a second. Zeroed allocations, checked copies and Debian's other security modules keep nothing from a user who has
/// `sudo`, and slow all I/O. The rest skips probes for what is absent.
const KERNEL_COMMAND_LINE: &str = "console=ttyS0 quiet panic=-1 reboot=acpi pci=off i8042.nokbd i8042.noaux i8042.nomux \
                                   cryptomgr.notests no_timer_check nowatchdog tsc=nowatchdog \
                                   init_on_alloc=0 hardened_usercopy=off lsm=landlock,yama";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spec {
    /// An uncompressed ELF kernel with a PVH entry point.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub cpus: u8,
    pub memory_mib: u32,
    pub disks: Vec<Disk>,
}

impl Spec {
    fn mapped_disks(&self) -> impl Iterator<Item = &Disk> {
        self.disks.iter().filter(|disk| disk.access == Access::Mapped)
    }
}

/// A raw disk image. Its contents are never interpreted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Disk {
    /// At most 20 bytes.
    pub serial: String,
    pub path: PathBuf,
    pub access: Access,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    ReadOnly,
    /// Read-only, and on KVM mapped as persistent memory, so that all guests use the host's one copy in memory.
    Mapped,
    /// The guest's flushes reach the host's storage.
    Durable,
    /// Flushes are ignored: for a disk that is deleted, or synced by its owner, when the machine ends.
    Scratch,
}

impl Access {
    pub fn is_writable(self) -> bool {
        matches!(self, Self::Durable | Self::Scratch)
    }
}

/// The host's side of the vsock device. Each descriptor is one end of a [`handoff`] channel.
pub struct VsockChannels {
    /// Brings connections that the host opens to the guest.
    pub dialer: OwnedFd,
    /// Takes connections that the guest opens, by port. Other ports are reset.
    pub listeners: Vec<(u32, OwnedFd)>,
}

/// How a guest ended the machine.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    PowerOff,
    /// A reboot or a kernel panic.
    Reset,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {path}")]
    Open { path: PathBuf, source: io::Error },
    #[error("cannot {action}")]
    Failed { action: &'static str, source: Box<dyn std::error::Error + Send + Sync> },
    #[error("{0}")]
    Unsupported(String),
    #[error("a virtual CPU stopped: {0}")]
    Vcpu(String),
    #[error("the template cannot be used: {0}")]
    BadTemplate(&'static str),
}

/// Names what was being done when a library call failed.
trait Doing<T> {
    fn doing(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<Box<dyn std::error::Error + Send + Sync>>> Doing<T> for Result<T, E> {
    fn doing(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|source| Error::Failed { action, source: source.into() })
    }
}

fn open(path: &std::path::Path, writable: bool) -> Result<std::fs::File, Error> {
    let file = std::fs::File::options().read(true).write(writable).open(path);
    file.map_err(|source| Error::Open { path: path.into(), source })
}
