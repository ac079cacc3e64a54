//! The vsock packet header (virtio 1.2, section 5.10.6).

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const HOST_CID: u64 = 2;
/// Every guest has the same address, since each has a device and a host side of its own.
pub const GUEST_CID: u64 = 3;
pub const TYPE_STREAM: u16 = 1;

pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// Flags of a shutdown, from its sender's point of view.
pub const NO_MORE_RECEIVING: u32 = 1;
pub const NO_MORE_SENDING: u32 = 2;

#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub source_cid: U64,
    pub destination_cid: U64,
    pub source_port: U32,
    pub destination_port: U32,
    pub length: U32,
    pub kind: U16,
    pub op: U16,
    pub flags: U32,
    /// The size of the sender's receive buffer.
    pub buffer_bytes: U32,
    /// How many bytes the sender has taken out of that buffer so far.
    pub forwarded: U32,
}

/// Names a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Ports {
    pub host: u32,
    pub guest: u32,
}

impl Ports {
    pub fn token(self) -> u64 {
        u64::from(self.host) << 32 | u64::from(self.guest)
    }

    pub fn from_token(token: u64) -> Self {
        let [guest, host] = zerocopy::transmute!(token);
        Self { host, guest }
    }

    /// A header for the guest, without credit.
    pub fn header(self, op: u16, flags: u32) -> Header {
        Header {
            source_cid: HOST_CID.into(),
            destination_cid: GUEST_CID.into(),
            source_port: self.host.into(),
            destination_port: self.guest.into(),
            kind: TYPE_STREAM.into(),
            op: op.into(),
            flags: flags.into(),
            ..Header::default()
        }
    }
}
