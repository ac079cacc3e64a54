//! Commands that give the terminal to something in a sandbox.

use std::ffi::{OsStr, OsString};

use anyhow::Result;
use vmrun_protocol::process::Streams;
use vmrun_sandbox::supervisor::{Connection, Report, Summary};
use vmrun_sandbox::{Handle, NoCredential, Task, Wish, prepare, timing};

use crate::attach::{self, Part};
use crate::progress::{Bars, during};
use crate::{output, say, sign_in, summary, terminal};

const WAITING: &str = "Waiting for the sandbox";

pub fn run(wish: &Wish) -> Result<u8> {
    let progress = Bars::new();
    progress.wait("Preparing the sandbox");
    let prepared = match prepare(wish, &progress).map_err(anyhow::Error::downcast::<NoCredential>) {
        Ok(prepared) => prepared,
        Err(Ok(missing)) if wish.streams.stdin_is_terminal && wish.streams.stderr_is_terminal => {
            progress.clear();
            sign_in::take_token(&missing.agent, &missing.choices).and_then(|()| prepare(wish, &progress))?
        }
        Err(Ok(missing)) => return Err(missing.choices.into()),
        Err(Err(other)) => return Err(other),
    };
    let (program, may_detach) = (prepared.program(), prepared.outlives_caller());
    let connection = Connection::open(prepared)?;
    progress.wait("Starting the sandbox");
    if wish.detached {
        return leave(connection, progress);
    }
    let ended = follow(connection, Part::Owner { may_detach }, progress)?;
    if let Some(summary) = ended.as_ref().filter(|_| wish.timed) {
        timing::table([timing::take(), summary.timing.clone()].concat()).iter().for_each(|line| say::detail(line));
    }
    Ok(status(ended, &program))
}

pub fn attach(sandbox: &Handle) -> Result<u8> {
    let connection = during(WAITING, || sandbox.attach(terminal::streams()))?;
    Ok(status(follow(connection, Part::Visitor, Bars::new())?, "the command".as_ref()))
}

pub fn exec(sandbox: &Handle, mut command: Vec<OsString>) -> Result<u8> {
    command.extend(command.is_empty().then(|| "bash".into()));
    let streams = terminal::streams();
    match during(WAITING, || sandbox.exec(command.clone(), streams))? {
        Some(connection) => {
            Ok(status(follow(connection, Part::Owner { may_detach: false }, Bars::new())?, &command[0]))
        }
        None => run(&Wish::resume(&sandbox.name, Task::Errand(command), streams)),
    }
}

/// A command whose streams are vmrun's own business. A stopped sandbox is started for it.
pub fn errand(sandbox: &Handle, command: Vec<OsString>, progress: &Bars) -> Result<Connection> {
    match sandbox.exec(command.clone(), Streams::default())? {
        Some(connection) => Ok(connection),
        None => Connection::open(prepare(
            &Wish::resume(&sandbox.name, Task::Errand(command), Streams::default()),
            progress,
        )?),
    }
}

/// Starts a stopped sandbox whose disk may hold work that was never saved, since stopping it again saves that.
pub fn bring_back(sandbox: &Handle) -> Result<()> {
    if sandbox.is_running() || !sandbox.record()?.unreturned {
        return Ok(());
    }
    let progress = Bars::new();
    let mut connection = errand(sandbox, vec!["true".into()], &progress)?;
    progress.wait("Bringing the work back");
    loop {
        match connection.receive()? {
            Report::Finished(summary) => {
                drop(progress);
                summary::show_work(&summary.name, &summary.account, false);
                return Ok(summary.exit.map(drop)?);
            }
            Report::Detached => return Ok(()),
            _ => {}
        }
    }
}

/// Gives `None` if it detached.
fn follow(connection: Connection, part: Part, progress: Bars) -> Result<Option<Summary>> {
    let name = connection.sandbox.name.clone();
    let ended = attach::run(connection, part, &progress)?;
    if ended.is_none() {
        // The cursor is wherever the guest left it.
        say::end_line();
        say::note(&format!("detached; {name} runs on. `vmrun attach {name}` returns to it"));
    }
    Ok(ended)
}

fn status(ended: Option<Summary>, program: &OsStr) -> u8 {
    ended.map_or(0, |summary| summary::show(&summary, program))
}

/// Waits only until the command runs.
fn leave(mut connection: Connection, progress: Bars) -> Result<u8> {
    let (report, name) = (connection.receive()?, &connection.sandbox.name);
    drop(progress);
    match report {
        Report::Finished(summary) => return Ok(summary::show(&summary, "the command".as_ref())),
        Report::Started { published, .. } => crate::net::note_published(&published),
        _ => {}
    }
    say::note(&format!("{name} is running: `vmrun attach {name}`, `vmrun logs -f {name}`, `vmrun report {name}`"));
    output::print(&format!("{name}\n"))
}
