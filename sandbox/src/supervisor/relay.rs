//! Passes one command's streams between the terminal and the guest.

use std::io::BufReader;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use vmrun_protocol::process::{Command, Exit, Input, Output};
use vmrun_protocol::{Request, frame};

use super::Report;
use crate::machine::{Machine, silence};

/// How long a command has to end by itself once its terminal is gone.
const HANG_UP_GRACE: Duration = Duration::from_secs(5);

pub fn run(machine: &Machine, command: Command, terminal: &UnixStream) -> Result<Exit> {
    let guest = machine.send(&Request::Run(command))?;
    guest.set_write_timeout(None)?;
    let hung_up = Arc::new(AtomicBool::new(false));
    let ends = Arc::new((terminal.try_clone()?, guest.try_clone()?));
    let (watched, flag) = (ends.clone(), hung_up.clone());
    thread::spawn(move || pass_input(&ends.0, &ends.1));
    thread::spawn(move || end_after_hang_up(&watched.0, &watched.1, &flag));

    // A terminal that has gone is noticed by the other thread.
    let tell = |report| drop(frame::write(terminal, &report));
    tell(Report::Started);
    let mut reader = BufReader::new(&guest);
    let exit = loop {
        match frame::read(&mut reader) {
            Ok(Output::Data(stream, bytes)) => tell(Report::Output(stream, bytes)),
            Ok(Output::Taken) => tell(Report::Taken),
            Ok(Output::Exit(exit)) => break Ok(exit),
            Err(_) if hung_up.load(Ordering::SeqCst) => break Ok(Exit::Signal(1)),
            Err(error) => break Err(silence(error)).context("the command did not finish"),
        }
    };
    let _ = guest.shutdown(Shutdown::Both);
    exit
}

fn pass_input(terminal: &UnixStream, guest: &UnixStream) {
    let mut reader = BufReader::new(terminal);
    while let Ok(input) = frame::read::<Input>(&mut reader) {
        let _ = frame::write(guest, &input);
    }
    let _ = frame::write(guest, &Input::Signal(libc::SIGHUP));
}

/// This has a thread of its own, because a guest that does not read can hold up the one that passes input.
fn end_after_hang_up(terminal: &UnixStream, guest: &UnixStream, hung_up: &AtomicBool) {
    let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(terminal, PollFlags::RDHUP)], None));
    hung_up.store(true, Ordering::SeqCst);
    thread::sleep(HANG_UP_GRACE);
    let _ = guest.shutdown(Shutdown::Both);
}
