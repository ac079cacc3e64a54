//! What the user has asked for.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vmrun_protocol::process::{Streams, WindowSize};
use vmrun_workspace::PullRequest;

use crate::settings::Settings;
use crate::state::Name;

/// The screen of a command that starts with no terminal, until one attaches.
const FIRST_SIZE: WindowSize = WindowSize { rows: 40, columns: 120 };

pub enum Task {
    Agent {
        name: String,
        prompt: Option<OsString>,
        arguments: Vec<OsString>,
    },
    Shell,
    Run(Vec<OsString>),
    /// Starts a stopped sandbox for one command that is not its job, and so leaves its report alone.
    Errand(Vec<OsString>),
    /// Starts a stopped sandbox just to merge the user's newer work into it.
    Sync,
}

#[derive(Default)]
pub enum Which {
    #[default]
    New,
    /// It is made if there is none.
    Named(Name),
    /// This project's latest that can do the task.
    Latest,
}

/// A start, as the user asked for it.
pub struct Wish {
    pub task: Task,
    pub which: Which,
    pub branch: Option<String>,
    pub flags: Settings,
    pub detached: bool,
    pub streams: Streams,
    /// Whether to say where the time went.
    pub timed: bool,
    /// Whether the image, the toolchain and the set-up are made again.
    pub rebuild: bool,
    pub review: Option<Review>,
}

/// A pull request to run, in place of the checkout.
pub struct Review {
    pub source: PullRequest,
    pub base: Option<String>,
    pub allows_ssh: bool,
    pub results: Vec<Results>,
}

/// `PATH[:DESTINATION]`: something to copy out at the end.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Results {
    pub inside: PathBuf,
    pub outside: PathBuf,
}

impl FromStr for Results {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (inside, outside) = text.split_once(':').map_or((text, None), |(inside, outside)| (inside, Some(outside)));
        let inside = PathBuf::from(inside);
        let name = inside.file_name().ok_or("it must name a file or a folder")?;
        let outside = std::path::absolute(outside.map_or(name, AsRef::as_ref)).map_err(|error| error.to_string())?;
        Ok(Self { inside, outside })
    }
}

impl Wish {
    pub fn resume(name: &Name, task: Task, streams: Streams) -> Self {
        Self {
            task,
            which: Which::Named(name.clone()),
            branch: None,
            flags: Settings::default(),
            detached: false,
            timed: false,
            rebuild: false,
            review: None,
            streams,
        }
    }

    pub(super) fn is_headless(&self) -> bool {
        matches!(self.task, Task::Agent { prompt: Some(_), .. })
    }

    pub(super) fn is_errand(&self) -> bool {
        matches!(self.task, Task::Errand(_) | Task::Sync)
    }

    /// A detached command that someone may attach to gets a terminal all the same.
    pub(super) fn command_streams(&self) -> Streams {
        let Streams { size, .. } = self.streams;
        let is_screen = matches!(self.task, Task::Agent { prompt: None, .. } | Task::Shell);
        let size = if size.columns == 0 { FIRST_SIZE } else { size };
        match (self.detached, is_screen) {
            (true, true) => Streams::terminal(size),
            (true, false) => Streams::default(),
            (false, _) => self.streams,
        }
    }
}
