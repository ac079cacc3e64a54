//! One vsock stream, joined to a Unix socket on the host, with credit in both directions.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::num::Wrapping;
use std::os::unix::net::UnixStream;

use rustix::net::{SendFlags, send};

use super::packet::{Header, NO_MORE_RECEIVING, NO_MORE_SENDING};

/// The credit that the guest gets, and so the most that is held for a host side that does not read.
pub const BUFFER_BYTES: u32 = 256 << 10;

pub struct Connection {
    socket: UnixStream,
    /// False while a request to the guest waits for its answer.
    pub established: bool,
    /// The socket has had an event and has not been read dry since.
    pub readable: bool,
    /// The host's side has closed both directions.
    pub hung_up: bool,
    /// It is in the device's line of connections that have something for the guest.
    pub in_line: bool,
    /// The guest has reset it, and expects no further packet.
    pub abandoned: bool,
    /// Shutdown flags received from the guest, and sent to it.
    guest_shutdown: u32,
    host_shutdown: u32,
    write_error: Option<ErrorKind>,
    backlog: VecDeque<u8>,
    forwarded: Wrapping<u32>,
    reported: Wrapping<u32>,
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_buffer_bytes: u32,
}

/// What a connection has for the guest.
pub enum Outgoing {
    Nothing,
    Data(usize),
    Shutdown(u32),
    /// The connection is over. Linux still delivers the data that it got before the reset.
    Reset,
}

impl Connection {
    pub fn new(socket: UnixStream, established: bool) -> Self {
        Self {
            socket,
            established,
            readable: false,
            hung_up: false,
            in_line: false,
            abandoned: false,
            guest_shutdown: 0,
            host_shutdown: 0,
            write_error: None,
            backlog: VecDeque::new(),
            forwarded: Wrapping(0),
            reported: Wrapping(0),
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_buffer_bytes: 0,
        }
    }

    pub fn socket(&self) -> &UnixStream {
        &self.socket
    }

    #[cfg(test)]
    pub fn backlog_bytes(&self) -> usize {
        self.backlog.len()
    }

    pub fn note_credit(&mut self, header: &Header) {
        self.guest_buffer_bytes = header.buffer_bytes.get();
        self.guest_forwarded = Wrapping(header.forwarded.get());
    }

    /// Puts our credit into a header that is about to go out.
    pub fn report_credit(&mut self, header: &mut Header) {
        header.buffer_bytes = BUFFER_BYTES.into();
        header.forwarded = self.forwarded.0.into();
        self.reported = self.forwarded;
    }

    /// Whether to tell the guest of freed space unasked. Linux never asks, and also limits what it has in flight to
    /// the size of its own buffer.
    pub fn take_credit_due(&mut self) -> bool {
        let due = (self.forwarded - self.reported).0 >= (BUFFER_BYTES.min(self.guest_buffer_bytes) / 4).max(1);
        if due {
            self.reported = self.forwarded;
        }
        due
    }

    /// Takes data from the guest. Gives `false` if it had no right to send it.
    pub fn receive(&mut self, data: &[u8]) -> bool {
        if self.guest_shutdown & NO_MORE_SENDING != 0 || self.backlog.len() + data.len() > BUFFER_BYTES as usize {
            return false;
        }
        let written = if self.backlog.is_empty() { write(&self.socket, data, &mut self.write_error) } else { 0 };
        self.forwarded += count(written);
        if written < data.len() {
            self.backlog.reserve_exact(BUFFER_BYTES as usize - self.backlog.len());
        }
        self.backlog.extend(&data[written..]);
        true
    }

    pub fn note_shutdown(&mut self, flags: u32) {
        self.guest_shutdown |= flags & (NO_MORE_RECEIVING | NO_MORE_SENDING);
        if flags & NO_MORE_RECEIVING != 0 {
            let _ = self.socket.shutdown(Shutdown::Read);
        }
        self.flush();
    }

    /// Writes what the socket would not take earlier, and then any end of stream that waited behind it.
    pub fn flush(&mut self) {
        while !self.backlog.is_empty() {
            let written = write(&self.socket, self.backlog.as_slices().0, &mut self.write_error);
            if written == 0 {
                return;
            }
            self.forwarded += count(written);
            self.backlog.drain(..written);
        }
        self.backlog.shrink_to_fit();
        if self.guest_shutdown & NO_MORE_SENDING != 0 {
            let _ = self.socket.shutdown(Shutdown::Write);
        }
    }

    /// Reads as much as the guest has room for into `buffer`, or says how the stream has changed.
    pub fn next_for_guest(&mut self, buffer: &mut [u8]) -> Outgoing {
        match self.write_error {
            // What the host sent before it stopped reading is still delivered.
            Some(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
                if !self.abandoned && self.host_shutdown & NO_MORE_RECEIVING == 0 =>
            {
                self.host_shutdown |= NO_MORE_RECEIVING;
                return Outgoing::Shutdown(self.host_shutdown);
            }
            None | Some(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {}
            Some(_) => return Outgoing::Reset,
        }
        let reading = self.guest_shutdown & NO_MORE_RECEIVING == 0 && self.host_shutdown & NO_MORE_SENDING == 0;
        if !reading {
            let guest_is_done = self.guest_shutdown & NO_MORE_SENDING != 0 && self.backlog.is_empty();
            return if guest_is_done || self.hung_up { Outgoing::Reset } else { Outgoing::Nothing };
        }
        let credit = self.guest_buffer_bytes.saturating_sub((self.sent - self.guest_forwarded).0) as usize;
        if !self.established || !self.readable || credit == 0 {
            return Outgoing::Nothing;
        }
        let room = credit.min(buffer.len());
        match self.socket.read(&mut buffer[..room]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.readable = false;
                Outgoing::Nothing
            }
            Ok(0) | Err(_) => {
                self.host_shutdown |= NO_MORE_SENDING;
                Outgoing::Shutdown(self.host_shutdown)
            }
            Ok(length) => {
                self.sent += count(length);
                Outgoing::Data(length)
            }
        }
    }
}

/// How many bytes are dealt with. From the first failure on all are dropped, so that the stream never has a hole.
fn write(socket: &UnixStream, data: &[u8], failure: &mut Option<ErrorKind>) -> usize {
    if failure.is_some() {
        return data.len();
    }
    match send(socket, data, SendFlags::NOSIGNAL).map_err(io::Error::from) {
        Ok(written) => written,
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        Err(error) => {
            *failure = Some(error.kind());
            data.len()
        }
    }
}

/// Lengths here never exceed one buffer.
fn count(length: usize) -> u32 {
    u32::try_from(length).unwrap_or(u32::MAX)
}
