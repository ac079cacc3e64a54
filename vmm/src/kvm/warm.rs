//! The pages that a restored guest touches as it starts. Mapping them all beforehand spares it an exit for each.
//!
//! A list is only a hint: a wrong one costs time and memory, up to a limit, and changes nothing that the guest sees.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, thread};

use kvm_bindings::kvm_pre_fault_memory;
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion};
use zerocopy::IntoBytes;

use super::memory::{self, HUGE_PAGE_BYTES, Memory, PAGE_BYTES};
use crate::Error;

const MAX_BYTES: usize = 128 << 20;
const MAX_THREADS: usize = 4;
/// How many runs a thread takes at a time. Neighbours share page tables, and their locks.
const BATCH: usize = 32;
/// `_IOWR(KVMIO, 0xd5, struct kvm_pre_fault_memory)`, since Linux 6.11.
const KVM_PRE_FAULT_MEMORY: libc::Ioctl = 0xc040_aed5;
// Bits of an entry in `/proc/self/pagemap`.
const PRESENT: u64 = 1 << 63;
const OF_A_FILE: u64 = 1 << 61;
const ONLY_OURS: u64 = 1 << 56;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct WarmPages(Vec<Run>);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Run {
    address: u64,
    bytes: usize,
    is_written: bool,
}

pub struct Recorder {
    memory: Memory,
    page_map: File,
}

impl Recorder {
    pub(super) fn new(memory: &Memory) -> Result<Self, Error> {
        Ok(Self { memory: memory.clone(), page_map: crate::open("/proc/self/pagemap".as_ref(), false)? })
    }

    /// The pages that have been touched so far.
    pub fn record(&self) -> io::Result<WarmPages> {
        let (mut runs, mut entries) = (Vec::<Run>::new(), vec![0u64; HUGE_PAGE_BYTES / PAGE_BYTES]);
        for region in self.memory.all.iter() {
            for start in (0..region.size()).step_by(HUGE_PAGE_BYTES) {
                let first = (region.as_ptr().addr() + start) / PAGE_BYTES;
                self.page_map.read_exact_at(entries.as_mut_bytes(), (first * size_of::<u64>()) as u64)?;
                let pages = (start..region.size()).step_by(PAGE_BYTES).zip(&entries);
                for (offset, entry) in pages.filter(|(_, entry)| *entry & PRESENT != 0) {
                    let address = region.start_addr().0 + offset as u64;
                    let is_written = entry & (OF_A_FILE | ONLY_OURS) == ONLY_OURS;
                    match runs.last_mut() {
                        Some(run) if run.address + run.bytes as u64 == address && run.is_written == is_written => {
                            run.bytes += PAGE_BYTES;
                        }
                        _ => runs.push(Run { address, bytes: PAGE_BYTES, is_written }),
                    }
                }
            }
        }
        Ok(WarmPages(runs))
    }
}

impl WarmPages {
    /// Where the host's kernel is too old for a part of this, the guest is only slower.
    pub(super) fn map(&self, memory: &Memory, vcpus: &[VcpuFd]) {
        let mut room = Some(MAX_BYTES);
        let fits = |run: &&Run| {
            room = room.and_then(|room| room.checked_sub(run.bytes.max(PAGE_BYTES)));
            room.is_some()
        };
        let (runs, next) = (&self.0[..self.0.iter().take_while(fits).count()], AtomicUsize::new(0));
        // All vCPUs share one set of page tables, but each takes one call at a time.
        let map_with = &|vcpu| {
            let mut kvm_can = true;
            while let Some(batch) = runs.chunks(BATCH).nth(next.fetch_add(1, Ordering::Relaxed)) {
                for run in batch {
                    if run.is_written {
                        memory::populate(&memory.ram, (GuestAddress(run.address), run.bytes));
                    }
                    kvm_can = kvm_can && pre_fault(vcpu, run);
                }
            }
        };
        thread::scope(|scope| {
            for vcpu in vcpus.iter().take(MAX_THREADS).skip(1) {
                let _ = thread::Builder::new().spawn_scoped(scope, move || map_with(vcpu));
            }
            map_with(&vcpus[0]);
        });
    }
}

#[allow(unsafe_code)]
fn pre_fault(vcpu: &VcpuFd, run: &Run) -> bool {
    let mut range = kvm_pre_fault_memory { gpa: run.address, size: run.bytes as u64, ..Default::default() };
    // SAFETY: the call reads and updates `range`, and changes only KVM's own page tables.
    unsafe { libc::ioctl(vcpu.as_raw_fd(), KVM_PRE_FAULT_MEMORY, &raw mut range) == 0 }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    #[test]
    fn a_page_that_was_written_is_told_from_one_that_was_read() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(&[7; 2 * PAGE_BYTES], 0).unwrap();
        let memory = Memory::new(2, &[file]).unwrap();
        let (recorder, address) = (Recorder::new(&memory).unwrap(), memory.layers[0].0.0);
        assert_eq!(recorder.record().unwrap().0, []);
        assert_eq!(memory.all.read_obj::<u8>(GuestAddress(address)).unwrap(), 7);
        memory.all.write_obj(1u8, GuestAddress(address + 4096)).unwrap();
        let run = |address, is_written| Run { address, bytes: PAGE_BYTES, is_written };
        assert_eq!(recorder.record().unwrap().0, [run(address, false), run(address + 4096, true)]);
    }
}
