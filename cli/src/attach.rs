//! Joins this process's streams and signals to a command in a sandbox.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;
use vmrun_protocol::process::{CHUNK_BYTES, INPUT_WINDOW, Input, Stream, Streams};
use vmrun_sandbox::screen::Filter;
use vmrun_sandbox::supervisor::{Connection, InputSender, Report, Summary};

use crate::detach_keys::DetachKeys;
use crate::progress::Bars;
use crate::terminal::{self, Output, RawMode};
use crate::{net, say};

/// In reads of the terminal, which give 4 KiB at most.
const MAX_TYPED_AHEAD: usize = 8192;
/// How long Ctrl+] waits for a `d` before it is passed on.
const SECOND_KEY_TIME: Timespec = Timespec { tv_sec: 1, tv_nsec: 500_000_000 };

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    /// This process started the command, and stands for it.
    Owner { may_detach: bool },
    /// It came later. No signal to it ends the command, and it types only into one that has a screen.
    Visitor,
}

/// Gives `None` if it detached.
pub fn run(mut connection: Connection, part: Part, progress: &Bars) -> Result<Option<Summary>> {
    let mut attached = None;
    loop {
        match (connection.receive()?, &mut attached) {
            (Report::Started { streams, published }, _) => {
                progress.clear();
                net::note_published(&published);
                if part == Part::Visitor && !streams.interactive() {
                    say::note("showing its output from here on; Ctrl+C leaves it running");
                }
                attached = Some(Attached::new(&connection.input, streams, part)?);
            }
            (Report::Output(stream, bytes), Some(attached)) => attached.show(stream, &bytes),
            (Report::Taken, Some(attached)) => drop(attached.in_flight.try_recv()),
            (Report::Finished(summary), _) => return Ok(Some(*summary)),
            (Report::Detached, _) if part == (Part::Owner { may_detach: false }) => {
                anyhow::bail!("the command was cut off")
            }
            (Report::Detached, _) => return Ok(None),
            (Report::Ended, _) => {
                let write_error = attached.take().and_then(|mut attached| attached.write_error.take());
                if let Some(error) = write_error {
                    return Err(anyhow::Error::from(error)
                        .context("cannot write the command's output; its work is still being saved"));
                }
                progress.wait("Bringing the work back");
            }
            (Report::Output(..) | Report::Taken, None) => {}
        }
    }
}

/// The time during which the command has the terminal. Fields are dropped in order: modes are reset, then raw ends.
struct Attached {
    outputs: [Option<Output>; 2],
    _raw: Option<RawMode>,
    input: InputSender,
    part: Part,
    /// Holds a token for each message of input that the guest has yet to take.
    in_flight: Receiver<()>,
    ended: Arc<AtomicBool>,
    /// Closing it ends the reading of standard input, so that what is typed afterwards is left for the shell.
    _stop_reading: io::PipeWriter,
    write_error: Option<io::Error>,
}

impl Attached {
    /// `streams` are the command's.
    fn new(input: &InputSender, streams: Streams, part: Part) -> Result<Self> {
        let raw = streams.interactive().then(RawMode::enter).transpose()?;
        let ended = Arc::new(AtomicBool::new(false));
        // `SIGHUP` ends this process as usual, and the supervisor decides what becomes of the command.
        let signals = Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])?;
        // The window may have changed while the machine started.
        if part != Part::Visitor && terminal::size() != streams.size {
            input.send(&Input::Resize(terminal::size()))?;
        }
        let (for_signals, for_stdin, flag) = (input.clone(), input.clone(), ended.clone());
        thread::spawn(move || pass_signals(signals, &for_signals, part, &flag));
        let ((window, in_flight), (stop, stop_reading)) = (mpsc::sync_channel(INPUT_WINDOW), io::pipe()?);
        if part != Part::Visitor || streams.interactive() {
            let keys = (streams.interactive() && part != Part::Owner { may_detach: false }).then(DetachKeys::default);
            let (queue, queued) = mpsc::sync_channel(if keys.is_some() { MAX_TYPED_AHEAD } else { 0 });
            let sender = input.clone();
            thread::spawn(move || {
                queued.iter().all(|message| window.send(()).is_ok() && sender.send(&message).is_ok())
            });
            thread::spawn(move || read_stdin(&for_stdin, keys, &queue, &stop));
        }
        // The answer to a query would go to the user's shell, unless the command is the one that reads the terminal.
        let filter = if streams.interactive() { Filter::default } else { Filter::for_replay };
        let outputs = [io::stdout().as_fd(), io::stderr().as_fd()].map(|output| Output::new(output, filter()).ok());
        Ok(Self {
            outputs,
            _raw: raw,
            input: input.clone(),
            part,
            in_flight,
            ended,
            _stop_reading: stop_reading,
            write_error: None,
        })
    }

    fn show(&mut self, stream: Stream, bytes: &[u8]) {
        let output = &mut self.outputs[stream as usize];
        if let Some(Err(error)) = output.as_mut().map(|output| output.write_all(bytes)) {
            if output.take().is_some_and(|output| output.is_terminal()) || self.part == Part::Visitor {
                return self.input.leave();
            }
            let _ = self.input.send(&Input::Close(stream));
            // A reader that has had enough is the command's business. A full disk it would never hear of.
            self.write_error = (error.kind() != io::ErrorKind::BrokenPipe).then_some(error);
        }
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.ended.store(true, Ordering::SeqCst);
    }
}

fn pass_signals(mut signals: Signals, input: &InputSender, part: Part, ended: &AtomicBool) {
    for signal in &mut signals {
        match signal {
            // The supervisor goes on saving the work without us.
            _ if ended.load(Ordering::SeqCst) => drop(signal_hook::low_level::emulate_default_handler(signal)),
            SIGWINCH => drop(input.send(&Input::Resize(terminal::size()))),
            _ if part == Part::Visitor => input.leave(),
            _ => drop(input.send(&Input::Signal(signal))),
        }
    }
}

fn read_stdin(input: &InputSender, mut keys: Option<DetachKeys>, queue: &SyncSender<Input>, stop: &io::PipeReader) {
    let (stdin, is_terminal) = (rustix::stdio::stdin(), io::stdin().is_terminal());
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let mut watched = [PollFd::new(stop, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        let is_holding = keys.as_ref().is_some_and(DetachKeys::is_holding);
        let (bytes, detach) = match poll(&mut watched, is_holding.then_some(&SECOND_KEY_TIME)) {
            Err(_) => continue,
            Ok(0) => (keys.as_mut().map(DetachKeys::release).unwrap_or_default(), false),
            _ if !watched[0].revents().is_empty() => return,
            // A terminal that has closed is no end of input: a shell inside would exit on that.
            _ if is_terminal && watched[1].revents().contains(PollFlags::HUP) => return input.leave(),
            _ if terminal::is_in_background() => {
                thread::sleep(Duration::from_millis(200));
                continue;
            }
            _ => match (rustix::io::read(stdin, &mut buffer), &mut keys) {
                (Err(Errno::AGAIN | Errno::INTR), _) => continue,
                (Ok(0) | Err(_), Some(_)) => return input.leave(),
                (Ok(0) | Err(_), None) => return drop(queue.send(Input::End)),
                (Ok(length), Some(keys)) => keys.feed(&buffer[..length]),
                (Ok(length), None) => (buffer[..length].into(), false),
            },
        };
        if detach {
            return input.leave();
        } else if keys.is_some() {
            // This never waits, so that the detach keys are read even while the command reads nothing.
            let _ = (!bytes.is_empty()).then(|| queue.try_send(Input::Data(bytes)));
        } else if queue.send(Input::Data(bytes)).is_err() {
            return;
        }
    }
}
