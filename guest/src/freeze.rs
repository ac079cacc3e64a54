//! Holds the disk still, so that the host can copy it whole.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

use socket2::Socket;
use vmrun_protocol::{DISK_FOLDER, Reply, frame};

const FIFREEZE: libc::Ioctl = 0xc004_5877;
const FITHAW: libc::Ioctl = 0xc004_5878;

/// Writers wait from the reply until the host closes the connection.
pub fn while_open(mut host: &Socket) -> io::Result<()> {
    let disk = File::open(DISK_FOLDER)?;
    let frozen = control(&disk, FIFREEZE);
    let _ = frame::write::<Reply>(
        host,
        &frozen.as_ref().copied().map_err(|error| format!("cannot freeze the disk: {error}")),
    );
    frozen?;
    let _ = host.read(&mut [0]);
    control(&disk, FITHAW)
}

#[allow(unsafe_code)]
fn control(disk: &File, request: libc::Ioctl) -> io::Result<()> {
    // SAFETY: both requests ignore their argument, and touch no memory of this process.
    if unsafe { libc::ioctl(disk.as_raw_fd(), request, 0) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
