//! Streams to and from the host.

use std::io;

use socket2::{Domain, SockAddr, Socket, Type};

pub fn connect(port: u32) -> io::Result<Socket> {
    let socket = Socket::new(Domain::VSOCK, Type::STREAM, None)?;
    socket.connect(&SockAddr::vsock(libc::VMADDR_CID_HOST, port))?;
    Ok(socket)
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
