//! A virtual CPU's loop, and the devices that it can reach.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use kvm_ioctls::{VcpuExit, VcpuFd};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

use super::mmio::Transport;
use super::x86;
use crate::{Doing, Error, Stop};

pub struct Bus {
    pub devices: Vec<Mutex<Transport>>,
    pub ports: x86::Ports,
}

impl Bus {
    pub fn devices(&self) -> impl Iterator<Item = MutexGuard<'_, Transport>> {
        self.devices.iter().map(|device| device.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn device_at(&self, address: u64) -> Option<(MutexGuard<'_, Transport>, u32)> {
        let (index, offset) = x86::device_at(address)?;
        Some((self.devices.get(index)?.lock().unwrap_or_else(PoisonError::into_inner), offset))
    }
}

/// The vCPUs, each on a thread of its own.
pub struct Running {
    threads: Vec<JoinHandle<Option<VcpuFd>>>,
    pausing: Arc<AtomicBool>,
}

impl Running {
    /// `on_stop` is called for each vCPU that ends the machine.
    pub fn start(
        vcpus: Vec<VcpuFd>,
        bus: &Arc<Bus>,
        on_stop: impl Fn(Result<Stop, Error>) + Clone + Send + 'static,
    ) -> Result<Self, Error> {
        let pausing = Arc::new(AtomicBool::new(false));
        let threads = vcpus.into_iter().enumerate().map(|(index, mut vcpu)| {
            let (bus, pausing, on_stop) = (bus.clone(), pausing.clone(), on_stop.clone());
            thread::Builder::new().name(format!("vcpu-{index}")).spawn(move || {
                run(&mut vcpu, index == 0, &bus, &pausing).transpose().map(on_stop).is_none().then_some(vcpu)
            })
        });
        Ok(Self { threads: threads.collect::<Result<_, _>>().doing("start a vCPU's thread")?, pausing })
    }

    pub fn pause(self) -> Result<Vec<VcpuFd>, Error> {
        extern "C" fn only_interrupt(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), only_interrupt).doing("handle a signal")?;
        self.pausing.store(true, Ordering::SeqCst);
        // A signal that finds its thread outside KVM is lost, so it is repeated.
        while !self.threads.iter().all(JoinHandle::is_finished) {
            for thread in &self.threads {
                let _ = thread.kill(SIGRTMIN());
            }
            thread::sleep(Duration::from_millis(1));
        }
        let vcpus = self.threads.into_iter().map(|thread| thread.join().ok().flatten());
        vcpus.collect::<Option<_>>().ok_or_else(|| Error::Vcpu("the guest ended while it was being paused".into()))
    }
}

/// Gives `None` when paused. That happens only on an interrupted entry, by which KVM has completed the last access
/// to a device, so the registers are whole.
fn run(vcpu: &mut VcpuFd, is_first: bool, bus: &Bus, pausing: &AtomicBool) -> Result<Option<Stop>, Error> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => match bus.device_at(address) {
                Some((mut device, offset)) => device.read(offset, data),
                None => data.fill(0xff),
            },
            Ok(VcpuExit::MmioWrite(address, data)) => {
                if let Some((mut device, offset)) = bus.device_at(address) {
                    device.write(offset, data);
                }
            }
            Ok(VcpuExit::IoIn(port, data)) => bus.ports.read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(stop) = bus.ports.write(port, data) {
                    return Ok(Some(stop));
                }
            }
            Ok(VcpuExit::Shutdown) => return Err(Error::Vcpu("a triple fault".into())),
            Ok(VcpuExit::SystemEvent(..)) => return Ok(Some(Stop::Reset)),
            Ok(VcpuExit::Intr) => {}
            Ok(other) => return Err(Error::Vcpu(format!("{other:x?}"))),
            Err(error) if error.errno() == libc::EINTR && pausing.load(Ordering::SeqCst) => return Ok(None),
            // EAGAIN is how the others return from waiting to be started. On the first, KVM could not make a thread.
            Err(error) if error.errno() == libc::EINTR || error.errno() == libc::EAGAIN && !is_first => {}
            Err(error) => return Err(error).doing("run a vCPU"),
        }
    }
}
