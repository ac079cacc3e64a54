//! The user's terminal: its shape, raw mode, questions, and the guest's way onto it.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use vmrun_protocol::process::{Streams, WindowSize};
use vmrun_sandbox::screen::Filter;

pub fn streams() -> Streams {
    let identity = |descriptor| rustix::fs::fstat(descriptor).ok().map(|found| (found.st_dev, found.st_ino));
    Streams {
        stdin_is_terminal: io::stdin().is_terminal() && !is_in_background(),
        stdout_is_terminal: io::stdout().is_terminal(),
        stderr_is_terminal: io::stderr().is_terminal(),
        outputs_joined: identity(stdout()) == identity(stderr()),
        size: size(),
    }
}

/// A job in the background would be stopped for reading its terminal or changing its mode.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

pub fn size() -> WindowSize {
    let found = [stdout(), stderr(), stdin()].into_iter().find_map(|descriptor| termios::tcgetwinsize(descriptor).ok());
    found.map(|size| WindowSize { rows: size.ws_row, columns: size.ws_col }).unwrap_or_default()
}

/// Keys go to the guest as they are typed, until this is dropped.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let original = termios::tcgetattr(stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(original))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // Unread input is discarded: it may be the terminal's answer to a guest, which the shell would take as typed.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Flush, &self.0);
    }
}

/// Gives `None` if nobody is there to ask.
pub fn confirm(question: &str) -> Option<bool> {
    // What was typed before the question was shown is no answer to it.
    termios::tcflush(stdin(), termios::QueueSelector::IFlush).ok().filter(|()| io::stderr().is_terminal())?;
    eprint!("{question} [y/N] ");
    let answer = io::stdin().lines().next()?.ok()?;
    Some(matches!(&*answer.trim().to_lowercase(), "y" | "yes"))
}

pub fn ask_hidden(prompt: &str) -> io::Result<String> {
    let terminal = console::Term::stderr();
    if !terminal.is_term() {
        return Err(io::Error::other("standard error is not a terminal to ask on; pipe the value in instead"));
    }
    terminal.write_str(&format!("{prompt} "))?;
    terminal.read_secure_line()
}

/// A pipe or a file gets the guest's bytes as they are. A terminal gets only what is safe.
pub struct Output {
    file: File,
    filter: Option<Filter>,
    resets_each_time: bool,
}

impl Output {
    pub fn new(descriptor: BorrowedFd<'_>, filter: Filter) -> io::Result<Self> {
        let filter = descriptor.is_terminal().then_some(filter);
        Ok(Self { file: descriptor.try_clone_to_owned()?.into(), filter, resets_each_time: false })
    }

    pub fn is_terminal(&self) -> bool {
        self.filter.is_some()
    }

    pub fn reset_after_each_write(&mut self) {
        self.resets_each_time = true;
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let filtered = self.filter.as_mut().map(|filter| {
            let passed = filter.pass(bytes);
            if self.resets_each_time { [passed, filter.reset().into()].concat() } else { passed }
        });
        let mut rest = filtered.as_deref().unwrap_or(bytes);
        while !rest.is_empty() {
            match rustix::io::write(&self.file, rest) {
                Ok(written) => rest = &rest[written..],
                // Whoever started us may have left the descriptor non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None)),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(filter) = &self.filter {
            let _ = self.file.write_all(filter.reset().as_bytes());
        }
    }
}
