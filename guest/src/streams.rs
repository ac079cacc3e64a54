//! A command's standard streams: a terminal for those that are one on the host, and pipes for the rest.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{self, InputModes, LocalModes, OptionalActions, OutputModes, Winsize};
use vmrun_protocol::User;
use vmrun_protocol::process::{Stream, Streams, WindowSize};

/// The ends that init keeps.
pub struct Ours {
    pub stdin: File,
    pub outputs: Vec<(Stream, File)>,
    pub terminal: Option<File>,
    /// The command's end of a terminal that it may close and open again. Ours reads as ended while nobody has it open.
    pub kept_open: Option<OwnedFd>,
}

/// Gives init's ends, and the command's standard input, output and error.
pub fn open(streams: &Streams, user: User) -> io::Result<(Ours, [OwnedFd; 3])> {
    let wants_terminal = streams.stdin_is_terminal || streams.stdout_is_terminal || streams.stderr_is_terminal;
    let terminal = wants_terminal.then(|| open_terminal(streams)).transpose()?;
    let pair = |is_terminal: bool, command_reads: bool| -> io::Result<(File, OwnedFd)> {
        let (ours, theirs) = match &terminal {
            Some((master, slave)) if is_terminal => (master.try_clone()?, slave.try_clone()?),
            _ if command_reads => io::pipe().map(|(reader, writer)| (OwnedFd::from(writer).into(), reader.into()))?,
            _ => io::pipe().map(|(reader, writer)| (OwnedFd::from(reader).into(), writer.into()))?,
        };
        // Opening `/dev/stdout` checks the owner.
        fchown(&theirs, Some(crate::account::of(user).id), None)?;
        Ok((ours, theirs))
    };
    let (stdin, their_stdin) = pair(streams.stdin_is_terminal, true)?;
    let (stdout, their_stdout) = pair(streams.stdout_is_terminal, false)?;
    let mut outputs = vec![(Stream::Stdout, stdout)];
    let their_stderr = if streams.outputs_joined || streams.stdout_is_terminal && streams.stderr_is_terminal {
        their_stdout.try_clone()?
    } else {
        let (stderr, theirs) = pair(streams.stderr_is_terminal, false)?;
        outputs.push((Stream::Stderr, stderr));
        theirs
    };
    let (terminal, their_terminal) = terminal.unzip();
    let kept_open = their_terminal.filter(|_| !streams.stdout_is_terminal && !streams.stderr_is_terminal);
    if let (Some(master), Some(_)) = (&terminal, &kept_open) {
        // A command that writes to `/dev/tty` would block once its buffer is full.
        outputs.push((Stream::Stderr, master.try_clone()?));
    }
    let ours = Ours { stdin, outputs, terminal, kept_open };
    Ok((ours, [their_stdin, their_stdout, their_stderr]))
}

pub fn resize(terminal: &File, size: WindowSize) -> io::Result<()> {
    Ok(termios::tcsetwinsize(
        terminal,
        Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 },
    )?)
}

fn open_terminal(streams: &Streams) -> io::Result<(File, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(openpt(flags)?);
    unlockpt(&master)?;
    let slave = ioctl_tiocgptpeer(&master, flags)?;
    resize(&master, streams.size)?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    if !streams.interactive() {
        // The user's own terminal echoes and adds carriage returns.
        modes.local_modes -= LocalModes::ECHO;
        modes.output_modes -= OutputModes::OPOST;
    }
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    Ok((master, slave))
}
