//! What KVM holds of a paused machine: its vCPUs, interrupt controllers and clocks.
//!
//! The calls are described in the kernel's `Documentation/virt/kvm/api.rst`. The reasons for their order are in
//! `arch/x86/kvm/x86.c` and `lapic.c`. Nested state is neither saved nor loaded.

use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, Msrs, kvm_clock_data, kvm_debugregs,
    kvm_irqchip, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs,
    kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};

use super::set_msrs;
use crate::{Doing, Error};

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
/// The guest is not offered Hyper-V's interface, but some of its counters run all the same.
const HYPER_V: std::ops::Range<u32> = 0x4000_0000..0x4000_0200;

/// Each MSR that KVM says can be saved, with its value before the guest ran.
///
/// Only those that have changed since are saved. KVM lists many that this CPU lacks or that it refuses to set, and
/// which ones differs between its versions. The MTRRs are not listed, and Linux leaves them as it finds them.
pub struct FreshMsrs(Vec<(u32, u64)>);

impl FreshMsrs {
    pub fn read(kvm: &Kvm, vcpu: &VcpuFd) -> Result<Self, Error> {
        let listed = kvm.get_msr_index_list().doing("list KVM's MSRs")?;
        let is_plain = |index: &&u32| ![TSC, TSC_DEADLINE].contains(index) && !HYPER_V.contains(index);
        let values = listed.as_slice().iter().filter(is_plain).map(|&index| Some((index, get_msr(vcpu, index).ok()?)));
        Ok(Self(values.flatten().collect()))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Processors {
    vcpus: Vec<Vcpu>,
    interrupt_controllers: [kvm_irqchip; 3],
    /// One value for all vCPUs, since Linux relies on their being in step.
    tsc: u64,
    tsc_khz: u32,
    clock_nanoseconds: u64,
}

#[derive(Serialize, Deserialize)]
struct Vcpu {
    activity: kvm_mp_state,
    general: kvm_regs,
    special: kvm_sregs,
    extended: Box<kvm_xsave>,
    extended_control: kvm_xcrs,
    debug: kvm_debugregs,
    apic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
    deadline: u64,
    events: kvm_vcpu_events,
}

impl Processors {
    pub fn save(vm: &VmFd, vcpus: &[VcpuFd], fresh: &FreshMsrs) -> Result<Self, Error> {
        check_xsave_size(vm)?;
        let mut interrupt_controllers = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
            .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        for chip in &mut interrupt_controllers {
            vm.get_irqchip(chip).doing("save an interrupt controller")?;
        }
        Ok(Self {
            vcpus: vcpus.iter().map(|vcpu| Vcpu::save(vcpu, fresh)).collect::<Result<_, _>>()?,
            interrupt_controllers,
            tsc_khz: vcpus[0].get_tsc_khz().doing("read the TSC's rate")?,
            // These two are read together and set together, because the guest checks one against the other.
            tsc: get_msr(&vcpus[0], TSC)?,
            clock_nanoseconds: vm.get_clock().doing("save the clock")?.clock,
        })
    }

    /// The vCPUs have their CPUID, and have never run. No time will have passed for the guest.
    pub fn restore(&self, vm: &VmFd, vcpus: &[VcpuFd]) -> Result<(), Error> {
        check_xsave_size(vm)?;
        if vcpus.len() != self.vcpus.len() || vcpus[0].get_tsc_khz().doing("read the TSC's rate")? != self.tsc_khz {
            return Err(Error::BadTemplate("its CPUs differ in number or speed"));
        }
        let pairs = || self.vcpus.iter().zip(vcpus);
        pairs().try_for_each(|(saved, vcpu)| saved.restore_registers(vcpu))?;

        // KVM takes a value within a second of the last one as a wish to be in step with it, which keeps the vCPUs
        // together. Before Linux 6.7 the zero of a new machine counts as a last value, and a guest boots in under a
        // second, so its TSC would start again. A value that is far from both comes first.
        set_msrs(&vcpus[0], &[(TSC, self.tsc.wrapping_add(1 << 40))])?;
        vcpus.iter().try_for_each(|vcpu| set_msrs(vcpu, &[(TSC, self.tsc)]))?;
        vm.set_clock(&kvm_clock_data { clock: self.clock_nanoseconds, ..Default::default() }).doing("set the clock")?;

        pairs().try_for_each(|(saved, vcpu)| saved.restore_pending(vcpu))?;
        // An interrupt that was waiting here is delivered at once, so the local APICs must be ready.
        self.interrupt_controllers.iter().try_for_each(|chip| vm.set_irqchip(chip).doing("set an interrupt controller"))
    }
}

impl Vcpu {
    fn save(vcpu: &VcpuFd, fresh: &FreshMsrs) -> Result<Self, Error> {
        const SAVE: &str = "save a vCPU";
        let changed = fresh.0.iter().filter_map(|&(index, before)| match get_msr(vcpu, index) {
            Ok(now) if now == before => None,
            now => Some(now.map(|now| (index, now))),
        });
        Ok(Self {
            // Asking for this takes in a pending INIT or start-up signal, which changes the rest.
            activity: vcpu.get_mp_state().doing(SAVE)?,
            general: vcpu.get_regs().doing(SAVE)?,
            special: vcpu.get_sregs().doing(SAVE)?,
            extended: Box::new(vcpu.get_xsave().doing(SAVE)?),
            extended_control: vcpu.get_xcrs().doing(SAVE)?,
            debug: vcpu.get_debug_regs().doing(SAVE)?,
            apic: vcpu.get_lapic().doing(SAVE)?,
            msrs: changed.collect::<Result<_, _>>()?,
            deadline: get_msr(vcpu, TSC_DEADLINE)?,
            events: vcpu.get_vcpu_events().doing(SAVE)?,
        })
    }

    #[allow(unsafe_code)]
    fn restore_registers(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        const RESTORE: &str = "restore a vCPU";
        vcpu.set_mp_state(self.activity).doing(RESTORE)?;
        vcpu.set_regs(&self.general).doing(RESTORE)?;
        vcpu.set_sregs(&self.special).doing(RESTORE)?;
        // SAFETY: `check_xsave_size` has found that KVM reads no more than this structure holds.
        unsafe { vcpu.set_xsave(&self.extended) }.doing(RESTORE)?;
        vcpu.set_xcrs(&self.extended_control).doing(RESTORE)?;
        vcpu.set_debug_regs(&self.debug).doing(RESTORE)?;
        // The special registers say which mode the APIC is in, and the MSRs for paravirtual interrupts need the APIC.
        vcpu.set_lapic(&self.apic).doing(RESTORE)?;
        set_msrs(vcpu, &self.msrs)
    }

    /// The timer is set against the TSC, and setting registers drops a pending exception, so these come after both.
    fn restore_pending(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        // A deadline reads as zero from when it expires, which can be before its interrupt shows in the APIC. One that
        // is long past fires at once, and an interrupt too many does no harm.
        set_msrs(vcpu, &[(TSC_DEADLINE, self.deadline.max(1))])?;
        vcpu.set_vcpu_events(&self.events).doing("restore a vCPU")
    }
}

/// The area outgrows its structure only with AMX, which this process never asks for.
fn check_xsave_size(vm: &VmFd) -> Result<(), Error> {
    match usize::try_from(vm.check_extension_int(Cap::Xsave2)) {
        Ok(bytes) if bytes <= size_of::<kvm_xsave>() => Ok(()),
        _ => Err(Error::Unsupported("this CPU's extended state is too large for a template".into())),
    }
}

fn get_msr(vcpu: &VcpuFd, index: u32) -> Result<u64, Error> {
    let mut msrs = Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).doing("list MSRs")?;
    match vcpu.get_msrs(&mut msrs).doing("read an MSR")? {
        1 => Ok(msrs.as_slice()[0].data),
        _ => Err(Error::Unsupported(format!("KVM cannot read MSR {index:#x}"))),
    }
}
