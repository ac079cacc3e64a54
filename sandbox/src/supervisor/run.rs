//! What the threads of a running sandbox share.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use vmrun_gateway::Event;
use vmrun_protocol::process::{Command, Exit};
use vmrun_workspace::Workspace;

use super::Manner;
use super::console::Console;
use super::ports::Ports;
use crate::account::{self, Account, Ending};
use crate::choices::RuleChange;
use crate::machine::Link;
use crate::network::Network;
use crate::state::{Record, Sandbox};
use crate::{lock, stored};

pub struct Run {
    pub folders: crate::Folders,
    pub sandbox: Sandbox,
    pub manner: Manner,
    pub guest: Link,
    pub network: Network,
    pub console: Console,
    pub ports: Ports,
    /// The main command, whose folder and variables `exec` takes too.
    pub command: Command,
    /// A script that prints the agent's last message.
    pub last_message: Option<String>,
    pub progress: Arc<Mutex<Progress>>,
    pub happenings: SyncSender<Happening>,
    /// These two are taken away when the run ends, so that a late order changes nothing. They are locked in this order.
    pub workspace: Mutex<Option<Workspace>>,
    pub record: Mutex<Option<Record>>,
}

pub struct Progress {
    pub account: Account,
    /// When the last request ended.
    pub active_at: Instant,
    /// When init last asked the time.
    pub heard_at: Instant,
    /// When the provider's usage limit is reset, if the model's last answer was that it has been reached.
    pub limited_until: Option<u64>,
}

/// What the watch acts on.
pub enum Happening {
    Exited(Result<Exit>),
    End(Ending),
    /// A terminal came or went.
    Attendance,
    /// A request waits for the user.
    Question(Box<Event>),
}

#[derive(Debug, thiserror::Error)]
#[error("the sandbox is stopping")]
pub struct Closed;

impl Run {
    /// Keeps what `action` changed, even if it fails.
    pub fn with_workspace<T>(&self, action: impl FnOnce(&mut Workspace) -> Result<T>) -> Result<T> {
        let mut workspace = lock(&self.workspace);
        let workspace = workspace.as_mut().ok_or(Closed)?;
        let result = action(workspace);
        self.change_record(|record| record.workspace = workspace.state.clone()).and(result)
    }

    pub fn save(&self) -> Result<()> {
        self.with_workspace(|workspace| Ok(workspace.save(&self.guest).map(drop)?))
    }

    /// Passes a command's output on until it ends, and then tells the watch.
    pub fn follow(self: &Arc<Self>, connection: UnixStream) -> Result<()> {
        let run = self.clone();
        let pass = move || drop(run.happenings.send(Happening::Exited(run.console.pass_output(&connection))));
        Ok(thread::Builder::new().spawn(pass).map(drop)?)
    }

    fn change_record(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = lock(&self.record);
        let record = record.as_mut().ok_or(Closed)?;
        change(record);
        self.sandbox.write(record)
    }

    pub fn require_open(&self) -> Result<()> {
        self.branch().map(drop)
    }

    pub fn branch(&self) -> Result<String> {
        Ok(lock(&self.record).as_ref().ok_or(Closed)?.branch.clone())
    }

    /// A later start of this sandbox has the rule too.
    pub fn change_rule(&self, change: &RuleChange) -> Result<()> {
        self.network.change(|policy| change.apply(&mut policy.allow, &mut policy.deny))?;
        self.change_record(|record| change.apply(&mut record.flags.allow, &mut record.flags.deny))
    }

    pub fn account(&self) -> Account {
        let account = lock(&self.progress).account.clone();
        Account { places: self.network.places(), last_message: self.console.last_words(), ..account }
    }

    /// An account that cannot be written costs the report, and not the run.
    pub fn write_account(&self, account: &Account) {
        let _ = stored::write(&self.sandbox.path(account::FILE), account);
    }
}
