//! Parts of an initramfs. The kernel unpacks one archive after another, so parts are simply joined.

use std::collections::HashMap;
use std::io::{self, Write};

use cpio::NewcBuilder;
use vmrun_rootfs::debian::Entry;

const FOLDER: u32 = 0o04_0000;
const FILE: u32 = 0o10_0000;
const LINK: u32 = 0o12_0000;

/// The part with vmrun's own init, which is made at each start, so that a new vmrun needs no new image.
pub fn of_init(init: &[u8]) -> io::Result<Vec<u8>> {
    archive([("init".into(), FILE | 0o755, init)])
}

pub(crate) fn of_modules(modules: &[(String, Vec<u8>)]) -> io::Result<Vec<u8>> {
    let files = modules
        .iter()
        .enumerate()
        .map(|(index, (name, bytes))| (format!("modules/{index:02}-{name}.ko"), FILE | 0o644, &bytes[..]));
    archive(std::iter::once(("modules".into(), FOLDER | 0o755, &[][..])).chain(files))
}

/// The files of some packages, as the root of the builder that installs the base.
pub fn of_packages(entries: &[Entry]) -> io::Result<Vec<u8>> {
    let by_path: HashMap<_, _> = entries.iter().map(|entry| (entry.path.as_bytes(), entry)).collect();
    archive(entries.iter().filter_map(|entry| {
        let target = entry.contents.strip_prefix(b"./").filter(|_| entry.kind.is_hard_link());
        let source = target.map_or(Some(entry), |target| by_path.get(target).copied())?;
        let kind = if source.kind.is_dir() {
            FOLDER
        } else if source.kind.is_symlink() {
            LINK
        } else {
            FILE
        };
        Some((entry.path.clone(), kind | entry.mode & 0o7777, &source.contents[..]))
    }))
}

fn archive<'a>(entries: impl IntoIterator<Item = (String, u32, &'a [u8])>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (path, mode, contents) in entries {
        let mut entry =
            NewcBuilder::new(&path).mode(mode).write(&mut bytes, contents.len().try_into().map_err(io::Error::other)?);
        entry.write_all(contents)?;
        entry.finish()?;
    }
    cpio::newc::trailer(bytes)
}
