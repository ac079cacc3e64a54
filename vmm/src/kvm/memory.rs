//! The guest's RAM.

use std::sync::Arc;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
use vm_memory::{GuestAddress, GuestMemory, GuestMemoryRegion, GuestRegionMmap, MmapRegion};

use crate::{Doing, Error, GuestRam};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

#[allow(unsafe_code)]
pub fn add(vm: &VmFd, ranges: &[(GuestAddress, usize)]) -> Result<Arc<GuestRam>, Error> {
    let regions = ranges
        .iter()
        .map(|&(start, bytes)| GuestRegionMmap::new(map(bytes)?, start).ok_or("too large").doing("place memory"));
    let memory = GuestRam::from_regions(regions.collect::<Result<_, _>>()?).doing("place memory")?;
    for (slot, region) in (0..).zip(memory.iter()) {
        let description = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, are never unmapped, and are accessed only through volatile operations.
        unsafe { vm.set_user_memory_region(description) }.doing("give the guest its memory")?;
    }
    Ok(Arc::new(memory))
}

/// Maps memory for the life of the process. KVM uses huge pages only where the host's and the guest's addresses are
/// aligned alike, and older kernels do not align a mapping by themselves.
#[allow(unsafe_code)]
fn map(bytes: usize) -> Result<MmapRegion<()>, Error> {
    let (protection, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the place, so nothing is replaced. The aligned range lies inside that mapping, which
    // is never unmapped. The advice changes no contents, and where it fails the machine is only slower.
    unsafe {
        let mapped = mmap_anonymous(std::ptr::null_mut(), bytes + HUGE_PAGE_BYTES, protection, flags)
            .doing("map the guest's memory")?;
        let start = mapped.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES));
        let _ = madvise(start, bytes, Advice::LinuxHugepage);
        MmapRegion::build_raw(start.cast(), bytes, protection.bits().cast_signed(), flags.bits().cast_signed())
            .doing("map the guest's memory")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_of_any_size_starts_on_a_huge_page() {
        for mib in [1, 3, 64] {
            assert_eq!(map(mib << 20).unwrap().as_ptr().addr() % HUGE_PAGE_BYTES, 0);
        }
    }
}
