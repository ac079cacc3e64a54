//! Keeps a guest's output from giving orders to a CI runner.

use std::io::{self, Write};

use anyhow::Result;

use crate::arguments::Command;

/// GitHub's runner, and Forgejo's and Gitea's, which set the same variable, act on lines that begin with `::`. They stop
/// until they see a word that nobody knows, or the step ends. They read both streams without order, so saying the word
/// when the guest is done could still let its last lines through.
pub fn turn_commands_off(command: &Command) -> Result<()> {
    let shows_no_guest = matches!(
        command,
        Command::Init
            | Command::Secret(_)
            | Command::Trust { .. }
            | Command::Config { .. }
            | Command::Completions { .. }
    );
    if !shows_no_guest && std::env::var_os("GITHUB_ACTIONS").is_some() {
        writeln!(io::stderr(), "::stop-commands::{:032x}", u128::from_ne_bytes(vmrun_sandbox::random()?))?;
    }
    Ok(())
}
