//! `vmrun ssh`, and what it takes for `ssh NAME.vmrun` to work.

mod queue;
mod server;
mod session;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use vmrun_protocol::process::Streams;
use vmrun_sandbox::supervisor::{Connection, Report};
use vmrun_sandbox::{Folders, Handle, Task, Wish, prepare};

use crate::progress::Bars;
use crate::{advise, output, say};

const SUFFIX: &str = ".vmrun";

pub fn connect(sandbox: &Handle, command: Vec<OsString>) -> Result<u8> {
    require_consent(sandbox)?;
    let mut client = Command::new("ssh");
    client.arg("-F").arg(write_config()?).arg(format!("{}{SUFFIX}", sandbox.name)).arg("--").args(command);
    Err(advise(format!("cannot run ssh: {}", client.exec()), "install OpenSSH's client, or use `vmrun exec`"))
}

pub fn set_up() -> Result<u8> {
    let line = format!("Include \"{}\"\n", write_config()?.display());
    say::note("put this line at the top of ~/.ssh/config; `ssh NAME.vmrun`, scp, rsync and remote editors then work");
    say::labelled(
        say::WARNING,
        "note:",
        "a remote editor trusts the machine that it connects to, which can then run code on yours through the editor",
    );
    output::print(&line)
}

/// OpenSSH runs this, and speaks to it over its standard streams.
pub fn serve(host: &str) -> Result<u8> {
    let name = host.trim_suffix(SUFFIX).parse().map_err(anyhow::Error::msg)?;
    let sandbox = Handle::find(Some(name))?;
    require_consent(&sandbox)?;
    if !sandbox.is_running() {
        let wish = Wish { detached: true, ..Wish::resume(&sandbox.name, Task::Shell, Streams::default()) };
        if let Report::Finished(summary) = Connection::open(prepare(&wish, &Bars::new())?)?.receive()? {
            summary.exit?;
        }
        say::note(&format!("started {0}; `vmrun stop {0}` ends it", sandbox.name));
    }
    server::run(sandbox).map(|()| 0)
}

fn require_consent(sandbox: &Handle) -> Result<()> {
    if sandbox.record()?.workspace.review.is_some_and(|review| !review.allows_ssh) {
        let message =
            format!("{} holds a pull request, and an editor trusts the machine that it connects to", sandbox.name);
        return Err(advise(
            message,
            "if you accept that, start it with `vmrun pr --ssh`; `vmrun exec` needs no such trust",
        ));
    }
    Ok(())
}

/// The far end is a process of the user's own, so there is no key to check, and none to show it.
fn write_config() -> Result<PathBuf> {
    let (folder, program) = (Folders::of_user()?.data, std::env::current_exe()?);
    let (path, program) = (folder.join("ssh_config"), say::quoted(&program.to_string_lossy()).replace('%', "%%"));
    let text = format!(
        "# Written by `vmrun ssh`.\nHost *{SUFFIX}\n  ProxyCommand {program} ssh --stdio %n\n  StrictHostKeyChecking no\n  \
         UserKnownHostsFile /dev/null\n  LogLevel ERROR\n  ForwardAgent no\n  ForwardX11 no\n"
    );
    let written = std::fs::create_dir_all(folder).and_then(|()| std::fs::write(&path, text));
    written.with_context(|| format!("cannot write {}", path.display())).map(|()| path)
}
