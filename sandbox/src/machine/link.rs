//! The way to a running guest's init. Any thread can hold one, and it fails once the machine has ended.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Child;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, pidfd_open, pidfd_send_signal, waitid};
use vmrun_protocol::process::{CHUNK_BYTES, Command, Exit, Input, Output, Runner, Stream};
use vmrun_protocol::{INIT_PORT, Reply, Request, frame};
use vmrun_vmm::handoff;

use super::ANSWER_TIME;
use crate::tail::Tail;

/// How long one of our own scripts may say nothing.
const SCRIPT_SILENCE: Duration = Duration::from_secs(1800);

#[derive(Clone)]
pub struct Link {
    pub(super) dialer: Arc<OwnedFd>,
    /// A pidfd of the process that runs the guest, so that a reused number is never signalled.
    pub(super) process: Arc<OwnedFd>,
    has_shares: bool,
    /// How long a command may say nothing.
    pub(super) silence: Option<Duration>,
}

impl Link {
    pub(super) fn new(dialer: OwnedFd, process: &Child, has_shares: bool) -> io::Result<Self> {
        let process = pidfd_open(Pid::from_child(process), PidfdFlags::empty())?.into();
        Ok(Self { dialer: dialer.into(), process, has_shares, silence: Some(SCRIPT_SILENCE) })
    }

    pub fn ask(&self, request: &Request) -> Result<()> {
        let connection = self.send(request)?;
        connection.set_read_timeout(Some(ANSWER_TIME))?;
        frame::read::<Reply>(connection).map_err(silence)?.map_err(|message| anyhow!("{message:.2000}"))
    }

    pub fn send(&self, request: &Request) -> io::Result<UnixStream> {
        let connection = handoff::connect(&self.dialer, INIT_PORT).map_err(silence)?;
        connection.set_write_timeout(Some(SCRIPT_SILENCE))?;
        frame::write(&connection, request).map_err(silence)?;
        Ok(connection)
    }

    /// Ends the machine without asking the guest.
    pub fn kill(&self) {
        let _ = pidfd_send_signal(&self.process, Signal::KILL);
    }

    pub fn kill_after(&self, time: Duration) {
        let link = self.clone();
        thread::spawn(move || {
            thread::sleep(time);
            link.kill();
        });
    }

    /// Whether a signal has stopped the machine's process.
    pub fn is_suspended(&self) -> bool {
        let look = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::PidFd(self.process.as_fd()), look), Ok(Some(_)))
    }
}

impl Runner for Link {
    /// A share can change without the guest's disk changing.
    fn fingerprint(&self, folder: &Path) -> io::Result<Option<u64>> {
        if self.has_shares {
            return Ok(None);
        }
        let connection = self.send(&Request::Fingerprint(folder.into()))?;
        connection.set_read_timeout(Some(ANSWER_TIME))?;
        frame::read(connection).map_err(silence)
    }

    fn run(&self, command: Command, stdin: &mut (dyn Read + Send), stdout: &mut dyn Write) -> io::Result<()> {
        let connection = self.send(&Request::Run(command))?;
        connection.set_read_timeout(self.silence)?;
        thread::scope(|scope| {
            let feeder = scope.spawn(|| feed(stdin, &connection));
            let result = collect(&connection, stdout);
            let _ = connection.shutdown(Shutdown::Both);
            // Input that could not be read is the cause of whatever the command made of it.
            feeder.join().unwrap_or(Ok(())).and(result)
        })
    }
}

/// Fails only if `input` does. A command need not read all that it is given.
fn feed(input: &mut dyn Read, connection: &UnixStream) -> io::Result<()> {
    loop {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let read = input.take(CHUNK_BYTES as u64).read_to_end(&mut chunk);
        if !matches!(read, Ok(1..)) {
            let _ = frame::write(connection, &Input::End);
            return read.map(drop);
        }
        if frame::write(connection, &Input::Data(chunk)).is_err() {
            return Ok(());
        }
    }
}

fn collect(connection: &UnixStream, stdout: &mut dyn Write) -> io::Result<()> {
    let mut reader = BufReader::new(connection);
    let mut errors = Tail::default();
    loop {
        match frame::read(&mut reader).map_err(silence)? {
            Output::Data(Stream::Stdout, bytes) => stdout.write_all(&bytes)?,
            Output::Data(Stream::Stderr, bytes) => errors.write_all(&bytes)?,
            Output::Taken => {}
            Output::Exit(Exit::Code(0)) => return Ok(()),
            Output::Exit(exit) => {
                return Err(io::Error::other(format!(
                    "a step in the guest ended with status {}:\n{}",
                    exit.status(),
                    errors.text()
                )));
            }
        }
    }
}

/// Puts a failure to hear from the guest into plain words.
pub(crate) fn silence(error: io::Error) -> io::Error {
    use io::ErrorKind::*;
    match error.kind() {
        WouldBlock | TimedOut => io::Error::other("the guest does not answer"),
        UnexpectedEof | BrokenPipe | ConnectionReset => io::Error::other("the machine stopped"),
        _ => error,
    }
}
