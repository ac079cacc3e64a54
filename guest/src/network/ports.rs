//! Ports on the guest's own loopback that lead to the host, and the host's way to the guest's servers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::thread;

use anyhow::{Context, Result};
use socket2::Socket;
use vmrun_protocol::{Destination, Reply, frame, stream};

use super::{NAME_SERVER, OWN_ADDRESS, bridge};

/// Where git's remote helper looks for the host.
const GIT_PORT: u16 = 9418;

pub fn forward_to_host(ports: &[u16]) -> Result<()> {
    for &port in ports {
        for address in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            let listener =
                TcpListener::bind((address, port)).with_context(|| format!("cannot listen on port {port}"))?;
            thread::spawn(move || bridge::serve(&listener, |_| Destination { host: "localhost".into(), port }));
        }
    }
    Ok(())
}

/// Makes `host` a connection to a server in the guest, on whichever of its addresses that listens.
pub fn connect(host: &Socket, port: u16) -> io::Result<()> {
    let addresses = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into(), OWN_ADDRESS.into()];
    let server = TcpStream::connect(&addresses.map(|address| (address, port).into())[..]);
    frame::write::<Reply>(host, &server.as_ref().map(drop).map_err(ToString::to_string))?;
    let server = server?;
    server.set_nodelay(true)?;
    stream::join(host, server)
}

/// Makes `host` the next connection from git's remote helper.
pub fn accept_git(host: &Socket) -> io::Result<()> {
    static LISTENER: LazyLock<io::Result<TcpListener>> = LazyLock::new(|| TcpListener::bind((NAME_SERVER, GIT_PORT)));
    let (helper, _) = LISTENER.as_ref().map_err(|error| error.kind())?.accept()?;
    helper.set_nodelay(true)?;
    stream::join(host, helper)
}
