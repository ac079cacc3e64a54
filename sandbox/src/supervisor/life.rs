//! One run of a sandbox, from boot to the decision to keep or remove it.

use std::os::unix::net::UnixStream;
use std::{io, thread};

use anyhow::{Context, Result};
use vmrun_protocol::process::Exit;
use vmrun_protocol::{Request, disk, frame};
use vmrun_vmm::{Access, Disk};
use vmrun_workspace::Workspace;

use super::control::{self, Order};
use super::keeper::Keeper;
use super::{Launch, Report, Summary, relay};
use crate::machine::{Boot, Machine};
use crate::network::Network;
use crate::shares::Shared;
use crate::state::Sandbox;
use crate::{Advice, guest_files};

struct Running {
    machine: Machine,
    network: Network,
    workspace: Workspace,
}

/// The lock goes on return, before the terminal hears, so that the next command finds the sandbox stopped.
pub fn run(sandbox: Sandbox, mut launch: Launch, terminal: &UnixStream) -> Summary {
    let mut summary = Summary::new(sandbox.name.clone());
    summary.kept = launch.seed.is_none();
    let exit = start(&sandbox, &mut launch).and_then(|running| live(&sandbox, launch, running, terminal, &mut summary));
    let removed = if summary.kept { Ok(()) } else { sandbox.remove() };
    summary.exit = exit.and_then(|exit| removed.map(|()| exit)).map_err(|error| Advice::of(&error));
    summary
}

fn start(sandbox: &Sandbox, launch: &mut Launch) -> Result<Running> {
    let (network, channel) = Network::start(std::mem::take(&mut launch.policy), launch.connect_to.clone())?;
    let layers: Vec<_> = launch.record.layers.iter().map(String::as_str).collect();
    let read_only =
        layers.iter().map(|&layer| Disk { serial: layer.into(), path: sandbox.path(layer), access: Access::ReadOnly });
    let writable = Disk { serial: disk::WRITABLE.into(), path: sandbox.path("disk"), access: Access::Durable };
    let mut machine = Machine::boot(Boot {
        hardware: &launch.hardware,
        kernel: sandbox.path("kernel"),
        initramfs: vec![sandbox.path("modules")],
        disks: read_only.chain([writable]).collect(),
        shares: &launch.record.shares,
        network: Some(channel),
        folder: sandbox.folder(),
    })?;

    let mut files = guest_files::for_network(&network.trust, &launch.mirrors);
    files.extend(launch.seed.iter().flat_map(|seed| &seed.files).chain(&launch.files).cloned());
    machine.start(&sandbox.name.to_string(), &layers, files)?;
    let workspace = sandbox.workspace(&launch.record)?;
    if let Some(seed) = &launch.seed {
        workspace.enter(seed, &*machine).context("cannot bring the project up to date in the sandbox")?;
    }
    machine.mount(&launch.record.shares)?;
    // From here on the disk may hold work, whatever becomes of this process.
    (launch.record.unreturned, launch.record.all_saved) = (true, false);
    sandbox.write(&launch.record)?;
    Ok(Running { machine, network, workspace })
}

fn live(
    sandbox: &Sandbox,
    launch: Launch,
    running: Running,
    terminal: &UnixStream,
    summary: &mut Summary,
) -> Result<Exit> {
    let (
        Launch { mut record, command, save_interval, sync_first, keep, .. },
        Running { mut machine, network, mut workspace },
    ) = (launch, running);
    summary.kept = true;
    let mut keeper = Keeper { sandbox, record: &mut record, workspace: &mut workspace, machine: &machine };
    summary.synced = sync_first.then(|| keeper.perform(Order::Sync).map_err(|error| Advice::of(&error)));
    let (orders, (stop, stop_keeper)) = (control::listen(&sandbox.lock)?, io::pipe()?);
    let exit = thread::scope(|scope| {
        scope.spawn(move || keeper.run(&orders, save_interval, &stop));
        let exit = relay::run(&machine, command, terminal);
        let _ = frame::write(terminal, &Report::Ended);
        drop(stop_keeper);
        exit
    });
    let exit = exit.map_err(|error| machine.explain(error));

    // Whatever becomes of the last save, the one before it still comes back.
    summary.stuck = match exit.is_ok().then(|| last_save(&machine, &mut workspace)) {
        Some(Ok(true)) => None,
        Some(Ok(false)) => Some("the project was deleted or moved inside the sandbox; yours is untouched".into()),
        Some(Err(error)) => Some(format!("{error:#}")),
        None => Some("the machine stopped before its latest work was saved".into()),
    };
    match workspace.give_back(&record.branch) {
        Ok(returned) => summary.returned = returned,
        Err(error) => summary.stuck = Some(error.to_string()),
    }
    let tally = network.stop();
    (summary.troubles, summary.gateway_died) = (tally.troubles.into_values().collect(), tally.died);
    record.workspace = workspace.state;
    summary.shadowed = record.shares.iter().flat_map(Shared::guests_secret_files).collect();
    record.all_saved = summary.stuck.is_none();
    record.unreturned = summary.stuck.is_some() || !summary.returned.is_complete() || !summary.shadowed.is_empty();
    summary.kept = keep || record.unreturned || !summary.returned.abandoned.is_empty();
    if summary.kept {
        sandbox.write(&record)?;
        exit.is_ok().then(|| machine.power_off()).transpose()?;
    }
    exit
}

fn last_save(machine: &Machine, workspace: &mut Workspace) -> Result<bool> {
    machine.ask(&Request::EndProcesses)?;
    Ok(workspace.save(&**machine)?)
}
