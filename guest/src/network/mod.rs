//! The guest's whole network, which is its loopback device.
//!
//! Every address is routed to the guest itself. [`dns`] makes up an address for each name, [`steer`] hands every TCP
//! connection to one listener, and [`bridge`] carries it to the host's gateway with the name that was looked up.

mod bridge;
mod dns;
pub mod ports;
mod routes;
mod steer;

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};
use vmrun_protocol::{Destination, File, User};

/// Programs that look for "a real address" before they use the network find this one.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// The first two bytes of containers' addresses. The range is set aside for benchmarks, so no real network has it.
pub const CONTAINERS: [u8; 2] = [198, 18];
const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
/// The listener's own address, which nothing dials.
const BRIDGE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(NAME_SERVER), 1);

pub fn start() -> Result<()> {
    routes::route_everything_to_loopback(OWN_ADDRESS).context("cannot set up the loopback device")?;
    let names = Arc::new(Mutex::new(dns::Names::default()));

    // Containers have a loopback of their own, and so need the second.
    for address in [NAME_SERVER, OWN_ADDRESS] {
        let (socket, names) = (UdpSocket::bind((address, 53)).context("cannot start the name server")?, names.clone());
        thread::spawn(move || dns::serve(&socket, &names));
    }

    let listener = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    // Its replies come from addresses that no device has.
    listener.set_ip_transparent_v4(true)?;
    listener.bind(&BRIDGE.into())?;
    listener.listen(4096)?;
    steer::all_tcp_to(&listener, OWN_ADDRESS).context("cannot redirect TCP connections")?;
    let destination = move |dialled: SocketAddr| {
        let host = match dialled {
            SocketAddr::V4(dialled) => names.lock().unwrap_or_else(PoisonError::into_inner).host(*dialled.ip()),
            SocketAddr::V6(dialled) => format!("[{}]", dialled.ip()),
        };
        Destination { host, port: dialled.port() }
    };
    thread::spawn(move || bridge::serve(&listener.into(), destination));
    Ok(())
}

pub fn files(hostname: &str) -> [File; 3] {
    let hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {hostname}\n");
    [
        File::new("/etc/resolv.conf", format!("nameserver {NAME_SERVER}\n"), User::Root),
        File::new("/etc/hostname", format!("{hostname}\n"), User::Root),
        File { replace: false, ..File::new("/etc/hosts", hosts, User::Root) },
    ]
}
