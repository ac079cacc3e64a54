//! The process that owns a running sandbox. It outlives the terminal, so that work comes back even when that closes.
//!
//! It boots the machine and the gateway, relays one command, saves the project, and keeps or removes the sandbox.

pub(crate) mod control;
mod keeper;
mod life;
mod relay;

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vmrun_gateway::ConnectTo;
use vmrun_gateway::policy::Policy;
use vmrun_protocol::frame;
use vmrun_protocol::process::{Command, Exit, Input, Stream, Streams};
use vmrun_rootfs::registries::Mirrors;
use vmrun_workspace::{Merged, Returned, Seed};

use crate::machine::Hardware;
use crate::role::Role;
use crate::state::{Name, Record, Sandbox};
use crate::{Advice, Folders, Prepared, Trouble, advise, lock};

/// What git and the search for trust roots need. The user's keys are not among them.
pub(crate) const INHERITED_VARIABLES: [&str; 8] = [
    "PATH",
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

#[derive(Serialize, Deserialize)]
pub(crate) struct Launch {
    pub folders: Folders,
    pub name: Name,
    pub record: Record,
    pub hardware: Hardware,
    pub policy: Policy,
    pub connect_to: Vec<ConnectTo>,
    pub mirrors: Mirrors,
    /// The project's way in, at the first start.
    pub seed: Option<Seed>,
    pub files: Vec<vmrun_protocol::File>,
    pub command: Command,
    pub save_interval: Duration,
    /// Whether to merge the user's newer work in before the command runs.
    pub sync_first: bool,
    /// Whether the sandbox stays even when all its work has come back.
    pub keep: bool,
}

/// What the supervisor tells the terminal, in this order.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The command is about to run, and input may be sent.
    Started,
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// One message of input has been passed on.
    Taken,
    /// The command is over, and its work is being saved.
    Ended,
    Finished(Box<Summary>),
}

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub name: Name,
    /// How the command ended, or why that is not known.
    pub exit: Result<Exit, Advice>,
    pub synced: Option<Result<Merged, Advice>>,
    pub returned: Returned,
    /// Why the latest work is still only on the sandbox's disk, if it is.
    pub stuck: Option<String>,
    /// Files with secret names that the guest made on a share. They did not reach the user's folder.
    pub shadowed: Vec<String>,
    pub troubles: Vec<Trouble>,
    pub gateway_died: Option<String>,
    pub kept: bool,
}

impl Summary {
    fn new(name: Name) -> Self {
        let (exit, returned) = (Ok(Exit::Code(0)), Returned::default());
        Self {
            name,
            exit,
            synced: None,
            returned,
            stuck: None,
            shadowed: Vec::new(),
            troubles: Vec::new(),
            gateway_died: None,
            kept: false,
        }
    }
}

/// The terminal's end of the socket to a supervisor.
pub struct Connection {
    process: Child,
    reader: BufReader<UnixStream>,
    name: Name,
    pub input: InputSender,
}

#[derive(Clone)]
pub struct InputSender(Arc<Mutex<UnixStream>>);

impl InputSender {
    pub fn send(&self, input: &Input) -> io::Result<()> {
        frame::write(&*lock(&self.0), input)
    }
}

impl Connection {
    pub fn open(Prepared { sandbox, mut launch }: Prepared, streams: Streams) -> Result<Self> {
        launch.command.streams = streams;
        let (process, socket) = Role::Supervisor.start(&[sandbox.lock.as_fd()], None)?;
        frame::write(&socket, &launch)?;
        let input = InputSender(Arc::new(Mutex::new(socket.try_clone()?)));
        Ok(Self { process, reader: BufReader::new(socket), name: launch.name, input })
    }

    pub fn receive(&mut self) -> Result<Report> {
        frame::read(&mut self.reader).or_else(|_| {
            let hint = format!("what it had written to its disk is kept; `vmrun shell --name {}` opens it", self.name);
            Err(advise(format!("the sandbox's supervisor ended unexpectedly, by {}", self.process.wait()?), hint))
        })
    }
}

pub(crate) fn run(terminal: UnixStream, lock: File) -> Result<()> {
    let launch: Launch = frame::read(&terminal)?;
    let sandbox = Sandbox::adopt(&launch.folders, launch.name.clone(), lock);
    let summary = life::run(sandbox, launch, &terminal);
    Ok(frame::write(&terminal, &Report::Finished(Box::new(summary)))?)
}
