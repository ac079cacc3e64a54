//! A virtual CPU's loop, and the devices that it can reach.

use std::sync::{Mutex, MutexGuard, PoisonError};

use kvm_ioctls::{VcpuExit, VcpuFd};

use super::mmio::Transport;
use super::x86;
use crate::{Doing, Error, Stop};

pub struct Bus {
    pub devices: Vec<Mutex<Transport>>,
    pub ports: x86::Ports,
}

impl Bus {
    fn device_at(&self, address: u64) -> Option<(MutexGuard<'_, Transport>, u32)> {
        let (index, offset) = x86::device_at(address)?;
        Some((self.devices.get(index)?.lock().unwrap_or_else(PoisonError::into_inner), offset))
    }
}

pub fn run(mut vcpu: VcpuFd, is_first: bool, bus: &Bus) -> Result<Stop, Error> {
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => match bus.device_at(address) {
                Some((device, offset)) => device.read(offset, data),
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
                    return Ok(stop);
                }
            }
            Ok(VcpuExit::Shutdown | VcpuExit::SystemEvent(..)) => return Ok(Stop::Reset),
            Ok(VcpuExit::Intr) => {}
            Ok(other) => return Err(Error::Vcpu(format!("{other:x?}"))),
            // EAGAIN is how the others return from waiting to be started. On the first, KVM could not make a thread.
            Err(error) if error.errno() == libc::EINTR || error.errno() == libc::EAGAIN && !is_first => {}
            Err(error) => return Err(error).doing("run a vCPU"),
        }
    }
}
