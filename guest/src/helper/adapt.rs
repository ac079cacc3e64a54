//! Makes an unpacked OCI image fit to be a sandbox's root: it gets a user, `sudo`, and stand-ins for the tools that
//! agents count on. Nothing that the image has of these is replaced, and none of its programs is run.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::Result;
use vmrun_protocol::{CA_BUNDLE, FOREIGN_CA_BUNDLES, HELPER, PATH, USER_HOME, disk};

use super::tools::{GIT_LINKS, GIT_PROGRAMS, LIBRARIES, LOADER};
use super::{link, users};
use crate::account;
use crate::disks::layer_folder;

const TOOLS: &str = "bash cat chmod cp curl cut date diff dirname env find git grep gzip head id jq ln ls mkdir mktemp mv node \
                     ps readlink rg rm rsync scp sed sh sleep sort tail tar tee timeout touch tr uname wc xargs";
/// Scripts name these by their whole path.
const INTERPRETERS: [&str; 3] = ["/bin/bash", "/bin/sh", "/usr/bin/env"];
const GLIBC_PLACES: [&str; 5] =
    ["/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64", "/usr/lib"];

pub fn run(root: &OsString, user: &str) -> Result<()> {
    let (base, own_program) = (layer_folder(disk::BASE), fs::read(HELPER)?);
    let git_programs = git_programs(&base)?;
    super::enter(root)?;
    ["/etc/vmrun", "/run/vmrun", "/tmp", "/usr/local/bin", "/var/log", "/root"]
        .iter()
        .try_for_each(fs::create_dir_all)?;
    fs::set_permissions("/tmp", Permissions::from_mode(0o1777))?;
    // A project may lie anywhere that it does on the host, and the user must be able to walk there.
    fs::set_permissions("/root", Permissions::from_mode(0o755))?;
    ["/etc/hosts", "/.dockerenv"].iter().for_each(|stub| drop(fs::remove_file(stub)));
    link_if_absent("/run", "/var/run")?;
    let id = add_user(user)?;

    if !has("git") {
        git_programs.iter().try_for_each(|(name, target)| link(target, Path::new(GIT_LINKS).join(name)))?;
    }
    if !has("node") {
        // Debian's Node reads parts of itself from there.
        link_if_absent(base.join("usr/share/nodejs"), "/usr/share/nodejs")?;
    }
    TOOLS.split(' ').filter(|tool| !has(tool)).try_for_each(|tool| link(HELPER, format!("/usr/local/bin/{tool}")))?;
    INTERPRETERS.iter().try_for_each(|path| link_if_absent(HELPER, path))?;
    if has("sudo") {
        append("/etc/sudoers", &format!("\n#{id} ALL=(ALL:ALL) NOPASSWD: SETENV: ALL\nDefaults !env_reset\n"))?;
    } else {
        fs::write("/usr/local/bin/sudo", own_program)?;
        fs::set_permissions("/usr/local/bin/sudo", Permissions::from_mode(0o4755))?;
    }
    // Agents are built for glibc. Beside musl, the base's gets in the way of nothing.
    if !GLIBC_PLACES.iter().any(|place| Path::new(place).join("libc.so.6").exists()) {
        link(base.join(LOADER), "/lib64/ld-linux-x86-64.so.2")?;
        link_if_absent(base.join(LIBRARIES), "/lib/x86_64-linux-gnu")?;
    }
    // Red Hat's family has a link here. The sandbox's authority must land where a layer can be rid of it.
    if Path::new("/etc/ssl/certs").is_symlink() {
        fs::remove_file("/etc/ssl/certs")?;
        link(CA_BUNDLE, "/etc/ssl/certs/ca-bundle.crt")?;
    }
    Ok(FOREIGN_CA_BUNDLES.iter().filter(|path| is_there(path)).try_for_each(|path| link(CA_BUNDLE, path))?)
}

/// Each with what its link leads to. Scripts need no loader.
fn git_programs(base: &Path) -> io::Result<Vec<(OsString, PathBuf)>> {
    let describe = |entry: io::Result<fs::DirEntry>| {
        let (entry, mut magic) = (entry?, [0; 4]);
        let _ = io::Read::read_exact(&mut File::open(entry.path())?, &mut magic);
        Ok((entry.file_name(), if magic == *b"\x7fELF" { HELPER.into() } else { entry.path() }))
    };
    fs::read_dir(base.join(GIT_PROGRAMS))?.map(describe).collect()
}

fn add_user(wanted: &str) -> Result<u32> {
    let users::Chosen { passwd, line, home, id, former_id } =
        users::choose(&fs::read_to_string("/etc/passwd").unwrap_or_default(), wanted)?;
    let name = line.split(':').next().unwrap_or_default();
    fs::write("/etc/passwd", passwd).and_then(|()| fs::write(account::FILE, &line))?;
    let lacks = |path: &str, column: usize, value: &str| {
        !fs::read_to_string(path).unwrap_or_default().lines().any(|line| line.split(':').nth(column) == Some(value))
    };
    if lacks("/etc/group", 2, &id.to_string()) {
        append("/etc/group", &format!("{name}:x:{id}:\n"))?;
    }
    // Without an entry there, PAM takes the account for a broken one.
    if is_there("/etc/shadow") && lacks("/etc/shadow", 0, name) {
        append("/etc/shadow", &format!("{name}:*:::::::\n"))?;
    }
    if former_id != id {
        renumber(Path::new("/"), former_id, id)?;
    }
    fs::create_dir_all(&home)?;
    link_if_absent(&home, USER_HOME)?;
    if id == 0 {
        append(&format!("{home}/.gitconfig"), "\n[safe]\n\tdirectory = *\n")?;
    }
    Ok(id)
}

fn renumber(path: &Path, from: u32, to: u32) -> io::Result<()> {
    let found = path.symlink_metadata()?;
    if found.uid() == from {
        lchown(path, Some(to), Some(to))?;
    }
    let mut children = found.is_dir().then(|| fs::read_dir(path)).transpose()?.into_iter().flatten();
    children.try_for_each(|child| renumber(&child?.path(), from, to))
}

fn has(program: &str) -> bool {
    PATH.split(':').any(|folder| is_there(&format!("{folder}/{program}")))
}

fn is_there(path: &str) -> bool {
    Path::new(path).symlink_metadata().is_ok()
}

fn link_if_absent(target: impl AsRef<Path>, path: &str) -> io::Result<()> {
    if is_there(path) { Ok(()) } else { link(target, path) }
}

fn append(path: &str, text: &str) -> io::Result<()> {
    File::options().append(true).create(true).open(path)?.write_all(text.as_bytes())
}
