//! The emulated engine: QEMU runs the machine, and our vsock device is served to it over vhost-user.

mod qemu;
mod vhost_user;

use std::os::unix::net::UnixStream;

pub use self::qemu::{FIRMWARE, PROGRAM, command};
use crate::device::Slot;
use crate::device::vsock::Vsock;
use crate::{Doing, Error, VsockChannels};

/// The devices of an emulated machine that are ours.
pub struct Devices {
    vsock: Slot,
}

impl Devices {
    pub fn new(vsock: VsockChannels) -> Result<Self, Error> {
        Ok(Self { vsock: Slot::new(Vsock::new(vsock).doing("create the vsock device")?) })
    }

    /// Serves the emulator at the other end of `socket` until it exits.
    pub fn serve(self, socket: UnixStream) -> Result<(), Error> {
        // QEMU keeps the third ring, for events, to itself.
        vhost_user::serve(self.vsock, 2, socket)
    }
}
