//! Orders from other commands. A running sandbox takes them on a socket in its private folder.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vmrun_protocol::process::{Command, Streams};
use vmrun_protocol::{CLOCK_INTERVAL, frame};

use super::run::{Closed, Run};
use super::{Report, Summary, console, ports};
use crate::account::Account;
use crate::choices::RuleChange;
use crate::handle::{Probe, Status};
use crate::settings::Publish;
use crate::{Advice, advise, checkpoint, lock};

/// A sandbox may have been started by the vmrun that an upgrade replaced. Raise this when a message changes shape.
pub const VERSION: u32 = 2;
const SOCKET: &str = "control";

/// Each is answered with a `Result<_, Advice>`, or with no answer if the sandbox is stopping.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Gives a [`Status`].
    Status,
    /// Gives an [`Account`], if this run is the one that has it.
    Account,
    /// Followed by what a [`super::Connection`] carries.
    Attach(Streams),
    /// The same, for a new command.
    Exec {
        arguments: Vec<OsString>,
        streams: Streams,
        folder: OsString,
        variables: Vec<(OsString, OsString)>,
    },
    Save,
    /// Saves, and writes the branch.
    Return,
    /// These two give a `Merged`.
    Apply {
        named: Vec<OsString>,
        backup: PathBuf,
    },
    Sync,
    Rule(RuleChange),
    /// Gives a `Result<String, Refusal>`.
    Check(Probe),
    /// Gives all that are published.
    Publish(Option<Publish>),
    /// Gives its number.
    Checkpoint(Option<String>),
    /// The connection then leads to that port in the guest.
    Connect(u16),
}

/// A socket's path holds 107 bytes, so the folder is named by a descriptor.
fn path(folder: &File) -> String {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())
}

pub fn connect(folder: &Path) -> io::Result<UnixStream> {
    UnixStream::connect(path(&File::open(folder)?))
}

/// Only for one who holds the sandbox's lock.
pub fn remove_socket(folder: &Path) {
    let _ = std::fs::remove_file(folder.join(SOCKET));
}

/// Orders wait until there is a run.
pub(super) fn listen(folder: &File, run: Arc<OnceLock<Arc<Run>>>) -> io::Result<()> {
    let _ = std::fs::remove_file(path(folder));
    let listener = UnixListener::bind(path(folder))?;
    let accept = move || {
        for connection in listener.incoming() {
            let run = run.clone();
            let answering =
                connection.and_then(|connection| thread::Builder::new().spawn(move || answer(connection, &run)));
            if answering.is_err() {
                thread::sleep(Duration::from_millis(50));
            }
        }
    };
    thread::Builder::new().spawn(accept).map(drop)
}

fn answer(connection: UnixStream, run: &OnceLock<Arc<Run>>) -> Result<()> {
    anyhow::ensure!(rustix::net::sockopt::socket_peercred(&connection)?.uid == rustix::process::geteuid());
    connection.set_read_timeout(Some(Duration::from_secs(10)))?;
    if frame::read::<u32>(&connection)? != VERSION {
        let refusal =
            advise("another version of vmrun started this sandbox", "`vmrun stop` ends it, and it can then be resumed");
        return reply::<()>(&connection, Err(refusal));
    }
    let order = frame::read(&connection)?;
    if let Order::Status = order {
        return reply(&connection, Ok(run.get().map_or(Status::Starting, |run| status(run))));
    }
    let run = run.wait();
    let guest = &run.guest;
    match order {
        Order::Status => unreachable!("it is answered above"),
        Order::Account => reply::<Option<Account>>(&connection, Ok(run.console.is_main().then(|| run.account()))),
        Order::Attach(_) if !run.console.may_detach() => {
            let refusal = advise(
                "this sandbox's streams belong to the script that started it",
                "`vmrun exec` opens a shell in it",
            );
            reply::<()>(&connection, Err(refusal))
        }
        Order::Attach(streams) if run.command.streams.interactive() && !streams.interactive() => reply::<()>(
            &connection,
            Err(advise("attaching to this sandbox takes a terminal", "`vmrun logs` shows its output")),
        ),
        Order::Attach(streams) => {
            reply(&connection, run.branch().map(drop))?;
            console::attach(run, connection, Some(streams))
        }
        Order::Exec { arguments, streams, folder, variables } => {
            run.require_open()?;
            let environment = [&run.command.environment[..], &variables].concat();
            reply(&connection, Ok(()))?;
            let exit = console::exec(
                guest,
                Command { arguments, streams, folder, environment, ..run.command.clone() },
                &connection,
            );
            Ok(frame::write(&connection, &Report::Finished(Summary::new(&run.sandbox.name, exit).into()))?)
        }
        Order::Save => reply(&connection, run.save()),
        Order::Return => {
            let branch = run.branch()?;
            let returned =
                run.with_workspace(|workspace| Ok(workspace.save(guest).and_then(|_| workspace.give_back(&branch))?));
            reply(&connection, returned.map(drop))
        }
        Order::Apply { named, backup } => {
            let merged = run.with_workspace(|workspace| {
                Ok(workspace.save(guest).and_then(|_| workspace.apply(&named, &backup))?)
            });
            reply(&connection, merged)
        }
        Order::Sync => reply(&connection, run.with_workspace(|workspace| Ok(workspace.sync(guest)?))),
        Order::Rule(change) => reply(&connection, run.require_open().and_then(|()| run.change_rule(&change))),
        Order::Check(probe) => reply(&connection, Ok(probe.against(&run.network.policy()))),
        Order::Publish(more) => {
            let added = more.map(|ports| run.ports.serve(ports::bind(ports)?, guest)).transpose();
            reply(&connection, added.map(|_| run.ports.list()))
        }
        Order::Connect(port) => {
            let server = ports::connect(guest, port);
            reply(&connection, server.as_ref().map(drop).map_err(|error| anyhow::anyhow!("{error}")))?;
            connection.set_read_timeout(None)?;
            Ok(vmrun_protocol::stream::join(connection, server?)?)
        }
        Order::Checkpoint(label) => {
            let number = run.with_workspace(|workspace| checkpoint::of_running(&run.sandbox, workspace, guest, label));
            reply(&connection, number)
        }
    }
}

fn reply<T: Serialize>(connection: &UnixStream, result: Result<T>) -> Result<()> {
    match result {
        Err(error) if error.is::<Closed>() => Err(error),
        result => Ok(frame::write(connection, &result.map_err(|error| Advice::of(&error)))?),
    }
}

fn status(run: &Run) -> Status {
    let (heard_at, dollars, is_limited) = {
        let progress = lock(&run.progress);
        (progress.heard_at, progress.account.spend.total.dollars, progress.limited_until.is_some())
    };
    if run.guest.is_suspended() || heard_at.elapsed() > 6 * CLOCK_INTERVAL {
        Status::Stuck
    } else {
        Status::Running { dollars, is_attached: run.console.is_attached(), is_limited }
    }
}
