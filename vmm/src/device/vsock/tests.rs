use proptest::prelude::*;
use zerocopy::FromBytes;

use super::connection::BUFFER_BYTES;
use super::*;
use crate::device::testing::{Driver, any_descriptors};

const PORT: u32 = 7;
const PORTS: Ports = Ports { host: PORT, guest: 1234 };

struct Fixture {
    device: Vsock,
    rings: [Ring; 2],
    receiver: Driver,
    sender: Driver,
    dialer: OwnedFd,
    listener: OwnedFd,
    /// The credit that goes out with each packet.
    buffer_bytes: u32,
    forwarded: u32,
}

impl Fixture {
    fn new() -> Self {
        let (dialer, device_dialer) = handoff::channel().unwrap();
        let (listener, device_listener) = handoff::channel().unwrap();
        let device =
            Vsock::new(VsockChannels { dialer: device_dialer, listeners: vec![(PORT, device_listener)] }).unwrap();
        let ((mut receiver, to_guest), (sender, from_guest)) = (Driver::new(), Driver::new());
        (0..8).for_each(|_| receiver.offer(&[], &[4096]));
        let rings = [to_guest, from_guest];
        Self { device, rings, receiver, sender, dialer, listener, buffer_bytes: 1 << 20, forwarded: 0 }
    }

    fn connected() -> (Self, UnixStream) {
        let mut guest = Self::new();
        guest.send(PORTS, op::REQUEST, 0, &[]);
        assert_eq!(guest.ops(), [op::RESPONSE]);
        let (host, _) = handoff::accept(&guest.listener).unwrap();
        (guest, host)
    }

    fn send(&mut self, ports: Ports, op: u16, flags: u32, data: &[u8]) {
        let header = Header {
            source_cid: GUEST_CID.into(),
            destination_cid: HOST_CID.into(),
            source_port: ports.guest.into(),
            destination_port: ports.host.into(),
            length: u32::try_from(data.len()).unwrap().into(),
            buffer_bytes: self.buffer_bytes.into(),
            forwarded: self.forwarded.into(),
            ..ports.header(op, flags)
        };
        // Newer kernels split the payload over several descriptors.
        let (first, second) = data.split_at(data.len() / 3);
        self.sender.offer(&[header.as_bytes(), first, second], &[]);
        self.device.work(&mut self.rings).unwrap();
    }

    fn receive(&mut self) -> Vec<(Header, Vec<u8>)> {
        let mut packets = Vec::new();
        loop {
            self.device.work(&mut self.rings).unwrap();
            let Some(bytes) = self.receiver.take_used() else { return packets };
            self.receiver.offer(&[], &[4096]);
            let (header, data) = Header::read_from_prefix(&bytes).unwrap();
            assert_eq!(header.length.get() as usize, data.len());
            packets.push((header, data.to_vec()));
        }
    }

    fn ops(&mut self) -> Vec<u16> {
        self.receive().iter().map(|(header, _)| header.op.get()).collect()
    }
}

fn read_to_end(mut socket: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn h4_a_listed_port_connects_and_another_is_reset() {
    let (mut guest, _host) = Fixture::connected();
    guest.send(Ports { host: PORT + 1, guest: 1 }, op::REQUEST, 0, &[]);
    assert_eq!(guest.ops(), [op::RESET]);
}

#[test]
fn each_direction_closes_by_itself() {
    let (mut guest, mut host) = Fixture::connected();
    guest.send(PORTS, op::DATA, 0, b"question");
    guest.send(PORTS, op::SHUTDOWN, NO_MORE_SENDING, &[]);
    assert_eq!(read_to_end(&host), b"question");
    host.write_all(b"answer").unwrap();
    drop(host);
    let packets = guest.receive();
    assert_eq!(packets[0].1, b"answer");
    assert_eq!(
        packets.iter().map(|(header, _)| header.op.get()).collect::<Vec<_>>(),
        [op::DATA, op::SHUTDOWN, op::RESET]
    );
    assert!(guest.device.connections.is_empty());
}

#[test]
fn the_host_dials_and_learns_of_a_refusal() {
    let mut guest = Fixture::new();
    for answer in [op::RESPONSE, op::RESET] {
        let mut host = handoff::connect(&guest.dialer, 9).unwrap();
        let (request, _) = guest.receive().remove(0);
        assert_eq!((request.op.get(), request.destination_port.get()), (op::REQUEST, 9));
        guest.send(Ports { host: request.source_port.get(), guest: 9 }, answer, 0, &[]);
        assert_eq!(host.write_all(b"hello").is_ok(), answer == op::RESPONSE);
        assert_eq!(guest.ops().len(), usize::from(answer == op::RESPONSE));
        drop(host);
        guest.receive();
    }
}

#[test]
fn a_guest_is_told_when_the_host_has_stopped_reading() {
    let (mut guest, host) = Fixture::connected();
    host.shutdown(std::net::Shutdown::Read).unwrap();
    guest.send(PORTS, op::DATA, 0, b"unwanted");
    let (header, _) = guest.receive().remove(0);
    assert_eq!((header.op.get(), header.flags.get()), (op::SHUTDOWN, NO_MORE_RECEIVING));
}

#[test]
fn data_sent_before_a_reset_still_reaches_a_slow_host() {
    let (mut guest, mut host) = Fixture::connected();
    let mut sent = 0;
    while guest.device.connections[&PORTS].backlog_bytes() == 0 {
        guest.send(PORTS, op::DATA, 0, &[1; MAX_PACKET_BYTES]);
        sent += MAX_PACKET_BYTES;
    }
    guest.send(PORTS, op::RESET, 0, &[]);
    let mut buffer = vec![0; sent];
    while let length @ 1.. = host.read(&mut buffer).unwrap() {
        sent -= length;
        guest.receive();
    }
    assert_eq!(sent, 0);
    assert!(guest.device.connections.is_empty());
}

#[test]
fn v3_a_guest_that_ignores_its_credit_is_reset() {
    let (mut guest, _host) = Fixture::connected();
    for _ in 0..BUFFER_BYTES as usize / MAX_PACKET_BYTES {
        guest.send(PORTS, op::DATA, 0, &[1; MAX_PACKET_BYTES]);
    }
    assert!(!guest.ops().contains(&op::RESET));
    (0..64).for_each(|_| guest.send(PORTS, op::DATA, 0, &[1; MAX_PACKET_BYTES]));
    assert!(guest.ops().contains(&op::RESET));
}

#[test]
fn v3_replies_to_a_guest_that_never_receives_are_bounded() {
    let (mut guest, _host) = Fixture::connected();
    (0..MAX_REPLIES + 60).for_each(|_| guest.send(PORTS, op::CREDIT_REQUEST, 0, &[]));
    assert_eq!(guest.device.replies.len(), MAX_REPLIES);
    assert_eq!(guest.ops().len(), MAX_REPLIES + 60);
}

proptest! {
    #[test]
    fn data_arrives_whole_and_within_credit(length in 0..100_000usize, credit in 500..20_000u32) {
        let (mut guest, mut host) = Fixture::connected();
        guest.buffer_bytes = credit;
        guest.send(PORTS, op::CREDIT_UPDATE, 0, &[]);
        let data: Vec<u8> = (0..=250).cycle().take(length).collect();
        host.write_all(&data).unwrap();
        let mut received = Vec::new();
        while received.len() < length {
            let round: Vec<u8> = guest.receive().into_iter().flat_map(|(_, data)| data).collect();
            prop_assert!((1..=credit as usize).contains(&round.len()));
            received.extend(round);
            guest.forwarded = received.len().try_into().unwrap();
            guest.send(PORTS, op::CREDIT_UPDATE, 0, &[]);
        }
        prop_assert_eq!(received, data);
    }

    #[test]
    fn v1_any_packets_leave_the_device_usable(
        packets in prop::collection::vec((0..3u32, 0..9u16, 0..4u32, 0..200usize, any::<u32>()), 0..40),
    ) {
        let mut guest = Fixture::new();
        for (port, op, flags, length, credit) in packets {
            guest.forwarded = credit;
            guest.send(Ports { host: PORT, guest: port }, op, flags, &vec![0; length]);
        }
        guest.receive();
        guest.send(PORTS, op::REQUEST, 0, &[]);
        prop_assert_eq!(guest.ops(), [op::RESPONSE]);
    }

    #[test]
    fn v1_forged_descriptors_open_no_connection(descriptors in any_descriptors()) {
        let mut guest = Fixture::new();
        guest.sender.forge(&descriptors);
        let _ = guest.device.work(&mut guest.rings);
        prop_assert!(guest.device.connections.is_empty());
    }
}

#[test]
fn fuzz_vsock() {
    vmrun_fuzz::values("vsock", |steps: Vec<(u8, u8, u8, u32, u32, u16)>| {
        let (mut guest, mut hosts) = (Fixture::new(), Vec::new());
        for (kind, port, flags, buffer_bytes, forwarded, length) in steps.into_iter().take(60) {
            (guest.buffer_bytes, guest.forwarded) = (buffer_bytes, forwarded);
            let (data, host) = (vec![0; length.into()], [PORT, PORT, FIRST_HOST_PORT, 0][usize::from(port >> 6)]);
            match kind % 12 {
                8 => hosts.extend(handoff::connect(&guest.dialer, u32::from(port % 2))),
                9 => hosts.iter().for_each(|host| {
                    _ = rustix::net::send(
                        host,
                        &data,
                        rustix::net::SendFlags::DONTWAIT | rustix::net::SendFlags::NOSIGNAL,
                    )
                }),
                10 => drop(hosts.pop()),
                11 => drop(guest.receive()),
                op => guest.send(Ports { host, guest: u32::from(port % 2) }, op.into(), flags.into(), &data),
            }
            rustix::io::ioctl_fionbio(&guest.listener, true).unwrap();
            hosts.extend(handoff::accept(&guest.listener).map(|(host, _)| host));
            assert!(
                guest.device.connections.values().all(|connection| connection.backlog_bytes() <= BUFFER_BYTES as usize)
            );
        }
    });
}

#[test]
fn v3_a_connection_or_a_packet_past_the_limit_is_reset() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let (mut guest, mut hosts) = (Fixture::new(), Vec::new());
    for port in 0..960 {
        guest.send(Ports { host: PORT, guest: port }, op::REQUEST, 0, &[]);
        assert_eq!(guest.ops(), [op::RESPONSE]);
        hosts.push(handoff::accept(&guest.listener).unwrap());
    }
    guest.send(PORTS, op::REQUEST, 0, &[]);
    assert_eq!(guest.ops(), [op::RESET]);
    for (port, is_reset) in [(0, false), (1, true)] {
        guest.send(Ports { host: PORT, guest: port }, op::DATA, 0, &vec![1; MAX_PACKET_BYTES + usize::from(is_reset)]);
        assert_eq!(guest.ops().contains(&op::RESET), is_reset);
    }
}
