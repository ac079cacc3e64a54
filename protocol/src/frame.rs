//! Framing: a little-endian `u32` length, then that many bytes of postcard.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The largest message. Linux caps a command's arguments and environment at 2 MiB by default.
pub const MAX_BYTES: usize = 8 << 20;
pub const HEADER_BYTES: usize = 4;

pub fn encode<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; HEADER_BYTES];
    postcard::to_extend(message, &mut bytes).map_err(invalid)?;
    let header = u32::try_from(bytes.len() - HEADER_BYTES).map_err(invalid)?.to_le_bytes();
    body_length(header, MAX_BYTES)?;
    bytes[..HEADER_BYTES].copy_from_slice(&header);
    Ok(bytes)
}

/// The length that a header announces, if it is within `limit`.
pub fn body_length(header: [u8; HEADER_BYTES], limit: usize) -> io::Result<usize> {
    let length = u32::from_le_bytes(header) as usize;
    if length > limit {
        return Err(invalid(format!("a message of {length} bytes is over the limit of {limit}")));
    }
    Ok(length)
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(invalid)
}

pub fn write<T: Serialize>(mut writer: impl Write, message: &T) -> io::Result<()> {
    writer.write_all(&encode(message)?)
}

/// Reads exactly one message, so that raw bytes may follow it on the same stream.
pub fn read<T: DeserializeOwned>(mut reader: impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    reader.read_exact(&mut header)?;
    let mut body = vec![0; body_length(header, MAX_BYTES)?];
    reader.read_exact(&mut body)?;
    decode(&body)
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Destination;
    use crate::process::Output;

    #[test]
    fn a_length_over_the_limit_is_refused_before_the_body_is_read() {
        assert_eq!(body_length(100u32.to_le_bytes(), 100).unwrap(), 100);
        assert_eq!(read::<Output>(&u32::MAX.to_le_bytes()[..]).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    proptest! {
        #[test]
        fn a_message_survives_and_leaves_what_follows(host: String, port: u16, rest: Vec<u8>) {
            let message = Destination { host, port };
            let bytes = [encode(&message).unwrap(), rest.clone()].concat();
            let mut reader = &bytes[..];
            prop_assert_eq!(read::<Destination>(&mut reader).unwrap(), message);
            prop_assert_eq!(reader, &rest[..]);
        }

        #[test]
        fn noise_never_decodes_to_more_than_it_holds(noise: Vec<u8>) {
            if let Ok(Output::Data(_, bytes)) = decode(&noise) {
                prop_assert!(bytes.len() < noise.len());
            }
        }
    }

    #[test]
    fn h4_fuzz_control_protocol() {
        use crate::process::{Exit, Output, Stream};
        fn survives<T: Serialize + DeserializeOwned>(mut bytes: &[u8]) {
            while let Ok(message) = read::<T>(&mut bytes) {
                let again = encode(&message).unwrap();
                assert_eq!(encode(&read::<T>(&again[..]).unwrap()).unwrap(), again);
            }
        }
        let seeds = [Output::Data(Stream::Stdout, vec![1, 2]), Output::Exit(Exit::CannotRun("a".into()))]
            .map(|message| encode(&message).unwrap());
        vmrun_fuzz::bytes("control_protocol", &[&seeds.concat()], |bytes| {
            survives::<Output>(bytes);
            survives::<crate::Reply>(bytes);
            survives::<crate::Ready>(bytes);
            survives::<crate::Destination>(bytes);
        });
    }
}
