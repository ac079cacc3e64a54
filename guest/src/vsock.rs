//! Streams to and from the host.

use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, SockAddr, Socket, Type};

pub fn connect(port: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    wait_long_to_connect(&socket)?;
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port))?;
    Ok(socket)
}

/// The default is two seconds, which a host that swaps or has a CPU quota can take to answer.
#[allow(unsafe_code)]
fn wait_long_to_connect(socket: &Socket) -> io::Result<()> {
    const SO_VM_SOCKETS_CONNECT_TIMEOUT: libc::c_int = 6;
    let (limit, bytes) = (libc::timeval { tv_sec: 120, tv_usec: 0 }, 16);
    // SAFETY: the kernel only reads `limit`, which is two 64-bit numbers and outlives the call.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::AF_VSOCK,
            SO_VM_SOCKETS_CONNECT_TIMEOUT,
            (&raw const limit).cast(),
            bytes,
        )
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn listen(port: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    socket.bind(&SockAddr::vsock(libc::VMADDR_CID_ANY, port))?;
    socket.listen(128)?;
    Ok(socket)
}

/// Takes the next connection, unless it comes from inside the guest over vsock's loopback.
pub fn accept_from_host(listener: &Socket) -> io::Result<Socket> {
    let (socket, peer) = listener.accept()?;
    match peer.as_vsock_address() {
        Some((libc::VMADDR_CID_HOST, _)) => Ok(socket),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    }
}
