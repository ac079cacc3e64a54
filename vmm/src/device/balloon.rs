//! The balloon device (virtio 1.2, section 5.5), for its free page reporting alone: it never asks for memory.

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::GuestAddress;

use super::{Description, Device, GuestFault, Progress, Ring};

const PAGE_REPORTING: u64 = 1 << 5;
const PAGE_BYTES: u64 = 4096;

pub struct Balloon<F> {
    ram: Vec<(GuestAddress, usize)>,
    /// Gives whole pages of RAM back to the host.
    release: F,
}

impl<F: FnMut(GuestAddress, usize) + Send> Balloon<F> {
    pub fn new(ram: Vec<(GuestAddress, usize)>, release: F) -> Self {
        Self { ram, release }
    }

    fn take_report(&mut self, start: GuestAddress, length: usize) {
        let is_inside = |&(ram, size): &(GuestAddress, usize)| {
            let end = start.0.checked_sub(ram.0).and_then(|offset| offset.checked_add(length as u64));
            end.is_some_and(|end| end <= size as u64)
        };
        if (start.0 | length as u64).is_multiple_of(PAGE_BYTES) && self.ram.iter().any(is_inside) {
            (self.release)(start, length);
        }
    }
}

impl<F: FnMut(GuestAddress, usize) + Send> Device for Balloon<F> {
    /// The first two rings would inflate and deflate it.
    fn describe(&self) -> Description {
        Description::new(VIRTIO_ID_BALLOON, PAGE_REPORTING, 3, Vec::new())
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<Progress, GuestFault> {
        let served = rings[2].serve_ranges(|start, length| self.take_report(start, length))?;
        Ok(if served { Progress::More } else { Progress::Idle })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::testing::Driver;

    #[test]
    fn v6_only_whole_pages_of_ram_are_released() {
        const MIB: u32 = 1 << 20;
        let (end, layer) = (8 * u64::from(MIB), 32 * u64::from(MIB));
        let ranges = [(end - 4096, 8192), (u64::MAX - 4095, 8192), (layer, MIB), (1, 4096), (0, 1), (end - 4096, 4096)];
        let mut released = Vec::new();
        let mut balloon =
            Balloon::new(vec![(GuestAddress(0), 8 << 20)], |start, length| released.push((start.0, length)));
        for (start, length) in ranges {
            let (mut driver, ring) = Driver::new();
            driver.forge(&[(start, length, 0, 0)]);
            assert_eq!(balloon.work(&mut [Driver::new().1, Driver::new().1, ring]).unwrap(), Progress::More);
        }
        assert_eq!(released, [(end - 4096, 4096)]);
    }
}
