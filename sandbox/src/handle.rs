//! A sandbox that exists, running or stopped, as the commands that manage it see it.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use vmrun_gateway::policy::Policy;
use vmrun_gateway::{Host, Refusal};
use vmrun_protocol::frame;
use vmrun_protocol::process::Streams;
use vmrun_workspace::Project;

use crate::account::{self, Account};
use crate::choices::RuleChange;
use crate::settings::{Layers, Publish};
use crate::state::{self, Name, Record, Sandbox};
use crate::supervisor::Connection;
use crate::supervisor::control::{self, Order};
use crate::{Advice, Folders, access, advise, log, stored};

/// How long a sandbox may take to come up or go down before a command gives up on it.
const CHANGE_TIME: Duration = Duration::from_secs(180);
const POLL_TIME: Duration = Duration::from_millis(50);
const STATUS_TIME: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Handle {
    pub name: Name,
    pub folders: Folders,
    pub(crate) folder: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Status {
    Stopped,
    Starting,
    Running {
        dollars: f64,
        is_attached: bool,
        is_limited: bool,
    },
    /// Its guest or its supervisor does not answer.
    Stuck,
}

/// A request to try against a policy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Probe {
    pub host: Host,
    pub port: u16,
    pub tls: bool,
    /// The method and the path, or `None` for raw TCP.
    pub request: Option<(String, String)>,
}

impl Probe {
    pub fn against(&self, policy: &Policy) -> Result<String, Refusal> {
        policy.check(
            self.host.clone(),
            self.port,
            self.tls,
            self.request.as_ref().map(|(method, path)| (&**method, &**path)),
        )
    }
}

impl Handle {
    pub(crate) fn new(folders: Folders, name: Name) -> Self {
        Self { folder: state::folder_of(&folders, &name), name, folders }
    }

    /// With no name, the only sandbox of the project in the current folder, or else its only running one.
    pub fn find(name: Option<Name>) -> Result<Self> {
        let folders = Folders::of_user()?;
        if let Some(name) = name {
            let handle = Self::new(folders, name);
            return if handle.folder.join(state::RECORD).exists() {
                Ok(handle)
            } else {
                Err(state::unknown(&handle.name))
            };
        }
        let all = Self::of_project(&folders)?;
        // What is meant for the user's own sandbox must not reach a stranger's, just because that one is running.
        let is_own = |handle: &&Self| handle.record().is_ok_and(|record| record.workspace.review.is_none());
        let running: Vec<_> = all.iter().filter(|handle| handle.is_running()).filter(is_own).cloned().collect();
        match (&all[..], &running[..]) {
            ([only], _) | (_, [only]) => Ok(only.clone()),
            ([], _) => Err(advise("this project has no sandbox", "`vmrun ls` lists those of all projects")),
            _ => {
                let names: Vec<_> = all.iter().map(|handle| handle.name.to_string()).collect();
                Err(advise(
                    format!("this project has {} sandboxes", all.len()),
                    format!("name one of them: {}", names.join(", ")),
                ))
            }
        }
    }

    /// Oldest first.
    pub fn all(folders: &Folders) -> Result<Vec<Self>> {
        let entries = match std::fs::read_dir(folders.data.join("sandboxes")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.context("cannot list the sandboxes")?,
        };
        let names = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let handles = names.map(|name| Self::new(folders.clone(), name));
        let mut all: Vec<_> = handles.filter(|handle| handle.folder.join(state::RECORD).exists()).collect();
        all.sort_by_cached_key(|handle| (handle.record().map(|record| record.created).ok(), handle.name.clone()));
        Ok(all)
    }

    pub fn of_project(folders: &Folders) -> Result<Vec<Self>> {
        let (project, mut all) = (current_project()?, Self::all(folders)?);
        all.retain(|handle| handle.record().is_ok_and(|record| record.workspace.project.root() == project.root()));
        Ok(all)
    }

    pub fn record(&self) -> Result<Record> {
        Record::read(&self.folder)?.ok_or_else(|| state::unknown(&self.name))
    }

    pub fn is_running(&self) -> bool {
        state::is_locked(&self.folder)
    }

    /// Locks it while it is stopped.
    pub(crate) fn lock(&self) -> Result<(Sandbox, Record)> {
        Ok((Sandbox::open(&self.folders, self.name.clone())?, self.record()?))
    }

    /// It takes a second at most, whatever state the sandbox is in.
    pub fn status(&self) -> Status {
        let Ok(connection) = control::connect(&self.folder) else {
            // Locking it also clears away the socket of a supervisor that was killed.
            let is_stopped = !self.is_running() && (!self.folder.join("control").exists() || self.lock().is_ok());
            return if is_stopped { Status::Stopped } else { Status::Starting };
        };
        let answer =
            connection.set_read_timeout(Some(STATUS_TIME)).and_then(|()| exchange(&connection, &Order::Status));
        match answer {
            Ok(Ok(status)) => status,
            // Another version of vmrun runs it.
            Ok(Err(_)) => Status::Running { dollars: 0.0, is_attached: false, is_limited: false },
            Err(_) if self.is_running() => Status::Stuck,
            Err(_) => Status::Stopped,
        }
    }

    /// Gives `None` if the sandbox is stopped. One that is on its way up or down is waited for.
    fn send<T: DeserializeOwned>(&self, order: &Order) -> Result<Option<(T, UnixStream)>> {
        let deadline = Instant::now() + CHANGE_TIME;
        loop {
            if let Ok(connection) = control::connect(&self.folder)
                && let Ok(answer) = exchange(&connection, order)
            {
                return Ok(Some((answer?, connection)));
            } else if !self.is_running() {
                return Ok(None);
            } else if Instant::now() > deadline {
                return Err(self.does_not_answer());
            }
            thread::sleep(POLL_TIME);
        }
    }

    pub(crate) fn ask<T: DeserializeOwned>(&self, order: &Order) -> Result<Option<T>> {
        Ok(self.send(order)?.map(|(answer, _)| answer))
    }

    fn open(&self, order: &Order) -> Result<Option<Connection>> {
        self.send(order)?.map(|((), socket)| Connection::over(socket, self.clone())).transpose()
    }

    pub fn attach(&self, streams: Streams) -> Result<Connection> {
        self.open(&Order::Attach(streams))?.ok_or_else(|| self.not_running())
    }

    /// Gives `None` if the sandbox is stopped.
    pub fn exec(&self, arguments: Vec<OsString>, streams: Streams) -> Result<Option<Connection>> {
        let here = std::env::current_dir().unwrap_or_default();
        self.exec_in(self.record()?.workspace.in_guest(&here), arguments, streams)
    }

    /// The same, in a folder of the guest's.
    pub fn exec_in(&self, folder: PathBuf, arguments: Vec<OsString>, streams: Streams) -> Result<Option<Connection>> {
        let variables =
            crate::guest_files::terminal_variables().map(|(name, value)| (name.into(), value.into())).collect();
        self.open(&Order::Exec { arguments, streams, folder: folder.into(), variables })
    }

    /// A connection to a port on the guest's loopback.
    pub fn connect(&self, port: u16) -> Result<UnixStream> {
        self.send(&Order::Connect(port))?.map(|((), socket)| socket).ok_or_else(|| self.not_running())
    }

    /// Gives whether it was running. By force, nothing is saved first.
    pub fn stop(&self, force: bool) -> Result<bool> {
        let deadline = Instant::now() + CHANGE_TIME;
        let supervisor = loop {
            match control::connect(&self.folder) {
                Ok(connection) => {
                    break pidfd_open(rustix::net::sockopt::socket_peercred(connection)?.pid, PidfdFlags::empty())?;
                }
                Err(_) if !self.is_running() => return Ok(false),
                Err(_) if Instant::now() > deadline => return Err(self.does_not_answer()),
                Err(_) => thread::sleep(POLL_TIME),
            }
        };
        for signal in [if force { Signal::KILL } else { Signal::TERM }, Signal::CONT] {
            let _ = pidfd_send_signal(&supervisor, signal);
        }
        while self.is_running() {
            if poll(&mut [PollFd::new(&supervisor, PollFlags::IN)], Some(&POLL_TIME.try_into()?))? > 0 {
                break;
            } else if Instant::now() > deadline {
                return Err(self.does_not_answer());
            }
        }
        self.status();
        Ok(true)
    }

    /// Of the run that goes on, or else of the last one that was its main job.
    pub fn account(&self) -> Result<Option<Account>> {
        let live = if let Status::Running { .. } = self.status() { self.ask(&Order::Account)? } else { None };
        match live.flatten() {
            None => stored::read(&self.folder.join(account::FILE)),
            running => Ok(running),
        }
    }

    pub fn read_output(&self, to: &mut dyn Write, follow: bool) -> io::Result<()> {
        log::read(&self.folder.join(log::OUTPUT), to, || follow && self.is_running())
    }

    /// Each line is a [`crate::Logged`] in JSON.
    pub fn read_network_log(&self, to: &mut dyn Write, follow: bool) -> io::Result<()> {
        log::read(&self.folder.join(log::NETWORK), to, || follow && self.is_running())
    }

    pub fn change_rule(&self, change: &RuleChange) -> Result<()> {
        if self.ask::<()>(&Order::Rule(change.clone()))?.is_none() {
            let (sandbox, mut record) = self.lock()?;
            change.apply(&mut record.flags.allow, &mut record.flags.deny);
            sandbox.write(&record)?;
        }
        Ok(())
    }

    pub fn check(&self, probe: &Probe) -> Result<Result<String, Refusal>> {
        if let Some(verdict) = self.ask(&Order::Check(probe.clone()))? {
            return Ok(verdict);
        }
        let mut policy = access::planned(&self.folders, &self.layers()?.effective())?;
        let Record { apt, registries, .. } = self.record()?;
        access::allow_registries(&mut policy, &apt, || Ok(registries))?;
        Ok(probe.against(&policy))
    }

    /// The settings that its next start would have.
    pub fn layers(&self) -> Result<Layers> {
        let record = self.record()?;
        Layers::load(&self.folders, record.workspace.project.root(), record.flags.clone())
    }

    /// Gives all the ports that are published.
    pub fn publish(&self, more: Option<Publish>) -> Result<Vec<Publish>> {
        self.ask(&Order::Publish(more))?.ok_or_else(|| self.not_running())
    }

    /// What it takes on the host beside the layers, which are shared.
    pub fn disk_bytes(&self) -> u64 {
        state::own_bytes(&self.folder)
    }

    /// Refuses, unless forced, if that would lose work.
    pub fn remove(&self, force: bool) -> Result<()> {
        let (sandbox, name) = (Sandbox::open(&self.folders, self.name.clone())?, &self.name);
        if !force && let Some(held) = self.checkpoints()?.iter().find(|checkpoint| checkpoint.holds_work) {
            let number = held.number;
            let hint =
                format!("`vmrun rewind {name} --to {number}` returns to it, and `vmrun rm --force {name}` discards it");
            return Err(advise(format!("checkpoint {number} of {name} holds work that has not come back"), hint));
        } else if !force && self.record()?.unreturned {
            let hint = format!("`vmrun exec {name} -- true` says what, and `vmrun rm --force {name}` discards it");
            return Err(advise(format!("the sandbox {name} holds work that has not come back"), hint));
        }
        sandbox.remove()
    }

    pub fn holds_work(&self) -> Result<bool> {
        Ok(self.record()?.unreturned || self.checkpoints()?.iter().any(|checkpoint| checkpoint.holds_work))
    }

    fn not_running(&self) -> anyhow::Error {
        let (name, agent) = (&self.name, self.record().ok().and_then(|record| record.agent));
        advise(
            format!("the sandbox {name} is stopped"),
            format!(
                "`{}` resumes it, and `vmrun report {name}` says what it did",
                resume_command(name, agent.as_deref())
            ),
        )
    }

    fn does_not_answer(&self) -> anyhow::Error {
        let name = &self.name;
        advise(
            format!("the sandbox {name} does not answer"),
            format!("`vmrun stop --force {name}` ends it; what it had written to its disk is kept"),
        )
    }
}

/// What the user types to take a stopped sandbox up again.
pub fn resume_command(name: &Name, agent: Option<&str>) -> String {
    format!("vmrun {} --name {name}", agent.unwrap_or("shell"))
}

pub fn current_project() -> Result<Project> {
    Ok(Project::find(&std::env::current_dir().context("cannot tell which folder this is")?)?)
}

fn exchange<T: DeserializeOwned>(mut connection: &UnixStream, order: &Order) -> io::Result<Result<T, Advice>> {
    connection.write_all(&[frame::encode(&control::VERSION)?, frame::encode(order)?].concat())?;
    frame::read(connection)
}
