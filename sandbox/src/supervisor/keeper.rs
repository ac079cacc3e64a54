//! Looks after the project while the command runs: it saves every so often, and carries out orders.

use std::io::PipeReader;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use vmrun_workspace::{Merged, Workspace};

use super::control::{self, Order};
use crate::machine::Machine;
use crate::state::{Record, Sandbox};

pub struct Keeper<'a> {
    pub sandbox: &'a Sandbox,
    pub record: &'a mut Record,
    pub workspace: &'a mut Workspace,
    pub machine: &'a Machine,
}

impl Keeper<'_> {
    /// Runs until the other end of `stop` closes.
    pub fn run(&mut self, orders: &UnixListener, interval: Duration, stop: &PipeReader) {
        let mut next_save = Instant::now() + interval;
        loop {
            let mut watched = [PollFd::new(stop, PollFlags::IN), PollFd::new(orders, PollFlags::IN)];
            let _ = poll(&mut watched, next_save.saturating_duration_since(Instant::now()).try_into().ok().as_ref());
            if !watched[0].revents().is_empty() {
                return;
            } else if !watched[1].revents().is_empty() {
                let _ = orders
                    .accept()
                    .and_then(|(connection, _)| control::answer(&connection, |order| self.perform(order)));
            } else if Instant::now() >= next_save {
                // A save can fail because the agent is in the middle of something. The one at the end is reported.
                let _ = self.perform(Order::Save);
                next_save = Instant::now() + interval;
            }
        }
    }

    pub fn perform(&mut self, order: Order) -> Result<Merged> {
        let Self { workspace, machine, .. } = self;
        let result = match order {
            Order::Save => workspace.save(&***machine).map(|_| Merged::default()),
            Order::Apply { named, backup } => {
                workspace.save(&***machine).and_then(|_| workspace.apply(&named, &backup))
            }
            Order::Sync => workspace.sync(&***machine),
        };
        self.record.workspace = self.workspace.state.clone();
        self.sandbox.write(self.record)?;
        Ok(result?)
    }
}
