//! A terminal's end of the socket to a supervisor.

use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use vmrun_protocol::frame;
use vmrun_protocol::process::Input;

use super::Report;
use crate::{Handle, Prepared, advise, lock};

pub struct Connection {
    pub sandbox: Handle,
    reader: BufReader<UnixStream>,
    pub input: InputSender,
}

#[derive(Clone)]
pub struct InputSender {
    socket: Arc<UnixStream>,
    /// Keeps messages whole.
    turn: Arc<Mutex<()>>,
}

impl InputSender {
    pub fn send(&self, input: &Input) -> io::Result<()> {
        let _turn = lock(&self.turn);
        frame::write(&*self.socket, input)
    }

    /// Leaves, as if the terminal had closed.
    pub fn leave(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl Connection {
    /// Gives the supervisor its orders.
    pub fn open(Prepared { launch, supervisor, .. }: Prepared) -> Result<Self> {
        frame::write(&supervisor, &launch)?;
        Self::over(supervisor, Handle::new(launch.folders, launch.name))
    }

    pub(crate) fn over(socket: UnixStream, sandbox: Handle) -> Result<Self> {
        let input = InputSender { socket: socket.try_clone()?.into(), turn: Arc::default() };
        Ok(Self { sandbox, reader: BufReader::new(socket), input })
    }

    pub fn receive(&mut self) -> Result<Report> {
        frame::read(&mut self.reader).or_else(|_| {
            // A process that was killed closes its files one by one.
            std::thread::sleep(Duration::from_millis(100));
            if self.sandbox.is_running() {
                return Ok(Report::Detached);
            }
            let name = &self.sandbox.name;
            if self.sandbox.record().is_ok_and(|record| record.all_saved) {
                return Err(advise(
                    format!("{name} ended while this terminal was away"),
                    format!("`vmrun report {name}` says how"),
                ));
            }
            let hint = format!("what it had written to its disk is kept; `vmrun shell --name {name}` opens it");
            Err(advise("the sandbox's supervisor ended unexpectedly", hint))
        })
    }
}
