//! The guest's address space: its RAM, and the layers that are mapped above it.
//!
//! Every mapping is private and lasts as long as the process, so nothing that happens to one reaches a file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_READONLY, kvm_userspace_memory_region};
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap, MmapRegion};
use zerocopy::IntoBytes;

use super::x86;
use crate::{Doing, Error, GuestRam};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
pub const PAGE_BYTES: usize = 4096;
const PROTECTION: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const FLAGS: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub type Range = (GuestAddress, usize);

#[derive(Clone)]
pub struct Memory {
    pub ram: GuestRam,
    /// With the layers, since a guest may hand a device a page of one to read.
    pub all: Arc<GuestRam>,
    pub layers: Vec<Range>,
}

impl Memory {
    pub fn new(ram_mib: u32, layer_files: &[File]) -> Result<Self, Error> {
        let regions = x86::ram_ranges(ram_mib).into_iter().map(anonymous).collect::<Result<_, _>>()?;
        let ram = GuestRam::from_regions(regions).doing("place memory")?;
        let (mut all, mut layers) = (ram.clone(), Vec::new());
        for file in layer_files {
            let length = file.metadata().doing("read a layer's size")?.len();
            let length = usize::try_from(length).doing("read a layer's size")?;
            let range = (x86::layer_address(all.last_addr()), length.next_multiple_of(HUGE_PAGE_BYTES));
            all = all.insert_region(Arc::new(anonymous(range)?)).doing("place a layer")?;
            map_file(&all, (range.0, length), file, 0)?;
            layers.push(range);
        }
        Ok(Self { ram, all: Arc::new(all), layers })
    }

    #[allow(unsafe_code)]
    pub fn give_to(&self, vm: &VmFd) -> Result<(), Error> {
        for (slot, region) in (0..).zip(self.all.iter()) {
            let description = kvm_userspace_memory_region {
                slot,
                flags: if self.ram.address_in_range(region.start_addr()) { 0 } else { KVM_MEM_READONLY },
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the regions do not overlap, are never unmapped, and are accessed only through volatile operations.
            unsafe { vm.set_user_memory_region(description) }.doing("give the guest its memory")?;
        }
        Ok(())
    }
}

/// KVM uses huge pages only where the host's and the guest's addresses are aligned alike, and older kernels do not
/// align a mapping by themselves.
#[allow(unsafe_code)]
fn anonymous((address, bytes): Range) -> Result<GuestRegionMmap, Error> {
    // SAFETY: the kernel chooses the place, so nothing is replaced. The aligned range lies inside that mapping, which
    // is never unmapped. The advice changes no contents, and where it fails the machine is only slower.
    let region = unsafe {
        let mapped = mmap_anonymous(std::ptr::null_mut(), bytes + HUGE_PAGE_BYTES, PROTECTION, FLAGS)
            .doing("map the guest's memory")?;
        let start = mapped.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES));
        let _ = madvise(start, bytes, Advice::LinuxHugepage);
        MmapRegion::build_raw(start.cast(), bytes, PROTECTION.bits().cast_signed(), FLAGS.bits().cast_signed())
    };
    GuestRegionMmap::new(region.doing("map the guest's memory")?, address).ok_or("too large").doing("place memory")
}

/// Where a range is in this process, if it lies wholly inside one region.
fn host_address(memory: &GuestRam, (start, bytes): Range) -> Result<*mut std::ffi::c_void, Error> {
    Ok(memory.get_slice(start, bytes).doing("find a range of the guest's memory")?.ptr_guard_mut().as_ptr().cast())
}

/// Puts a copy-on-write view of `file` in place of a range. After a failure the machine must not run.
#[allow(unsafe_code)]
pub fn map_file(memory: &GuestRam, range: Range, file: &File, offset: u64) -> Result<(), Error> {
    let address = host_address(memory, range)?;
    // SAFETY: regions are made of whole pages, so only the guest's memory is replaced. No reference points into it.
    let mapped = unsafe { mmap(address, range.1, PROTECTION, FLAGS | MapFlags::FIXED, file, offset) };
    mapped.map(drop).doing("map a file into the guest's memory")
}

/// Gives pages back to the host. They then read as zeroes, or as they were in the template.
#[allow(unsafe_code)]
pub fn release(ram: &GuestRam, range: Range) {
    if let Ok(address) = host_address(ram, range) {
        // SAFETY: the range is the guest's memory, whose contents may change at any time, and it stays mapped.
        let _ = unsafe { madvise(address, range.1, Advice::LinuxDontNeed) };
    }
}

/// Gives the process its own copy of each page of a range, as a write would.
#[allow(unsafe_code)]
pub fn populate(ram: &GuestRam, range: Range) {
    if let Ok(address) = host_address(ram, range) {
        // SAFETY: the range is the guest's memory, and this changes none of its contents.
        let _ = unsafe { madvise(address, range.1, Advice::LinuxPopulateWrite) };
    }
}

/// The huge pages of anonymous RAM that were ever touched, by `/proc/self/pagemap`. Reading all of RAM would take
/// seconds, and `mincore` overlooks what is in swap.
pub fn touched(ram: &GuestRam, page_map: &File) -> io::Result<Vec<Range>> {
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    let mut ranges = Vec::new();
    for region in ram.iter() {
        for offset in (0..region.size()).step_by(HUGE_PAGE_BYTES) {
            let bytes = HUGE_PAGE_BYTES.min(region.size() - offset);
            let mut entries = vec![0u64; bytes / PAGE_BYTES];
            let first = (region.as_ptr().addr() + offset) / PAGE_BYTES;
            page_map.read_exact_at(entries.as_mut_bytes(), (first * size_of::<u64>()) as u64)?;
            if entries.iter().any(|entry| entry & PRESENT_OR_SWAPPED != 0) {
                ranges.push((GuestAddress(region.start_addr().0 + offset as u64), bytes));
            }
        }
    }
    Ok(ranges)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use vm_memory::Bytes;

    use super::*;

    #[test]
    fn memory_of_any_size_starts_on_a_huge_page() {
        for mib in [1, 3, 64] {
            assert_eq!(anonymous((GuestAddress(0), mib << 20)).unwrap().as_ptr().addr() % HUGE_PAGE_BYTES, 0);
        }
    }

    #[test]
    fn v5_v6_a_layer_is_neither_changed_by_a_write_nor_released() {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&[7; 5000]).unwrap();
        let [first, second] = [(); 2].map(|()| Memory::new(4, &[File::open(&file).unwrap()]).unwrap());
        let (layer, in_ram) = (first.layers[0].0, GuestAddress(0));
        for address in [layer, in_ram] {
            first.all.write_obj(1u8, address).unwrap();
            release(&first.ram, (address, PAGE_BYTES));
        }
        let read = |memory: &Memory, address| memory.all.read_obj::<u8>(address).unwrap();
        assert_eq!([read(&first, in_ram), read(&first, layer), read(&second, layer)], [0, 1, 7]);
        assert_eq!(std::fs::read(file).unwrap(), [7; 5000]);
    }
}
