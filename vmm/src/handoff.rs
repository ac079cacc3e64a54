//! Passes connections between processes. The VMM may not connect or listen, so each vsock connection is a socket
//! pair, and one end of it travels over a channel with the port number.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};

pub fn channel() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Opens a connection to `port` at the other end of the channel. Fails at once if the channel is full.
pub fn connect(channel: impl AsFd, port: u32) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    send(channel, theirs, port)?;
    Ok(ours)
}

/// Passes any descriptor, with a number that says what it is for.
pub fn send(channel: impl AsFd, descriptor: impl AsFd, port: u32) -> io::Result<()> {
    let descriptors = [descriptor.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    rustix::net::sendmsg(channel, &[IoSlice::new(&port.to_le_bytes())], &mut control, flags)?;
    Ok(())
}

/// Takes the next connection and its port. Fails with `UnexpectedEof` once the other end has gone, and with
/// `InvalidData` for a message without a connection, which is also what running out of descriptors looks like.
pub fn accept(channel: impl AsFd) -> io::Result<(UnixStream, u32)> {
    let mut port = [0; 4];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(&channel, &mut [IoSliceMut::new(&mut port)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((descriptor.ok_or(io::ErrorKind::InvalidData)?.into(), u32::from_le_bytes(port)))
}
