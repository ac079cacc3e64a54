//! One run of a sandbox, from boot to the decision to keep or remove it.

use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use vmrun_protocol::process::Exit;
use vmrun_protocol::{Request, disk, frame};
use vmrun_vmm::{Access, Disk};
use vmrun_workspace::Workspace;

use super::{Launch, Report, Summary, Work, relay};
use crate::machine::{Boot, Machine};
use crate::network::Network;
use crate::state::{Record, Sandbox};
use crate::{Advice, guest_files};

struct Running {
    machine: Machine,
    network: Network,
    workspace: Workspace,
}

pub fn run(sandbox: Sandbox, mut launch: Launch, terminal: &UnixStream) -> Summary {
    let is_new = launch.seed.is_some();
    let (exit, work, troubles, kept) = match start(&sandbox, &mut launch) {
        Err(error) => (Err(error), Work::None, Vec::new(), !is_new),
        Ok(Running { mut machine, network, mut workspace }) => {
            let exit = relay::run(&machine, launch.command, terminal).map_err(|error| machine.explain(error));
            let _ = frame::write(terminal, &Report::Ended);
            let work = bring_back(&machine, &exit, &mut workspace, &launch.record);
            let troubles = network.stop().troubles.into_values().collect();
            launch.record.workspace = workspace.state;
            launch.record.unreturned = match &work {
                Work::Returned(returned) => !returned.is_complete(),
                Work::Stuck(_) => true,
                Work::None | Work::Deleted => false,
            };
            let kept = launch.keep || launch.record.unreturned;
            let stopped = if kept && exit.is_ok() { machine.power_off() } else { Ok(()) };
            let stored = if kept { sandbox.write(&launch.record) } else { Ok(()) };
            (exit.and_then(|exit| stopped.and(stored).map(|()| exit)), work, troubles, kept)
        }
    };
    let (name, repository) = (sandbox.name.clone(), sandbox.path("repository"));
    // The lock goes on return, before the terminal hears, so that the next command finds the sandbox stopped.
    let removed = if kept { Ok(()) } else { sandbox.remove() };
    let exit = exit.and_then(|exit| removed.map(|()| exit)).map_err(|error| Advice::of(&error));
    Summary { name, exit, work, troubles, kept, repository }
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
        network: Some(channel),
        folder: sandbox.folder(),
    })?;

    let mut files = guest_files::for_network(&network.trust, &launch.mirrors);
    files.extend(launch.seed.iter().flat_map(|seed| &seed.files).chain(&launch.files).cloned());
    machine.start(&sandbox.name.to_string(), &layers, files)?;
    let workspace = sandbox.workspace(&launch.record)?;
    if let Some(seed) = &launch.seed {
        workspace.enter(seed, &machine).context("cannot bring the project up to date in the sandbox")?;
    }
    // From here on the disk may hold work, whatever becomes of this process.
    launch.record.unreturned = true;
    sandbox.write(&launch.record)?;
    Ok(Running { machine, network, workspace })
}

fn bring_back(machine: &Machine, exit: &Result<Exit>, workspace: &mut Workspace, record: &Record) -> Work {
    if exit.is_err() {
        return Work::Stuck("the machine stopped before it was saved".into());
    }
    let mut attempt = || -> Result<Work> {
        machine.ask(&Request::EndProcesses)?;
        Ok(if workspace.save(machine)? { Work::Returned(workspace.give_back(&record.branch)?) } else { Work::Deleted })
    };
    attempt().unwrap_or_else(|error| Work::Stuck(format!("{error:#}")))
}
