//! Tries each real confinement profile from the inside, on files and a socket that are made for the purpose.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use vmrun_protocol::frame;

use crate::Advice;
use crate::confine::{self, Profile};
use crate::role::{Owned, Role};

pub fn check() -> Result<String> {
    let folder = tempfile::tempdir()?;
    let [own, canary, socket] = ["own", "canary", "socket"].map(|name| folder.path().join(name));
    fs::create_dir(&own).and_then(|()| fs::write(&canary, ""))?;
    // It stands for another sandbox's.
    let _listener = UnixListener::bind(socket)?;
    let profiles = [
        Profile::Vmm { shared: Vec::new() },
        Profile::Vmm { shared: vec![(own.clone().into(), false)] },
        Profile::Vmm { shared: vec![(own.clone().into(), true)] },
        Profile::Templater,
        Profile::Gateway,
        Profile::Emulator { program_folder: own, readable: Vec::new(), writable: Vec::new() },
    ];
    for profile in profiles {
        let (log, log_input) = io::pipe()?;
        let (child, channel) = Role::Probe.start(&[], Some(&log_input))?;
        let (mut process, _) = (Owned(child), drop(log_input));
        frame::write(&channel, &(&profile, folder.path()))?;
        frame::read::<Result<(), Advice>>(&channel)??;
        process.end()?;
        let is_named = io::read_to_string(log)?.contains("the system call socket ");
        ensure!(is_named || matches!(profile, Profile::Emulator { .. }), "a refused system call is not named");
    }
    Ok("the VMM, the emulator and the gateway cannot read a file, reach another sandbox or run a program".into())
}

/// What this kernel's Landlock covers. Seccomp covers the rest.
pub fn landlock_scope() -> String {
    let version = confine::landlock_version();
    let parts = [(1, "files"), (4, "TCP"), (6, "signals and abstract sockets")];
    let covered: Vec<_> = parts.into_iter().filter(|(since, _)| version >= *since).map(|(_, part)| part).collect();
    format!("version {version}, for {}; seccomp is on beside it", covered.join(", "))
}

/// Runs in a process of its own. Each action must work before the profile is applied, and fail after.
pub fn probe(channel: &UnixStream) -> Result<()> {
    let check = || -> Result<()> {
        let ((profile, folder), parent): ((Profile, PathBuf), _) = (frame::read(channel)?, rustix::process::getppid());
        let canary = folder.join("canary");
        let program = || {
            let mut program = Command::new("/proc/self/exe");
            program.arg("--version");
            program
        };
        // Landlock does not cover modes, so a VMM that may write in a share has that gap.
        let may_change_modes =
            matches!(&profile, Profile::Vmm { shared } if shared.iter().any(|(_, writable)| *writable));
        let actions: [(&str, &dyn Fn() -> io::Result<()>); 5] = [
            ("read a file", &|| File::open(&canary).map(drop)),
            ("write a file", &|| fs::write(&canary, "")),
            ("reach another sandbox", &|| UnixStream::connect(folder.join("socket")).map(drop)),
            ("signal another process", &|| {
                Ok(rustix::process::test_kill_process(parent.ok_or(io::ErrorKind::NotFound)?)?)
            }),
            ("change a file's mode", &|| fs::set_permissions(&canary, Permissions::from_mode(0o600))),
        ];
        let actions = &actions[..actions.len() - usize::from(may_change_modes)];
        for (name, action) in actions {
            ensure!(action().is_ok(), "cannot {name} even without confinement");
        }
        ensure!(program().output()?.status.success(), "cannot run a program even without confinement");
        confine::apply(&profile)?;
        for (name, action) in actions {
            ensure!(action().is_err(), "a confined process can still {name}");
        }
        // If this worked, there would be no answer.
        let _ = program().exec();
        Ok(())
    };
    Ok(frame::write(channel, &check().map_err(|error| Advice::of(&error)))?)
}
