//! Joins this process's streams and signals to a command in a sandbox.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use signal_hook::iterator::Signals;
use vmrun_protocol::process::{CHUNK_BYTES, INPUT_WINDOW, Input, Stream, Streams};
use vmrun_sandbox::supervisor::{Connection, InputSender, Report, Summary};

use crate::filter::Filter;
use crate::progress::Bars;
use crate::terminal::{self, RawMode};

pub fn run(mut connection: Connection, streams: Streams, progress: &Bars) -> Result<Summary> {
    progress.wait("Starting the sandbox");
    let mut attached = None;
    loop {
        match (connection.receive()?, &mut attached) {
            (Report::Started, _) => {
                progress.clear();
                attached = Some(Attached::new(&connection.input, streams)?);
            }
            (Report::Output(stream, bytes), Some(attached)) => attached.show(stream, &bytes),
            (Report::Taken, Some(attached)) => drop(attached.in_flight.try_recv()),
            (Report::Finished(summary), _) => return Ok(*summary),
            _ => {
                let write_error = attached.take().and_then(|mut attached| attached.write_error.take());
                if let Some(error) = write_error {
                    return Err(anyhow::Error::from(error)
                        .context("cannot write the command's output; its work is still being saved"));
                }
                progress.wait("Bringing the work back");
            }
        }
    }
}

/// The time during which the command has the terminal. Fields are dropped in order: modes are reset, then raw ends.
struct Attached {
    outputs: [Option<Output>; 2],
    _raw: Option<RawMode>,
    input: InputSender,
    /// Holds a token for each message of input that the guest has yet to take.
    in_flight: Receiver<()>,
    ended: Arc<AtomicBool>,
    /// Closing it ends the reading of standard input, so that what is typed afterwards is left for the shell.
    _stop_reading: io::PipeWriter,
    write_error: Option<io::Error>,
}

impl Attached {
    fn new(input: &InputSender, streams: Streams) -> Result<Self> {
        let raw = streams.interactive().then(RawMode::enter).transpose()?;
        let ended = Arc::new(AtomicBool::new(false));
        // `SIGHUP` ends this process as usual, and the supervisor then hangs up on the command.
        let signals = Signals::new([SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH])?;
        // The window may have changed while the machine started.
        if terminal::size() != streams.size {
            input.send(&Input::Resize(terminal::size()))?;
        }
        let (for_signals, for_stdin, flag) = (input.clone(), input.clone(), ended.clone());
        thread::spawn(move || pass_signals(signals, &for_signals, &flag));
        let ((window, in_flight), (stop, stop_reading)) = (mpsc::sync_channel(INPUT_WINDOW), io::pipe()?);
        thread::spawn(move || pass_stdin(&for_stdin, &window, &stop));
        let outputs = [Output::new(io::stdout().as_fd()).ok(), Output::new(io::stderr().as_fd()).ok()];
        Ok(Self {
            outputs,
            _raw: raw,
            input: input.clone(),
            in_flight,
            ended,
            _stop_reading: stop_reading,
            write_error: None,
        })
    }

    fn show(&mut self, stream: Stream, bytes: &[u8]) {
        let output = &mut self.outputs[stream as usize];
        if let Some(Err(error)) = output.as_mut().map(|output| output.write(bytes)) {
            *output = None;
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

/// A pipe or a file gets the guest's bytes as they are. A terminal gets only what is safe.
struct Output {
    file: File,
    filter: Option<Filter>,
}

impl Output {
    fn new(descriptor: BorrowedFd<'_>) -> io::Result<Self> {
        Ok(Self {
            file: descriptor.try_clone_to_owned()?.into(),
            filter: descriptor.is_terminal().then(Filter::default),
        })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let filtered = self.filter.as_mut().map(|filter| filter.pass(bytes));
        let mut rest = filtered.as_deref().unwrap_or(bytes);
        while !rest.is_empty() {
            match rustix::io::write(&self.file, rest) {
                Ok(written) => rest = &rest[written..],
                // Whoever started us may have left the descriptor non-blocking.
                Err(Errno::AGAIN | Errno::INTR) => drop(poll(&mut [PollFd::new(&self.file, PollFlags::OUT)], None)),
                Err(error) => return Err(error.into()),
            }
        }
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

fn pass_signals(mut signals: Signals, input: &InputSender, ended: &AtomicBool) {
    for signal in &mut signals {
        if ended.load(Ordering::SeqCst) {
            // The supervisor goes on saving the work without us.
            let _ = signal_hook::low_level::emulate_default_handler(signal);
        } else {
            let _ =
                input.send(&if signal == SIGWINCH { Input::Resize(terminal::size()) } else { Input::Signal(signal) });
        }
    }
}

fn pass_stdin(input: &InputSender, window: &SyncSender<()>, stop: &io::PipeReader) {
    let stdin = rustix::stdio::stdin();
    let mut buffer = vec![0; CHUNK_BYTES];
    while window.send(()).is_ok() {
        let length = loop {
            let mut watched = [PollFd::new(stop, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
            if poll(&mut watched, None).is_err() {
                continue;
            } else if !watched[0].revents().is_empty() {
                return;
            } else if terminal::is_in_background() {
                thread::sleep(Duration::from_millis(200));
                continue;
            }
            match rustix::io::read(stdin, &mut buffer) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                read => break read.unwrap_or(0),
            }
        };
        let message = if length == 0 { Input::End } else { Input::Data(buffer[..length].into()) };
        if input.send(&message).is_err() || length == 0 {
            return;
        }
    }
}
