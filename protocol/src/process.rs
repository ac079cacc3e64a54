//! Running one command in the guest.

use std::ffi::OsString;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use crate::User;

/// The most data that one message carries.
pub const CHUNK_BYTES: usize = 128 << 10;

/// How many [`Input::Data`] and [`Input::End`] messages init holds for a command that is not reading. A sender that
/// keeps no more than this waiting for [`Output::Taken`] can always get a signal through.
pub const INPUT_WINDOW: usize = 8;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Command {
    pub arguments: Vec<OsString>,
    /// Added to `PATH`, `HOME` and the other variables of a login.
    pub environment: Vec<(OsString, OsString)>,
    pub folder: OsString,
    pub user: User,
    pub view: View,
    pub streams: Streams,
}

impl Command {
    /// One of vmrun's own bash scripts.
    pub fn script(text: &str, arguments: impl IntoIterator<Item = OsString>, user: User, view: View) -> Self {
        let arguments = ["bash", "-c", text, "vmrun"].map(OsString::from).into_iter().chain(arguments).collect();
        Self { arguments, environment: Vec::new(), folder: "/".into(), user, view, streams: Streams::default() }
    }
}

/// Which root file system a command sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum View {
    Sandbox,
    /// The untouched base layer, whatever has become of the sandbox's own programs.
    Tools,
}

/// The shape of the user's standard streams, which the command's are made to match.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Streams {
    pub stdin_is_terminal: bool,
    pub stdout_is_terminal: bool,
    pub stderr_is_terminal: bool,
    /// Both outputs lead to one place, as after `2>&1`, so their order must hold.
    pub outputs_joined: bool,
    pub size: WindowSize,
}

impl Streams {
    /// All three are one terminal.
    pub fn terminal(size: WindowSize) -> Self {
        Self { stdin_is_terminal: true, stdout_is_terminal: true, stderr_is_terminal: true, outputs_joined: true, size }
    }

    /// Whether the guest's terminal does the echoing and line editing, with the user's in raw mode. Otherwise the
    /// user's terminal is left alone, since another program in the pipeline may be using it.
    pub fn interactive(&self) -> bool {
        self.stdin_is_terminal && self.stdout_is_terminal
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Input {
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    End,
    Resize(WindowSize),
    /// For the command's process group.
    Signal(i32),
    /// Nobody reads this output any more, so the command gets `SIGPIPE` if it writes.
    Close(Stream),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Output {
    Data(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// One message of input has been passed on.
    Taken,
    /// The last message.
    Exit(Exit),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    NotFound,
    CannotRun(String),
}

impl Exit {
    /// The status that a shell would report.
    pub fn status(&self) -> u8 {
        match self {
            Self::Code(code) => *code,
            Self::Signal(signal) => signal | 128,
            Self::NotFound => 127,
            Self::CannotRun(_) => 126,
        }
    }
}

/// Something that runs commands to their end: a guest, or a stand-in for one in tests.
pub trait Runner {
    /// Any exit status but zero is an error that quotes the end of the command's error output.
    fn run(&self, command: Command, stdin: &mut (dyn Read + Send), stdout: &mut dyn Write) -> io::Result<()>;

    /// A number that differs after any change in `folder`, if one can be had more cheaply than by running a command.
    fn fingerprint(&self, _folder: &std::path::Path) -> io::Result<Option<u64>> {
        Ok(None)
    }
}
