//! Shuts a process in with Landlock and seccomp. Neither needs privileges or a user namespace.

mod syscalls;
mod violation;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetStatus, Scope,
};

use crate::advise;

/// Rights from newer versions of Landlock than the kernel's are left out. Seccomp covers what they would.
const LANDLOCK: ABI = ABI::V6;

#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Profile {
    /// Makes no socket but pairs, and opens nothing but what is in these folders, each with whether it may write.
    Vmm { shared: Vec<(OsString, bool)> },
    /// Opens nothing, and may read the state of its machine.
    Templater,
    /// Opens nothing, and makes only TCP sockets.
    Gateway,
    /// QEMU opens its files by name, so it may open just those.
    Emulator { program_folder: PathBuf, readable: Vec<PathBuf>, writable: Vec<PathBuf> },
}

/// Must be called while the process has one thread. A protection that does not take effect is an error.
pub fn apply(profile: &Profile) -> Result<()> {
    require_landlock(restrict_files(profile).context("cannot apply Landlock")?)?;
    violation::report()?;
    add_filter(&syscalls::filter(profile, false)?)
}

/// As [`apply`], but the process may set a machine's state until `restore` returns.
pub fn apply_and_restore<T>(profile: &Profile, restore: impl FnOnce() -> Result<T>) -> Result<T> {
    require_landlock(restrict_files(profile).context("cannot apply Landlock")?)?;
    violation::report()?;
    add_filter(&syscalls::filter(profile, true)?)?;
    let restored = restore()?;
    add_filter(&syscalls::end_of_restoring()?).map(|()| restored)
}

#[allow(unsafe_code)]
pub fn landlock_version() -> i64 {
    const ONLY_THE_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads no memory and makes nothing.
    unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ONLY_THE_VERSION) }.max(0)
}

fn add_filter(filter: &seccompiler::BpfProgram) -> Result<()> {
    seccompiler::apply_filter_all_threads(filter)
        .map_err(|error| advise(format!("cannot apply seccomp: {error}"), "use a kernel with CONFIG_SECCOMP_FILTER"))
}

fn require_landlock(status: RulesetStatus) -> Result<()> {
    if status == RulesetStatus::NotEnforced {
        let hint = "use Linux 5.13 or later, with `landlock` in the kernel's `lsm=` list";
        return Err(advise("this kernel has no Landlock, so the sandbox's processes cannot be confined", hint));
    }
    Ok(())
}

fn restrict_files(profile: &Profile) -> Result<RulesetStatus> {
    let network = if *profile == Profile::Gateway { AccessNet::BindTcp.into() } else { AccessNet::from_all(LANDLOCK) };
    let handled = Ruleset::default().handle_access(AccessFs::from_all(LANDLOCK))?.handle_access(network)?;
    let mut rules = handled.scope(Scope::from_all(LANDLOCK))?.create()?;
    let mut allow = |path: &Path, rights: BitFlags<AccessFs>| -> Result<()> {
        (&mut rules).add_rule(PathBeneath::new(PathFd::new(path)?, rights))?;
        Ok(())
    };
    match profile {
        Profile::Gateway | Profile::Templater => {}
        Profile::Vmm { shared } => {
            let never = AccessFs::Execute | AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev;
            for (folder, writable) in shared {
                allow(
                    folder.as_ref(),
                    if *writable { AccessFs::from_all(LANDLOCK) } else { AccessFs::from_read(LANDLOCK) } & !never,
                )?;
            }
        }
        Profile::Emulator { program_folder, readable, writable } => {
            allow(program_folder, AccessFs::from_read(LANDLOCK))?;
            readable.iter().try_for_each(|path| allow(path, AccessFs::ReadFile.into()))?;
            writable.iter().try_for_each(|path| allow(path, AccessFs::ReadFile | AccessFs::WriteFile))?;
        }
    }
    Ok(rules.restrict_self()?.ruleset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn h1_a_kernel_without_landlock_stops_the_start() {
        assert!(require_landlock(RulesetStatus::PartiallyEnforced).is_ok());
        assert!(require_landlock(RulesetStatus::NotEnforced).unwrap_err().to_string().contains("no Landlock"));
    }
}
