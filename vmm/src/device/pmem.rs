//! The persistent memory device (virtio 1.2, section 5.19). It only says where the engine has mapped a layer.

use std::io::Write;

use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;
use vm_memory::GuestAddress;

use super::{Description, Device, GuestFault, Progress, Ring};

pub struct Pmem {
    pub start: GuestAddress,
    pub bytes: usize,
}

impl Device for Pmem {
    fn describe(&self) -> Description {
        Description::new(VIRTIO_ID_PMEM, 0, 1, [self.start.0, self.bytes as u64].map(u64::to_le_bytes).concat())
    }

    /// The one request is a flush, and a layer has nothing to flush.
    fn work(&mut self, rings: &mut [Ring]) -> Result<Progress, GuestFault> {
        rings[0].serve_batch(16, |_, mut reply| Ok(reply.write(&0u32.to_le_bytes())?))
    }
}
