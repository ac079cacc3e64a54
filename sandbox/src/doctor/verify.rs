//! Boots a sandbox as a user would, and checks each promise from the outside. The project, the secrets and the servers
//! are all made for the purpose, and nothing leaves this machine but the downloads of a first start.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result, anyhow, ensure};
use vmrun_rootfs::{Progress, Size};

use super::{Check, Verdict};
use crate::Folders;
use crate::settings::Settings;

const SET_UP: &str = include_str!("../../verify/project.sh");
const INSIDE: &str = include_str!("../../verify/inside.sh");
/// A host that `balanced` allows downloads from, and one that it does not know. Both lead to a server of ours.
const HOSTS: [&str; 2] = ["github.com", "unknown.test"];

pub fn verify(progress: &dyn Progress) -> Result<Vec<Check>> {
    progress.step("Checking the promises in a sandbox", Size::Unknown);
    let folders = Folders::of_user()?;
    // Beside the cache, the sandbox can link to its layers.
    let folder = tempfile::tempdir_in(&folders.cache)?;
    let (outside, canary) = (folder.path().canonicalize()?, format!("canary-{}", hex::encode(crate::random::<8>()?)));
    let project = outside.join("project");
    fs::create_dir_all(outside.join("vmrun")).and_then(|()| fs::create_dir(&project))?;
    fs::write(outside.join("vmrun/config.toml"), toml::to_string(&only_images(Settings::of_user(&folders)?))?)?;
    let on_host = |script: &str| -> Result<String> {
        let mut shell = Command::new("bash");
        shell.args(["-euc", script, "verify", &canary]).current_dir(&project).env_clear().env("HOME", &outside);
        let ran = shell.envs(std::env::var_os("PATH").map(|path| ("PATH", path))).output()?;
        ensure!(ran.status.success(), "{}", String::from_utf8_lossy(&ran.stderr));
        Ok(String::from_utf8_lossy(&ran.stdout).into())
    };
    on_host(SET_UP).context("cannot make a project to check with")?;
    let state =
        "git for-each-ref refs/heads/main; git status --porcelain; cat notes.txt .git/HEAD .git/config; ls .git/hooks";
    let before = on_host(state)?;

    let (port, requests) = server()?;
    let mut vmrun = Command::new(std::env::current_exe()?);
    vmrun.args(["run", "--branch=returned", "--timeout=10m", "--secret=VERIFY_TOKEN@secret.test"]);
    vmrun.args(HOSTS.map(|host| format!("--connect-to={host}:80:127.0.0.1:{port}")));
    vmrun.args(["--", "bash", "-c", INSIDE, "verify"]).arg(&outside).arg(port.to_string()).current_dir(&project);
    vmrun.envs(["XDG_CONFIG_HOME", "XDG_DATA_HOME", "CLAUDE_CONFIG_DIR"].map(|name| (name, &outside)));
    let ran = vmrun.env("VERIFY_TOKEN", &canary).env("UNRELATED_TOKEN", &canary).stdin(Stdio::null()).output()?;
    ensure!(ran.status.success(), "the sandbox did not run:\n{}", String::from_utf8_lossy(&ran.stderr));

    let (said, arrived) = (String::from_utf8_lossy(&ran.stdout), requests.try_iter().collect::<Vec<_>>());
    let told = |key: &str| said.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')).unwrap_or_default();
    let host_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let user = if rustix::process::geteuid().is_root() {
        "you are root, so it shows only that it"
    } else {
        "it ran without privileges, and"
    };
    let rootless = format!("{user} left no sandbox behind");
    let promises = [
        (
            "own kernel",
            "it has its own kernel, and sees the project but no other file",
            told("boot").len() == 36
                && told("boot") != host_boot.trim()
                && told("committed") == "yes"
                && told("outside") == "no",
        ),
        (
            "secrets",
            "ignored files, .env, a remote's token and lent secrets stay outside",
            !said.contains(&canary) && told("control") == "canary-0000000000000000" && told("lent") == "yes",
        ),
        (
            "network",
            "there is no network card; a download passed, and uploads, other hosts and this machine's ports did not",
            told("cards") == "lo" && arrived == ["GET /download"],
        ),
        (
            "checkout",
            "your files, refs and hooks are untouched, and the work came back as a branch",
            on_host(state)? == before && on_host("git show returned:notes.txt").is_ok_and(|notes| notes == "changed\n"),
        ),
        ("rootless", &rootless, crate::Handle::all(&Folders { data: outside.join("vmrun"), ..folders })?.is_empty()),
    ];
    let check = |(name, promise, holds): (&str, &str, bool)| {
        Check::new(name, Verdict::Failed, holds.then(|| promise.into()).ok_or_else(|| anyhow!("NOT SO: {promise}")))
    };
    Ok(promises.map(check).into())
}

/// The promises are about the defaults, so only what says how to build and run a machine here is kept.
fn only_images(own: Settings) -> Settings {
    Settings {
        engine: own.engine,
        cpus: own.cpus,
        memory: own.memory,
        disk: own.disk,
        debian_mirror: own.debian_mirror,
        debian_security_mirror: own.debian_security_mirror,
        debian_keyring: own.debian_keyring,
        debian_image: own.debian_image,
        ..Settings::default()
    }
}

/// An HTTP server on loopback, and the method and path of each request that reaches it.
fn server() -> Result<(u16, Receiver<String>)> {
    let (listener, (sender, requests)) = (TcpListener::bind("127.0.0.1:0")?, mpsc::channel());
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let _ = sender.send(head.first().map(|line| line.replace(" HTTP/1.1", "")).unwrap_or_default());
            let _ = client.write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n");
        }
    });
    Ok((port, requests))
}
