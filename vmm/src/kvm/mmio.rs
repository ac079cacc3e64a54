//! The virtio-mmio transport, version 2 (virtio 1.2, section 4.2).

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::device::{Description, Doorbell, MAX_RING_SIZE, Ring, Slot};
use crate::{Doing, Error, GuestRam};

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;

/// Where a device sits in the machine.
pub struct Place {
    pub address: u32,
    pub interrupt: u32,
}

pub struct Transport {
    slot: Slot,
    memory: Arc<GuestRam>,
    kicks: Vec<Doorbell>,
    interrupt: Doorbell,
    driver: DriverState,
    /// The driver has yet to hear that the configuration is not the template's.
    config_changed: bool,
}

/// All that the driver has written, which a reset clears.
#[derive(Default, Clone, Serialize, Deserialize)]
struct DriverState {
    status: u32,
    features: u64,
    device_features_page: u32,
    driver_features_page: u32,
    selected_queue: usize,
    /// The device runs on copies of these, made and checked when it starts.
    queues: Vec<QueueSetup>,
}

#[derive(Default, Clone, Copy, Serialize, Deserialize)]
struct QueueSetup {
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
    /// Where the device starts. Each buffer is returned before the next is taken, so one index serves for both.
    position: u16,
}

/// All that a template holds of a device. Before the second stage, none has any state of its own.
#[derive(Serialize, Deserialize)]
pub struct SavedTransport {
    kind: u32,
    features: u64,
    config: Vec<u8>,
    driver: DriverState,
}

impl Transport {
    pub fn attach(vm: &VmFd, slot: Slot, memory: Arc<GuestRam>, place: &Place) -> Result<Self, Error> {
        let register = |offset: u32| IoEventAddress::Mmio((place.address + offset).into());
        let kicks = (0u32..)
            .take(slot.description.rings)
            .map(|index| doorbell(|event| vm.register_ioevent(event, &register(VIRTIO_MMIO_QUEUE_NOTIFY), index)))
            .collect::<Result<_, _>>()?;
        // Acknowledgements mean nothing here (see `register`), so KVM can swallow them without leaving the kernel.
        doorbell(|event| vm.register_ioevent(event, &register(VIRTIO_MMIO_INTERRUPT_ACK), NoDatamatch))?;
        let interrupt = doorbell(|event| vm.register_irqfd(event, place.interrupt))?;
        Ok(Self::new(slot, memory, kicks, interrupt))
    }

    fn new(slot: Slot, memory: Arc<GuestRam>, kicks: Vec<Doorbell>, interrupt: Doorbell) -> Self {
        let mut transport =
            Self { slot, memory, kicks, interrupt, driver: DriverState::default(), config_changed: false };
        transport.reset();
        transport
    }

    /// Stops the device for good.
    pub fn save(&mut self) -> SavedTransport {
        for (queue, ring) in self.driver.queues.iter_mut().zip(self.slot.stop()) {
            queue.position = ring.position();
        }
        let Description { kind, features, config, .. } = self.slot.description.clone();
        SavedTransport { kind, features, config, driver: self.driver.clone() }
    }

    pub fn restore(&mut self, saved: SavedTransport) -> Result<(), Error> {
        let ours = &self.slot.description;
        if (saved.kind, saved.features, saved.driver.queues.len()) != (ours.kind, ours.features, ours.rings) {
            return Err(Error::BadTemplate("it has other devices"));
        }
        self.config_changed = saved.config != ours.config;
        let status = saved.driver.status;
        self.driver = DriverState { status: 0, ..saved.driver };
        self.set_status(status);
        if self.driver.status != status {
            return Err(Error::BadTemplate("a device's queues or features are not valid"));
        }
        // KVM delivers an interrupt some time after it is raised, so the template may lack the last one.
        self.interrupt.ring();
        Ok(())
    }

    pub fn read(&mut self, offset: u32, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            self.slot.description.read_config(offset as usize, data);
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(&mut *data) {
            *word = self.register(offset).to_le_bytes();
        } else {
            data.fill(0);
        }
    }

    fn register(&mut self, offset: u32) -> u32 {
        let queue = self.driver.queues.get(self.driver.selected_queue);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.slot.description.kind,
            VIRTIO_MMIO_DEVICE_FEATURES => half(self.slot.description.features, self.driver.device_features_page),
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |_| MAX_RING_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            // The line is edge-triggered and not shared, so a driver may always be told to look for used buffers.
            VIRTIO_MMIO_INTERRUPT_STATUS if std::mem::take(&mut self.config_changed) => {
                VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG
            }
            VIRTIO_MMIO_INTERRUPT_STATUS => VIRTIO_MMIO_INT_VRING,
            VIRTIO_MMIO_STATUS if self.slot.has_failed() => self.driver.status | VIRTIO_CONFIG_S_NEEDS_RESET,
            VIRTIO_MMIO_STATUS => self.driver.status,
            // All ones: there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        let driver = &mut self.driver;
        match offset {
            VIRTIO_MMIO_STATUS => self.set_status(value),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => driver.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => driver.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES if driver.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 => {
                set_half(&mut driver.features, driver.driver_features_page, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => driver.selected_queue = value as usize,
            _ => {
                let Some(queue) = driver.queues.get_mut(driver.selected_queue) else { return };
                match offset {
                    VIRTIO_MMIO_QUEUE_NUM => queue.size = value.try_into().unwrap_or(0),
                    VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
                    VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut queue.desc_table, 0, value),
                    VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut queue.desc_table, 1, value),
                    VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut queue.avail_ring, 0, value),
                    VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut queue.avail_ring, 1, value),
                    VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut queue.used_ring, 0, value),
                    VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut queue.used_ring, 1, value),
                    _ => {}
                }
            }
        }
    }

    fn set_status(&mut self, value: u32) {
        if value == 0 {
            return self.reset();
        }
        let features = self.driver.features;
        let acceptable = features & !self.slot.description.features == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0;
        // Only a reset clears a bit.
        self.driver.status |= if acceptable { value } else { value & !VIRTIO_CONFIG_S_FEATURES_OK };
        let wanted = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
        let ready = self.driver.status & (wanted | VIRTIO_CONFIG_S_NEEDS_RESET) == wanted;
        if ready && !self.slot.is_running() && self.start().is_err() {
            self.driver.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
        }
    }

    fn start(&mut self) -> Result<(), Error> {
        let rings = self.driver.queues.iter().zip(&self.kicks).map(|(setup, kick)| {
            let QueueSetup { size, ready, desc_table, avail_ring, used_ring, position } = *setup;
            let queue = Queue::try_from(QueueState {
                max_size: MAX_RING_SIZE,
                next_avail: position,
                next_used: position,
                event_idx_enabled: self.driver.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0,
                size,
                ready,
                desc_table,
                avail_ring,
                used_ring,
            })?;
            Ring::new(queue, self.memory.clone(), kick.clone(), self.interrupt.clone())
        });
        let rings = rings.collect::<Result<_, _>>().doing("start a device")?;
        self.slot.start(rings)
    }

    fn reset(&mut self) {
        self.slot.reset();
        let queue = QueueSetup { size: MAX_RING_SIZE, ..QueueSetup::default() };
        self.driver = DriverState { queues: vec![queue; self.kicks.len()], ..DriverState::default() };
    }
}

/// A doorbell that `connect` has made known to KVM.
#[allow(unsafe_code)]
pub fn doorbell(connect: impl FnOnce(&EventFd) -> Result<(), kvm_ioctls::Error>) -> Result<Doorbell, Error> {
    let event = EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).doing("create an eventfd")?;
    connect(&event).doing("connect an eventfd to the guest")?;
    // SAFETY: `event` keeps the descriptor open for the whole borrow. `EventFd` has no safe way to lend it.
    let descriptor = unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) };
    Ok(descriptor.try_clone_to_owned().doing("copy an eventfd")?.into())
}

fn half(value: u64, page: u32) -> u32 {
    let halves: [u32; 2] = zerocopy::transmute!(value);
    halves.get(page as usize).copied().unwrap_or(0)
}

fn set_half(target: &mut u64, page: u32, value: u32) {
    let mut halves: [u32; 2] = zerocopy::transmute!(*target);
    if let Some(half) = halves.get_mut(page as usize) {
        *half = value;
    }
    *target = zerocopy::transmute!(halves);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::device::rng::Rng;

    const READY: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

    /// Sets up an entropy device, with one request waiting in a ring whose used part is at `used`.
    fn set_up(high_features: u32, used: u32) -> Transport {
        let memory = Arc::new(GuestRam::from_ranges(&[(GuestAddress(0), 1 << 16)]).unwrap());
        memory.write_obj([0x8000u32, 0, 16, 2], GuestAddress(0)).unwrap();
        let mut transport =
            Transport::new(Slot::new(Rng), memory, vec![Doorbell::new().unwrap()], Doorbell::new().unwrap());
        for (offset, value) in [
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1),
            (VIRTIO_MMIO_DRIVER_FEATURES, high_features),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0x2000),
            (VIRTIO_MMIO_QUEUE_USED_LOW, used),
            (VIRTIO_MMIO_QUEUE_READY, 1),
            (VIRTIO_MMIO_STATUS, READY),
        ] {
            transport.write(offset, &value.to_le_bytes());
        }
        transport
    }

    #[test]
    fn a_device_starts_only_with_offered_features_and_a_ring_inside_memory() {
        assert!(set_up(1, 0x3000).slot.is_running());
        for features in [0, 3] {
            let mut transport = set_up(features, 0x3000);
            assert!(!transport.slot.is_running());
            assert_eq!(transport.register(VIRTIO_MMIO_STATUS) & VIRTIO_CONFIG_S_FEATURES_OK, 0);
        }
        assert_eq!(set_up(1, 0xfff0).register(VIRTIO_MMIO_STATUS), READY | VIRTIO_CONFIG_S_NEEDS_RESET);
    }

    #[test]
    fn s4_a_saved_device_goes_on_where_it_was_unless_its_queue_or_kind_is_wrong() {
        let restored = |damage: fn(&mut SavedTransport)| {
            let mut first = set_up(1, 0x3000);
            let rings = first.slot.stop();
            first.memory.write_obj(1u16, GuestAddress(0x2002)).unwrap();
            first.slot.start(rings).unwrap();
            let mut saved = first.save();
            damage(&mut saved);
            let mut second = Transport::new(Slot::new(Rng), first.memory, first.kicks, first.interrupt);
            second.restore(saved).map(|()| second.slot.stop()[0].position())
        };
        assert_eq!(restored(|_| ()).unwrap(), 1);
        assert!(restored(|saved| saved.driver.queues[0].used_ring = 0xfff0).is_err());
        assert!(restored(|saved| saved.driver.queues[0].size = 512).is_err());
        assert!(restored(|saved| saved.driver.queues.clear()).is_err());
        assert!(restored(|saved| saved.driver.features |= 1 << 40).is_err());
        assert!(restored(|saved| saved.kind += 1).is_err());
    }

    proptest! {
        #[test]
        fn v2_no_write_but_a_reset_changes_a_running_queue(writes in prop::collection::vec((0..0x44u32, any::<u32>()), 0..40)) {
            let mut transport = set_up(1, 0x3000);
            for (register, value) in writes {
                let value = if register * 4 == VIRTIO_MMIO_QUEUE_SEL { value % 2 } else { value | 1 };
                transport.write(register * 4, &value.to_le_bytes());
            }
            let rings = transport.slot.stop();
            transport.memory.write_obj(1u16, GuestAddress(0x2002)).unwrap();
            transport.slot.start(rings).unwrap();
            transport.slot.stop();
            prop_assert_eq!(transport.memory.read_obj::<u16>(GuestAddress(0x3002)).unwrap(), 1);
        }
    }

    #[test]
    fn fuzz_mmio_and_virtqueues() {
        vmrun_fuzz::values("mmio_and_virtqueues", |steps: Vec<(u8, u16, u32)>| {
            let mut transport = set_up(1, 0x3000);
            for (kind, place, value) in steps {
                // The descriptors, the available ring and the used ring lie 4 KiB apart or twice that.
                let address = GuestAddress(u64::from(place & 0x303f));
                match kind % 4 {
                    0 => transport.write(u32::from(place % 0x44) * 4, &value.to_le_bytes()),
                    1 => transport.read(u32::from(place), &mut [0; 8][..usize::from(kind / 32)]),
                    2 => transport.memory.write_obj(value, address).unwrap(),
                    _ => transport.kicks[0].ring(),
                }
            }
            transport.reset();
            assert!(!transport.slot.is_running());
        });
    }

    #[test]
    fn fuzz_saved_device() {
        let seed = postcard::to_vec(&set_up(1, 0x3000).save()).unwrap();
        vmrun_fuzz::bytes("saved_device", &[&seed], |bytes| {
            let _ = postcard::from_bytes::<super::super::template::Saved>(bytes);
            let mut transport = set_up(0, 0x3000);
            let is_restored = postcard::from_bytes(bytes).is_ok_and(|saved| transport.restore(saved).is_ok());
            assert!(is_restored || !transport.slot.is_running() || transport.driver.status & READY == READY);
            transport.reset();
        });
    }
}
