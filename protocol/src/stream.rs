//! Joins two stream sockets.

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, thread};

use rustix::io::{read, retry_on_intr};
use rustix::net::{SendFlags, Shutdown, send, shutdown};

const BUFFER_BYTES: usize = 128 << 10;

/// Carries bytes both ways until both directions have ended.
pub fn join(one: impl AsFd, other: impl AsFd) -> io::Result<()> {
    let (one, other) = (one.as_fd(), other.as_fd());
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(one, other))?;
        copy(other, one);
        Ok(())
    })
}

/// Passes on the end of one direction by itself, as TCP does. A failure also ends the reading at its source.
fn copy(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    let mut buffer = vec![0; BUFFER_BYTES];
    let _ = loop {
        match retry_on_intr(|| read(from, &mut buffer[..])) {
            Ok(0) => break shutdown(to, Shutdown::Write),
            Ok(length) if send_all(to, &buffer[..length]).is_ok() => {}
            Ok(_) => break shutdown(from, Shutdown::Read),
            Err(_) => break shutdown(to, Shutdown::Both),
        }
    };
}

fn send_all(to: BorrowedFd<'_>, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[retry_on_intr(|| send(to, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}
