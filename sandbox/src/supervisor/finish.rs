//! The end of a run: the work comes back, the machine and the gateway stop, and the sandbox is kept or removed.

use anyhow::Result;
use vmrun_protocol::Request;
use vmrun_protocol::process::Exit;
use vmrun_workspace::{Returned, Workspace};

use super::run::{Closed, Run};
use super::{Manner, Summary};
use crate::account::{Account, Ending};
use crate::machine::Machine;
use crate::shares::Shared;
use crate::{checkpoint, lock, since_epoch};

/// Of each list whose length the guest chooses.
const MAX_LISTED: usize = 200;

pub fn finish(run: &Run, machine: Machine, manner: Manner, ending: Ending, exit: Result<Exit>) -> Result<Summary> {
    run.network.stop();
    run.ports.close();
    let mut workspace = lock(&run.workspace).take().ok_or(Closed)?;
    let mut record = lock(&run.record).take().ok_or(Closed)?;
    let mut stuck = match exit {
        Ok(_) => last_save(&machine, &mut workspace, ending).err().map(|error| format!("{error:#}")),
        Err(_) => Some("the machine stopped before its latest work was saved".into()),
    };
    let is_wanted = manner.keep || run.console.was_detached() || checkpoint::any_in(run.sandbox.folder());
    // Signing can take its time, and the machine may be under a deadline. So it stops first if it is sure to be kept.
    let mut machine = exit.is_ok().then_some(machine);
    let flushed = machine.take_if(|_| is_wanted).map(Machine::power_off);

    // Whatever became of the last save, the one before it still comes back.
    let mut returned = workspace.give_back(&record.branch).unwrap_or_else(|error| {
        stuck = Some(error.to_string());
        Returned::default()
    });
    let shadowed: Vec<_> = record.shares.iter().flat_map(Shared::guests_secret_files).collect();
    record.workspace = workspace.state;
    record.all_saved = stuck.is_none();
    record.unreturned = stuck.is_some() || !returned.is_complete() || !shadowed.is_empty();
    let kept = is_wanted || record.unreturned || has_abandoned(&returned);
    shorten(&mut returned);
    let account = Account { returned, stuck, shadowed, ..run.account() };
    record.dollars += account.spend.total.dollars;

    let stopped = if kept {
        // A guest that could not be saved has been reported already.
        let flushed = flushed.or_else(|| machine.map(Machine::power_off)).filter(|_| account.stuck.is_none());
        run.sandbox.write(&record).and(flushed.unwrap_or(Ok(())))
    } else {
        drop(machine);
        run.sandbox.remove()
    };
    let summary = Summary::new(&run.sandbox.name, exit.and_then(|exit| stopped.map(|()| exit)));
    let account = Account {
        ending: Some((ending, since_epoch().as_secs())),
        status: summary.exit.as_ref().ok().map(Exit::status),
        error: summary.exit.as_ref().err().map(|advice| advice.message.clone()),
        ..account
    };
    if kept && manner.is_main {
        run.write_account(&account);
    }
    Ok(Summary { account, kept, ..summary })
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

fn has_abandoned(returned: &Returned) -> bool {
    !returned.abandoned.is_empty() || returned.inner.iter().any(|(_, inner)| has_abandoned(inner))
}

fn shorten(returned: &mut Returned) {
    returned.nested.truncate(MAX_LISTED);
    returned.set_aside.truncate(MAX_LISTED);
    returned.changes.iter_mut().for_each(|changes| changes.flags.truncate(MAX_LISTED));
    returned.inner.iter_mut().for_each(|(_, inner)| shorten(inner));
}
