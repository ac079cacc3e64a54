//! PID 1 of the guest.
//!
//! It starts in two stages. [`boot`] is the same for every sandbox that shares a kernel and layers, and holds
//! nothing secret. [`start`] runs on the host's word and makes the guest one particular sandbox.
//!
//! Nothing here is a defence: the guest's root can replace all of it. Only the host enforces anything.

mod account;
mod boot;
mod children;
mod clock;
mod command;
mod disks;
mod docker;
mod fingerprint;
mod freeze;
mod helper;
mod network;
mod reserve;
mod shares;
mod start;
mod streams;
mod vsock;

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use rustix::system::{RebootCommand, reboot};
use socket2::Socket;
use vmrun_protocol::{INIT_PORT, READY_PORT, Ready, Reply, Request, VERSION, frame};

use crate::children::Children;

fn main() {
    if rustix::process::getpid() != rustix::process::Pid::INIT {
        helper::run();
    }
    if let Err(error) = serve() {
        eprintln!("init: {error:#}");
    }
    power_off();
}

fn serve() -> Result<()> {
    boot::run()?;
    let children = Children::watch();
    let listener = vsock::listen(INIT_PORT).context("cannot listen for the host")?;
    frame::write(vsock::connect(READY_PORT).context("cannot reach the host")?, &Ready { version: VERSION })?;
    loop {
        // Accepting and starting a thread fail when the guest is out of memory, which may pass.
        let Ok(connection) = vsock::accept_from_host(&listener) else { continue };
        let children = children.clone();
        let _ = thread::Builder::new().spawn(move || answer(connection, &children));
    }
}

fn answer(connection: Socket, children: &Arc<Children>) -> std::io::Result<()> {
    let reply: Reply = match frame::read(&connection)? {
        Request::Run(command) => return command::run(&command, connection, children),
        Request::Start(start) => start::run(&start, children).map_err(|error| format!("{error:#}")),
        Request::Mount(mounts) => shares::mount_all(&mounts).map_err(|error| format!("{error:#}")),
        Request::Forward(ports) => network::ports::forward_to_host(&ports).map_err(|error| format!("{error:#}")),
        Request::Connect(port) => return network::ports::connect(&connection, port),
        Request::AcceptGit => return network::ports::accept_git(&connection),
        Request::FollowClock => return clock::follow(&connection),
        Request::Freeze => return freeze::while_open(&connection),
        Request::Fingerprint(folder) => return frame::write(&connection, &fingerprint::of(folder.as_ref())),
        Request::EndProcesses => {
            children.end_all();
            reserve::is_needed().then(|| reserve::allow(reserve::Use::Save));
            Ok(())
        }
        Request::PowerOff => {
            children.end_all();
            power_off();
            return Ok(());
        }
    };
    frame::write(&connection, &reply)
}

fn power_off() {
    rustix::fs::sync();
    disks::trim();
    if let Err(error) = reboot(RebootCommand::PowerOff) {
        eprintln!("init: cannot power off: {error}");
    }
}
