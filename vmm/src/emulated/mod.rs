//! The emulated engine: QEMU runs the machine, and our vsock and file system devices are served to it over vhost-user.

mod qemu;
mod vhost_user;

use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

pub use self::qemu::{FIRMWARE, PROGRAM, command};
use crate::device::Slot;
use crate::device::fs::FileServer;
use crate::device::vsock::Vsock;
use crate::share::Shares;
use crate::{Doing, Error, VsockChannels};

/// Both devices have this many for us. QEMU keeps vsock's third, for events, to itself.
const RINGS: usize = 2;

/// The devices of an emulated machine that are ours.
pub struct Devices(Vec<Slot>);

impl Devices {
    pub fn new(vsock: VsockChannels, shares: Option<Shares>) -> Result<Self, Error> {
        let mut slots = vec![Slot::new(Vsock::new(vsock).doing("create the vsock device")?)];
        slots.extend(shares.map(FileServer::new).transpose()?.map(Slot::new));
        Ok(Self(slots))
    }

    /// Serves the emulator until it exits, with a socket for vsock and then one for any shares.
    pub fn serve(self, sockets: Vec<UnixStream>) -> Result<(), Error> {
        let (sender, first_to_end) = mpsc::channel();
        for (slot, socket) in self.0.into_iter().zip(sockets) {
            let sender = sender.clone();
            thread::Builder::new()
                .spawn(move || sender.send(vhost_user::serve(slot, RINGS, socket)))
                .doing("start a thread")?;
        }
        first_to_end.recv().doing("serve the emulator")?
    }
}
