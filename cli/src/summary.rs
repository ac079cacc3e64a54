//! The last lines of a run: what was refused, what changed, and how to take it or go on.

use std::ffi::OsStr;

use vmrun_protocol::process::Exit;
use vmrun_sandbox::supervisor::{Summary, Work};
use vmrun_sandbox::{Task, Trouble};
use vmrun_workspace::{Changes, Returned};

use crate::{OWN_FAILURE, say};

const MAX_TROUBLES: usize = 10;

/// Gives the exit code.
pub fn show(summary: &Summary, task: &Task, program: &OsStr) -> u8 {
    let name = &summary.name;
    match &summary.exit {
        Ok(Exit::NotFound) => say::note(&format!("{}: command not found in the sandbox", program.display())),
        Ok(Exit::CannotRun(reason)) => say::note(&format!("cannot run {}: {reason:.200}", program.display())),
        Ok(_) => {}
        Err(advice) => say::error(advice),
    }
    show_troubles(&summary.troubles);
    match &summary.work {
        Work::None => {}
        Work::Deleted => {
            say::note("the project was deleted inside the sandbox, so nothing came back; yours is untouched")
        }
        Work::Returned(returned) => show_returned(returned, summary),
        Work::Stuck(reason) => {
            say::labelled(say::ERROR, "error:", &format!("the work did not come back: {reason}"));
            say::hint(&format!(
                "it is on the sandbox's disk; open it with `vmrun shell --name {name}`, and leaving that tries again"
            ));
        }
    }
    if summary.kept && !matches!(summary.work, Work::None | Work::Stuck(_)) {
        let verb = if let Task::Agent { name, .. } = task { name } else { "shell" };
        say::note(&format!(
            "the sandbox is kept: `vmrun {verb} --name {name}` resumes it, and `vmrun rm {name}` removes it"
        ));
    }
    match (&summary.exit, &summary.work) {
        (Err(_), _) | (Ok(Exit::Code(0)), Work::Stuck(_)) => OWN_FAILURE,
        (Ok(exit), _) => exit.status(),
    }
}

fn show_troubles(troubles: &[Trouble]) {
    for Trouble { host, port, refused, reason, flag, count } in troubles.iter().take(MAX_TROUBLES) {
        let place = if matches!(port, 80 | 443) { host.to_string() } else { format!("{host}:{port}") };
        let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
        let advice = flag.as_ref().map(|flag| format!("; to allow it, add {flag}")).unwrap_or_default();
        say::note(&format!(
            "{} {place}{times}: {reason}{advice}",
            if *refused { "refused" } else { "could not reach" }
        ));
    }
    if troubles.len() > MAX_TROUBLES {
        say::note(&format!("and {} more hosts", troubles.len() - MAX_TROUBLES));
    }
}

fn show_returned(returned: &Returned, summary: &Summary) {
    let repository = say::quoted(&summary.repository.to_string_lossy());
    if let Some(Changes { branch, commit, commit_count, newest, diffstat }) = &returned.changes {
        let commits = format!("{commit_count} commit{}", if *commit_count == 1 { "" } else { "s" });
        match branch {
            Some(branch) => say::note(&format!(
                "{commits} on the branch {branch}: {}",
                if diffstat.is_empty() { "no file changed" } else { diffstat }
            )),
            None => say::note(&format!("{diffstat}; this folder is no repository, so the work stays in the sandbox's")),
        }
        newest.iter().for_each(|line| say::detail(line));
        say::hint(&match branch {
            Some(branch) => format!("see it with `git log -p ..{branch}`, and take it with `git merge {branch}`"),
            None => format!(
                "after `git init`, get it with `git fetch {repository} refs/saved/{commit}:refs/heads/vmrun/{}`",
                summary.name
            ),
        });
    }
    for commit in returned.set_aside.iter().take(MAX_TROUBLES) {
        say::note(&format!(
            "another branch or stash was saved; get it with `git fetch {repository} refs/saved/{commit}:refs/heads/saved-{commit:.7}`"
        ));
    }
    for path in returned.nested.iter().take(MAX_TROUBLES) {
        say::note(&format!(
            "{path} is a repository of its own, so its files are only in the sandbox; remove its .git there to get them"
        ));
    }
}
