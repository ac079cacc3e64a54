//! Orders for a sandbox's project, from `vmrun diff`, `apply` and `sync`. A running sandbox takes them on a socket in
//! its private folder.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use vmrun_protocol::frame;
use vmrun_workspace::Merged;

use crate::Advice;

#[derive(Serialize, Deserialize)]
pub enum Order {
    Save,
    Apply { named: Vec<OsString>, backup: PathBuf },
    Sync,
}

/// A socket's path holds 107 bytes, so the folder is named by a descriptor.
fn path(folder: &File) -> String {
    format!("/proc/self/fd/{}/control", folder.as_raw_fd())
}

pub fn listen(folder: &File) -> io::Result<UnixListener> {
    let _ = std::fs::remove_file(path(folder));
    UnixListener::bind(path(folder))
}

pub fn answer(connection: &UnixStream, perform: impl FnOnce(Order) -> Result<Merged>) -> io::Result<()> {
    if rustix::net::sockopt::socket_peercred(connection)?.uid != rustix::process::geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    connection.set_read_timeout(Some(std::time::Duration::from_secs(10)))?;
    frame::write(connection, &perform(frame::read(connection)?).map_err(|error| Advice::of(&error)))
}

/// Gives `None` if nothing is listening.
pub fn send(folder: &Path, order: &Order) -> Result<Option<Merged>> {
    let Ok(connection) = File::open(folder).and_then(|folder| UnixStream::connect(path(&folder))) else {
        return Ok(None);
    };
    frame::write(&connection, order)?;
    let ended = |_| crate::advise("the sandbox ended before it answered", "try again");
    Ok(Some(frame::read::<Result<Merged, Advice>>(&connection).map_err(ended)??))
}
