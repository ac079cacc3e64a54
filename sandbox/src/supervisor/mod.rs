//! The process that owns a running sandbox. It outlives the terminal.
//!
//! `life` boots the machine and the gateway, and `finish` brings the work back. Between the two, `watch` waits for
//! whatever ends the run, while other threads share the `run`: the `console` passes the command's streams, `control`
//! takes orders from other commands, and `ports` and `git` serve what the guest was given.

mod connection;
mod console;
pub(crate) mod control;
mod finish;
mod git;
mod life;
mod ports;
mod run;
mod watch;

use std::fs::File;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vmrun_protocol::frame;
use vmrun_protocol::process::{Command, Exit, Stream, Streams};
use vmrun_rootfs::registries::Mirrors;
use vmrun_workspace::{Merged, Remotes, Seed};

pub use self::connection::{Connection, InputSender};
use crate::account::Account;
use crate::machine::Hardware;
use crate::settings::{Publish, Settings};
use crate::state::{Name, Record, Sandbox};
use crate::{Advice, Folders};

/// What git, the desktop and the way out through a proxy need. No key of an agent's is among them.
pub(crate) fn inherits(variable: &std::ffi::OsStr) -> bool {
    let own = ["PATH", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];
    let lists =
        [&own[..], &vmrun_workspace::LOGIN_VARIABLES, &vmrun_gateway::Proxies::VARIABLES, &crate::desktop::VARIABLES];
    lists.into_iter().flatten().any(|name| variable == *name)
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub folders: Folders,
    pub name: Name,
    pub record: Record,
    pub settings: Settings,
    pub hardware: Hardware,
    pub gateway: vmrun_gateway::Config,
    pub mirrors: Mirrors,
    pub remotes: Remotes,
    /// The project's way in, at the first start.
    pub seed: Option<Seed>,
    pub files: Vec<vmrun_protocol::File>,
    pub command: Command,
    /// A script that runs first.
    pub before: Option<String>,
    pub results: Vec<crate::Results>,
    /// What takes a headless agent's work up again once its usage limit has been reset.
    pub after_limit: Option<Vec<std::ffi::OsString>>,
    /// A script that prints the agent's last message.
    pub last_message: Option<String>,
    pub manner: Manner,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Manner {
    /// The sandbox stays even when all its work has come back.
    pub keep: bool,
    /// Whoever starts it leaves once it runs.
    pub detached: bool,
    /// The command goes on when its terminal is gone. Otherwise it is hung up on.
    pub outlives_caller: bool,
    /// It works by itself, even if someone is watching.
    pub headless: bool,
    /// This run is what the sandbox is for, so its account and its output replace the last one's.
    pub is_main: bool,
    /// It was started for another command of vmrun's, so it publishes no port.
    pub is_errand: bool,
    pub has_time_limit: bool,
    /// The user's newer work is merged in before the command runs.
    pub sync_first: bool,
    /// A subscription pays for the model.
    pub subscription: bool,
}

/// What the supervisor tells a terminal, in this order.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The command runs with these streams, and input may be sent.
    Started {
        streams: Streams,
        published: Vec<Publish>,
    },
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// One message of input has been passed on.
    Taken,
    /// The command is over, and its work is being saved.
    Ended,
    Finished(Box<Summary>),
    /// Never sent: the supervisor has let this terminal go, and the sandbox runs on.
    Detached,
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub name: Name,
    /// How the command ended, or why that is not known.
    pub exit: Result<Exit, Advice>,
    pub synced: Option<Result<Merged, Advice>>,
    pub account: Account,
    pub agent: Option<String>,
    /// It has stopped, and is still there.
    pub kept: bool,
    /// The project was a pull request.
    pub is_review: bool,
    /// For each `--out`: where it is and what was left out of it, or why it is not there.
    pub results: Vec<Result<(String, Vec<String>), Advice>>,
    pub timing: Vec<crate::timing::Mark>,
}

impl Summary {
    fn new(name: &Name, exit: Result<Exit>) -> Self {
        let exit = exit.map_err(|error| Advice::of(&error));
        Self {
            name: name.clone(),
            exit,
            synced: None,
            account: Account::default(),
            agent: None,
            kept: false,
            is_review: false,
            results: Vec::new(),
            timing: Vec::new(),
        }
    }
}

pub(crate) fn run(terminal: UnixStream, lock: File) -> Result<()> {
    // They load while the command that started this one is still waiting for git.
    let early = life::Early::start();
    let launch: Launch = frame::read(&terminal)?;
    life::live(Sandbox::adopt(&launch.folders, launch.name.clone(), lock), launch, early, terminal)
}
