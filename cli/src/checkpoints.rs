//! `vmrun checkpoint`, `rewind` and `fork`.

use anyhow::Result;
use serde_json::json;
use vmrun_sandbox::state::Name;
use vmrun_sandbox::{Advice, Handle, Task, Wish, resume_command};

use crate::progress::during;
use crate::{manage, output, say, start, terminal};

const COPYING: &str = "Copying the disk";

pub fn take(sandbox: &Handle, label: Option<Name>) -> Result<u8> {
    let (number, name) = (during(COPYING, || sandbox.checkpoint(label.map(|label| label.to_string())))?, &sandbox.name);
    say::note(&format!("saved checkpoint {number}; `vmrun rewind {name} --to {number}` returns to it"));
    Ok(0)
}

pub fn list(sandbox: &Handle, as_json: bool) -> Result<u8> {
    let all = sandbox.checkpoints()?.into_iter();
    if as_json {
        let entry = |each: vmrun_sandbox::checkpoint::Checkpoint| json!({"number": each.number, "time": each.time, "label": each.label, "automatic": each.is_automatic});
        return output::json(&all.map(entry).collect::<Vec<_>>());
    }
    let rows = all.map(|each| {
        let label = each.label.unwrap_or(if each.is_automatic { "(before a rewind)" } else { "" }.into());
        [each.number.to_string(), output::clock(each.time, "%F %R"), label]
    });
    output::print(&output::table(["NUMBER", "TIME", "LABEL"], rows))
}

pub fn rewind(sandbox: &Handle, to: Option<&str>, resume: bool) -> Result<u8> {
    let (checkpoint, name) = (sandbox.find_checkpoint(to)?, &sandbox.name);
    if sandbox.is_running() {
        manage::stop_one(sandbox, false)?;
    } else if let Err(error) = start::bring_back(sandbox) {
        // A sandbox that no longer starts is a good reason to rewind.
        say::error(&Advice::of(&error));
    }
    let (number, present) = (checkpoint.number, during(COPYING, || sandbox.rewind(checkpoint))?);
    say::note(&format!("{name} is back at checkpoint {number}; what it left is checkpoint {present}"));
    let (streams, agent) = (terminal::streams(), sandbox.record()?.agent);
    if !resume || !streams.interactive() {
        say::hint(&format!("`{}` resumes it", resume_command(name, agent.as_deref())));
        return Ok(0);
    }
    let task = agent.map_or(Task::Shell, |name| Task::Agent { name, prompt: None, arguments: Vec::new() });
    start::run(&Wish::resume(name, task, streams))
}

pub fn fork(sandbox: &Handle, from: Option<&str>, name: Option<Name>) -> Result<u8> {
    let from = from.map(|from| sandbox.find_checkpoint(Some(from))).transpose()?;
    let copy = during(COPYING, || sandbox.fork(from, name))?;
    say::hint(&format!("`{}` starts the copy", resume_command(&copy.name, copy.record()?.agent.as_deref())));
    output::print(&format!("{}\n", copy.name))
}
