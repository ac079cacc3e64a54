//! Turns the host's description of a command into a process that is ready to start.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::mount::mount_bind_recursive;
use rustix::process::{self, Gid, Uid};
use rustix::thread::{self, UnshareFlags};
use vmrun_protocol::process::{Command, View};
use vmrun_protocol::{PATH, SANDBOX_FROM_TOOLS, USER_ID, disk};

use crate::account::{self, Account};
use crate::disks;

#[allow(unsafe_code)]
pub fn prepare(command: &Command, [stdin, stdout, stderr]: [OwnedFd; 3]) -> io::Result<std::process::Command> {
    let (program, arguments) = command.arguments.split_first().ok_or(io::ErrorKind::NotFound)?;
    let Account { name, id, home, groups } = account::of(command.user);
    let mut prepared = std::process::Command::new(program);
    prepared.args(arguments).stdin(stdin).stdout(stdout).stderr(stderr).env_clear();
    prepared.envs([("PATH", PATH), ("HOME", home), ("USER", name), ("LOGNAME", name)]);
    prepared.envs([("SHELL", "/bin/bash"), ("LANG", "C.UTF-8")]);
    if id == 0 && command.view == View::Tools {
        // With this, git as root works in a repository that the usual user owns.
        prepared.env("SUDO_UID", USER_ID.to_string());
    }
    prepared.envs(command.environment.iter().cloned());

    let tools = (command.view == View::Tools).then(Tools::new).transpose()?;
    let folder = c_path(Path::new(&command.folder))?;
    let streams = command.streams;
    let set_up = move || {
        process::setsid()?;
        let candidates = [
            (streams.stdin_is_terminal, rustix::stdio::stdin()),
            (streams.stdout_is_terminal, rustix::stdio::stdout()),
            (streams.stderr_is_terminal, rustix::stdio::stderr()),
        ];
        if let Some((_, terminal)) = candidates.into_iter().find(|(is_terminal, _)| *is_terminal) {
            process::ioctl_tiocsctty(terminal)?;
        }
        if let Some(tools) = &tools {
            tools.enter()?;
        }
        // The child has one thread, so these change the whole process.
        thread::set_thread_groups(groups)?;
        thread::set_thread_gid(Gid::from_raw(id))?;
        thread::set_thread_uid(Uid::from_raw(id))?;
        // A resumed sandbox may have lost the folder, and must still open.
        Ok(process::chdir(&*folder).or_else(|_| process::chdir(home))?)
    };
    // SAFETY: between fork and exec the closure makes only system calls, on paths that were built beforehand or are
    // short enough for the stack. It neither allocates nor takes a lock.
    unsafe { prepared.pre_exec(set_up) };
    Ok(prepared)
}

/// The base layer as a root, with the sandbox's root under it.
struct Tools {
    root: CString,
    binds: Vec<(&'static str, CString)>,
}

impl Tools {
    fn new() -> io::Result<Self> {
        let root = disks::layer_folder(disk::BASE);
        let bind = |source, target: &str| Ok((source, c_path(&root.join(target.trim_start_matches('/')))?));
        let binds = [bind("/", SANDBOX_FROM_TOOLS), bind("/dev", "/dev"), bind("/proc", "/proc")];
        Ok(Self { binds: binds.into_iter().collect::<io::Result<_>>()?, root: c_path(&root)? })
    }

    #[allow(unsafe_code)]
    fn enter(&self) -> rustix::io::Result<()> {
        // SAFETY: the danger of `unshare` is a descriptor table that threads no longer share. This leaves it alone.
        unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        for (source, target) in &self.binds {
            mount_bind_recursive(*source, &**target)?;
        }
        process::chroot(&*self.root)
    }
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}
