//! Runs a program of the base's or of Docker's layer with that layer's own C library, whatever the root holds.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use vmrun_protocol::disk;

use crate::disks::layer_folder;

pub const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu";
pub const LOADER: &str = "usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2";
pub const GIT_PROGRAMS: &str = "usr/lib/git-core";
/// In an image without git, the links that stand for git's own programs.
pub const GIT_LINKS: &str = "/usr/local/libexec/vmrun-git";
const FOLDERS: [&str; 5] = ["usr/bin", "usr/sbin", GIT_PROGRAMS, "usr/lib/openssh", "usr/libexec/docker/cli-plugins"];
/// Node takes the loader for its own program, and would start that for a child.
const NODE_PATH_FIX: &str = "--import=data:text/javascript,process.execPath='/usr/local/bin/node'";

pub fn run(name: &str, arguments: &[OsString]) -> Result<()> {
    let (base, layers) = (layer_folder(disk::BASE), [disk::DOCKER, disk::BASE].map(layer_folder));
    let mut places = layers.iter().flat_map(|layer| FOLDERS.map(|folder| layer.join(folder).join(name)));
    let program = places.find(|path| path.exists()).context("this sandbox's base has no such program")?;
    let libraries = std::env::join_paths(layers.iter().map(|layer| layer.join(LIBRARIES)).collect::<Vec<PathBuf>>())?;
    let mut command = Command::new(base.join(LOADER));
    command.args(["--inhibit-cache", "--argv0", name, "--library-path"]).arg(libraries).arg(program);
    match name {
        "modprobe" => command.arg("--dirname").arg(&base),
        "node" => command.arg(NODE_PATH_FIX),
        "git" => {
            command.env("GIT_EXEC_PATH", GIT_LINKS).env("GIT_TEMPLATE_DIR", base.join("usr/share/git-core/templates"))
        }
        _ => &mut command,
    };
    Err(command.args(arguments).exec().into())
}
