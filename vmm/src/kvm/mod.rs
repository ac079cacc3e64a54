//! The KVM engine.

mod mmio;
mod vcpu;
mod x86;

use std::io::Write;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use vm_memory::{GuestMemory, GuestMemoryRegion};

use self::mmio::Transport;
use self::vcpu::Bus;
use crate::device::Slot;
use crate::device::block::Block;
use crate::device::rng::Rng;
use crate::device::vsock::Vsock;
use crate::{Doing, Error, GuestRam, Spec, Stop, VsockChannels};

pub struct Machine {
    vcpus: Vec<VcpuFd>,
    bus: Arc<Bus>,
    _vm: VmFd,
}

impl Machine {
    /// Builds the machine and loads its kernel. What the guest writes to its serial port goes to `console`.
    pub fn new(spec: &Spec, vsock: VsockChannels, console: Box<dyn Write + Send>) -> Result<Self, Error> {
        let kvm = Kvm::new().doing("open /dev/kvm")?;
        x86::check_host(&kvm, spec)?;
        let vm = create_vm(&kvm)?;
        // Memory comes first: once the interrupt controllers exist, adding a slot waits for an SRCU grace period.
        let memory = add_memory(&vm, spec.memory_mib)?;
        x86::add_interrupt_controllers(&vm)?;

        let mut slots = vec![Slot::new(Vsock::new(vsock).doing("create the vsock device")?), Slot::new(Rng)];
        for disk in &spec.disks {
            slots.push(Slot::new(Block::open(disk)?));
        }
        let places = x86::device_places(slots.len())?;
        let devices = slots
            .into_iter()
            .zip(&places)
            .map(|(slot, place)| Transport::attach(&vm, slot, memory.clone(), place).map(Mutex::new))
            .collect::<Result<_, _>>()?;
        let ports = x86::Ports::attach(&vm, console)?;

        let entry = x86::load(&memory, spec, &places)?;
        let vcpus = x86::create_vcpus(&kvm, &vm, spec.cpus, entry)?;
        Ok(Self { vcpus, bus: Arc::new(Bus { devices, ports }), _vm: vm })
    }

    /// Runs until the guest stops. Other vCPUs may still be running then, so the caller must end the process.
    pub fn run(self) -> Result<Stop, Error> {
        let (sender, first_to_stop) = mpsc::channel();
        for (index, vcpu) in self.vcpus.into_iter().enumerate() {
            let (sender, bus) = (sender.clone(), self.bus.clone());
            let builder = thread::Builder::new().name(format!("vcpu-{index}"));
            builder.spawn(move || sender.send(vcpu::run(vcpu, &bus))).doing("start a vCPU's thread")?;
        }
        first_to_stop.recv().doing("wait for the vCPUs")?
    }
}

fn create_vm(kvm: &Kvm) -> Result<VmFd, Error> {
    loop {
        match kvm.create_vm() {
            // The call takes every lock of the address space, and gives up if any signal is pending.
            Err(error) if error.errno() == libc::EINTR => {}
            result => return result.doing("create a virtual machine"),
        }
    }
}

#[allow(unsafe_code)]
fn add_memory(vm: &VmFd, mib: u32) -> Result<Arc<GuestRam>, Error> {
    let memory = Arc::new(GuestRam::from_ranges(&x86::ram_ranges(mib)).doing("map the guest's memory")?);
    // KVM keeps the addresses, so the mapping must last as long as the process.
    std::mem::forget(memory.clone());
    for (slot, region) in (0..).zip(memory.iter()) {
        // SAFETY: the range is exactly one of our mappings, and this advice changes none of its contents. It fails
        // on a kernel without huge pages, where the machine is only slower.
        let _ =
            unsafe { rustix::mm::madvise(region.as_ptr().cast(), region.size(), rustix::mm::Advice::LinuxHugepage) };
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
    Ok(memory)
}
