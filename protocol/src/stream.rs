//! Joins two stream sockets.

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, thread};

use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, shutdown};
use rustix::pipe::{SpliceFlags, splice};

/// What a pipe holds.
const PIECE_BYTES: usize = 64 << 10;

/// Carries bytes both ways until both directions have ended.
pub fn join(one: impl AsFd, other: impl AsFd) -> io::Result<()> {
    let (one, other, there, back) = (one.as_fd(), other.as_fd(), io::pipe()?, io::pipe()?);
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(one, there, other))?;
        copy(other, back, one);
        Ok(())
    })
}

/// Passes on the end of one direction by itself, as TCP does. A failure also ends the reading at its source. By way of
/// a pipe, the kernel hands its pages on and need not copy them.
fn copy(from: BorrowedFd<'_>, (output, input): (io::PipeReader, io::PipeWriter), to: BorrowedFd<'_>) {
    let _ = loop {
        match pass(from, input.as_fd(), PIECE_BYTES) {
            Ok(0) => break shutdown(to, Shutdown::Write),
            Ok(length) if pass_all(output.as_fd(), to, length).is_ok() => {}
            Ok(_) => break shutdown(from, Shutdown::Read),
            Err(_) => break shutdown(to, Shutdown::Both),
        }
    };
}

fn pass(from: BorrowedFd<'_>, to: BorrowedFd<'_>, most: usize) -> rustix::io::Result<usize> {
    retry_on_intr(|| splice(from, None, to, None, most, SpliceFlags::empty()))
}

fn pass_all(from: BorrowedFd<'_>, to: BorrowedFd<'_>, mut length: usize) -> rustix::io::Result<()> {
    while length > 0 {
        length -= pass(from, to, length)?;
    }
    Ok(())
}
