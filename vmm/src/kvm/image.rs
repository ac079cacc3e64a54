//! The file that holds a template: a header, the machine's state, and then the huge pages of RAM that are in use.
//!
//! Only the build that wrote one ever reads it, so the format has no version.

use std::fs::File;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde::de::DeserializeOwned;
use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::memory::{self, HUGE_PAGE_BYTES, Range};
use crate::{Doing, Error, GuestRam};

/// The state's length and its checksum.
type Header = [u32; 2];
/// RAM starts here. A vCPU's state takes under 7 KiB, so the largest machine needs half of this room.
const RAM_OFFSET: u64 = 4 << 20;
const STATE_OFFSET: u64 = size_of::<Header>() as u64;

/// The address and length of each run of RAM, in the order that they have in the file.
type Runs = Vec<(u64, usize)>;

pub fn write(file: &File, state: &impl Serialize, ram: &GuestRam, touched: &[Range]) -> Result<(), Error> {
    let (mut runs, mut offset) = (Runs::new(), RAM_OFFSET);
    let (mut buffer, zeroes) = (vec![0; HUGE_PAGE_BYTES], vec![0; HUGE_PAGE_BYTES]);
    for &(start, length) in touched {
        let bytes = &mut buffer[..length];
        ram.read_slice(bytes, start).doing("read the guest's memory")?;
        if *bytes == zeroes[..length] {
            continue;
        }
        file.write_all_at(bytes, offset).doing("write the template")?;
        offset += length as u64;
        match runs.last_mut() {
            Some((address, run)) if *address + *run as u64 == start.0 => *run += length,
            _ => runs.push((start.0, length)),
        }
    }
    let encoded = postcard::to_vec(&(state, runs)).doing("encode the machine's state")?;
    let header: Header = [encoded.len().try_into().doing("encode the machine's state")?, crc32fast::hash(&encoded)];
    check_length(header[0])?;
    file.write_all_at(&[header.as_bytes(), &encoded].concat(), 0).doing("write the template")
}

/// Gives the state, and maps the template's memory into `ram`.
pub fn read<T: DeserializeOwned>(file: &File, ram: &GuestRam) -> Result<T, Error> {
    let mut header = Header::default();
    file.read_exact_at(header.as_mut_bytes(), 0).doing("read the template")?;
    let [length, checksum] = header;
    check_length(length)?;
    let mut encoded = vec![0; length as usize];
    file.read_exact_at(&mut encoded, STATE_OFFSET).doing("read the template")?;
    if crc32fast::hash(&encoded) != checksum {
        return Err(Error::BadTemplate("its checksum is wrong"));
    }
    let (state, runs): (T, Runs) = postcard::from_bytes(&encoded).doing("decode the template")?;

    let end = runs.iter().try_fold(RAM_OFFSET, |end, &(_, length)| end.checked_add(length as u64));
    if end != Some(rustix::fs::seek(file, rustix::fs::SeekFrom::End(0)).doing("read the template")?) {
        return Err(Error::BadTemplate("its length is wrong"));
    }
    let mut offset = RAM_OFFSET;
    for (address, length) in runs {
        memory::map_file(ram, (GuestAddress(address), length), file, offset)?;
        offset += length as u64;
    }
    Ok(state)
}

fn check_length(length: u32) -> Result<(), Error> {
    (STATE_OFFSET + u64::from(length) <= RAM_OFFSET).then_some(()).ok_or(Error::BadTemplate("its state is too long"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::kvm::memory::Memory;

    const PLACES: [GuestAddress; 3] = [GuestAddress(5), GuestAddress(2 << 20), GuestAddress((15 << 20) - 1)];

    fn ram(mib: u32) -> GuestRam {
        Memory::new(mib, &[]).unwrap().ram
    }

    fn template() -> File {
        let (ram, file) = (ram(15), tempfile::tempfile().unwrap());
        PLACES.iter().for_each(|&place| ram.write_obj(7u8, place).unwrap());
        ram.write_obj(0u8, GuestAddress(8 << 20)).unwrap();
        let touched = memory::touched(&ram, &File::open("/proc/self/pagemap").unwrap()).unwrap();
        write(&file, &"state", &ram, &touched).unwrap();
        file
    }

    #[test]
    fn s1_only_used_pages_are_stored_and_no_clone_sees_what_another_wrote() {
        let file = template();
        assert_eq!(file.metadata().unwrap().len(), RAM_OFFSET + (5 << 20));
        for _ in 0..2 {
            let clone = ram(15);
            assert_eq!(read::<String>(&file, &clone).unwrap(), "state");
            assert_eq!(PLACES.map(|place| clone.read_obj::<u8>(place).unwrap()), [7; 3]);
            PLACES.iter().for_each(|&place| clone.write_obj(9u8, place).unwrap());
        }
    }

    #[test]
    fn s4_a_template_that_is_cut_off_or_changed_or_too_large_is_refused() {
        assert!(read::<String>(&template(), &ram(14)).is_err());
        for length in [0, 6, 12, RAM_OFFSET, RAM_OFFSET + (5 << 20) - 1] {
            let file = template();
            file.set_len(length).unwrap();
            assert!(read::<String>(&file, &ram(15)).is_err(), "{length}");
        }
        for offset in 0..16 {
            let file = template();
            file.write_all_at(&[0xfe], offset).unwrap();
            assert!(read::<String>(&file, &ram(15)).is_err(), "{offset}");
        }
    }

    proptest! {
        #[test]
        fn s4_runs_with_a_right_checksum_are_mapped_only_inside_ram(address in 0..6u64, shift in 0..64u32, pages in 0..3usize) {
            let (file, address, length) = (tempfile::tempfile().unwrap(), address << shift, pages * 4096);
            let encoded = postcard::to_vec(&((), vec![(address, length)])).unwrap();
            let header: Header = [encoded.len().try_into().unwrap(), crc32fast::hash(&encoded)];
            file.write_all_at(&[header.as_bytes(), &encoded].concat(), 0).unwrap();
            file.set_len(RAM_OFFSET + length as u64).unwrap();
            let fits = length > 0 && address % 4096 == 0 && address.saturating_add(length as u64) <= 1 << 20;
            prop_assert_eq!(read::<()>(&file, &ram(1)).is_ok(), fits);
        }
    }
}
