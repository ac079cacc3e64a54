//! Joins two stream sockets.

use std::os::fd::{AsFd, BorrowedFd};
use std::{io, thread};

use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, Shutdown, recv, shutdown};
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
        match take(from, &input) {
            Ok(0) => break shutdown(to, Shutdown::Write),
            Ok(length) if pass_all(output.as_fd(), to, length).is_ok() => {}
            Ok(_) => break shutdown(from, Shutdown::Read),
            Err(_) => break shutdown(to, Shutdown::Both),
        }
    };
}

/// Moves what has arrived into the pipe, and gives 0 only at the end.
fn take(from: BorrowedFd<'_>, pipe: &io::PipeWriter) -> rustix::io::Result<usize> {
    match pass(from, pipe.as_fd(), PIECE_BYTES)? {
        // Splicing also stops short of TCP's urgent byte, which only an ordinary read gets past.
        0 => {
            let mut next = [0];
            let (length, _) = retry_on_intr(|| recv(from, &mut next, RecvFlags::empty()))?;
            retry_on_intr(|| rustix::io::write(pipe, &next[..length]))
        }
        length => Ok(length),
    }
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

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;

    use rustix::net::{SendFlags, send};

    use super::*;

    #[test]
    fn an_urgent_byte_does_not_end_the_stream() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let ((accepted, _), (near, mut far)) = (listener.accept().unwrap(), UnixStream::pair().unwrap());
        client.write_all(b"before ").unwrap();
        send(&client, b"!", SendFlags::OOB).unwrap();
        client.write_all(b"after").unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        let joined = thread::spawn(|| join(accepted, near));
        let mut arrived = String::new();
        far.read_to_string(&mut arrived).unwrap();
        drop(far);
        joined.join().unwrap().unwrap();
        assert_eq!(arrived, "before after");
    }
}
