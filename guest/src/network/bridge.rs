//! Carries each TCP connection over a vsock connection of its own.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, TcpListener};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use socket2::Socket;
use vmrun_protocol::{Destination, NETWORK_PORT, frame};

use super::dns::Names;
use crate::vsock;

const BUFFER_BYTES: usize = 128 << 10;

pub fn serve(listener: &TcpListener, names: &Mutex<Names>) {
    for connection in listener.incoming() {
        let Ok((Ok(dialled), client)) = connection.map(|client| (client.local_addr(), client)) else {
            // Out of descriptors or memory: wait for some to be freed.
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        let IpAddr::V4(address) = dialled.ip() else { continue };
        let host = names.lock().unwrap_or_else(PoisonError::into_inner).host(address);
        let destination = Destination { host, port: dialled.port() };
        let _ = thread::Builder::new().spawn(move || carry(&client.into(), &destination));
    }
}

fn carry(client: &Socket, destination: &Destination) -> io::Result<()> {
    let gateway = vsock::connect(NETWORK_PORT)?;
    frame::write(&gateway, destination)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || copy(client, &gateway))?;
        copy(&gateway, client);
        Ok(())
    })
}

/// Passes on the end of one direction by itself, as TCP does. A failure also ends the reading at its source.
fn copy(mut from: &Socket, mut to: &Socket) {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return drop(to.shutdown(Shutdown::Write)),
            Ok(length) if to.write_all(&buffer[..length]).is_ok() => {}
            Ok(_) => return drop(from.shutdown(Shutdown::Read)),
            Err(_) => return drop(to.shutdown(Shutdown::Both)),
        }
    }
}
