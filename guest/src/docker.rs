//! Docker's daemon, which starts when something first connects to its socket.

use std::fs::{self, File, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::{io, thread};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmrun_protocol::{HELPER, disk};

use crate::children::Children;
use crate::{disks, helper};

const SOCKET: &str = "/run/docker.sock";
/// What the daemon keeps only while it runs.
pub const FOLDER: &str = "/run/vmrun/docker";
const COMMANDS: [&str; 4] = [
    "/usr/local/bin/docker",
    "/usr/local/bin/docker-compose",
    "/usr/local/libexec/docker/cli-plugins/docker-buildx",
    "/usr/local/libexec/docker/cli-plugins/docker-compose",
];

pub fn offer(children: Arc<Children>) -> Result<()> {
    disks::mount_layer(disk::DOCKER)?;
    COMMANDS.iter().try_for_each(|command| helper::link(HELPER, command))?;
    let _ = fs::remove_file(SOCKET);
    let listener = UnixListener::bind(SOCKET)?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
    thread::spawn(move || {
        while rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&listener, PollFlags::IN)], None)).is_ok() {
            let _ = run_daemon(&listener, &children);
            // A daemon that cannot start must fail its clients, and not be started for them without end.
            while poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&Timespec::default())) == Ok(1) {
                let _ = listener.accept();
            }
        }
    });
    Ok(())
}

fn run_daemon(listener: &UnixListener, children: &Children) -> io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    let (log, (on_exit, exited)) = (File::create("/var/log/docker.log")?, mpsc::channel());
    let mut daemon = Command::new(HELPER);
    daemon.arg("dockerd").stdin(OwnedFd::from(listener.try_clone()?)).stdout(log.try_clone()?).stderr(log);
    children.spawn(&mut daemon, Box::new(move |exit| drop(on_exit.send(exit))))?;
    exited.recv().map(drop).map_err(io::Error::other)
}
