//! As much of `sudo` as scripts use, for an image that has none.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Result, bail};

/// These change nothing here: no password is asked for, and the environment is always kept.
const NEEDLESS: [&str; 6] = ["-E", "--preserve-env", "-H", "-n", "--non-interactive", "-S"];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let mut command = Command::new("env");
    let mut words = arguments.iter().peekable();
    while let Some(option) = words.next_if(|word| word.as_encoded_bytes().starts_with(b"-")) {
        match &*option.to_string_lossy() {
            "--" => break,
            "-i" | "-s" if words.peek().is_none() => drop(command.arg("bash")),
            known if NEEDLESS.contains(&known) || matches!(known, "-i" | "-s") => {}
            other => bail!("this image has only vmrun's small sudo, without {other}; install the real one with it"),
        }
    }
    command.args(words).uid(0).gid(0).envs([("HOME", "/root"), ("USER", "root"), ("LOGNAME", "root")]);
    Err(command.exec().into())
}
