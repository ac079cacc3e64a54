//! The last lines of a run: what was refused, what changed, and how to take it or go on.

use std::ffi::OsStr;

use vmrun_protocol::process::Exit;
use vmrun_sandbox::supervisor::Summary;
use vmrun_sandbox::{Task, Trouble};
use vmrun_workspace::{Changes, Returned};

use crate::{OWN_FAILURE, say};

const MAX_LISTED: usize = 10;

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
    if let Some(status) = &summary.gateway_died {
        say::labelled(
            say::WARNING,
            "warning:",
            &format!("the gateway ended early ({status}), which left the sandbox without a network"),
        );
    }
    if summary.synced.is_none() {
        show_returned(&summary.returned, None, summary);
    }
    for path in summary.shadowed.iter().take(MAX_LISTED) {
        say::note(&format!("a file with a secret name was not written to your folder; it is at {path}"));
    }
    if let Some(reason) = &summary.stuck {
        say::labelled(say::ERROR, "error:", &format!("not all work came back: {reason}"));
        say::hint(&format!(
            "the sandbox is kept; open it with `vmrun shell --name {name}`, and leaving that tries again"
        ));
    } else if summary.kept && summary.exit.is_ok() && summary.synced.is_none() {
        let resume = match task {
            Task::Agent { name: agent, .. } => format!("vmrun {agent} --name {name} -- --continue"),
            _ => format!("vmrun shell --name {name}"),
        };
        say::note(&format!("the sandbox is kept: `{resume}` resumes it, and `vmrun rm {name}` removes it"));
    }
    match (&summary.exit, &summary.synced) {
        (Err(_), _) => OWN_FAILURE,
        (_, Some(Ok(merged))) => crate::exchange::show_sync(merged),
        (_, Some(Err(advice))) => {
            say::error(advice);
            OWN_FAILURE
        }
        (Ok(Exit::Code(0)), _) if summary.stuck.is_some() => OWN_FAILURE,
        (Ok(exit), _) => exit.status(),
    }
}

fn show_troubles(troubles: &[Trouble]) {
    for Trouble { host, port, refused, reason, flag, count } in troubles.iter().take(MAX_LISTED) {
        let place = if matches!(port, 80 | 443) { host.to_string() } else { format!("{host}:{port}") };
        let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
        let advice = flag.as_ref().map(|flag| format!("; to allow it, add {flag}")).unwrap_or_default();
        say::note(&format!(
            "{} {place}{times}: {reason}{advice}",
            if *refused { "refused" } else { "could not reach" }
        ));
    }
    if troubles.len() > MAX_LISTED {
        say::note(&format!("and {} more hosts", troubles.len() - MAX_LISTED));
    }
}

/// `inner` is the path of a repository inside the project, if this is about one.
fn show_returned(returned: &Returned, inner: Option<&str>, summary: &Summary) {
    let name = &summary.name;
    let git = inner.map_or("git".into(), |path| format!("git -C {}", say::quoted(path)));
    if let Some(Changes { branch, commit_count, newest, diffstat, flags, .. }) = &returned.changes {
        let diffstat = if diffstat.is_empty() { "no file changed" } else { diffstat };
        let place = inner.map(|path| format!(" in {path}")).unwrap_or_default();
        match branch {
            Some(branch) => {
                say::note(&format!(
                    "{} on the branch {branch}{place}: {diffstat}",
                    say::count(*commit_count, "commit")
                ));
                newest.iter().for_each(|line| say::detail(line));
            }
            None => say::note(diffstat),
        }
        for (path, reason) in flags.iter().take(MAX_LISTED) {
            say::labelled(say::WARNING, "look at:", &format!("{}: {reason}", say::inert(path)));
        }
        if flags.len() > MAX_LISTED {
            say::labelled(say::WARNING, "look at:", &format!("{} more such paths", flags.len() - MAX_LISTED));
        }
        say::hint(&match branch.as_deref().map(say::quoted) {
            Some(branch) if returned.shared => {
                format!("its files are in place; `git reset {branch}` makes its commits yours")
            }
            Some(branch) if summary.kept && inner.is_none() => {
                format!(
                    "see it with `vmrun diff {name}`; take the files with `vmrun apply {name}`, or the commits with `git merge {branch}`"
                )
            }
            Some(branch) => format!("see it with `{git} log -p ..{branch}`, and take it with `{git} merge {branch}`"),
            None => format!("see it with `vmrun diff {name}`, and take it with `vmrun apply {name}`"),
        });
    }
    let repository = say::quoted(&returned.repository);
    let others = returned.set_aside.iter().map(|commit| ("another branch or stash", commit));
    let abandoned =
        returned.abandoned.iter().take(3).map(|commit| ("a commit that was later reset or rewritten", commit));
    for (what, commit) in others.take(MAX_LISTED).chain(abandoned) {
        say::note(&format!(
            "{what} was saved; get it with `{git} fetch {repository} refs/saved/{commit}:refs/heads/saved-{commit:.7}`"
        ));
    }
    for path in returned.nested.iter().take(MAX_LISTED) {
        say::note(&format!(
            "{path} is a repository or work tree of its own, so its files are only in the sandbox; move them into the project there"
        ));
    }
    returned.inner.iter().for_each(|(path, returned)| show_returned(returned, Some(path), summary));
}
