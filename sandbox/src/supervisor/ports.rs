//! Servers in the guest, published on the host's loopback.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use vmrun_protocol::{Reply, Request, frame, stream};

use crate::machine::Link;
use crate::settings::Publish;
use crate::{advise, lock};

/// For each listening socket.
const MAX_CONNECTIONS: usize = 256;
const ANSWER_TIME: Duration = Duration::from_secs(60);

/// A port of the host's that is held, but leads nowhere yet.
pub struct Bound {
    ports: Publish,
    listeners: Vec<TcpListener>,
}

pub fn bind(Publish { host, guest }: Publish) -> Result<Bound> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, host)).map_err(|error| {
        advise(
            format!("cannot publish on port {host}: {error}"),
            format!("name another host port, or let 0:{guest} choose one"),
        )
    })?;
    let host = listener.local_addr()?.port();
    // Clients that find `localhost` there first fall back to IPv4 if the host has no IPv6.
    let listeners = [listener].into_iter().chain(TcpListener::bind((Ipv6Addr::LOCALHOST, host))).collect();
    Ok(Bound { ports: Publish { host, guest }, listeners })
}

#[derive(Default)]
pub struct Ports(Mutex<Vec<Bound>>);

impl Ports {
    pub fn list(&self) -> Vec<Publish> {
        lock(&self.0).iter().map(|bound| bound.ports).collect()
    }

    pub fn serve(&self, bound: Bound, guest: &Link) -> Result<()> {
        for listener in &bound.listeners {
            let (listener, guest, port) = (listener.try_clone()?, Arc::new(guest.clone()), bound.ports.guest.get());
            thread::Builder::new().spawn(move || accept(&listener, &guest, port))?;
        }
        lock(&self.0).push(bound);
        Ok(())
    }

    /// Frees the host's ports for the next start.
    pub fn close(&self) {
        for listener in lock(&self.0).drain(..).flat_map(|bound| bound.listeners) {
            let _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both);
        }
    }
}

fn accept(listener: &TcpListener, guest: &Arc<Link>, port: u16) {
    loop {
        // Each connection holds a reference. Past the limit, new ones wait in the kernel's queue.
        match (Arc::strong_count(guest) <= MAX_CONNECTIONS).then(|| listener.accept()) {
            Some(Ok((client, _))) => {
                let guest = guest.clone();
                let _ = thread::Builder::new().spawn(move || carry(&client, &guest, port));
            }
            Some(Err(closed)) if closed.kind() == io::ErrorKind::InvalidInput => return,
            _ => thread::sleep(Duration::from_millis(50)),
        }
    }
}

fn carry(client: &TcpStream, guest: &Link, port: u16) -> io::Result<()> {
    client.set_nodelay(true)?;
    stream::join(client, connect(guest, port)?)
}

pub fn connect(guest: &Link, port: u16) -> io::Result<UnixStream> {
    let server = guest.send(&Request::Connect(port))?;
    server.set_read_timeout(Some(ANSWER_TIME))?;
    frame::read::<Reply>(&server)?.map_err(io::Error::other)?;
    server.set_read_timeout(None).and_then(|()| server.set_write_timeout(None)).map(|()| server)
}
