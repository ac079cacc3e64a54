//! Listing, stopping and removing sandboxes, and reading their output.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::thread;

use anyhow::Result;
use serde_json::json;
use vmrun_sandbox::screen::Filter;
use vmrun_sandbox::state::Name;
use vmrun_sandbox::{Advice, Folders, Handle, Status};

use crate::progress::during;
use crate::terminal::Output;
use crate::{OWN_FAILURE, advise, output, say, start, summary};

const REMOVING: &str = "Removing the sandbox";
const PRUNE_AGE_SECONDS: u64 = 7 * 86_400;

pub fn list(as_json: bool) -> Result<u8> {
    let all = Handle::all(&Folders::of_user()?)?;
    // All are asked at once, so that those that are stuck cost one wait between them.
    let statuses: Vec<_> = thread::scope(|scope| {
        let asking: Vec<_> = all.iter().map(|sandbox| scope.spawn(|| sandbox.status())).collect();
        asking.into_iter().map(|thread| thread.join().expect("the thread does not panic")).collect()
    });
    let (mut entries, mut rows) = (Vec::new(), Vec::new());
    for (sandbox, status) in all.iter().zip(statuses) {
        let Ok(record) = sandbox.record().inspect_err(|error| say::error(&Advice::of(error))) else { continue };
        let unreturned = status == Status::Stopped && sandbox.holds_work().unwrap_or(record.unreturned);
        let (state, detail, spending) = match status {
            Status::Running { dollars, is_limited: true, .. } => ("running", ", at its usage limit", dollars),
            Status::Running { dollars, is_attached, .. } => {
                ("running", if is_attached { "" } else { ", detached" }, dollars)
            }
            Status::Stopped => ("stopped", if unreturned { ", holds work" } else { "" }, 0.0),
            Status::Starting => ("starting", "", 0.0),
            Status::Stuck => ("stuck", "", 0.0),
        };
        let (project, branch) = (record.workspace.project.root().to_string_lossy(), record.workspace.branch());
        let (dollars, disk) = (record.dollars + spending, sandbox.disk_bytes());
        entries.push(json!({
            "name": sandbox.name, "state": state, "created": record.created, "agent": record.agent, "project": project,
            "branch": branch, "dollars": dollars, "disk_bytes": disk, "unreturned": unreturned,
            "holds_login": record.holds_login,
        }));
        rows.push([
            sandbox.name.to_string(),
            format!("{state}{detail}"),
            output::age(record.created),
            record.agent.clone().unwrap_or("-".into()) + if record.holds_login { ", token inside" } else { "" },
            branch.unwrap_or("-").into(),
            if record.agent.is_some() { output::dollars(dollars) } else { "-".into() },
            output::bytes(disk),
            project.into(),
        ]);
    }
    match as_json {
        true => output::json(&entries),
        false => {
            output::print(&output::table(["NAME", "STATE", "AGE", "AGENT", "BRANCH", "SPEND", "DISK", "PROJECT"], rows))
        }
    }
}

pub fn logs(sandbox: &Handle, follow: bool) -> Result<u8> {
    let mut stdout = Output::new(io::stdout().as_fd(), Filter::for_replay())?;
    // Ctrl+C would leave the terminal in whatever modes the log has set.
    if io::stdout().is_terminal() && follow {
        stdout.reset_after_each_write();
    }
    output::written(sandbox.read_output(&mut stdout, follow))
}

/// Tries them all, and fails if any did.
fn for_each(names: Vec<Option<Name>>, action: impl Fn(&Handle) -> Result<()>) -> u8 {
    let results = names.into_iter().map(|name| action(&Handle::find(name)?));
    let failures = results.filter_map(Result::err).inspect(|error| say::error(&Advice::of(error)));
    if failures.count() == 0 { 0 } else { OWN_FAILURE }
}

pub fn stop(names: Vec<Name>, force: bool) -> Result<u8> {
    let names = if names.is_empty() { vec![None] } else { names.into_iter().map(Some).collect() };
    Ok(for_each(names, |sandbox| stop_one(sandbox, force)))
}

pub fn stop_one(sandbox: &Handle, force: bool) -> Result<()> {
    let (name, asked_at) = (&sandbox.name, vmrun_sandbox::since_epoch().as_secs());
    let was_running = during("Stopping the sandbox", || sandbox.stop(force))?;
    say::note(&format!("{name} {}", if was_running { "is stopped" } else { "was not running" }));
    match sandbox.account()?.filter(|account| account.ending.is_some_and(|(_, time)| time >= asked_at)) {
        _ if sandbox.record().is_ok_and(|record| record.workspace.review.is_some()) => {}
        Some(account) if was_running => summary::show_work(name, &account, true),
        _ if was_running && sandbox.record().is_ok_and(|record| record.unreturned) => {
            say::hint(&format!("not all of its work has come back; `vmrun exec {name} -- true` brings it"));
        }
        _ => {}
    }
    Ok(())
}

pub fn remove(names: Vec<Name>, force: bool) -> Result<u8> {
    Ok(for_each(names.into_iter().map(Some).collect(), |sandbox| {
        let name = &sandbox.name;
        if force {
            during("Stopping the sandbox", || sandbox.stop(true))?;
        } else if sandbox.is_running() {
            return Err(advise(format!("the sandbox {name} is running"), format!("`vmrun stop {name}` ends it first")));
        } else if let Err(error) = start::bring_back(sandbox) {
            say::error(&Advice::of(&error));
        }
        during(REMOVING, || sandbox.remove(force))
    }))
}

pub fn prune(dry_run: bool) -> Result<u8> {
    let now = vmrun_sandbox::since_epoch().as_secs();
    let (mut count, mut bytes) = (0, 0);
    for sandbox in Handle::all(&Folders::of_user()?)? {
        let is_old =
            sandbox.record().is_ok_and(|record| !record.is_named && record.last_started + PRUNE_AGE_SECONDS < now);
        if is_old && !sandbox.is_running() && sandbox.holds_work().is_ok_and(|holds| !holds) {
            let size = sandbox.disk_bytes();
            if dry_run
                || during(REMOVING, || sandbox.remove(false))
                    .inspect_err(|error| say::error(&Advice::of(error)))
                    .is_ok()
            {
                output::print(&format!("{}\n", sandbox.name))?;
                (count, bytes) = (count + 1, bytes + size);
            }
        }
    }
    let (verb, plural) = (if dry_run { "would remove" } else { "removed" }, if count == 1 { "" } else { "es" });
    say::note(&format!("{verb} {count} sandbox{plural}, {}", output::bytes(bytes)));
    Ok(0)
}
