//! The last lines of a run: what was refused, what changed, and how to take it or go on.

use std::ffi::OsStr;

use vmrun_protocol::process::Exit;
use vmrun_sandbox::account::{Account, Ending};
use vmrun_sandbox::state::Name;
use vmrun_sandbox::supervisor::Summary;
use vmrun_sandbox::{Place, Trouble};
use vmrun_workspace::{Changes, Returned};

use crate::{OWN_FAILURE, net, output, report, say};

const MAX_LISTED: usize = 10;
/// The exit code for a run that a limit ended, as `timeout` has it.
const LIMIT_REACHED: u8 = 124;

/// Gives the exit code.
pub fn show(summary: &Summary, program: &OsStr) -> u8 {
    let Summary { name, account, kept, .. } = summary;
    match &summary.exit {
        Ok(Exit::NotFound) => say::note(&format!("{}: command not found in the sandbox", program.display())),
        Ok(Exit::CannotRun(reason)) => say::note(&format!("cannot run {}: {reason:.200}", program.display())),
        Ok(_) => {}
        Err(advice) => say::error(advice),
    }
    let ending = account.ending.map_or(Ending::Finished, |(ending, _)| ending);
    if !matches!(ending, Ending::Finished | Ending::Failed) {
        say::note(&format!("{name} {}", account.outcome().unwrap_or_default()));
    }
    show_troubles(&account.places, kept.then_some(name));
    if !account.spend.by_model.is_empty() {
        say::note(&format!("spent {}", report::spent(&account.spend)));
    }
    if summary.is_review {
        show_conduct(summary);
    } else if summary.synced.is_none() || account.stuck.is_some() {
        show_work(name, account, *kept);
    }
    if *kept && account.stuck.is_none() && summary.exit.is_ok() && summary.synced.is_none() {
        let resume = vmrun_sandbox::resume_command(name, summary.agent.as_deref());
        say::note(&format!("the sandbox is kept: `{resume}` resumes it, and `vmrun rm {name}` removes it"));
    }
    match (&summary.exit, &summary.synced) {
        _ if matches!(ending, Ending::Timeout | Ending::Budget) => LIMIT_REACHED,
        _ if ending == Ending::GatewayDied => OWN_FAILURE,
        (Err(_), _) => OWN_FAILURE,
        (_, Some(Ok(merged))) => crate::exchange::show_sync(merged),
        (_, Some(Err(advice))) => {
            say::error(advice);
            OWN_FAILURE
        }
        (Ok(Exit::Code(0)), _) if account.stuck.is_some() && !summary.is_review => OWN_FAILURE,
        (Ok(Exit::Code(0)), _) if summary.results.iter().any(Result::is_err) => OWN_FAILURE,
        (Ok(exit), _) => exit.status(),
    }
}

/// What a pull request's code did.
fn show_conduct(Summary { account, results, .. }: &Summary) {
    let reached: Vec<_> = account.places.iter().filter(|place| place.reached > 0).collect();
    let sent = reached.iter().fold(0, |sum: u64, place| sum.saturating_add(place.sent));
    say::note(&format!(
        "it reached {} and sent {} besides URLs and headers",
        say::count(reached.len(), "host"),
        output::bytes(sent)
    ));
    reached
        .iter()
        .take(MAX_LISTED)
        .for_each(|place| say::detail(&format!("{}: {}", place.name(), report::traffic(place))));
    match (&account.stuck, account.returned.changes.as_ref().filter(|changes| !changes.diffstat.is_empty())) {
        (Some(reason), _) => say::note(&format!("what it changed in the project is not known: {reason:.300}")),
        (_, None) => say::note("it changed no file that git looks at"),
        (_, Some(changes)) => {
            say::note(&format!("in the sandbox, {}", changes.diffstat));
            changes.files.iter().for_each(|path| say::detail(path));
        }
    }
    for result in results {
        match result {
            Ok((path, left_out)) if left_out.is_empty() => say::note(&format!("results are at {path}")),
            Ok((path, left_out)) => say::note(&format!("results are at {path}, without {}", left_out.join(", "))),
            Err(advice) => say::error(advice),
        }
    }
}

/// What came back and what did not. `stays` is whether the sandbox will still be there to take it from.
pub fn show_work(name: &Name, account: &Account, stays: bool) {
    show_returned(&account.returned, None, name, stays);
    for path in account.shadowed.iter().take(MAX_LISTED) {
        say::note(&format!("a file with a secret name was not written to your folder; it is at {path}"));
    }
    if let Some(reason) = &account.stuck {
        say::labelled(say::ERROR, "error:", &format!("not all work came back: {reason}"));
        say::hint(&format!(
            "the sandbox is kept; open it with `vmrun shell --name {name}`, and leaving that tries again"
        ));
    }
}

fn show_troubles(places: &[Place], sandbox: Option<&Name>) {
    let troubles = places.iter().flat_map(|place| {
        [("refused", &place.refused), ("could not reach", &place.failed)]
            .into_iter()
            .filter_map(move |(verb, trouble)| Some((verb, place, trouble.as_ref()?)))
    });
    for (verb, place, Trouble { reason, remedy, count, .. }) in troubles.clone().take(MAX_LISTED) {
        let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
        let advice = remedy
            .as_ref()
            .map(|remedy| format!("; to allow it, {}", net::how_to_allow(remedy, sandbox)))
            .unwrap_or_default();
        say::note(&format!("{verb} {}{times}: {reason}{advice}", place.name()));
    }
    if let more @ 1.. = troubles.skip(MAX_LISTED).count() {
        say::note(&format!("and {more} more hosts"));
    }
}

/// `inner` is the path of a repository inside the project, if this is about one.
fn show_returned(returned: &Returned, inner: Option<&str>, name: &Name, stays: bool) {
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
            Some(branch) if stays && inner.is_none() => {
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
    returned.inner.iter().for_each(|(path, returned)| show_returned(returned, Some(path), name, stays));
}
