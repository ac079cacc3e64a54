//! Moves a running command's input and output.
//!
//! Three threads share the work, so that no direction can hold up another: one reads the host's messages, one
//! writes to the command, and the caller's own sends everything that goes to the host.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::process::{Pid, Signal, kill_process_group};
use socket2::Socket;
use vmrun_protocol::frame;
use vmrun_protocol::process::{CHUNK_BYTES, Exit, INPUT_WINDOW, Input, Output, Stream, Streams};

use crate::streams::{self, Ours};

/// What a command leaves unread is at most a pipe's worth. More than this comes from a process that outlived it.
const MAX_LEFTOVER_BYTES: usize = 1 << 20;
const END_OF_FILE_KEY: u8 = 4;
/// Ctrl+Z: plain, and in the two protocols for extended keys.
const SUSPEND_KEYS: [&[u8]; 3] = [b"\x1a", b"\x1b[122;5u", b"\x1b[27;5;122~"];

pub enum Notice {
    Taken,
    Close(Stream),
    Exited(Exit),
}

/// A channel to the sending thread that also wakes its `poll`.
pub struct Notices {
    sender: Sender<Notice>,
    wake: OwnedFd,
}

impl Notices {
    pub fn new(sender: Sender<Notice>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { sender, wake: eventfd(0, EventfdFlags::CLOEXEC)? }))
    }

    pub fn send(&self, notice: Notice) {
        let _ = self.sender.send(notice);
        let _ = rustix::io::write(&self.wake, &1u64.to_ne_bytes());
    }
}

pub fn run(
    connection: Socket,
    ours: Ours,
    streams: Streams,
    pid: Pid,
    notices: &Arc<Notices>,
    receiver: &Receiver<Notice>,
) -> io::Result<()> {
    let Ours { stdin, outputs, terminal, kept_open: _until_the_end } = ours;
    let connection = Arc::new(connection);
    let (queue, queued) = mpsc::sync_channel(INPUT_WINDOW);
    let (for_feeder, for_listener, from_host) = (notices.clone(), notices.clone(), connection.clone());
    thread::Builder::new().spawn(move || feed(stdin, streams.stdin_is_terminal, &queued, &for_feeder))?;
    thread::Builder::new().spawn(move || listen(&from_host, &queue, terminal.as_ref(), pid, &for_listener))?;
    let result = send_output(&connection, outputs, notices, receiver);
    if result.is_err() {
        let _ = kill_process_group(pid, Signal::HUP);
    }
    let _ = connection.shutdown(Shutdown::Write);
    result
}

/// Queues `None` for the end of input.
fn listen(
    connection: &Socket,
    queue: &SyncSender<Option<Vec<u8>>>,
    terminal: Option<&File>,
    pid: Pid,
    notices: &Notices,
) {
    let mut reader = BufReader::new(connection);
    while let Ok(input) = frame::read(&mut reader) {
        match input {
            Input::Data(bytes) => {
                if terminal.is_some() && SUSPEND_KEYS.contains(&&bytes[..]) {
                    let _ = thread::Builder::new().spawn(move || undo_suspend(pid));
                }
                let _ = queue.send(Some(bytes));
            }
            Input::End => drop(queue.send(None)),
            Input::Resize(size) => drop(terminal.map(|terminal| streams::resize(terminal, size))),
            Input::Signal(number) => drop(Signal::from_named_raw(number).map(|signal| kill_process_group(pid, signal))),
            Input::Close(stream) => notices.send(Notice::Close(stream)),
        }
    }
}

/// A program that handles Ctrl+Z itself puts its screen away and waits for `fg`, but no shell stands behind it here.
/// Nothing tells when it has got that far, so it is continued a few times, which is harmless if it is running.
fn undo_suspend(pid: Pid) {
    for milliseconds in [200, 800, 3000, 10_000] {
        thread::sleep(Duration::from_millis(milliseconds));
        let _ = kill_process_group(pid, Signal::CONT);
    }
}

fn feed(stdin: File, is_terminal: bool, queued: &Receiver<Option<Vec<u8>>>, notices: &Notices) {
    let mut stdin = Some(stdin);
    for input in queued {
        // A command that has closed its input does not want the rest.
        let still_open = stdin.as_mut().is_some_and(|stdin| match input {
            Some(bytes) => stdin.write_all(&bytes).is_ok(),
            None => is_terminal && stdin.write_all(&[END_OF_FILE_KEY]).is_ok(),
        });
        if still_open {
            notices.send(Notice::Taken);
        } else {
            stdin = None;
        }
    }
}

fn send_output(
    connection: &Socket,
    mut outputs: Vec<(Stream, File)>,
    notices: &Notices,
    receiver: &Receiver<Notice>,
) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let (_, woken) = forward(connection, &mut outputs, &mut buffer, Some(&notices.wake))?;
        if !woken {
            continue;
        }
        rustix::io::read(&notices.wake, &mut [0; 8])?;
        for notice in receiver.try_iter() {
            match notice {
                Notice::Taken => frame::write(connection, &Output::Taken)?,
                Notice::Close(closed) => outputs.retain(|(stream, _)| *stream != closed),
                Notice::Exited(exit) => {
                    let mut leftover = 0;
                    while leftover < MAX_LEFTOVER_BYTES
                        && let (sent @ 1.., _) = forward(connection, &mut outputs, &mut buffer, None)?
                    {
                        leftover += sent;
                    }
                    return frame::write(connection, &Output::Exit(exit));
                }
            }
        }
    }
}

/// Sends one read from each output that has something. With `wake` it waits for that or for output, and without it
/// does not wait. Gives the bytes sent, and whether `wake` fired.
fn forward(
    connection: &Socket,
    outputs: &mut Vec<(Stream, File)>,
    buffer: &mut [u8],
    wake: Option<&OwnedFd>,
) -> io::Result<(usize, bool)> {
    let descriptors = outputs.iter().map(|(_, file)| file.as_fd()).chain(wake.map(AsFd::as_fd));
    let mut watched: Vec<_> =
        descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)).collect();
    let timeout = wake.is_none().then(Timespec::default);
    rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
    let ready: Vec<_> = watched.iter().map(|entry| !entry.revents().is_empty()).collect();
    let woken = ready.get(outputs.len()) == Some(&true);

    let mut sent = 0;
    for index in (0..outputs.len()).rev().filter(|&index| ready[index]) {
        let (stream, file) = &mut outputs[index];
        // A terminal reports its end as an error.
        match file.read(buffer).unwrap_or(0) {
            0 => drop(outputs.remove(index)),
            length => {
                frame::write(connection, &Output::Data(*stream, buffer[..length].to_vec()))?;
                sent += length;
            }
        }
    }
    Ok((sent, woken))
}
