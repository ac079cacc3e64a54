//! The socket device (virtio 1.2, section 5.10): streams only, each joined to a Unix socket on the host.

mod connection;
mod packet;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_queue::{Reader, Writer};
use zerocopy::IntoBytes;

use self::connection::{Connection, Outgoing};
use self::packet::{GUEST_CID, HOST_CID, Header, NO_MORE_RECEIVING, NO_MORE_SENDING, Ports, TYPE_STREAM, op};
use super::{Description, Device, GuestFault, MAX_RING_SIZE, Progress, Ring};
use crate::{VsockChannels, handoff};

/// Each can hold 256 KiB for a host side that does not read. The usual hard limit of 4096 descriptors leaves room.
const MAX_CONNECTIONS: usize = 1024;
/// Connections that the guest cannot take, so that the host can still reach it.
const RESERVED_FOR_HOST: usize = 64;
/// With this many replies undelivered, the guest's packets wait in their ring. It is more than the host's own
/// requests can reach, because Linux stops receiving while its answers to those wait.
const MAX_REPLIES: usize = 2 * MAX_CONNECTIONS;
const MAX_PACKET_BYTES: usize = 64 << 10;
const BATCH: usize = MAX_RING_SIZE as usize / 4;
/// The host's own ports start above any that it listens on.
const FIRST_HOST_PORT: u32 = 1 << 30;
/// No connection has this token, because the host neither listens on port 0 nor dials from it.
const DIALER_TOKEN: u64 = 0;

pub struct Vsock {
    channels: VsockChannels,
    epoll: OwnedFd,
    connections: HashMap<Ports, Connection>,
    next_host_port: u32,
    /// Connections that may have something for the guest. They take turns.
    line: VecDeque<Ports>,
    /// Packets without data that wait for a buffer.
    replies: VecDeque<(Ports, u16, u32)>,
    /// Linux offers buffers of 4 KiB, so one large read is dealt out over many. This is what remains of it.
    undelivered: Option<(Ports, Range<usize>)>,
    to_guest: Vec<u8>,
    from_guest: Vec<u8>,
}

impl Vsock {
    pub fn new(channels: VsockChannels) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        rustix::io::ioctl_fionbio(&channels.dialer, true)?;
        epoll::add(&epoll, &channels.dialer, EventData::new_u64(DIALER_TOKEN), EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            channels,
            epoll,
            connections: HashMap::new(),
            next_host_port: FIRST_HOST_PORT,
            line: VecDeque::new(),
            replies: VecDeque::new(),
            undelivered: None,
            to_guest: vec![0; 2 * MAX_PACKET_BYTES],
            from_guest: vec![0; MAX_PACKET_BYTES],
        })
    }

    fn add(&mut self, ports: Ports, socket: UnixStream, established: bool) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        let connection = Connection::new(socket, established);
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, connection.socket(), EventData::new_u64(ports.token()), events)?;
        self.connections.insert(ports, connection);
        Ok(())
    }

    fn remove(&mut self, ports: Ports) {
        if self.connections.remove(&ports).is_some_and(|connection| connection.in_line) {
            self.line.retain(|&other| other != ports);
        }
        self.undelivered.take_if(|(owner, _)| *owner == ports);
    }

    fn refuse(&mut self, ports: Ports) {
        self.remove(ports);
        self.replies.push_back((ports, op::RESET, 0));
    }

    /// Follows up on any change to a connection.
    fn attend(&mut self, ports: Ports) {
        let Some(connection) = self.connections.get_mut(&ports) else { return };
        if connection.take_credit_due() && !connection.abandoned {
            self.replies.push_back((ports, op::CREDIT_UPDATE, 0));
        }
        if !std::mem::replace(&mut connection.in_line, true) {
            self.line.push_back(ports);
        }
    }

    fn take_host_events(&mut self) {
        let mut space = [MaybeUninit::uninit(); BATCH];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default())) else { return };
        for event in events {
            let (token, flags) = (event.data.u64(), event.flags);
            let ports = Ports::from_token(token);
            if token == DIALER_TOKEN {
                self.dial_guest();
            } else if let Some(connection) = self.connections.get_mut(&ports) {
                connection.readable |= flags.intersects(EventFlags::IN | EventFlags::HUP | EventFlags::ERR);
                connection.hung_up |= flags.contains(EventFlags::HUP);
                connection.flush();
                self.attend(ports);
            }
        }
    }

    fn dial_guest(&mut self) {
        loop {
            let (socket, guest) = match handoff::accept(&self.channels.dialer) {
                Ok(dial) => dial,
                Err(error) if error.kind() == io::ErrorKind::InvalidData => continue,
                Err(_) => return,
            };
            let ports = Ports { host: self.next_host_port, guest };
            self.next_host_port = self.next_host_port.checked_add(1).unwrap_or(FIRST_HOST_PORT);
            if self.connections.len() < MAX_CONNECTIONS && self.add(ports, socket, false).is_ok() {
                self.replies.push_back((ports, op::REQUEST, 0));
            }
        }
    }

    fn dial_host(&mut self, ports: Ports) -> Option<()> {
        self.remove(ports);
        if self.connections.len() >= MAX_CONNECTIONS - RESERVED_FOR_HOST {
            return None;
        }
        let (_, listener) = self.channels.listeners.iter().find(|(port, _)| *port == ports.host)?;
        let socket = handoff::connect(listener, ports.host).ok()?;
        self.add(ports, socket, true).ok()
    }

    fn take_packet(&mut self, mut packet: Reader<'_>) -> Result<(), GuestFault> {
        let mut header = Header::default();
        packet.read_exact(header.as_mut_bytes())?;
        if header.source_cid != GUEST_CID || header.destination_cid != HOST_CID {
            return Ok(());
        }
        let ports = Ports { host: header.destination_port.get(), guest: header.source_port.get() };
        if header.kind == TYPE_STREAM && self.apply(ports, &header, &mut packet).is_some() {
            self.attend(ports);
        } else if header.op != op::RESET {
            self.refuse(ports);
        }
        Ok(())
    }

    /// Gives `None` if the packet makes no sense for its connection.
    fn apply(&mut self, ports: Ports, header: &Header, payload: &mut Reader<'_>) -> Option<()> {
        if header.op == op::REQUEST {
            self.dial_host(ports)?;
        }
        let connection = self.connections.get_mut(&ports)?;
        connection.note_credit(header);
        match (header.op.get(), connection.established) {
            (op::REQUEST, _) => self.replies.push_back((ports, op::RESPONSE, 0)),
            (op::RESPONSE, false) => connection.established = true,
            // What the guest sent before is still delivered: Linux resets 8 s after a close, however slow we are.
            (op::RESET, _) => {
                connection.abandoned = true;
                connection.note_shutdown(NO_MORE_RECEIVING | NO_MORE_SENDING);
                self.undelivered.take_if(|(owner, _)| *owner == ports);
            }
            (op::SHUTDOWN, true) => connection.note_shutdown(header.flags.get()),
            (op::DATA, true) => {
                let data = self.from_guest.get_mut(..header.length.get() as usize)?;
                payload.read_exact(data).ok()?;
                connection.receive(data).then_some(())?;
            }
            (op::CREDIT_UPDATE, true) => {}
            (op::CREDIT_REQUEST, true) => self.replies.push_back((ports, op::CREDIT_UPDATE, 0)),
            _ => return None,
        }
        Some(())
    }

    /// Finds the next packet for the guest, if there is one.
    fn has_packet(&mut self) -> bool {
        while self.undelivered.is_none() && self.replies.is_empty() {
            let Some(ports) = self.line.pop_front() else { return false };
            let Some(connection) = self.connections.get_mut(&ports) else { continue };
            connection.in_line = false;
            match connection.next_for_guest(&mut self.to_guest) {
                Outgoing::Nothing => continue,
                Outgoing::Data(length) => self.undelivered = Some((ports, 0..length)),
                Outgoing::Shutdown(flags) => self.replies.push_back((ports, op::SHUTDOWN, flags)),
                Outgoing::Reset if connection.abandoned => self.remove(ports),
                Outgoing::Reset => self.refuse(ports),
            }
            self.attend(ports);
        }
        true
    }

    fn give_packet(&mut self, mut buffer: Writer<'_>) -> Result<usize, GuestFault> {
        let room = buffer.available_bytes().saturating_sub(size_of::<Header>()).min(MAX_PACKET_BYTES);
        let (ports, op, flags, data) = match self.undelivered.take() {
            Some(_) if room == 0 => return Err(GuestFault::ShortBuffer),
            Some((ports, range)) => {
                let end = range.end.min(range.start + room);
                self.undelivered = (end < range.end).then_some((ports, end..range.end));
                (ports, op::DATA, 0, &self.to_guest[range.start..end])
            }
            None => {
                let Some((ports, op, flags)) = self.replies.pop_front() else { return Ok(0) };
                (ports, op, flags, &[][..])
            }
        };
        let mut header = ports.header(op, flags);
        header.length = u32::try_from(data.len()).map_err(|_| GuestFault::ShortBuffer)?.into();
        if let Some(connection) = self.connections.get_mut(&ports) {
            connection.report_credit(&mut header);
        }
        buffer.write_all(header.as_bytes())?;
        buffer.write_all(data)?;
        Ok(buffer.bytes_written())
    }
}

impl Device for Vsock {
    /// The third ring carries events, of which this device has none.
    fn describe(&self) -> Description {
        Description::new(VIRTIO_ID_VSOCK, 0, 3, GUEST_CID.to_le_bytes().into())
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<Progress, GuestFault> {
        let [to_guest, from_guest, ..] = rings else { return Ok(Progress::Idle) };
        self.take_host_events();
        let held_back = self.replies.len() >= MAX_REPLIES;
        let mut progress = Progress::Idle;
        if !held_back {
            progress = from_guest.serve_batch(BATCH, |packet, _| self.take_packet(packet).map(|()| 0))?;
        }
        for _ in 0..BATCH {
            if !self.has_packet() || !to_guest.serve_one(|_, buffer| self.give_packet(buffer))? {
                let unblocked = held_back && self.replies.len() < MAX_REPLIES;
                return Ok(if unblocked { Progress::More } else { progress });
            }
        }
        Ok(Progress::More)
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.line.clear();
        self.replies.clear();
        self.undelivered = None;
    }
}
