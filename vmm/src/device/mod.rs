//! Virtio devices. A device sees rings and nothing of the engine that carries them.
//!
//! Everything in a ring is the guest's to forge. A device copies a header once and then checks the copy, and no
//! length from the guest sizes a buffer. A chain can have 65,535 descriptors at most.

pub mod balloon;
pub mod block;
pub mod fs;
mod lifecycle;
pub mod pmem;
mod ring;
pub mod rng;
#[cfg(test)]
mod testing;
pub mod vsock;

use std::os::fd::BorrowedFd;

pub use lifecycle::Slot;
pub use ring::{Doorbell, Ring};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

pub const MAX_RING_SIZE: u16 = 256;

/// What a driver learns of a device before using it. None of it changes.
#[derive(Clone)]
pub struct Description {
    /// The virtio device ID.
    pub kind: u32,
    pub features: u64,
    pub rings: usize,
    pub config: Vec<u8>,
}

impl Description {
    fn new(kind: u32, own_features: u64, rings: usize, config: Vec<u8>) -> Self {
        let common = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;
        Self { kind, features: common | own_features, rings, config }
    }

    /// Fills `data` from the configuration space, with zeroes past its end.
    pub fn read_config(&self, offset: usize, data: &mut [u8]) {
        let source = self.config.iter().skip(offset).chain(std::iter::repeat(&0));
        data.iter_mut().zip(source).for_each(|(to, from)| *to = *from);
    }
}

pub trait Device: Send {
    fn describe(&self) -> Description;

    /// A descriptor that becomes readable when the host's side has work for the device.
    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Does a bounded amount of work. `rings` is as long as the description says.
    fn work(&mut self, rings: &mut [Ring]) -> Result<Progress, GuestFault>;

    /// Forgets all that the driver set up.
    fn reset(&mut self) {}
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    /// Nothing is left to do until the next event.
    Idle,
    More,
}

/// The driver broke the protocol. The device stops until it is reset.
#[derive(Debug, thiserror::Error)]
pub enum GuestFault {
    #[error("bad ring: {0}")]
    Ring(#[from] virtio_queue::Error),
    #[error("a buffer is too short for its message")]
    ShortBuffer,
}

impl From<std::io::Error> for GuestFault {
    /// Reads and writes of a descriptor chain fail only by reaching its end.
    fn from(_: std::io::Error) -> Self {
        Self::ShortBuffer
    }
}
