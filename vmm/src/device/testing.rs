//! A driver for tests: the guest's half of one ring, in memory of its own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use virtio_bindings::virtio_ring::{VRING_DESC_F_NEXT, VRING_DESC_F_WRITE};
use virtio_queue::desc::RawDescriptor;
use virtio_queue::desc::split::Descriptor;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::{Doorbell, MAX_RING_SIZE, Ring};
use crate::GuestRam;

const AVAILABLE: u64 = 0x2000;
const USED: u64 = 0x3000;
const BUFFERS: u64 = 0x4000;
const MEMORY_BYTES: u32 = 64 << 20;

pub struct Driver {
    memory: Arc<GuestRam>,
    kick: Doorbell,
    offered: u16,
    taken: u16,
    next_descriptor: u16,
    next_address: u64,
    /// By head index: where each chain's writable part lies.
    replies: HashMap<u32, (u64, usize)>,
}

impl Driver {
    pub fn new() -> (Self, Ring) {
        let memory = Arc::new(GuestRam::from_ranges(&[(GuestAddress(0), MEMORY_BYTES as usize)]).unwrap());
        let mut queue = Queue::new(MAX_RING_SIZE).unwrap();
        queue.try_set_avail_ring_address(GuestAddress(AVAILABLE)).unwrap();
        queue.try_set_used_ring_address(GuestAddress(USED)).unwrap();
        queue.set_ready(true);
        let kick = Doorbell::new().unwrap();
        let ring = Ring::new(queue, memory.clone(), kick.clone(), Doorbell::new().unwrap()).unwrap();
        let replies = HashMap::new();
        (Self { memory, kick, offered: 0, taken: 0, next_descriptor: 0, next_address: BUFFERS, replies }, ring)
    }

    /// Offers one chain: a descriptor for each readable part, then one for each writable length.
    pub fn offer(&mut self, readable: &[&[u8]], writable: &[u32]) {
        let head = self.next_descriptor;
        let mut left = readable.len() + writable.len();
        for part in readable {
            left -= 1;
            self.memory.write_slice(part, GuestAddress(self.next_address)).unwrap();
            self.add_descriptor(part.len().try_into().unwrap(), 0, left > 0);
        }
        self.replies.insert(head.into(), (self.next_address, writable.iter().sum::<u32>() as usize));
        for &length in writable {
            left -= 1;
            self.add_descriptor(length, VRING_DESC_F_WRITE, left > 0);
        }
        self.publish(head);
    }

    /// Offers a chain that starts with these descriptors, whatever they hold.
    pub fn forge(&mut self, descriptors: &[(u64, u32, u16, u16)]) {
        for (index, &(address, length, flags, next)) in (0..).zip(descriptors) {
            self.write_descriptor(index, Descriptor::new(address, length, flags, next));
        }
        self.publish(0);
    }

    /// The bytes that the device reported for the next used chain.
    pub fn take_used(&mut self) -> Option<Vec<u8>> {
        let (mut bytes, length) = self.next_used()?;
        bytes.truncate(length);
        Some(bytes)
    }

    /// The whole writable part of the next used chain.
    pub fn take_used_whole(&mut self) -> Option<Vec<u8>> {
        Some(self.next_used()?.0)
    }

    pub fn wait_for_used(&mut self) -> Vec<u8> {
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            if let Some(bytes) = self.take_used() {
                return bytes;
            }
            assert!(Instant::now() < deadline, "the device returned no buffer");
            std::thread::yield_now();
        }
    }

    fn next_used(&mut self) -> Option<(Vec<u8>, usize)> {
        if self.memory.read_obj::<u16>(GuestAddress(USED + 2)).unwrap() == self.taken {
            return None;
        }
        let entry = GuestAddress(USED + 4 + u64::from(self.taken % MAX_RING_SIZE) * 8);
        let [head, length]: [u32; 2] = self.memory.read_obj(entry).unwrap();
        self.taken += 1;
        let (address, capacity) = self.replies[&head];
        let mut bytes = vec![0; capacity];
        self.memory.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        Some((bytes, length as usize))
    }

    fn add_descriptor(&mut self, length: u32, flags: u32, has_next: bool) {
        let index = self.next_descriptor;
        self.next_descriptor = (index + 1) % MAX_RING_SIZE;
        let flags = (flags | if has_next { VRING_DESC_F_NEXT } else { 0 }).try_into().unwrap();
        self.write_descriptor(index, Descriptor::new(self.next_address, length, flags, self.next_descriptor));
        self.next_address += u64::from(length);
    }

    fn write_descriptor(&self, index: u16, descriptor: Descriptor) {
        self.memory.write_obj(RawDescriptor::from(descriptor), GuestAddress(u64::from(index) * 16)).unwrap();
    }

    fn publish(&mut self, head: u16) {
        let entry = GuestAddress(AVAILABLE + 4 + u64::from(self.offered % MAX_RING_SIZE) * 2);
        self.memory.write_obj(head, entry).unwrap();
        self.offered += 1;
        self.memory.write_obj(self.offered, GuestAddress(AVAILABLE + 2)).unwrap();
        self.kick.ring();
    }
}

/// Descriptors with loops, wrong directions, wrapping lengths and addresses at the edge of memory.
pub fn any_descriptors() -> impl Strategy<Value = Vec<(u64, u32, u16, u16)>> {
    let end = u64::from(MEMORY_BYTES);
    let address = prop_oneof![4 => 0..0x5000u64, 1 => end - 64..end + 64, 1 => u64::MAX - 64..];
    let length = prop_oneof![4 => 0..2048u32, 1 => Just(MEMORY_BYTES / 2), 1 => u32::MAX - 64..];
    prop::collection::vec((address, length, 0..8u16, 0..6u16), 1..6)
}
