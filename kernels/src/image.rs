//! Takes the ELF file out of a `vmlinuz`, so that no guest spends time on decompressing itself.

use std::io::{self, Read};

use lzma_rust2::XzReader;

/// Offsets in the set-up header (the kernel's `Documentation/arch/x86/boot.rst`).
const SETUP_SECTORS: usize = 0x1f1;
const PAYLOAD_OFFSET: usize = 0x248;

pub fn unpack(vmlinuz: &[u8]) -> io::Result<Vec<u8>> {
    if vmlinuz.starts_with(b"\x7fELF") {
        return Ok(vmlinuz.into());
    }
    let payload = payload(vmlinuz).ok_or_else(|| io::Error::other("it is neither a vmlinux nor a bzImage"))?;
    let mut elf = Vec::new();
    match payload {
        [0x28, 0xb5, 0x2f, 0xfd, ..] => zstd::Decoder::new(payload)?.single_frame().read_to_end(&mut elf)?,
        [0xfd, b'7', b'z', ..] => XzReader::new(payload, false).read_to_end(&mut elf)?,
        [0x1f, 0x8b, ..] => flate2::bufread::GzDecoder::new(payload).read_to_end(&mut elf)?,
        _ => return Err(io::Error::other("it is not compressed with gzip, xz or zstd")),
    };
    Ok(elf)
}

fn payload(vmlinuz: &[u8]) -> Option<&[u8]> {
    let offset = u32::from_le_bytes(*vmlinuz.get(PAYLOAD_OFFSET..)?.first_chunk()?) as usize;
    vmlinuz.get((usize::from(vmlinuz[SETUP_SECTORS]) + 1) * 512 + offset..)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_payload_is_found_after_the_set_up_code() {
        let mut vmlinuz = vec![0; 3 * 512 + 7];
        (vmlinuz[SETUP_SECTORS], vmlinuz[PAYLOAD_OFFSET]) = (2, 7);
        assert!(unpack(&vmlinuz).is_err() && unpack(&vmlinuz[..100]).is_err());
        vmlinuz.extend(zstd::encode_all(&b"\x7fELF"[..], 1).unwrap());
        vmlinuz.extend(b"size and decompressor");
        assert_eq!(unpack(&vmlinuz).unwrap(), b"\x7fELF");
    }
}
