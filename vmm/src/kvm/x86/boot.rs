//! Booting by the PVH protocol (Xen's `docs/misc/pvh.pandoc`): the kernel starts in 32-bit protected mode without
//! paging, and `ebx` points to a description of the machine.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::configurator::pvh::PvhBootConfigurator;
use linux_loader::configurator::{BootConfigurator, BootParams};
use linux_loader::loader::KernelLoader;
use linux_loader::loader::elf::start_info::{hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info};
use linux_loader::loader::elf::{Elf, PvhBootCapability};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::acpi;
use crate::kvm::memory::HUGE_PAGE_BYTES;
use crate::kvm::mmio::Place;
use crate::{Doing, Error, GuestRam, KERNEL_COMMAND_LINE, Spec};

const START_INFO: u64 = 0x6000;
const MODULE_LIST: u64 = 0x6100;
const MEMORY_MAP: u64 = 0x7000;
const COMMAND_LINE: u64 = 0x2_0000;
/// From here to 1 MiB is the firmware's area, which holds the ACPI tables.
const LOW_RAM_END: u64 = 0x9_fc00;
const ACPI_TABLES: u64 = 0xe_0000;
const HIGH_RAM_START: u64 = 0x10_0000;

const START_INFO_MAGIC: u32 = 0x336e_c578;
const RAM: u32 = 1;
const RESERVED: u32 = 2;

/// Puts the kernel, the initramfs and the machine's description into memory. Gives the entry point.
pub fn load(memory: &GuestRam, spec: &Spec, devices: &[Place]) -> Result<GuestAddress, Error> {
    let mut kernel = crate::open(&spec.kernel, false)?;
    let loaded = Elf::load(memory, None, &mut kernel, Some(GuestAddress(HIGH_RAM_START))).doing("load the kernel")?;
    let PvhBootCapability::PvhEntryPresent(entry) = loaded.pvh_boot_cap else {
        return Err(Error::Unsupported("the kernel has no PVH entry point; build it with CONFIG_PVH".into()));
    };
    let initramfs = load_initramfs(memory, spec, loaded.kernel_end)?;

    // Persistent memory has no serial numbers. Linux hands a setting that it does not know to init, as a variable.
    let mapped: Vec<_> = spec.mapped_disks().map(|disk| disk.serial.as_str()).collect();
    let command_line = format!("{KERNEL_COMMAND_LINE} PMEM_SERIALS={}\0", mapped.join(","));
    memory.write_slice(command_line.as_bytes(), GuestAddress(COMMAND_LINE)).doing("write the command line")?;
    let tables = acpi::tables(ACPI_TABLES, spec.cpus, devices);
    memory.write_slice(&tables, GuestAddress(ACPI_TABLES)).doing("write the ACPI tables")?;

    let map = memory_map(memory);
    let start_info = hvm_start_info {
        magic: START_INFO_MAGIC,
        version: 1,
        nr_modules: 1,
        modlist_paddr: MODULE_LIST,
        cmdline_paddr: COMMAND_LINE,
        rsdp_paddr: ACPI_TABLES,
        memmap_paddr: MEMORY_MAP,
        memmap_entries: map.len().try_into().doing("describe the memory")?,
        ..Default::default()
    };
    let mut parameters = BootParams::new(&start_info, GuestAddress(START_INFO));
    parameters.set_sections(&map, GuestAddress(MEMORY_MAP));
    PvhBootConfigurator::write_bootparams(&parameters, memory).doing("write the boot parameters")?;
    memory.write_obj(initramfs, GuestAddress(MODULE_LIST)).doing("write the boot parameters")?;
    Ok(entry)
}

/// Places the initramfs at the top of low memory, where the kernel's early allocations do not reach it.
fn load_initramfs(memory: &GuestRam, spec: &Spec, kernel_end: u64) -> Result<hvm_modlist_entry, Error> {
    let mut file = crate::open(&spec.initramfs, false)?;
    let size = file.metadata().doing("read the initramfs")?.len();
    let low_end = memory.iter().next().map_or(0, GuestMemoryRegion::len);
    let paddr = low_end.saturating_sub(size) & !(HUGE_PAGE_BYTES as u64 - 1);
    if paddr < kernel_end {
        return Err(Error::Unsupported(format!(
            "{} MiB of memory cannot hold the kernel and initramfs",
            spec.memory_mib
        )));
    }
    let length = size.try_into().doing("read the initramfs")?;
    memory.read_exact_volatile_from(GuestAddress(paddr), &mut file, length).doing("read the initramfs")?;
    Ok(hvm_modlist_entry { paddr, size, ..Default::default() })
}

fn memory_map(memory: &GuestRam) -> Vec<hvm_memmap_table_entry> {
    let entry = |addr, end: u64, type_| hvm_memmap_table_entry { addr, size: end - addr, type_, reserved: 0 };
    let high = memory.iter().map(|region| {
        let start = region.start_addr().0;
        entry(start.max(HIGH_RAM_START), start + region.len(), RAM)
    });
    [entry(0, LOW_RAM_END, RAM), entry(LOW_RAM_END, HIGH_RAM_START, RESERVED)].into_iter().chain(high).collect()
}

/// The kernel loads a descriptor table of its own at once, so only the segment caches are set. VT-x checks every
/// field of them on entry (Intel SDM volume 3, "Checks on Guest Segment Registers"), where AMD-V checks almost none.
pub fn set_registers(vcpu: &VcpuFd, entry: GuestAddress) -> Result<(), Error> {
    const CODE_READABLE_ACCESSED: u8 = 0b1011;
    const DATA_WRITABLE_ACCESSED: u8 = 0b0011;
    const TSS_BUSY_32_BIT: u8 = 0b1011;
    /// Protected mode, with the cache on: at reset, CR0 has caching disabled.
    const CR0_PE_ET: u64 = 1 | 1 << 4;
    const RFLAGS_ALWAYS_SET: u64 = 2;

    let flat = kvm_segment { limit: u32::MAX, present: 1, db: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x10, type_: DATA_WRITABLE_ACCESSED, ..flat };
    let mut special = vcpu.get_sregs().doing("read a vCPU's registers")?;
    special.cs = kvm_segment { selector: 0x08, type_: CODE_READABLE_ACCESSED, ..flat };
    [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
    special.tr = kvm_segment { selector: 0x18, type_: TSS_BUSY_32_BIT, limit: 0x67, present: 1, ..Default::default() };
    (special.cr0, special.cr4) = (CR0_PE_ET, 0);
    vcpu.set_sregs(&special).doing("set a vCPU's registers")?;
    let general = kvm_regs { rip: entry.0, rbx: START_INFO, rflags: RFLAGS_ALWAYS_SET, ..Default::default() };
    vcpu.set_regs(&general).doing("set a vCPU's registers")
}
