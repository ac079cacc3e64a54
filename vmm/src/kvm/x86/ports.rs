//! I/O ports: the serial port for the boot log, and ACPI's registers for power and reset.

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

use crate::device::Doorbell;
use crate::kvm::mmio::doorbell;
use crate::{Doing, Error, Stop};

pub const SERIAL: u16 = 0x3f8;
pub const SERIAL_INTERRUPT: u32 = 4;
pub const SLEEP: u16 = 0x600;
pub const RESET: u16 = 0x601;
pub const SLEEP_TYPE_OFF: u8 = 5;
/// The sleep control register holds the type in bits 2 to 4, and bit 5 enters it (ACPI 6.5, section 4.8.3.7).
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | 1 << 5;

type Uart = Serial<Doorbell, NoEvents, Box<dyn Write + Send>>;

pub struct Ports {
    serial: Mutex<Uart>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedPorts(#[serde(with = "SavedSerial")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct SavedSerial {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Trigger for Doorbell {
    type E = !;

    fn trigger(&self) -> Result<(), !> {
        self.ring();
        Ok(())
    }
}

impl Ports {
    pub fn attach(vm: &VmFd, console: Box<dyn Write + Send>) -> Result<Self, Error> {
        let interrupt = doorbell(|event| vm.register_irqfd(event, SERIAL_INTERRUPT))?;
        Ok(Self { serial: Mutex::new(Serial::new(interrupt, console)) })
    }

    pub fn save(&self) -> SavedPorts {
        SavedPorts(self.serial().state())
    }

    pub fn restore(&self, saved: SavedPorts) -> Result<(), Error> {
        let mut serial = self.serial();
        let console = std::mem::replace(serial.writer_mut(), Box::new(std::io::sink()));
        let restored = Serial::from_state(&saved.0, serial.interrupt_evt().clone(), NoEvents, console);
        *serial = restored.doing("restore the serial port")?;
        Ok(())
    }

    pub fn read(&self, port: u16, data: &mut [u8]) {
        match self.serial_register(port) {
            Some((mut serial, register)) => data.fill(serial.read(register)),
            None if port == SLEEP => data.fill(0),
            // An empty bus reads as all ones.
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, port: u16, data: &[u8]) -> Option<Stop> {
        match (port, data) {
            (SLEEP, [POWER_OFF]) => Some(Stop::PowerOff),
            (RESET, _) => Some(Stop::Reset),
            (_, &[byte]) => {
                let (mut serial, register) = self.serial_register(port)?;
                // A log that nobody reads any more is no reason to stop the guest.
                let _ = serial.write(register, byte);
                None
            }
            _ => None,
        }
    }

    fn serial_register(&self, port: u16) -> Option<(MutexGuard<'_, Uart>, u8)> {
        let register = u8::try_from(port.checked_sub(SERIAL)?).ok().filter(|&register| register < 8)?;
        Some((self.serial(), register))
    }

    fn serial(&self) -> MutexGuard<'_, Uart> {
        self.serial.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
