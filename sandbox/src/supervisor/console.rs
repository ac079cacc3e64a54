//! The main command's streams. They lead to the terminal that is attached, if one is, and to the log.

use std::io::{BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use vmrun_protocol::process::{Command, Exit, Input, Output, Stream, Streams, WindowSize};
use vmrun_protocol::{Request, frame};

use super::run::{Happening, Run};
use super::{Manner, Report};
use crate::account::Ending;
use crate::lock;
use crate::log::Log;
use crate::machine::{Link, silence};
use crate::screen::Replay;
use crate::tail::Tail;

/// A terminal that takes nothing for this long is behind a dead link, and must not hold the command up.
const TERMINAL_PATIENCE: Duration = Duration::from_secs(60);

pub struct Console {
    manner: Manner,
    streams: Streams,
    /// Where input goes. The lock keeps messages whole.
    guest: Mutex<Option<UnixStream>>,
    state: Mutex<State>,
}

struct State {
    terminal: Option<Arc<Terminal>>,
    was_detached: bool,
    size: WindowSize,
    replay: Option<Replay>,
    log: Log,
    last_words: Tail,
    active_at: Instant,
}

struct Terminal {
    socket: UnixStream,
    turn: Mutex<()>,
    has_person: bool,
}

impl Terminal {
    fn tell(&self, report: &Report) {
        let _turn = lock(&self.turn);
        self.write(report);
    }

    fn write(&self, report: &Report) {
        if frame::write(&self.socket, report).is_err() {
            let _ = self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Console {
    pub fn new(manner: Manner, streams: Streams, log: Log) -> Self {
        let state = State {
            terminal: None,
            was_detached: manner.detached,
            size: streams.size,
            replay: streams.interactive().then(Replay::new),
            log,
            last_words: Tail::default(),
            active_at: Instant::now(),
        };
        Self { manner, streams, guest: Mutex::default(), state: state.into() }
    }

    /// Starts a command, and gives the connection for [`Self::pass_output`].
    pub fn start(&self, guest: &Link, command: Command, has_input: bool) -> Result<UnixStream> {
        let connection = start(guest, command)?;
        *lock(&self.guest) = Some(connection.try_clone()?);
        lock(&self.state).last_words = Tail::default();
        if !has_input {
            self.send(&Input::End);
        }
        Ok(connection)
    }

    pub fn pass_output(&self, connection: &UnixStream) -> Result<Exit> {
        pass_output(connection, |report| {
            // A slow terminal holds the command up, as it would a local one, but it must not hold the lock.
            let terminal = {
                let mut state = lock(&self.state);
                if let Report::Output(stream, bytes) = &report {
                    self.keep(&mut state, *stream, bytes);
                }
                state.terminal.clone()
            };
            terminal.inspect(|terminal| terminal.tell(&report));
        })
    }

    fn keep(&self, state: &mut State, stream: Stream, bytes: &[u8]) {
        state.active_at = Instant::now();
        state.replay.iter_mut().for_each(|replay| replay.add(bytes));
        // Nobody could ever read the log of a sandbox that goes when its command ends.
        if self.manner.is_main && (self.manner.keep || self.manner.outlives_caller) {
            state.log.add(bytes);
            if stream == Stream::Stdout && (self.manner.headless || !self.streams.interactive()) {
                let _ = state.last_words.write(bytes);
            }
        }
    }

    /// It can wait for as long as the guest does not read.
    pub fn send(&self, input: &Input) {
        if let Input::Resize(size) = input {
            lock(&self.state).size = *size;
        }
        lock(&self.guest).iter().for_each(|guest| drop(frame::write(guest, input)));
    }

    pub fn tell(&self, report: &Report) {
        let terminal = lock(&self.state).terminal.clone();
        terminal.inspect(|terminal| terminal.tell(report));
    }

    pub fn may_detach(&self) -> bool {
        self.manner.outlives_caller
    }

    pub fn is_main(&self) -> bool {
        self.manner.is_main
    }

    pub fn is_attached(&self) -> bool {
        lock(&self.state).terminal.is_some()
    }

    pub fn has_person(&self) -> bool {
        lock(&self.state).terminal.as_ref().is_some_and(|terminal| terminal.has_person)
    }

    pub fn was_detached(&self) -> bool {
        lock(&self.state).was_detached
    }

    pub fn active_at(&self) -> Instant {
        lock(&self.state).active_at
    }

    pub fn last_words(&self) -> String {
        lock(&self.state).last_words.text()
    }
}

/// Makes `socket` the terminal, in place of any other. `returning` is the streams of one that comes later.
pub fn attach(run: &Arc<Run>, socket: UnixStream, returning: Option<Streams>) -> Result<()> {
    let console = &run.console;
    let interactive = console.streams.interactive();
    socket.set_read_timeout(None)?;
    socket.set_write_timeout((interactive || returning.is_some()).then_some(TERMINAL_PATIENCE))?;
    let has_person = returning.unwrap_or(console.streams).interactive();
    let terminal = Arc::new(Terminal { socket, turn: Mutex::default(), has_person });
    // Holding its turn keeps new output behind the replay, without holding up anything else.
    let turn = lock(&terminal.turn);
    let replay = {
        let mut state = lock(&console.state);
        state.terminal.replace(terminal.clone()).map(|earlier| earlier.socket.shutdown(Shutdown::Both));
        state.replay.as_ref().filter(|_| returning.is_some()).map(|replay| (replay.bytes(), replay.is_whole()))
    };
    let must_redraw = replay.as_ref().is_some_and(|(_, is_whole)| !is_whole);
    terminal.write(&Report::Started { streams: console.streams, published: run.ports.list() });
    replay.into_iter().for_each(|(bytes, _)| terminal.write(&Report::Output(Stream::Stdout, bytes)));
    drop(turn);
    let _ = run.happenings.send(Happening::Attendance);

    let (for_input, reading) = (run.clone(), terminal.clone());
    thread::Builder::new().spawn(move || {
        let console = &for_input.console;
        if let Some(Streams { size, .. }) = returning.filter(|_| interactive) {
            // Programs draw afresh only when their window really changes.
            if must_redraw {
                console.send(&Input::Resize(WindowSize { columns: size.columns.saturating_sub(1), ..size }));
                thread::sleep(Duration::from_millis(200));
            }
            console.send(&Input::Resize(size));
        }
        let mut reader = BufReader::new(&reading.socket);
        while let Ok(input) = frame::read(&mut reader) {
            console.send(&input);
        }
        if !interactive && console.manner.outlives_caller {
            console.send(&Input::End);
        }
    })?;
    let run = run.clone();
    thread::Builder::new().spawn(move || notice_leaving(&run, &terminal))?;
    Ok(())
}

/// This has a thread of its own, because a guest that does not read can hold up the one that passes input.
fn notice_leaving(run: &Run, terminal: &Arc<Terminal>) {
    let _ = rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&terminal.socket, PollFlags::RDHUP)], None));
    let outlives = run.console.manner.outlives_caller;
    {
        let mut state = lock(&run.console.state);
        if state.terminal.take_if(|current| Arc::ptr_eq(current, terminal)).is_none() {
            return;
        }
        state.was_detached |= outlives;
    }
    let _ = run.happenings.send(if outlives { Happening::Attendance } else { Happening::End(Ending::HungUp) });
}

/// Runs a command beside the main one. It is hung up on when its caller goes.
pub fn exec(guest: &Link, command: Command, caller: &UnixStream) -> Result<Exit> {
    let streams = command.streams;
    let connection = start(guest, command)?;
    caller.set_read_timeout(None)?;
    frame::write(caller, &Report::Started { streams, published: Vec::new() })?;
    let (mut reader, writer) = (BufReader::new(caller.try_clone()?), connection.try_clone()?);
    thread::Builder::new().spawn(move || {
        while let Ok(input) = frame::read::<Input>(&mut reader) {
            let _ = frame::write(&writer, &input);
        }
        let _ = frame::write(&writer, &Input::Signal(libc::SIGHUP));
        let _ = writer.shutdown(Shutdown::Both);
    })?;
    pass_output(&connection, |report| drop(frame::write(caller, &report)))
}

fn start(guest: &Link, command: Command) -> Result<UnixStream> {
    let connection = guest.send(&Request::Run(command))?;
    connection.set_write_timeout(None)?;
    Ok(connection)
}

fn pass_output(connection: &UnixStream, mut tell: impl FnMut(Report)) -> Result<Exit> {
    let mut reader = BufReader::new(connection);
    let exit = loop {
        match frame::read(&mut reader) {
            Ok(Output::Data(stream, bytes)) => tell(Report::Output(stream, bytes)),
            Ok(Output::Taken) => tell(Report::Taken),
            Ok(Output::Exit(exit)) => break Ok(exit),
            Err(error) => break Err(silence(error)).context("the command did not finish"),
        }
    };
    let _ = connection.shutdown(Shutdown::Both);
    exit
}
