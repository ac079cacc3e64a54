//! `vmrun cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use vmrun_sandbox::Handle;
use vmrun_sandbox::state::Name;

use crate::progress::Bars;
use crate::{advise, say, start};

pub fn run(from: &OsStr, to: &OsStr, force: bool) -> Result<u8> {
    let (name, is_outward, from, to) = match (in_sandbox(from), in_sandbox(to)) {
        (Some((name, from)), None) => (name, true, from, to.as_ref()),
        (None, Some((name, to))) => (name, false, from.as_ref(), to),
        _ => {
            return Err(advise(
                "exactly one of the two must be NAME:PATH",
                "write a path of yours that has a colon as ./PATH",
            ));
        }
    };
    let (sandbox, progress) = (Handle::find(name)?, Bars::new());
    let exec = |command| start::errand(&sandbox, command, &progress).inspect(|_| progress.wait("Copying"));
    if !is_outward {
        return sandbox.copy_in(from, to, force, &exec).map(|()| 0);
    }
    let (_, left_out) = sandbox.copy_out(from, to, force, &exec)?;
    drop(progress);
    for path in left_out {
        say::note(&format!(
            "left out {}, which is a device, leads outside the copy, or may act on your machine",
            path.display()
        ));
    }
    Ok(0)
}

/// `NAME:PATH`, or `:PATH` for the project's only sandbox.
fn in_sandbox(word: &OsStr) -> Option<(Option<Name>, &Path)> {
    let (name, path) = word.as_bytes().split_at(word.as_bytes().iter().position(|&byte| byte == b':')?);
    let name = if name.is_empty() { None } else { Some(str::from_utf8(name).ok()?.parse().ok()?) };
    Some((name, OsStr::from_bytes(&path[1..]).as_ref()))
}
