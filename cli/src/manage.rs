//! Commands that start no sandbox.

use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use anyhow::Result;
use serde_json::{Value, json};
use vmrun_sandbox::doctor::{self, Verdict};
use vmrun_sandbox::state::{Listed, Name, Sandbox};
use vmrun_sandbox::{Advice, Folders};

use crate::{OWN_FAILURE, say};

pub fn list(as_json: bool) -> Result<u8> {
    let mut entries = Vec::new();
    let mut rows = vec![["NAME", "STATE", "AGE", "AGENT", "PROJECT"].map(String::from)];
    for Listed { name, running, record } in Sandbox::list(&Folders::of_user()?)? {
        let record = match record {
            Ok(record) => record,
            Err(error) => {
                say::error(&Advice::of(&error));
                continue;
            }
        };
        let state = if running { "running" } else { "stopped" };
        let unreturned = record.unreturned && !running;
        let project = record.workspace.project.root().to_string_lossy();
        entries.push(json!({
            "name": name, "state": state, "created": record.created, "agent": record.agent,
            "project": project, "unreturned": unreturned,
        }));
        let state = if unreturned { "stopped, holds work" } else { state };
        rows.push([
            name.to_string(),
            state.into(),
            age(record.created),
            record.agent.unwrap_or("-".into()),
            say::inert(&project),
        ]);
    }
    print(&if as_json { format!("{:#}\n", Value::from(entries)) } else { table(&rows) })
}

pub fn remove(names: Vec<Name>, force: bool) -> Result<u8> {
    let folders = Folders::of_user()?;
    let remove_one = |name: Name| -> Result<()> {
        let sandbox = Sandbox::open(&folders, name.clone())?;
        if !force && sandbox.record()?.is_some_and(|record| record.unreturned) {
            let hint =
                format!("`vmrun run --name {name} -- true` says what, and `vmrun rm --force {name}` discards it");
            return Err(
                Advice { message: format!("the sandbox {name} holds work that has not come back"), hint }.into()
            );
        }
        sandbox.remove()
    };
    let failures =
        names.into_iter().filter_map(|name| remove_one(name).err()).inspect(|error| say::error(&Advice::of(error)));
    Ok(if failures.count() == 0 { 0 } else { OWN_FAILURE })
}

pub fn doctor(as_json: bool) -> Result<u8> {
    let checks = doctor::run()?;
    let lines = checks.iter().map(|check| {
        let (style, word) = match check.verdict {
            Verdict::Ok => (say::GOOD, "ok"),
            Verdict::Warning => (say::WARNING, "warning"),
            Verdict::Failed => (say::ERROR, "failed"),
        };
        let hint =
            if check.hint.is_empty() { String::new() } else { format!("{:21}{}\n", "", say::inert(&check.hint)) };
        format!("{style}{word:8}{style:#}{:13}{}\n{hint}", check.name, say::inert(&check.detail))
    });
    print(&if as_json { serde_json::to_string_pretty(&checks)? + "\n" } else { lines.collect() })?;
    Ok(checks.iter().any(|check| check.verdict == Verdict::Failed).into())
}

fn age(created: u64) -> String {
    match UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(created) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86_400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

fn table<const N: usize>(rows: &[[String; N]]) -> String {
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

/// A reader that closes the pipe has had all that it wants.
pub fn print(text: &str) -> Result<u8> {
    let mut stdout = anstream::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}
