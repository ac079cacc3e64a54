//! Runs one command for the host and relays its streams.

mod launch;
mod relay;

use std::io;
use std::sync::{Arc, mpsc};

use socket2::Socket;
use vmrun_protocol::frame;
use vmrun_protocol::process::{Command, Exit, Output};

use crate::children::Children;
use crate::streams;

pub fn run(command: &Command, connection: Socket, children: &Children) -> io::Result<()> {
    let (ours, theirs) = streams::open(&command.streams, command.user)?;
    let (sender, receiver) = mpsc::channel();
    let notices = relay::Notices::new(sender)?;
    let on_exit = Arc::clone(&notices);
    // The prepared command holds the child's ends of the streams, and must be gone for them to ever close.
    let spawned = launch::prepare(command, theirs).and_then(|mut prepared| {
        children.spawn(&mut prepared, Box::new(move |exit| on_exit.send(relay::Notice::Exited(exit))))
    });
    match spawned {
        Ok(pid) => relay::run(connection, ours, command.streams, pid, &notices, &receiver),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            frame::write(&connection, &Output::Exit(Exit::NotFound))
        }
        Err(error) => frame::write(&connection, &Output::Exit(Exit::CannotRun(error.to_string()))),
    }
}
