//! `vmrun diff`, `apply`, `sync` and `push`.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use vmrun_sandbox::{Handle, Task, Wish};
use vmrun_workspace::Merged;

use crate::progress::during;
use crate::{advise, output, say, start, terminal};

const MAX_LISTED: usize = 20;
/// The exit code for a conflict, as git has it.
const CONFLICT: u8 = 1;

pub fn diff(sandbox: &Handle, stat: bool, as_json: bool) -> Result<u8> {
    sandbox.require_clone()?;
    let workspace = during("Saving the latest work", || sandbox.latest())?;
    if as_json {
        return output::json(&workspace.changed_files()?);
    }
    let is_terminal = io::stdout().is_terminal();
    let options: &[&str] = if stat {
        &["--stat", "-M"]
    } else if is_terminal {
        &["--patch", "-M"]
    } else {
        &["--patch", "--binary"]
    };
    let shown = workspace.diff(options, |output| {
        if !is_terminal {
            return io::copy(output, &mut io::stdout()).map(drop);
        }
        let mut stdout = anstream::stdout();
        BufReader::new(output).split(b'\n').try_for_each(|line| {
            let line = say::inert_line(&String::from_utf8_lossy(&line?));
            let colour =
                [('+', anstyle::AnsiColor::Green), ('-', anstyle::AnsiColor::Red), ('@', anstyle::AnsiColor::Cyan)];
            let style = colour
                .iter()
                .find(|(mark, _)| line.starts_with(*mark))
                .map(|(_, colour)| colour.on_default())
                .unwrap_or_default();
            writeln!(stdout, "{style}{line}{style:#}")
        })
    });
    match shown {
        Err(vmrun_workspace::Error::Io(error)) if error.kind() == io::ErrorKind::BrokenPipe => Ok(0),
        other => Ok(other.map(|()| 0)?),
    }
}

pub fn apply(sandbox: &Handle, named: &[PathBuf]) -> Result<u8> {
    let ((merged, backup), name) = (during("Applying the changes", || sandbox.apply(named))?, &sandbox.name);
    let status = show(
        &merged,
        "applied",
        &format!("undo your edits to them, or merge the sandbox's branch; `vmrun diff {name}` shows its side"),
    );
    if merged.backed_up {
        say::note(&format!("what it replaced is in {}", backup.display()));
    }
    list(&merged.skipped, |(path, reason)| say::note(&format!("left {path} alone: {reason}")));
    if !merged.skipped.is_empty() {
        say::hint(&format!("after reading it, take such a file with `vmrun apply {name} -- PATH`"));
    }
    Ok(status)
}

pub fn sync(sandbox: &Handle) -> Result<u8> {
    match during("Merging your work in", || sandbox.sync())? {
        Some(merged) => Ok(show_sync(&merged)),
        None => start::run(&Wish::resume(&sandbox.name, Task::Sync, Default::default())),
    }
}

pub fn push(sandbox: &Handle, remote: Option<String>, with_untracked: bool) -> Result<u8> {
    start::bring_back(sandbox)?;
    let (workspace, name) = (during("Bringing the work back", || sandbox.returned())?, &sandbox.name);
    let no_branch = || {
        advise(
            format!("the sandbox {name} has no branch in your repository"),
            format!("`vmrun report {name}` says what it did"),
        )
    };
    let (branch, commit) = workspace.returned_branch()?.ok_or_else(no_branch)?;
    let found = workspace
        .remotes()?
        .list
        .into_iter()
        .find(|known| remote.as_ref().map_or(known.takes_pushes, |wanted| known.name == *wanted));
    let by_hand = format!("push it yourself, with `git push REMOTE {}`", say::quoted(&branch));
    let remote = found.ok_or_else(|| advise("the project has no such remote on HTTPS or SSH", by_hand))?;
    let untracked = workspace.users_untracked_in(&commit)?;
    if !untracked.is_empty() && !with_untracked {
        say::labelled(say::WARNING, "warning:", &format!("{branch} holds files that you had left untracked:"));
        list(&untracked, |path| say::detail(path));
        if terminal::confirm(&format!("Push them to {}?", say::inert(&remote.name))) != Some(true) {
            return Err(advise("nothing was pushed", "--with-untracked pushes them too"));
        }
    }
    // SSH may ask for a passphrase, which a spinner would wipe out.
    say::note(&format!("pushing {branch}"));
    workspace.push(&remote, &commit, &branch)?;
    say::note(&format!("pushed {branch} to {}", remote.name));
    Ok(0)
}

pub fn show_sync(merged: &Merged) -> u8 {
    show(merged, "synced", "make those files the same on both sides, or undo one side's edits, and sync again")
}

fn show(merged: &Merged, verb: &str, advice: &str) -> u8 {
    let has_conflicts = !merged.conflicts.is_empty();
    let paths = if has_conflicts { &merged.conflicts } else { &merged.changed };
    if has_conflicts {
        say::labelled(
            say::ERROR,
            "error:",
            &format!(
                "nothing was {verb}, because you and the sandbox both changed {}",
                say::count(paths.len(), "file")
            ),
        );
    } else {
        say::note(&format!("{verb} {}", say::count(paths.len(), "file")));
    }
    list(paths, |path| say::detail(path));
    if has_conflicts {
        say::hint(advice);
    }
    if has_conflicts { CONFLICT } else { 0 }
}

fn list<T>(items: &[T], show: impl Fn(&T)) {
    items.iter().take(MAX_LISTED).for_each(show);
    if items.len() > MAX_LISTED {
        say::detail(&format!("and {} more", items.len() - MAX_LISTED));
    }
}
