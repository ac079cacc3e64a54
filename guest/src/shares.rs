//! Puts the host's shared folders in place, and replays the host's changes to them.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::chown;
use std::path::Path;
use std::thread;

use anyhow::{Context, Result};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, StatxFlags, Timespec, Timestamps, UTIME_OMIT, mknodat, statx, utimensat,
};
use rustix::mount::{MountFlags, mount_bind, mount_remount};
use socket2::Socket;
use vmrun_protocol::{Bind, CHANGES_PORT, Mounts, SHARES_FOLDER, User};

use crate::boot::mount;
use crate::vsock;

pub fn mount_all(mounts: &Mounts) -> Result<()> {
    mount(&mounts.tag, SHARES_FOLDER, "virtiofs", MountFlags::NODEV | MountFlags::NOSUID, c"")?;
    for bind in &mounts.binds {
        apply(bind).with_context(|| format!("cannot mount {}", bind.target.display()))?;
    }
    let (listener, replay_time) = (vsock::listen(CHANGES_PORT)?, mounts.replay_time);
    thread::spawn(move || vsock::accept_from_host(&listener).map(|changes| follow(changes, replay_time)));
    Ok(())
}

fn apply(Bind { source, target, read_only }: &Bind) -> Result<()> {
    if !Path::new(source).exists() {
        let owner = Some(crate::account::of(User::Agent).id);
        fs::create_dir_all(source).and_then(|()| chown(source, owner, owner))?;
    }
    fs::create_dir_all(target)?;
    mount_bind(source, target)?;
    if *read_only {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

fn follow(changes: Socket, replay_time: (i64, u32)) {
    for record in BufReader::new(changes).split(0).map_while(Result::ok) {
        if record.is_empty() {
            let _ = fs::write("/proc/sys/vm/drop_caches", "2");
        } else {
            replay(&Path::new(SHARES_FOLDER).join(OsStr::from_bytes(&record)), replay_time);
        }
    }
}

/// Each step may fail, since the path may be gone.
fn replay(path: &Path, (seconds, nanoseconds): (i64, u32)) {
    let Some(folder) = path.parent() else { return };
    // An exclusive create makes the kernel look the name up anew. The server refuses to make a device.
    let _ = mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), 0);
    // A new time on the folder drops its cached listing, and one on the file its cached pages.
    let refresh =
        |path| statx(CWD, path, AtFlags::STATX_FORCE_SYNC | AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS);
    let _ = refresh(folder);
    let changed = if refresh(path).is_ok() { path } else { folder };
    // An edit can keep both the size and the time, as `cp -p` does.
    if let Some(file) =
        path.symlink_metadata().is_ok_and(|found| found.is_file()).then(|| std::fs::File::open(path).ok()).flatten()
    {
        let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    }
    // Setting only the modification time raises `IN_MODIFY`. The server knows this time, and ignores it.
    let last_modification = Timespec { tv_sec: seconds, tv_nsec: nanoseconds.into() };
    let times = Timestamps { last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }, last_modification };
    let _ = utimensat(CWD, changed, &times, AtFlags::SYMLINK_NOFOLLOW);
}
