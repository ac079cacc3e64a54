//! The KVM engine.

mod memory;
mod mmio;
mod vcpu;
mod x86;

use std::io::Write;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use self::mmio::Transport;
use self::vcpu::Bus;
use crate::device::Slot;
use crate::device::block::Block;
use crate::device::fs::FileServer;
use crate::device::rng::Rng;
use crate::device::vsock::Vsock;
use crate::share::Shares;
use crate::{Doing, Error, Spec, Stop, VsockChannels};

pub struct Machine {
    vcpus: Vec<VcpuFd>,
    bus: Arc<Bus>,
    _vm: VmFd,
}

impl Machine {
    /// Builds the machine and loads its kernel. What the guest writes to its serial port goes to `console`.
    pub fn new(
        spec: &Spec,
        vsock: VsockChannels,
        shares: Option<Shares>,
        console: Box<dyn Write + Send>,
    ) -> Result<Self, Error> {
        let kvm = Kvm::new().doing("open /dev/kvm")?;
        x86::check_host(&kvm, spec)?;
        let vm = create_vm(&kvm)?;
        // Memory comes first: once the interrupt controllers exist, adding a slot waits for an SRCU grace period.
        let memory = memory::add(&vm, &x86::ram_ranges(spec.memory_mib))?;
        x86::add_interrupt_controllers(&vm)?;
        x86::end_stuck_guests(&vm)?;

        let mut slots = vec![Slot::new(Vsock::new(vsock).doing("create the vsock device")?), Slot::new(Rng)];
        for disk in &spec.disks {
            slots.push(Slot::new(Block::open(disk)?));
        }
        slots.extend(shares.map(FileServer::new).transpose()?.map(Slot::new));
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
            builder.spawn(move || sender.send(vcpu::run(vcpu, index == 0, &bus))).doing("start a vCPU's thread")?;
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
