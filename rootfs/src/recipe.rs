//! What builders run. Each script that makes a layer writes it to the output disk and ends by printing its size.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use rayon::prelude::*;
use vmrun_protocol::process::{Command, View};
use vmrun_protocol::{HELPER, User};

use crate::debian::Deb;
use crate::{About, Digest, Error};

/// What the builder's initramfs needs besides the essential packages.
pub const BUILDER_PACKAGES: [&str; 4] = ["mawk", "mount", "e2fsprogs", "erofs-utils"];

/// What the base has besides those. `attr` is for making layers, `kmod` loads modules on demand, and `rsync` and the
/// SFTP server are the far ends of `vmrun ssh`.
pub const BASE_PACKAGES: [&str; 28] = [
    "apt",
    "attr",
    "build-essential",
    "ca-certificates",
    "curl",
    "file",
    "git",
    "iproute2",
    "jq",
    "kmod",
    "less",
    "nano",
    "ncurses-term",
    "netbase",
    "nodejs",
    "npm",
    "openssh-sftp-server",
    "passwd",
    "pkgconf",
    "procps",
    "python-is-python3",
    "python3-pip",
    "python3-venv",
    "ripgrep",
    "rsync",
    "sudo",
    "tzdata",
    "unzip",
];

const LAYER_TOOLS: &str = include_str!("../recipes/layer.sh");
const BASE: &str = include_str!("../recipes/base.sh");
const BLANK_DISK: &str = include_str!("../recipes/blank-disk.sh");
const PACKAGE_TOOLS: &str = include_str!("../recipes/packages.sh");
const DOCKER: &str = include_str!("../recipes/docker.sh");
const TOOLCHAIN: &str = include_str!("../recipes/toolchain.sh");
const CAPTURE: &str = include_str!("../recipes/capture.sh");
const DOCKERFILE: &str = include_str!("../recipes/dockerfile.sh");
/// Where a builder unpacks an image.
const IMAGE_ROOT: &str = "/run/vmrun/disk/layer";
const PROBE: &str = include_str!("../recipes/probe.sh");

/// Changes whenever a recipe does, so that what was built from the old one is not used.
pub fn version() -> Digest {
    let packages = [&BUILDER_PACKAGES[..], &BASE_PACKAGES].concat().join(" ");
    Digest::of_parts(&[crate::debian::RELEASE, &packages, LAYER_TOOLS, BASE].map(str::as_bytes))
}

/// A script that may call the functions of `recipes/layer.sh`.
pub fn layer(script: &str, arguments: impl IntoIterator<Item = OsString>) -> Command {
    Command::script(&format!("{LAYER_TOOLS}{script}"), arguments, User::Root, View::Sandbox)
}

/// Runs in the builder's initramfs, reads [`write_packages`], and prints a line for each step of `dpkg`.
pub fn base(essential_count: usize, apt_sources: &str) -> Command {
    layer(BASE, [essential_count.to_string().into(), apt_sources.into()])
}

pub fn blank_disk() -> Command {
    layer(BLANK_DISK, [])
}

pub fn docker() -> Command {
    layer(&format!("{PACKAGE_TOOLS}{DOCKER}"), [])
}

/// Prints a `step` for each of `names`, and a `note` for a version that it could not get.
pub fn toolchains(names: &[String]) -> Command {
    Command::script(&format!("{PACKAGE_TOOLS}{TOOLCHAIN}"), names.iter().map(Into::into), User::Root, View::Sandbox)
}

pub fn packages(names: &[String]) -> Command {
    let script = format!("{PACKAGE_TOOLS}install_packages -- \"$@\"");
    Command::script(&script, names.iter().map(Into::into), User::Root, View::Sandbox)
}

/// Makes a layer of what a builder has written, without the paths in `left_out`.
pub fn capture(project: Option<&Path>, left_out: impl IntoIterator<Item = OsString>) -> Command {
    let arguments = [project.unwrap_or("".as_ref()).into()].into_iter().chain(left_out);
    Command { view: View::Tools, ..layer(CAPTURE, arguments) }
}

/// Reads one layer of an OCI image.
pub fn unpack_layer() -> Command {
    Command::script(&format!("exec {HELPER} unpack-layer {IMAGE_ROOT}"), [], User::Root, View::Sandbox)
}

/// Does what [`unpack_layer`] does for the image that these arguments of `docker build` make, and prints its `config`.
pub fn dockerfile(arguments: impl IntoIterator<Item = OsString>) -> Command {
    Command::script(DOCKERFILE, [IMAGE_ROOT.into()].into_iter().chain(arguments), User::Root, View::Sandbox)
}

/// Makes a layer of the image that was unpacked, for `user` to work in.
pub fn finish_image(user: &str) -> Command {
    layer(&format!("{HELPER} adapt-image {IMAGE_ROOT} \"$1\"\nwrite_layer {IMAGE_ROOT}"), [user.into()])
}

/// Fetches one fixed package with `client`, which is `npm` or `pip`, and prints the URLs of npm's registries.
pub fn probe(client: &str) -> Command {
    Command::script(PROBE, [client.into()], User::Agent, View::Sandbox)
}

/// Writes the input of [`base`]: the packages, numbered in the order to install them, and the kernel's modules.
pub fn write_packages(packages: &[Deb], kernel: &Deb, output: impl Write) -> Result<(), Error> {
    let mut named: Vec<_> = packages.iter().enumerate().map(|(index, deb)| (format!("{index:04}.deb"), deb)).collect();
    named.push(("kernel".into(), kernel));
    let mut archive = tar::Builder::new(output);
    // A few at a time, since each is whole in memory.
    for batch in named.chunks(16) {
        let contents: Vec<_> = batch.par_iter().map(|(_, deb)| deb.uncompressed()).collect::<Result<_, _>>()?;
        for ((name, _), bytes) in batch.iter().zip(contents) {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(0o644);
            archive.append_data(&mut header, name, &bytes[..]).reading("the builder's input")?;
        }
    }
    archive.finish().map_err(io::Error::other).reading("the builder's input")
}
