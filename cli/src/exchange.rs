//! `vmrun diff`, `apply` and `sync`.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::Result;
use vmrun_sandbox::Exchange;
use vmrun_sandbox::state::Name;
use vmrun_workspace::Merged;

use crate::say;

const MAX_LISTED: usize = 20;
/// The exit code for a conflict, as git has it.
const CONFLICT: u8 = 1;

pub fn diff(name: Option<Name>, stat: bool, as_json: bool) -> Result<u8> {
    let workspace = Exchange::with(name)?.latest()?;
    if as_json {
        return crate::manage::print(&format!("{:#}\n", serde_json::json!(workspace.changed_files()?)));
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
            let line = String::from_utf8_lossy(&line?).split('\t').map(say::inert).collect::<Vec<_>>().join("\t");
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

pub fn apply(name: Option<Name>, named: &[PathBuf]) -> Result<u8> {
    let exchange = Exchange::with(name)?;
    let (merged, backup) = exchange.apply(named)?;
    let name = &exchange.name;
    let status = show(
        &merged,
        "applied",
        &format!("undo your edits to them, or merge the sandbox's branch; `vmrun diff {name}` shows its side"),
    );
    if merged.backed_up {
        say::note(&format!("what it replaced is in {}", backup.display()));
    }
    for (path, reason) in merged.skipped.iter().take(MAX_LISTED) {
        say::note(&format!("left {path} alone: {reason}"));
    }
    if !merged.skipped.is_empty() {
        say::hint(&format!("after reading it, take such a file with `vmrun apply {name} -- PATH`"));
    }
    Ok(status)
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
    paths.iter().take(MAX_LISTED).for_each(|path| say::detail(path));
    if has_conflicts {
        say::hint(advice);
    }
    if has_conflicts { CONFLICT } else { 0 }
}
