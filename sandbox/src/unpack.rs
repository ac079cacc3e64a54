//! Writes a tar archive from a guest into a fresh folder on the host. Only files, folders and links that stay inside
//! are made, and the links come last, so that nothing is ever written through one.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::EntryType;

const MAX_BYTES: u64 = 64 << 30;
const MAX_ENTRIES: usize = 1_000_000;
const MAX_DEPTH: usize = 200;
/// The library reads long names and other headers into memory, at whatever size they claim.
const MAX_HEADER_BYTES: u64 = 32 << 10;
const MAX_LINK_BYTES: usize = 32 << 20;

struct Rationed<'a> {
    source: &'a mut dyn Read,
    left: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer)?;
        self.left
            .set(self.left.get().checked_sub(read as u64).ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(read)
    }
}

/// The archive's one top entry becomes `to`, which must not exist. Gives the first few entries that were left out,
/// among them those under it whose paths are `unwanted`.
pub fn unpack(source: &mut dyn Read, to: &Path, unwanted: fn(&[u8]) -> bool) -> Result<Vec<PathBuf>> {
    let left = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed { source, left: &left });
    let (mut links, mut left_out, mut bytes, mut link_bytes) = (Vec::new(), Vec::new(), 0u64, 0);
    for (count, entry) in archive.entries()?.enumerate() {
        let mut entry = entry?;
        bytes = bytes.saturating_add(entry.size());
        ensure!(
            count < MAX_ENTRIES && bytes <= MAX_BYTES,
            "it is over the limit of {MAX_ENTRIES} files or {} GiB",
            MAX_BYTES >> 30
        );
        let name = entry.path()?.into_owned();
        let parts: Vec<_> = name.components().filter(|part| *part != Component::CurDir).collect();
        let is_plain = parts.len() <= MAX_DEPTH && parts.iter().all(|part| matches!(part, Component::Normal(_)));
        let Some((_, inside)) = parts.split_first().filter(|_| is_plain) else {
            bail!("it has an entry named {name:?}")
        };
        let path = inside.iter().fold(to.to_owned(), |path, part| path.join(part));
        left.set(entry.size() + MAX_HEADER_BYTES);
        let is_wanted = !unwanted(inside.iter().collect::<PathBuf>().as_os_str().as_encoded_bytes());
        let made = match (
            is_wanted.then(|| entry.header().entry_type()),
            entry.link_name()?.map(|target| target.into_owned()),
        ) {
            (Some(EntryType::Directory), _) => fs::create_dir(&path),
            (Some(EntryType::Regular), _) => {
                let mode = if entry.header().mode()? & 0o100 == 0 { 0o666 } else { 0o777 };
                let file = File::options().write(true).create_new(true).mode(mode).open(&path);
                file.and_then(|mut file| io::copy(&mut entry, &mut file)).and_then(|copied| {
                    match copied == entry.size() {
                        true => Ok(()),
                        false => Err(io::ErrorKind::UnexpectedEof.into()),
                    }
                })
            }
            // Its folder exists by now as a real one, so no other link can take that folder's place.
            (Some(EntryType::Symlink), Some(target))
                if stays_inside(&target, inside.len()) && path.parent().is_some_and(Path::is_dir) =>
            {
                link_bytes += target.as_os_str().len() + path.as_os_str().len();
                ensure!(link_bytes <= MAX_LINK_BYTES, "it has too many links");
                links.push((target, path));
                Ok(())
            }
            _ => {
                left_out.extend((left_out.len() < 10).then(|| name.clone()));
                Ok(())
            }
        };
        made.and_then(|()| io::copy(&mut entry, &mut io::sink())).with_context(|| format!("cannot write {name:?}"))?;
        left.set(MAX_HEADER_BYTES);
    }
    links.into_iter().try_for_each(|(target, path)| symlink(target, path))?;
    Ok(left_out)
}

/// It may climb first, through real folders, and then only descend: after another link, `..` could be anywhere.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let parts: Vec<_> = target.components().filter(|part| *part != Component::CurDir).collect();
    let climbs = parts.iter().take_while(|part| **part == Component::ParentDir).count();
    climbs < depth && parts[climbs..].iter().all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use proptest::prelude::*;

    use super::*;

    /// A name that ends in a slash is a folder, and one with a target is a link.
    fn archive(entries: &[(&str, &str)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for (name, target) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            let kind = if name.ends_with('/') {
                EntryType::Directory
            } else if target.is_empty() {
                EntryType::Regular
            } else {
                EntryType::Symlink
            };
            header.set_entry_type(kind);
            header.set_mode(0o6777);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn h5_links_that_stay_inside_are_kept_and_others_are_named() {
        let folder = tempfile::tempdir().unwrap();
        let to = folder.path().join("out");
        let entries =
            [("x/", ""), ("x/a/", ""), ("x/f", ""), ("x/a/in", "../f"), ("x/up", ".."), ("x/key", "/etc/passwd")];
        assert_eq!(unpack(&mut &archive(&entries)[..], &to, |_| false).unwrap(), ["x/up", "x/key"].map(Path::new));
        assert_eq!(fs::metadata(to.join("a/in")).unwrap().permissions().mode() & 0o7100, 0o100);
    }

    #[test]
    fn a_name_that_never_ends_is_refused() {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 32);
        header.set_cksum();
        let error = unpack(&mut header.as_bytes().chain(io::repeat(b'a')), Path::new("/none"), |_| false).unwrap_err();
        assert!(format!("{error:#}").contains("a header is too long"));
    }

    proptest! {
        #[test]
        fn h5_nothing_is_made_outside_and_no_link_leads_there(entries in prop::collection::vec((r"x(/(a|b|\.\.)){1,3}/?", r"(/?(\.|\.\.|a|b)(/(\.\.|a|b)){0,2})?"), 0..8)) {
            let folder = tempfile::tempdir().unwrap();
            let outer = folder.path().canonicalize().unwrap();
            let entries: Vec<_> = [("x/", "")].into_iter().chain(entries.iter().map(|(name, target)| (&**name, &**target))).collect();
            let _ = unpack(&mut &archive(&entries)[..], &outer.join("out"), |_| false);
            prop_assert_eq!(fs::read_dir(&outer).unwrap().count(), 1);
            for (name, _) in &entries[1..] {
                let found = outer.join("out").join(&name[2..]).canonicalize();
                prop_assert!(name.contains("..") || found.is_err() || found.is_ok_and(|path| path.starts_with(outer.join("out"))));
            }
        }
    }

    #[test]
    fn an_entry_that_is_too_large_or_too_deep_is_refused_by_its_header() {
        for (name, size, reason) in
            [("x".into(), MAX_BYTES + 1, "over the limit"), (["a"; MAX_DEPTH + 1].join("/"), 0, "an entry named")]
        {
            let (mut builder, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
            header.set_size(size);
            builder.append_data(&mut header, name, io::empty()).unwrap();
            let error = unpack(&mut &builder.into_inner().unwrap()[..], Path::new("/none"), |_| false).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
}
