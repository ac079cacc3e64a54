//! What is made from the command line's own description: completions for shells, and man pages.

use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::env::Shells;
use clap_complete::{CompleteEnv, CompletionCandidate};
use vmrun_sandbox::{Folders, Handle};

use crate::arguments::Arguments;
use crate::output;

/// A shell's script calls vmrun back with this set, so that it can offer the sandboxes that there are.
const VARIABLE: &str = "VMRUN_COMPLETE";

/// Exits if this is such a call.
pub fn answer_shell() {
    CompleteEnv::with_factory(Arguments::command).var(VARIABLE).complete();
}

pub fn sandbox_names() -> Vec<CompletionCandidate> {
    let all = Folders::of_user().and_then(|folders| Handle::all(&folders)).unwrap_or_default();
    all.iter().map(|sandbox| CompletionCandidate::new(sandbox.name.to_string())).collect()
}

pub fn print_script(shell: &str) -> Result<u8> {
    let shells = Shells::builtins();
    let shell = shells.completer(shell).context("there are no completions for that shell")?;
    output::written(shell.write_registration(VARIABLE, "vmrun", "vmrun", "vmrun", &mut io::stdout()))
}

pub fn write_man_pages(folder: &Path) -> Result<u8> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(Arguments::command(), folder));
    written.with_context(|| format!("cannot write in {}", folder.display())).map(|()| 0)
}
