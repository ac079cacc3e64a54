//! Carries each TCP connection over a vsock connection of its own.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use vmrun_protocol::{Destination, NETWORK_PORT, frame, stream};

use crate::vsock;

/// `destination` is given the address that was dialled.
pub fn serve(listener: &TcpListener, destination: impl Fn(SocketAddr) -> Destination) {
    for connection in listener.incoming() {
        let Ok((Ok(dialled), client)) = connection.map(|client| (client.local_addr(), client)) else {
            // Out of descriptors or memory: wait for some to be freed.
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        let destination = destination(dialled);
        let _ = thread::Builder::new().spawn(move || carry(&client, &destination));
    }
}

fn carry(client: &TcpStream, destination: &Destination) -> io::Result<()> {
    client.set_nodelay(true)?;
    let gateway = vsock::connect(NETWORK_PORT)?;
    frame::write(&gateway, destination)?;
    stream::join(client, gateway)
}
