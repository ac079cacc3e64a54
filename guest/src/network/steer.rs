//! Steers TCP connections for all addresses and ports to one listener, with a BPF socket look-up program (the
//! kernel's `Documentation/bpf/prog_sk_lookup.rst`). Unlike a netfilter redirect it needs no modules and no
//! connection tracking, and the accepted socket's own address is the one that was dialled.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use socket2::Socket;

// Commands, types and helpers, from `include/uapi/linux/bpf.h`.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_LOOKUP: u32 = 30;
const ATTACH_SK_LOOKUP: u32 = 36;
const MAP_LOOKUP_ELEM: i32 = 1;
const SK_RELEASE: i32 = 86;
const SK_ASSIGN: i32 = 124;
const SK_PASS: i32 = 1;

// Offsets in `struct bpf_sk_lookup`.
const FAMILY: i16 = 8;
const PROTOCOL: i16 = 12;
const LOCAL_IP4: i16 = 40;

// Opcodes (RFC 9669).
const MOVE: u8 = 0xbf;
const MOVE_CONSTANT: u8 = 0xb7;
const ADD_CONSTANT: u8 = 0x07;
const AND_CONSTANT: u8 = 0x57;
const LOAD_WORD: u8 = 0x61;
const LOAD_WIDE_CONSTANT: u8 = 0x18;
const STORE_CONSTANT: u8 = 0x62;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_IF_WORD_EQUAL: u8 = 0x16;
const JUMP_IF_DIFFERENT: u8 = 0x55;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// The program stays attached for as long as init lives, because its descriptors are never closed.
pub fn all_tcp_to(listener: &Socket, own: Ipv4Addr) -> io::Result<()> {
    let map = bpf(MAP_CREATE, &[pair(MAP_TYPE_SOCKMAP, 4), pair(8, 1)])?;
    let (key, value) = (0u32, u64::from(listener.as_raw_fd().cast_unsigned()));
    bpf(MAP_UPDATE_ELEM, &[map.into(), &raw const key as u64, &raw const value as u64])?;

    let code = program(map, own);
    let mut load = [0; 9];
    load[0] = pair(PROG_TYPE_SK_LOOKUP, code.len().try_into().map_err(io::Error::other)?);
    load[1] = code.as_ptr() as u64;
    load[2] = c"MIT".as_ptr() as u64;
    load[8] = pair(0, ATTACH_SK_LOOKUP);
    let program = bpf(PROG_LOAD, &load)?;

    let namespace = File::open("/proc/self/ns/net")?;
    bpf(LINK_CREATE, &[pair(program, namespace.as_raw_fd().cast_unsigned()), ATTACH_SK_LOOKUP.into()]).map(drop)
}

/// `if IPv4 and TCP and for neither this machine nor its containers { assign the listener }`, and let the look-up go on.
fn program(map: u32, own: Ipv4Addr) -> Vec<[u8; 8]> {
    // Opcode, destination register, source register, offset, constant.
    let steps = [
        (MOVE, 6, 1, 0, 0),
        (LOAD_WORD, 2, 6, FAMILY, 0),
        (JUMP_IF_DIFFERENT, 2, 0, 0, libc::AF_INET),
        (LOAD_WORD, 2, 6, PROTOCOL, 0),
        (JUMP_IF_DIFFERENT, 2, 0, 0, libc::IPPROTO_TCP),
        (LOAD_WORD, 2, 6, LOCAL_IP4, 0),
        (JUMP_IF_WORD_EQUAL, 2, 0, 0, i32::from_ne_bytes(own.octets())),
        (AND_CONSTANT, 2, 0, 0, 0xffff),
        (JUMP_IF_EQUAL, 2, 0, 0, u16::from_ne_bytes(super::CONTAINERS).into()),
        (AND_CONSTANT, 2, 0, 0, 0xff),
        (JUMP_IF_EQUAL, 2, 0, 0, 127),
        // The listener is entry 0 of the map. Register 10 points to the stack, and source 1 means a map.
        (STORE_CONSTANT, 10, 0, -4, 0),
        (MOVE, 2, 10, 0, 0),
        (ADD_CONSTANT, 2, 0, 0, -4),
        (LOAD_WIDE_CONSTANT, 1, 1, 0, map.cast_signed()),
        (0, 0, 0, 0, 0),
        (CALL, 0, 0, 0, MAP_LOOKUP_ELEM),
        (JUMP_IF_EQUAL, 0, 0, 0, 0),
        (MOVE, 7, 0, 0, 0),
        (MOVE, 1, 6, 0, 0),
        (MOVE, 2, 7, 0, 0),
        (MOVE_CONSTANT, 3, 0, 0, 0),
        (CALL, 0, 0, 0, SK_ASSIGN),
        (MOVE, 1, 7, 0, 0),
        (CALL, 0, 0, 0, SK_RELEASE),
        (MOVE_CONSTANT, 0, 0, 0, SK_PASS),
        (EXIT, 0, 0, 0, 0),
    ];
    let encoded = steps.into_iter().rev().zip(-2i16..).map(|((opcode, to, from, offset, constant), to_ending)| {
        // Every jump leads to the last two steps.
        let is_jump = matches!(opcode, JUMP_IF_EQUAL | JUMP_IF_WORD_EQUAL | JUMP_IF_DIFFERENT);
        let ([a, b], [c, d, e, f]) =
            (if is_jump { to_ending } else { offset }.to_le_bytes(), i32::to_le_bytes(constant));
        [opcode, from << 4 | to, a, b, c, d, e, f]
    });
    encoded.collect::<Vec<_>>().into_iter().rev().collect()
}

/// Two neighbouring 32-bit fields of `union bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

#[allow(unsafe_code)]
fn bpf(command: i32, attributes: &[u64]) -> io::Result<u32> {
    // SAFETY: with these commands the kernel only reads the attributes and what they point to, and it checks those
    // pointers itself.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes)) };
    u32::try_from(result).map_err(|_| io::Error::last_os_error())
}
