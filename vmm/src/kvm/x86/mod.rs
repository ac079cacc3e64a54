//! All that is particular to x86-64: the memory map, booting, ACPI, CPUID and I/O ports.

mod acpi;
mod boot;
mod cpuid;
mod ports;
pub mod state;

use kvm_bindings::{
    CpuId, KVM_CAP_X86_NOTIFY_VMEXIT, KVM_MAX_CPUID_ENTRIES, KVM_X86_NOTIFY_VMEXIT_ENABLED, Msrs, kvm_enable_cap,
    kvm_msr_entry,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use vm_memory::GuestAddress;

pub use self::boot::{load, set_registers};
pub use self::ports::{Ports, SavedPorts};
use super::mmio::Place;
use crate::{Doing, Error, MAX_CPUS, Spec};

/// RAM stops here and goes on at 4 GiB. Devices and the interrupt controllers lie in between.
const HOLE_START: u64 = 3 << 30;
const HOLE_END: u64 = 4 << 30;
const DEVICES_START: u32 = 0xd000_0000;
const DEVICE_BYTES: u32 = 0x1000;
/// The I/O APIC has 24 lines, and the lowest belong to legacy devices.
const DEVICE_INTERRUPTS: std::ops::Range<u32> = 5..24;
/// Intel's KVM needs four pages of its own in the guest's address space, to run real mode on older CPUs.
const IDENTITY_MAP_ADDRESS: u64 = 0xfffb_c000;
const TSS_ADDRESS: usize = 0xfffb_d000;

pub fn ram_ranges(mib: u32) -> Vec<(GuestAddress, usize)> {
    let bytes = u64::from(mib) << 20;
    let low = bytes.min(HOLE_START);
    let ranges = [(0, low), (HOLE_END, bytes - low)].into_iter().filter(|&(_, length)| length > 0);
    ranges.map(|(start, length)| (GuestAddress(start), usize::try_from(length).unwrap_or(usize::MAX))).collect()
}

/// Where a layer goes that follows the address `last`. Linux adds device memory in sections of 128 MiB.
pub fn layer_address(last: GuestAddress) -> GuestAddress {
    GuestAddress((last.0 + 1).max(HOLE_END).next_multiple_of(128 << 20))
}

pub fn device_places(count: usize) -> Result<Vec<Place>, Error> {
    if count > DEVICE_INTERRUPTS.len() {
        return Err(Error::Unsupported(format!("a machine can have {} devices, not {count}", DEVICE_INTERRUPTS.len())));
    }
    let places = (0..).zip(DEVICE_INTERRUPTS).take(count);
    Ok(places.map(|(index, interrupt)| Place { address: DEVICES_START + index * DEVICE_BYTES, interrupt }).collect())
}

/// The index of the device whose window holds `address`, and the offset in it.
pub fn device_at(address: u64) -> Option<(usize, u32)> {
    let offset = u32::try_from(address).ok()?.checked_sub(DEVICES_START)?;
    Some(((offset / DEVICE_BYTES) as usize, offset % DEVICE_BYTES))
}

pub fn check_host(kvm: &Kvm, spec: &Spec) -> Result<(), Error> {
    let needed =
        [Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::UserMemory, Cap::SetTssAddr, Cap::ExtCpuid, Cap::ReadonlyMem];
    if let Some(missing) = needed.into_iter().find(|&capability| !kvm.check_extension(capability)) {
        return Err(Error::Unsupported(format!("this kernel's KVM lacks {missing:?}")));
    }
    let most = kvm.get_max_vcpus().min(MAX_CPUS.into());
    if !(1..=most).contains(&spec.cpus.into()) {
        return Err(Error::Unsupported(format!("a machine on this host can have 1 to {most} CPUs, not {}", spec.cpus)));
    }
    Ok(())
}

/// The local and I/O APICs live in the kernel. There is no PIT: with hardware-reduced ACPI Linux never looks for
/// one, and it learns the TSC's rate from kvmclock.
pub fn add_interrupt_controllers(vm: &VmFd) -> Result<(), Error> {
    vm.set_identity_map_address(IDENTITY_MAP_ADDRESS).doing("place KVM's identity map")?;
    vm.set_tss_address(TSS_ADDRESS).doing("place KVM's task state segment")?;
    vm.create_irq_chip().doing("create the interrupt controllers")
}

/// On Intel, a guest can keep a CPU from ever taking an interrupt. Where the CPU can detect that, it leaves the guest,
/// and KVM goes on with it unless its state was lost.
pub fn interrupt_stuck_guests(vm: &VmFd) -> Result<(), Error> {
    if vm.check_extension_raw(KVM_CAP_X86_NOTIFY_VMEXIT.into()) <= 0 {
        return Ok(());
    }
    // The upper half is a window, which the CPU adds to a safe threshold of its own.
    let flags = u64::from(KVM_X86_NOTIFY_VMEXIT_ENABLED) | (128 << 10) << 32;
    let request = kvm_enable_cap { cap: KVM_CAP_X86_NOTIFY_VMEXIT, args: [flags, 0, 0, 0], ..Default::default() };
    vm.enable_cap(&request).doing("guard against a stuck CPU")
}

/// Creates the vCPUs, of which all but the first wait to be started. Also gives the features that they have.
///
/// The TSC and the XSAVE area are left as KVM resets them. It gives all vCPUs of a new machine one TSC offset, at
/// the host's rate.
pub fn create_vcpus(kvm: &Kvm, vm: &VmFd, count: u8) -> Result<(Vec<VcpuFd>, Vec<[u32; 6]>), Error> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("ask KVM for its CPU features")?;
    let tsc_deadline = kvm.check_extension(Cap::TscDeadlineTimer);
    let leaves = |index| cpuid::for_vcpu(supported.as_slice(), cpuid::Position { index, count }, tsc_deadline);
    let vcpus = (0..count).map(|index| {
        let vcpu = vm.create_vcpu(index.into()).doing("create a vCPU")?;
        // CPUID goes first, since KVM checks MSRs and control registers against it.
        vcpu.set_cpuid2(&CpuId::from_entries(&leaves(index)).doing("build a CPUID table")?)
            .doing("set a vCPU's CPUID")?;
        set_firmware_msrs(&vcpu)?;
        Ok(vcpu)
    });
    Ok((vcpus.collect::<Result<_, Error>>()?, cpuid::features(&leaves(0))))
}

/// What firmware would have set.
fn set_firmware_msrs(vcpu: &VcpuFd) -> Result<(), Error> {
    const MISC_ENABLE: u32 = 0x1a0;
    const FAST_STRINGS: u64 = 1;
    /// Says that branch tracing and event sampling are absent, as KVM does by default.
    const NO_BTS_OR_PEBS: u64 = 1 << 11 | 1 << 12;
    const MTRR_DEFAULT_TYPE: u32 = 0x2ff;
    const ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;

    // Without the first, Linux on Intel avoids `rep movsb`. Without the second, it takes memory that
    // it maps later to be uncached.
    set_msrs(vcpu, &[(MISC_ENABLE, FAST_STRINGS | NO_BTS_OR_PEBS), (MTRR_DEFAULT_TYPE, ENABLED_WRITE_BACK)])
}

fn set_msrs(vcpu: &VcpuFd, values: &[(u32, u64)]) -> Result<(), Error> {
    let entries: Vec<_> =
        values.iter().map(|&(index, data)| kvm_msr_entry { index, data, ..Default::default() }).collect();
    let written = vcpu.set_msrs(&Msrs::from_entries(&entries).doing("list MSRs")?).doing("set a vCPU's MSRs")?;
    match entries.get(written) {
        Some(refused) => Err(Error::Unsupported(format!("KVM refused MSR {:#x}", refused.index))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_beyond_the_hole_goes_on_at_four_gib() {
        assert_eq!(ram_ranges(3072), [(GuestAddress(0), 3 << 30)]);
        assert_eq!(ram_ranges(5120), [(GuestAddress(0), 3 << 30), (GuestAddress(4 << 30), 2 << 30)]);
    }

    #[test]
    fn devices_are_found_at_their_places_until_the_lines_run_out() {
        let places = device_places(19).unwrap();
        assert_eq!(device_at(u64::from(places[18].address) + 0x70), Some((18, 0x70)));
        assert_eq!(device_at(0x1000), None);
        assert!(device_places(20).is_err());
    }
}
