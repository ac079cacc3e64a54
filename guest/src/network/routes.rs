//! Three rtnetlink requests, laid out as in rtnetlink(7).

use std::io;
use std::net::Ipv4Addr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const LOOPBACK_INDEX: u32 = 1;
const IPV4: u8 = 2;
const INTERFACE_UP: u32 = 1;
/// `NLM_F_REQUEST`, `NLM_F_ACK` and `NLM_F_CREATE`.
const FLAGS: u16 = 0x1 | 0x4 | 0x400;

/// As `ip link set lo up`, `ip address add OWN/32 dev lo` and `ip route add local default dev lo src OWN table main`.
/// In the main table, a more specific route (to a container, say) still wins.
pub fn route_everything_to_loopback(own: Ipv4Addr) -> io::Result<()> {
    let index = LOOPBACK_INDEX.to_ne_bytes();
    let up = INTERFACE_UP.to_ne_bytes();
    request(libc::RTM_SETLINK, &[[0; 4], index, up, up], &[])?;
    request(libc::RTM_NEWADDR, &[[IPV4, 32, 0, libc::RT_SCOPE_UNIVERSE], index], &[(libc::IFA_LOCAL, own.octets())])?;
    let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_HOST, libc::RTN_LOCAL];
    let attributes = [(libc::RTA_OIF, index), (libc::RTA_PREFSRC, own.octets())];
    request(libc::RTM_NEWROUTE, &[[IPV4, 0, 0, 0], kind, [0; 4]], &attributes)
}

fn request(kind: u16, body: &[[u8; 4]], attributes: &[(u16, [u8; 4])]) -> io::Result<()> {
    let mut message = [&[0; 4][..], &kind.to_ne_bytes(), &FLAGS.to_ne_bytes(), &[0; 8], body.as_flattened()].concat();
    for (name, value) in attributes {
        message.extend([&8u16.to_ne_bytes()[..], &name.to_ne_bytes(), value].concat());
    }
    let length = u32::try_from(message.len()).map_err(io::Error::other)?;
    message[..4].copy_from_slice(&length.to_ne_bytes());

    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, &message, SendFlags::empty())?;
    // The answer is a header of 16 bytes and then zero, or a negated error number.
    let mut answer = [0; 20];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}
