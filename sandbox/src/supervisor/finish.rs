//! The end of a run: the work comes back, the machine and the gateway stop, and the sandbox is kept or removed.

use anyhow::Result;
use vmrun_protocol::Request;
use vmrun_protocol::process::{Command, Exit, Runner, Streams};
use vmrun_workspace::{Returned, Workspace};

use super::Summary;
use super::run::{Closed, Run};
use crate::account::{Account, Ending};
use crate::machine::Machine;
use crate::shares::Shared;
use crate::tail::Tail;
use crate::{Advice, Results, checkpoint, lock, since_epoch, timing};

/// Of each list whose length the guest chooses.
const MAX_LISTED: usize = 200;
const MAX_PATH_BYTES: usize = 1024;

pub fn finish(run: &Run, machine: Machine, wanted: &[Results], ending: Ending, exit: Result<Exit>) -> Result<Summary> {
    timing::mark("run the command");
    run.network.stop();
    run.ports.close();
    let mut workspace = lock(&run.workspace).take().ok_or(Closed)?;
    let mut record = lock(&run.record).take().ok_or(Closed)?;
    let mut stuck = match exit {
        Ok(_) => last_save(&machine, &mut workspace, ending).err().map(|error| format!("{error:#}")),
        Err(_) => Some("the machine stopped before its latest work was saved".into()),
    };
    let copy = |results| {
        crate::copy::bring_results(&run.guest, &workspace.state, &run.folders, results)
            .map_err(|error| Advice::of(&error))
    };
    let (results, is_review) = (wanted.iter().map(copy).collect(), workspace.state.review.is_some());
    let printed = run.console.last_words();
    let last_message = if printed.is_empty() && stuck.is_none() { recorded_message(run) } else { printed };
    let is_wanted = run.manner.keep || run.console.was_detached() || checkpoint::any_in(run.sandbox.folder());
    // Signing can take its time, and the machine may be under a deadline. So it stops first if it is sure to be kept.
    let mut machine = exit.is_ok().then_some(machine);
    let flushed = machine.take_if(|_| is_wanted).map(Machine::power_off);

    // Whatever became of the last save, the one before it still comes back.
    let mut returned = workspace.give_back(&record.branch).unwrap_or_else(|error| {
        stuck = Some(error.to_string());
        Returned::default()
    });
    timing::mark("bring the work back");
    let shadowed: Vec<_> = record.shares.iter().flat_map(Shared::guests_secret_files).collect();
    record.workspace = workspace.state;
    record.all_saved = stuck.is_none();
    // Nobody is waiting for what a pull request does to its own files.
    record.unreturned = !is_review && (stuck.is_some() || !returned.is_complete() || !shadowed.is_empty());
    let kept = is_wanted || record.unreturned || !is_review && has_abandoned(&returned);
    shorten(&mut returned);
    let mut account = Account { returned, stuck, shadowed, last_message, ..run.account() };
    let gateways_words =
        Some(lock(&run.network.log_tail).text()).filter(|text| ending == Ending::GatewayDied && !text.is_empty());
    account.incidents.extend(gateways_words.map(|text| (since_epoch().as_secs(), format!("the gateway said: {text}"))));
    record.dollars += account.spend.total.dollars;

    let stopped = if kept {
        // A guest that could not be saved has been reported already.
        let flushed = flushed.or_else(|| machine.map(Machine::power_off)).filter(|_| account.stuck.is_none());
        run.sandbox.write(&record).and(flushed.unwrap_or(Ok(())))
    } else {
        machine.into_iter().for_each(Machine::abandon);
        run.sandbox.remove()
    };
    let summary = Summary::new(&run.sandbox.name, exit.and_then(|exit| stopped.map(|()| exit)));
    let account = Account {
        ending: Some((ending, since_epoch().as_secs())),
        status: summary.exit.as_ref().ok().map(Exit::status),
        error: summary.exit.as_ref().err().map(|advice| advice.message.clone()),
        ..account
    };
    if kept && run.manner.is_main {
        run.write_account(&account);
    }
    timing::mark("stop the sandbox");
    Ok(Summary { account, kept, is_review, results, timing: timing::take(), ..summary })
}

fn last_save(machine: &Machine, workspace: &mut Workspace, ending: Ending) -> Result<()> {
    machine.ask(&Request::EndProcesses)?;
    if ending != Ending::Finished {
        // The machine is killed if the save takes too long, and by then its disk must have everything.
        let _ = checkpoint::freeze(machine);
    }
    anyhow::ensure!(
        workspace.save(&**machine)?,
        "the project was deleted or moved inside the sandbox; yours is untouched"
    );
    Ok(())
}

/// An agent that has a screen, or was cut short, has printed no answer. Its own records have the last thing it said.
fn recorded_message(run: &Run) -> String {
    let mut message = Tail::default();
    if let Some(script) = &run.last_message {
        let arguments = ["timeout", "20", "bash", "-c", script].map(Into::into).into();
        let command = Command { arguments, streams: Streams::default(), ..run.command.clone() };
        let _ = run.guest.run(command, &mut std::io::empty(), &mut message);
    }
    message.text()
}

fn has_abandoned(returned: &Returned) -> bool {
    !returned.abandoned.is_empty() || returned.inner.iter().any(|(_, inner)| has_abandoned(inner))
}

/// The summary must fit in one message.
fn shorten(returned: &mut Returned) {
    returned.nested.truncate(MAX_LISTED);
    returned.set_aside.truncate(MAX_LISTED);
    returned.abandoned.truncate(MAX_LISTED);
    returned.changes.iter_mut().for_each(|changes| changes.flags.truncate(MAX_LISTED));
    let changed = returned
        .changes
        .iter_mut()
        .flat_map(|changes| changes.flags.iter_mut().map(|(path, _)| path).chain(&mut changes.files));
    changed.chain(&mut returned.nested).for_each(|path| path.truncate(path.floor_char_boundary(MAX_PATH_BYTES)));
    returned.inner.iter_mut().for_each(|(_, inner)| shorten(inner));
}

#[cfg(test)]
mod tests {
    use vmrun_workspace::{Changes, Oid};

    use super::*;

    #[test]
    fn the_longest_lists_of_the_longest_paths_fit_in_a_message() {
        let (path, commit) = ("€".repeat(20_000), Oid::try_from("a".repeat(40)).unwrap());
        let (flags, files) = (vec![(path.clone(), "why".into()); 300], vec![path.clone(); 10]);
        let changes = Changes {
            branch: None,
            commit,
            commit_count: 1,
            newest: Vec::new(),
            diffstat: String::new(),
            files,
            flags,
        };
        let mut returned = Returned { changes: Some(changes), nested: vec![path; 300], ..Returned::default() };
        assert!(vmrun_protocol::frame::encode(&returned).is_err());
        shorten(&mut returned);
        assert!(vmrun_protocol::frame::encode(&returned).unwrap().len() < 1 << 20);
        assert_eq!(returned.changes.unwrap().flags.len(), MAX_LISTED);
    }
}
