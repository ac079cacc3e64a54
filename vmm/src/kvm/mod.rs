//! The KVM engine.

mod image;
mod memory;
mod mmio;
mod template;
mod vcpu;
mod warm;
mod x86;

use std::io::Write;
use std::sync::{Arc, Mutex, mpsc};

use kvm_ioctls::{Kvm, VcpuFd, VmFd};

use self::memory::Memory;
use self::mmio::Transport;
pub use self::template::{Restorer, Templater};
use self::vcpu::Bus;
pub use self::warm::{Recorder, WarmPages};
use crate::device::Slot;
use crate::device::balloon::Balloon;
use crate::device::block::Block;
use crate::device::fs::FileServer;
use crate::device::pmem::Pmem;
use crate::device::rng::Rng;
use crate::device::vsock::Vsock;
use crate::share::Shares;
use crate::{Access, Disk, Doing, Error, Spec, Stop, VsockChannels};

pub struct Machine {
    kvm: Kvm,
    vm: VmFd,
    vcpus: Vec<VcpuFd>,
    cpu_features: Vec<[u32; 6]>,
    memory: Memory,
    memory_mib: u32,
    bus: Arc<Bus>,
}

impl Machine {
    /// Builds the machine and loads its kernel. What the guest writes to its serial port goes to `console`.
    pub fn new(
        spec: &Spec,
        vsock: VsockChannels,
        shares: Option<Shares>,
        console: Box<dyn Write + Send>,
    ) -> Result<Self, Error> {
        let machine = Self::build(spec, Block::open, vsock, shares, console)?;
        machine.load_kernel(spec)?;
        Ok(machine)
    }

    fn build(
        spec: &Spec,
        open_disk: fn(&Disk) -> Result<Block, Error>,
        vsock: VsockChannels,
        shares: Option<Shares>,
        console: Box<dyn Write + Send>,
    ) -> Result<Self, Error> {
        let kvm = Kvm::new().doing("open /dev/kvm")?;
        x86::check_host(&kvm, spec)?;
        let vm = create_vm(&kvm)?;
        let layers = spec.mapped_disks().map(|disk| crate::open(&disk.path, false)).collect::<Result<Vec<_>, _>>()?;
        let memory = Memory::new(spec.memory_mib, &layers)?;
        // Memory comes first: once the interrupt controllers exist, adding a slot waits for an SRCU grace period.
        memory.give_to(&vm)?;
        x86::add_interrupt_controllers(&vm)?;
        x86::interrupt_stuck_guests(&vm)?;

        let ram = memory.ram.clone();
        let release = move |start, bytes| memory::release(&ram, (start, bytes));
        let mut slots = vec![
            Slot::new(Vsock::new(vsock).doing("create the vsock device")?),
            Slot::new(Rng),
            Slot::new(Balloon::new(x86::ram_ranges(spec.memory_mib), release)),
        ];
        slots.extend(memory.layers.iter().map(|&(start, bytes)| Slot::new(Pmem { start, bytes })));
        for disk in spec.disks.iter().filter(|disk| disk.access != Access::Mapped) {
            slots.push(Slot::new(open_disk(disk)?));
        }
        slots.extend(shares.map(FileServer::new).transpose()?.map(Slot::new));
        let devices = x86::device_places(slots.len())?
            .iter()
            .zip(slots)
            .map(|(place, slot)| Transport::attach(&vm, slot, memory.all.clone(), place).map(Mutex::new))
            .collect::<Result<_, _>>()?;
        let bus = Arc::new(Bus { devices, ports: x86::Ports::attach(&vm, console)? });

        let (vcpus, cpu_features) = x86::create_vcpus(&kvm, &vm, spec.cpus)?;
        Ok(Self { kvm, vm, vcpus, cpu_features, memory, memory_mib: spec.memory_mib, bus })
    }

    fn load_kernel(&self, spec: &Spec) -> Result<(), Error> {
        let entry = x86::load(&self.memory.ram, spec, &x86::device_places(self.bus.devices.len())?)?;
        x86::set_registers(&self.vcpus[0], entry)
    }

    /// Runs until the guest stops. Other vCPUs may still be running then, so the caller must end the process.
    pub fn run(self) -> Result<Stop, Error> {
        let (sender, first_to_stop) = mpsc::channel();
        vcpu::Running::start(self.vcpus, &self.bus, move |stop| drop(sender.send(stop)))?;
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
