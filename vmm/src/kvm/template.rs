//! Templates: a booted machine is saved once, and later ones go on from there.
//!
//! Only a [`Templater`] can save, and it builds its machine from stand-ins, so no disk, share or network is ever
//! behind a guest that becomes a template. Both sides open their files first and do the rest once they are confined.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use serde::{Deserialize, Serialize};

use super::mmio::SavedTransport;
use super::{Machine, Recorder, WarmPages, image, memory, vcpu, x86};
use crate::device::block::Block;
use crate::share::Shares;
use crate::{Doing, Error, Spec, VsockChannels};

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    key: String,
    cpu_features: Vec<[u32; 6]>,
    memory_mib: u32,
    processors: x86::state::Processors,
    ports: x86::SavedPorts,
    devices: Vec<SavedTransport>,
}

pub struct Templater {
    machine: Machine,
    fresh: x86::state::FreshMsrs,
    output: File,
    page_map: File,
}

impl Templater {
    /// `output` must exist. Of the disks in `spec`, only those that are mapped are opened.
    pub fn new(
        spec: &Spec,
        vsock: VsockChannels,
        has_shares: bool,
        console: Box<dyn Write + Send>,
        output: &Path,
    ) -> Result<Self, Error> {
        let (changes, _) = UnixStream::pair().doing("create a socket pair")?;
        let shares = has_shares.then_some(Shares { list: Vec::new(), changes });
        let machine = Machine::build(spec, Block::stand_in, vsock, shares, console)?;
        machine.load_kernel(spec)?;
        let fresh = x86::state::FreshMsrs::read(&machine.kvm, &machine.vcpus[0])?;
        let page_map = crate::open(Path::new("/proc/self/pagemap"), false)?;
        Ok(Self { machine, fresh, output: crate::open(output, true)?, page_map })
    }

    /// Runs the guest until `is_ready` returns, and then saves it under `key`.
    pub fn run(self, key: String, is_ready: impl FnOnce() -> bool + Send + 'static) -> Result<(), Error> {
        let Machine { vm, vcpus, bus, memory, memory_mib, cpu_features, .. } = self.machine;
        let (sender, first_to_end) = mpsc::channel();
        let on_stop = sender.clone();
        let running = vcpu::Running::start(vcpus, &bus, move |stop| drop(on_stop.send(stop.map(|_| false))))?;
        thread::Builder::new().spawn(move || sender.send(Ok(is_ready()))).doing("start a thread")?;
        if !first_to_end.recv().doing("wait for the guest")?? {
            return Err(Error::Vcpu("the guest never became ready".into()));
        }
        // Devices stop after the vCPUs and before the interrupt controllers are read, since each feeds the next.
        let vcpus = running.pause()?;
        let devices = bus.devices().map(|mut device| device.save()).collect();
        let processors = x86::state::Processors::save(&vm, &vcpus, &self.fresh)?;
        let saved = Saved { key, cpu_features, memory_mib, processors, ports: bus.ports.save(), devices };
        let touched = memory::touched(&memory.ram, &self.page_map).doing("find the memory that is in use")?;
        image::write(&self.output, &saved, &memory.ram, &touched)
    }
}

pub struct Restorer {
    machine: Machine,
    template: File,
}

impl Restorer {
    pub fn new(
        spec: &Spec,
        vsock: VsockChannels,
        shares: Option<Shares>,
        console: Box<dyn Write + Send>,
        template: &Path,
    ) -> Result<Self, Error> {
        let template = crate::open(template, false)?;
        Ok(Self { machine: Machine::build(spec, Block::open, vsock, shares, console)?, template })
    }

    pub fn recorder(&self) -> Result<Recorder, Error> {
        Recorder::new(&self.machine.memory)
    }

    /// `key` stands for all that the guest depends on and that cannot be checked here, such as its kernel. CPUID is
    /// never taken from the template, and its queues go through the same checks as a driver's.
    pub fn restore(self, key: &str, warm: &WarmPages) -> Result<Machine, Error> {
        let Self { machine, template } = self;
        let saved: Saved = image::read(&template, &machine.memory.ram)?;
        if saved.key != key
            || saved.memory_mib != machine.memory_mib
            || saved.devices.len() != machine.bus.devices.len()
        {
            return Err(Error::BadTemplate("it is of another machine"));
        }
        if saved.cpu_features != machine.cpu_features {
            return Err(Error::BadTemplate("it is from another CPU"));
        }
        saved.processors.restore(&machine.vm, &machine.vcpus)?;
        warm.map(&machine.memory, &machine.vcpus);
        machine.bus.ports.restore(saved.ports)?;
        machine.bus.devices().zip(saved.devices).try_for_each(|(mut device, saved)| device.restore(saved))?;
        Ok(machine)
    }
}
