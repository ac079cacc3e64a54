//! The vhost-user transport (QEMU's `docs/interop/vhost-user.rst`), on a socket that is already connected.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState};
use vm_memory::{FileOffset, GuestAddress};

use crate::device::{Doorbell, Ring, Slot};
use crate::{Doing, GuestRam};

/// The emulator chooses the size of rings, up to this.
const MAX_RING_SIZE: u16 = 1024;

pub fn serve(slot: Slot, rings: usize, socket: UnixStream) -> std::result::Result<(), crate::Error> {
    let rings = vec![RingSetup::default(); rings];
    let transport = Transport { slot, rings, event_index: false, memory: None, regions: Vec::new() };
    let mut handler = BackendReqHandler::from_stream(socket, Arc::new(Mutex::new(transport)));
    loop {
        match handler.handle_request() {
            Ok(()) => {}
            Err(Error::Disconnected | Error::SocketBroken(_)) => return Ok(()),
            Err(error) => return Err(error).doing("serve the emulator"),
        }
    }
}

#[derive(Clone, Default)]
struct RingSetup {
    state: QueueState,
    kick: Option<Doorbell>,
    interrupt: Option<Doorbell>,
}

struct Transport {
    slot: Slot,
    rings: Vec<RingSetup>,
    event_index: bool,
    memory: Option<Arc<GuestRam>>,
    regions: Vec<VhostUserMemoryRegion>,
}

impl Transport {
    /// Applies a change with the device stopped, and lets it run again if all its rings are then complete.
    fn change<T>(&mut self, index: impl TryInto<usize>, apply: impl FnOnce(&mut RingSetup) -> T) -> Result<T> {
        for (setup, ring) in self.rings.iter_mut().zip(self.slot.stop()) {
            // Requests complete in order and none is in flight, so both indexes are the same.
            (setup.state.next_avail, setup.state.next_used) = (ring.position(), ring.position());
        }
        let ring = index.try_into().ok().and_then(|index| self.rings.get_mut(index));
        let result = apply(ring.ok_or(Error::InvalidParam)?);
        if let Some(rings) = self.rings.iter().map(|setup| self.ring(setup)).collect() {
            self.slot.start(rings).map_err(|_| Error::BackendInternalError)?;
        }
        Ok(result)
    }

    fn ring(&self, setup: &RingSetup) -> Option<Ring> {
        let state = QueueState { max_size: MAX_RING_SIZE, event_idx_enabled: self.event_index, ..setup.state };
        Ring::new(Queue::try_from(state).ok()?, self.memory.clone()?, setup.kick.clone()?, setup.interrupt.clone()?)
            .ok()
    }

    /// Rings are named by their addresses in the emulator's own process.
    fn guest_address(&self, address: u64) -> Result<u64> {
        let translated = self.regions.iter().find_map(|region| {
            let offset = address.checked_sub(region.user_addr).filter(|&offset| offset < region.memory_size)?;
            offset.checked_add(region.guest_phys_addr)
        });
        translated.ok_or(Error::InvalidParam)
    }
}

fn doorbell(file: Option<File>) -> Option<Doorbell> {
    file.map(|file| OwnedFd::from(file).into())
}

fn not_offered<T>() -> Result<T> {
    Err(Error::InvalidOperation("this feature was not offered"))
}

impl VhostUserBackendReqHandlerMut for Transport {
    fn get_features(&mut self) -> Result<u64> {
        Ok(self.slot.description.features | VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.event_index = features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::CONFIG | VhostUserProtocolFeatures::RESET_DEVICE)
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let mut data = vec![0; size.min(VHOST_USER_CONFIG_SIZE) as usize];
        self.slot.description.read_config(offset as usize, &mut data);
        Ok(data)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        let mut ranges = Vec::new();
        for (region, file) in regions.iter().zip(files) {
            let size = usize::try_from(region.memory_size).map_err(|_| Error::InvalidParam)?;
            ranges.push((GuestAddress(region.guest_phys_addr), size, Some(FileOffset::new(file, region.mmap_offset))));
        }
        ranges.sort_by_key(|(address, ..)| *address);
        self.memory = Some(Arc::new(GuestRam::from_ranges_with_files(ranges).map_err(|_| Error::InvalidParam)?));
        self.regions = regions.to_vec();
        // Only live migration, which is not offered, asks where the regions were mapped.
        self.change(0, |_| None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let size = size.try_into().map_err(|_| Error::InvalidParam)?;
        self.change(index, |ring| ring.state.size = size)
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        table: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let addresses = (self.guest_address(table)?, self.guest_address(used)?, self.guest_address(available)?);
        self.change(index, |ring| (ring.state.desc_table, ring.state.used_ring, ring.state.avail_ring) = addresses)
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        let base = base.try_into().map_err(|_| Error::InvalidParam)?;
        self.change(index, |ring| (ring.state.next_avail, ring.state.next_used) = (base, base))
    }

    /// This is also how the emulator stops a ring.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.change(index, |ring| {
            ring.kick = None;
            VhostUserVringState::new(index, ring.state.next_avail.into())
        })
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change(index, |ring| ring.kick = doorbell(file))
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.change(index, |ring| ring.interrupt = doorbell(file))
    }

    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.change(index, |ring| ring.state.ready = enable)
    }

    fn reset_device(&mut self) -> Result<()> {
        self.slot.reset();
        self.rings.iter_mut().for_each(|ring| ring.kick = None);
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(self.rings.len() as u64)
    }

    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        not_offered()
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        not_offered()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        not_offered()
    }

    fn get_inflight_fd(&mut self, _: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        not_offered()
    }

    fn set_inflight_fd(&mut self, _: &VhostUserInflight, _: File) -> Result<()> {
        not_offered()
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        not_offered()
    }

    fn add_mem_region(
        &mut self,
        _: &VhostUserSingleMemoryRegion,
        _: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        not_offered()
    }

    fn remove_mem_region(&mut self, _: &VhostUserSingleMemoryRegion) -> Result<()> {
        not_offered()
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        not_offered()
    }

    fn check_device_state(&mut self) -> Result<()> {
        not_offered()
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        not_offered()
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        not_offered()
    }
}
