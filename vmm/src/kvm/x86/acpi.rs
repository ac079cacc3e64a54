//! ACPI tables for a hardware-reduced machine. Debian's kernel learns of CPUs and virtio-mmio devices in no other way.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use super::{DEVICE_BYTES, ports};
use crate::kvm::mmio::Place;

const OEM: [u8; 6] = *b"VMRUN ";
const TABLE: [u8; 8] = *b"VMRUN   ";
const LOCAL_APIC_ADDRESS: u32 = 0xfee0_0000;
const IO_APIC_ADDRESS: u32 = 0xfec0_0000;
/// Boot flags that save Linux from probing: no VGA, no MSI, no CMOS clock. The 8042's bit is clear too.
const ABSENT_HARDWARE: u16 = 1 << 2 | 1 << 3 | 1 << 5;

/// All tables, laid out to be placed at `base`, with the root pointer first.
pub fn tables(base: u64, cpus: u8, devices: &[Place]) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = base + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = append(&dsdt(devices));
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&madt(cpus)));
    let root = encode(&Rsdp::new(OEM, append(&xsdt)));
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    let port = |number: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, number.into());
    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = ABSENT_HARDWARE.into();
    fadt.reset_reg = port(ports::RESET);
    fadt.reset_value = 1;
    fadt.sleep_control_reg = port(ports::SLEEP);
    fadt.sleep_status_reg = port(ports::SLEEP);
    fadt.finalize()
}

fn madt(cpus: u8) -> impl Aml {
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(LOCAL_APIC_ADDRESS));
    madt.add_structure(IoApic::new(0, IO_APIC_ADDRESS, 0));
    for cpu in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled));
    }
    madt
}

fn dsdt(devices: &[Place]) -> impl Aml {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
    let serial_ports = aml::IO::new(ports::SERIAL, ports::SERIAL, 1, 8);
    dsdt.append_slice(&device("COM1", &aml::EISAName::new("PNP0501"), 0, &serial_ports, ports::SERIAL_INTERRUPT));
    for (index, place) in (0..).zip(devices) {
        let window = aml::Memory32Fixed::new(true, place.address, DEVICE_BYTES);
        dsdt.append_slice(&device(&format!("V{index:03}"), &"LNRO0005", index, &window, place.interrupt));
    }
    dsdt.append_slice(&encode(&aml::Name::new("_S5_".into(), &aml::Package::new(vec![&ports::SLEEP_TYPE_OFF]))));
    dsdt
}

fn device(name: &str, hardware_id: &dyn Aml, unit: u32, registers: &dyn Aml, interrupt: u32) -> Vec<u8> {
    let (consumer, edge_triggered, active_low, shared) = (true, true, false, false);
    let interrupt = aml::Interrupt::new(consumer, edge_triggered, active_low, shared, interrupt);
    encode(&aml::Device::new(
        format!("\\_SB_.{name}").as_str().into(),
        vec![
            &aml::Name::new("_HID".into(), hardware_id),
            &aml::Name::new("_UID".into(), &unit),
            &aml::Name::new("_CRS".into(), &aml::ResourceTemplate::new(vec![registers, &interrupt])),
        ],
    ))
}

fn encode(object: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    object.to_aml_bytes(&mut bytes);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_machine_has_whole_tables_that_fit_below_one_mib() {
        let bytes = tables(0, crate::MAX_CPUS, &super::super::device_places(19).unwrap());
        assert!(bytes.len() < 0x2_0000);
        for signature in [b"DSDT", b"FACP", b"APIC", b"XSDT"] {
            let start = (0..bytes.len()).step_by(16).find(|&at| bytes[at..].starts_with(signature)).unwrap();
            let length = u32::from_le_bytes(bytes[start + 4..start + 8].try_into().unwrap()) as usize;
            assert_eq!(bytes[start..start + length].iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte)), 0);
        }
    }
}
