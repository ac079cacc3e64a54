//! The user's terminal: its shape, and raw mode.

use std::io::{self, IsTerminal};

use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{self, OptionalActions, Termios};
use vmrun_protocol::process::{Streams, WindowSize};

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
