//! Applies one layer of an OCI image to a tree, as `layer.md` of the image specification says.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, XattrFlags, lsetxattr, mknodat};
use tar::{Archive, Entry, EntryType};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &str = ".wh..wh..opq";

pub fn apply(input: impl Read, root: &Path) -> Result<()> {
    let mut archive = Archive::new(BufReader::with_capacity(256 << 10, input));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(true);
    // A whiteout hides only what the layers below have, wherever it comes in the archive.
    let mut written = HashSet::new();
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        add(&mut entry, root, &under(root, &name)?, &mut written)
            .with_context(|| format!("cannot unpack {}", name.display()))?;
    }
    Ok(io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)?)
}

fn under(root: &Path, name: &Path) -> Result<PathBuf> {
    ensure!(!name.components().any(|part| part == Component::ParentDir), "{} leads out of the image", name.display());
    Ok(root.components().chain(name.components().filter(|part| matches!(part, Component::Normal(_)))).collect())
}

fn add(entry: &mut Entry<'_, impl Read>, root: &Path, path: &Path, written: &mut HashSet<PathBuf>) -> Result<()> {
    let (Some(folder), Some(name)) = (path.parent().filter(|_| path != root), path.file_name()) else { return Ok(()) };
    if name == OPAQUE {
        return Ok(clear(folder, written)?);
    } else if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
        ensure!(!matches!(hidden, b"" | b"." | b".."), "it is a whiteout of nothing");
        return Ok(hide(&folder.join(OsStr::from_bytes(hidden)), written)?);
    }
    let kind = entry.header().entry_type();
    if written.insert(folder.into()) {
        written.extend(folder.ancestors().map(Into::into));
        fs::create_dir_all(folder)?;
    }
    written.insert(path.into());
    if path.symlink_metadata().is_ok_and(|found| !(found.is_dir() && kind.is_dir())) {
        remove(path)?;
    }
    let attributes = attributes(entry)?;
    match kind {
        EntryType::Link => fs::hard_link(under(root, &entry.link_name()?.context("it links to nothing")?)?, path)?,
        EntryType::Fifo => mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(entry.header().mode()?), 0)?,
        // The kernel fills `/dev`, and one device number would be a whiteout to the overlay.
        EntryType::Char | EntryType::Block => return Ok(()),
        _ => drop(entry.unpack(path)?),
    }
    // Links take none, and an image works without those that a file system refuses.
    attributes.iter().for_each(|(name, value)| _ = lsetxattr(path, &**name, value, XattrFlags::empty()));
    Ok(())
}

fn attributes(entry: &mut Entry<'_, impl Read>) -> io::Result<Vec<(String, Vec<u8>)>> {
    let records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let named = records.filter_map(|record| Some((record.key().ok()?.strip_prefix("SCHILY.xattr.")?, record)));
    let wanted = named.filter(|(name, _)| name.starts_with("user.") || *name == "security.capability");
    Ok(wanted.map(|(name, record)| (name.into(), record.value_bytes().into())).collect())
}

fn hide(path: &Path, written: &HashSet<PathBuf>) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(_) if !written.contains(path) => remove(path),
        Ok(found) if found.is_dir() => clear(path, written),
        _ => Ok(()),
    }
}

fn clear(folder: &Path, written: &HashSet<PathBuf>) -> io::Result<()> {
    fs::read_dir(folder).into_iter().flatten().try_for_each(|child| hide(&child?.path(), written))
}

fn remove(path: &Path) -> io::Result<()> {
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    /// A name that ends in a slash is a folder, and `a=b` is a hard link to `b`.
    fn apply_names(root: &Path, names: &[&str]) -> Result<()> {
        let mut archive = tar::Builder::new(Vec::new());
        for name in names {
            let (name, target) = name.split_once('=').unwrap_or((name, ""));
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            let plain = if name.ends_with('/') { EntryType::Directory } else { EntryType::Regular };
            header.set_entry_type(if target.is_empty() { plain } else { EntryType::Link });
            header.set_link_name_literal(target).unwrap();
            header.set_mode(0o755);
            header.set_size(0);
            header.set_uid(rustix::process::getuid().as_raw().into());
            header.set_gid(rustix::process::getgid().as_raw().into());
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        apply(&archive.into_inner().unwrap()[..], root)
    }

    #[test]
    fn whiteouts_hide_only_what_is_below_and_links_and_kinds_cross_layers() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        apply_names(root, &["./", "gone/a", "opaque/old", "opaque/both/old", "kept", "kind/a", "again"]).unwrap();
        let upper = ["opaque/both/new", "opaque/.wh..wh..opq", ".wh.gone", "/link=kept", "kind", "again", ".wh.again"];
        apply_names(root, &upper).unwrap();
        let paths = ["gone", "opaque/old", "opaque/both/old", "kind/a", "opaque/both/new", "kind", "again"];
        assert_eq!(paths.map(|path| root.join(path).exists()), [false, false, false, false, true, true, true]);
        assert_eq!(root.join("link").metadata().unwrap().nlink(), 2);
        for name in ["../outside", "link=../outside", "opaque/.wh..."] {
            assert!(apply_names(root, &[name]).is_err(), "{name}");
        }
    }
}
