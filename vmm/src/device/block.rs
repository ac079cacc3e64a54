//! The block device (virtio 1.2, section 5.2), on a raw file.

use std::fs::File;
use std::io::{self, Read, Write};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use virtio_queue::{Reader, Writer};

use super::{Description, Device, GuestFault, MAX_RING_SIZE, Progress, Ring};
use crate::{Access, Disk, Doing, Error};

const SECTOR_BYTES: u64 = 512;
/// Data moves through a buffer of this size, which stays in the CPU's cache.
const BUFFER_BYTES: usize = 256 << 10;
/// The driver is told of both factors.
const MAX_REQUEST_BYTES: usize = MAX_SEGMENT_BYTES as usize * MAX_RING_SIZE as usize;
const MAX_SEGMENT_BYTES: u32 = 1 << 20;
const MAX_DISCARD_SECTORS: u32 = 1 << 22;

pub struct Block {
    file: File,
    bytes: u64,
    access: Access,
    serial: String,
    buffer: Vec<u8>,
}

/// Why a request failed, as the status byte reports it.
enum Failure {
    Io,
    Unsupported,
}

impl From<io::Error> for Failure {
    fn from(_: io::Error) -> Self {
        Self::Io
    }
}

impl Block {
    pub fn open(disk: &Disk) -> Result<Self, Error> {
        let file = crate::open(&disk.path, disk.access.is_writable())?;
        let bytes = file.metadata().doing("read a disk's size")?.len() / SECTOR_BYTES * SECTOR_BYTES;
        Ok(Self { file, bytes, access: disk.access, serial: disk.serial.clone(), buffer: vec![0; BUFFER_BYTES] })
    }

    /// Takes the place of `disk` in a template. It is all zeroes, and larger than any disk, so a guest can use the
    /// real one even before it has taken note of its size.
    pub fn stand_in(disk: &Disk) -> Result<Self, Error> {
        let (file, bytes) = (crate::open("/dev/zero".as_ref(), false)?, 1 << 56);
        Ok(Self { file, bytes, access: disk.access, serial: disk.serial.clone(), buffer: vec![0; BUFFER_BYTES] })
    }

    fn serve(&mut self, mut request: Reader<'_>, mut reply: Writer<'_>) -> Result<usize, GuestFault> {
        let kind = u32::from_le(request.read_obj()?);
        let _priority: u32 = request.read_obj()?;
        let sector = u64::from_le(request.read_obj()?);
        let status_offset = reply.available_bytes().checked_sub(1).ok_or(GuestFault::ShortBuffer)?;
        let mut status = reply.split_at(status_offset)?;
        let writable = self.access.is_writable();
        let result = match kind {
            VIRTIO_BLK_T_IN => self.read(sector, &mut reply),
            VIRTIO_BLK_T_OUT if writable => self.write(sector, &mut request),
            VIRTIO_BLK_T_DISCARD if writable => self.discard(&mut request),
            VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_DISCARD => Err(Failure::Io),
            VIRTIO_BLK_T_FLUSH if self.access == Access::Durable => self.file.sync_data().map_err(Failure::from),
            VIRTIO_BLK_T_FLUSH => Ok(()),
            VIRTIO_BLK_T_GET_ID => self.identify(&mut reply),
            _ => Err(Failure::Unsupported),
        };
        let code = match result {
            Ok(()) => VIRTIO_BLK_S_OK,
            Err(Failure::Io) => VIRTIO_BLK_S_IOERR,
            Err(Failure::Unsupported) => VIRTIO_BLK_S_UNSUPP,
        };
        status.write_all(&code.to_le_bytes()[..1])?;
        Ok(reply.bytes_written() + 1)
    }

    /// The byte offset of a range, if it is made of whole sectors and lies inside the disk.
    fn offset(&self, sector: u64, length: u64) -> Result<u64, Failure> {
        let start = sector.checked_mul(SECTOR_BYTES).ok_or(Failure::Io)?;
        let end = start.checked_add(length).ok_or(Failure::Io)?;
        if end <= self.bytes && length.is_multiple_of(SECTOR_BYTES) { Ok(start) } else { Err(Failure::Io) }
    }

    /// Calls `copy` with the buffer and the file offset for each piece of a transfer.
    fn transfer(
        &mut self,
        sector: u64,
        length: usize,
        mut copy: impl FnMut(&File, &mut [u8], u64) -> io::Result<()>,
    ) -> Result<(), Failure> {
        if length > MAX_REQUEST_BYTES {
            return Err(Failure::Io);
        }
        let start = self.offset(sector, length as u64)?;
        for done in (0..length).step_by(BUFFER_BYTES) {
            copy(&self.file, &mut self.buffer[..BUFFER_BYTES.min(length - done)], start + done as u64)?;
        }
        Ok(())
    }

    fn read(&mut self, sector: u64, reply: &mut Writer<'_>) -> Result<(), Failure> {
        self.transfer(sector, reply.available_bytes(), |file, piece, offset| {
            file.read_exact_at(piece, offset)?;
            reply.write_all(piece)
        })
    }

    fn write(&mut self, sector: u64, request: &mut Reader<'_>) -> Result<(), Failure> {
        self.transfer(sector, request.available_bytes(), |file, piece, offset| {
            request.read_exact(piece)?;
            file.write_all_at(piece, offset)
        })
    }

    fn discard(&self, request: &mut Reader<'_>) -> Result<(), Failure> {
        let sector = u64::from_le(request.read_obj()?);
        let sectors = u32::from_le(request.read_obj()?);
        let flags: u32 = request.read_obj()?;
        if flags != 0 || sectors > MAX_DISCARD_SECTORS || request.available_bytes() > 0 {
            return Err(Failure::Unsupported);
        }
        let length = u64::from(sectors) * SECTOR_BYTES;
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // A discard is a hint, so a host file system without holes is no failure.
        let _ = fallocate(&self.file, mode, self.offset(sector, length)?, length);
        Ok(())
    }

    fn identify(&self, reply: &mut Writer<'_>) -> Result<(), Failure> {
        let mut padded = self.serial.clone().into_bytes();
        padded.resize(VIRTIO_BLK_ID_BYTES as usize, 0);
        Ok(reply.write_all(&padded)?)
    }
}

impl Device for Block {
    fn describe(&self) -> Description {
        let features = 1 << VIRTIO_BLK_F_SEG_MAX
            | 1 << VIRTIO_BLK_F_SIZE_MAX
            | match self.access {
                Access::ReadOnly | Access::Mapped => 1 << VIRTIO_BLK_F_RO,
                Access::Durable => 1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_FLUSH,
                Access::Scratch => 1 << VIRTIO_BLK_F_DISCARD,
            };
        let mut config = vec![0; size_of::<virtio_blk_config>()];
        let mut set = |offset: usize, value: &[u8]| config[offset..offset + value.len()].copy_from_slice(value);
        set(offset_of!(virtio_blk_config, capacity), &(self.bytes / SECTOR_BYTES).to_le_bytes());
        set(offset_of!(virtio_blk_config, size_max), &MAX_SEGMENT_BYTES.to_le_bytes());
        // The header and the status take a descriptor each.
        set(offset_of!(virtio_blk_config, seg_max), &u32::from(MAX_RING_SIZE - 2).to_le_bytes());
        set(offset_of!(virtio_blk_config, max_discard_sectors), &MAX_DISCARD_SECTORS.to_le_bytes());
        set(offset_of!(virtio_blk_config, max_discard_seg), &1u32.to_le_bytes());
        set(offset_of!(virtio_blk_config, discard_sector_alignment), &8u32.to_le_bytes());
        Description::new(VIRTIO_ID_BLOCK, features, 1, config)
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<Progress, GuestFault> {
        rings[0].serve_batch(16, |request, reply| self.serve(request, reply))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::device::testing::{Driver, any_descriptors};

    const DISK_BYTES: usize = 1 << 20;

    struct Fixture {
        file: tempfile::NamedTempFile,
        block: Block,
        driver: Driver,
        rings: [Ring; 1],
    }

    impl Fixture {
        fn new(access: Access) -> Self {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, vec![7; DISK_BYTES]).unwrap();
            let block = Block::open(&Disk { serial: "base".into(), path: file.path().into(), access }).unwrap();
            let (driver, ring) = Driver::new();
            Self { file, block, driver, rings: [ring] }
        }

        /// Gives the status and the data of the reply.
        fn ask(&mut self, kind: u32, sector: u64, data: &[u8], reply_bytes: u32) -> (u32, Vec<u8>) {
            let header = [&kind.to_le_bytes()[..], &[0; 4], &sector.to_le_bytes()].concat();
            self.driver.offer(&[&header[..5], &header[5..], data], &[reply_bytes, 1]);
            self.block.work(&mut self.rings).unwrap();
            let mut reply = self.driver.take_used_whole().unwrap();
            (reply.pop().unwrap().into(), reply)
        }

        fn contents(&self) -> Vec<u8> {
            std::fs::read(&self.file).unwrap()
        }
    }

    fn discard(sector: u64, sectors: u32) -> Vec<u8> {
        [&sector.to_le_bytes()[..], &sectors.to_le_bytes(), &[0; 4]].concat()
    }

    #[test]
    fn what_is_written_is_read_back_across_buffer_boundaries() {
        let mut disk = Fixture::new(Access::Durable);
        let data: Vec<u8> = (0..=250).cycle().take(600 << 10).collect();
        assert_eq!(disk.ask(VIRTIO_BLK_T_OUT, 3, &data, 0).0, VIRTIO_BLK_S_OK);
        assert_eq!(disk.ask(VIRTIO_BLK_T_FLUSH, 0, &[], 0).0, VIRTIO_BLK_S_OK);
        assert_eq!(disk.ask(VIRTIO_BLK_T_IN, 3, &[], 600 << 10), (VIRTIO_BLK_S_OK, data));
        assert_eq!(&disk.ask(VIRTIO_BLK_T_GET_ID, 0, &[], 20).1[..5], b"base\0");
        assert_eq!(disk.ask(99, 0, &[], 0).0, VIRTIO_BLK_S_UNSUPP);
    }

    #[test]
    fn v1_only_sectors_inside_the_disk_can_be_written() {
        let mut disk = Fixture::new(Access::Durable);
        for sector in [2048, u64::MAX, u64::MAX / 512] {
            assert_eq!(disk.ask(VIRTIO_BLK_T_OUT, sector, &[1; 512], 0).0, VIRTIO_BLK_S_IOERR);
        }
        assert_eq!(disk.contents(), vec![7; DISK_BYTES]);
        assert_eq!(disk.ask(VIRTIO_BLK_T_OUT, 2047, &[1; 512], 0).0, VIRTIO_BLK_S_OK);
    }

    #[test]
    fn v5_only_a_writable_disk_takes_writes_and_discards() {
        for (access, status, first_bytes) in
            [(Access::ReadOnly, VIRTIO_BLK_S_IOERR, [7, 7]), (Access::Durable, VIRTIO_BLK_S_OK, [1, 0])]
        {
            let mut disk = Fixture::new(access);
            assert_eq!(disk.ask(VIRTIO_BLK_T_OUT, 0, &[1; 512], 0).0, status);
            assert_eq!(disk.ask(VIRTIO_BLK_T_DISCARD, 0, &discard(8, 8), 0).0, status);
            assert_eq!([disk.contents()[0], disk.contents()[4096]], first_bytes);
        }
    }

    proptest! {
        #[test]
        fn v1_forged_descriptors_never_resize_the_disk(descriptors in any_descriptors()) {
            let mut disk = Fixture::new(Access::Scratch);
            disk.driver.forge(&descriptors);
            let _ = disk.block.work(&mut disk.rings);
            prop_assert_eq!(disk.file.as_file().metadata().unwrap().len(), DISK_BYTES as u64);
        }
    }

    #[test]
    fn fuzz_block() {
        type Request = (u8, u64, Vec<u8>, u16, Vec<(u64, u32, u16, u16)>);
        vmrun_fuzz::values("block", |(is_writable, requests): (bool, Vec<Request>)| {
            let mut fixture = Fixture::new(if is_writable { Access::Scratch } else { Access::ReadOnly });
            for (kind, sector, data, room, forged) in requests.into_iter().take(16) {
                match forged.is_empty() {
                    true => fixture
                        .driver
                        .offer(&[&[kind, 0, 0, 0, 0, 0, 0, 0], &sector.to_le_bytes(), &data], &[room.into(), 1]),
                    false => fixture.driver.forge(&forged[..forged.len().min(8)]),
                }
                let _ = fixture.block.work(&mut fixture.rings);
            }
            let contents = std::fs::read(&fixture.file).unwrap();
            assert!(contents.len() == DISK_BYTES && (is_writable || contents == vec![7; DISK_BYTES]));
        });
    }

    #[test]
    fn v4_a_header_of_another_format_is_only_data() {
        let (file, header) = (
            tempfile::NamedTempFile::new().unwrap(),
            b"QFI\xfb\0\0\0\x03\0\0\0\0\0\0\0\x20\0\0\0\x0b\0\0\0\x10/etc/passwd",
        );
        std::fs::write(&file, [&header[..], &vec![0; DISK_BYTES - header.len()]].concat()).unwrap();
        let block =
            Block::open(&Disk { serial: "base".into(), path: file.path().into(), access: Access::Durable }).unwrap();
        let (mut fixture, sector) = (Fixture { file, block, ..Fixture::new(Access::Durable) }, 512);
        fixture.driver.offer(&[&[0; 16]], &[sector, 1]);
        fixture.block.work(&mut fixture.rings).unwrap();
        assert!(fixture.driver.take_used().unwrap().starts_with(header) && fixture.block.bytes == DISK_BYTES as u64);
    }

    #[test]
    fn v3_a_request_has_a_limit_on_a_disk_of_any_size() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 30).unwrap();
        let mut block =
            Block::open(&Disk { serial: "b".into(), path: file.path().into(), access: Access::Scratch }).unwrap();
        assert!(block.transfer(0, MAX_REQUEST_BYTES, |_, _, _| Ok(())).is_ok());
        assert!(block.transfer(0, MAX_REQUEST_BYTES + 512, |_, _, _| Ok(())).is_err());
        let status =
            Fixture::new(Access::Scratch).ask(VIRTIO_BLK_T_DISCARD, 0, &discard(0, MAX_DISCARD_SECTORS + 1), 0).0;
        assert_eq!(status, VIRTIO_BLK_S_UNSUPP);
    }
}
