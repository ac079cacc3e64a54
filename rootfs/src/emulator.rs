//! QEMU from the guest's Debian release, with the libraries that it was built for.

use crate::debian::{Archive, all_entries};
use crate::{Digest, Draft, Error};

const LIBRARIES: &str = "usr/lib/x86_64-linux-gnu/";

/// Keeps the named programs and firmware, and every shared library under each name that it has. Gives file names
/// and their blobs, for [`crate::Store::folder_of`].
pub fn fetch(archive: &Archive<'_>, draft: &mut Draft<'_>, files: &[&str]) -> Result<Vec<(String, Digest)>, Error> {
    let debs = archive.fetch("Downloading the emulator", &archive.closure(&["qemu-system-x86"])?)?;
    let is_wanted = |path: &str| match path.strip_prefix(LIBRARIES) {
        Some(name) => !name.contains('/') && name.contains(".so"),
        None => {
            (path.starts_with("usr/bin/") || path.starts_with("usr/share/qemu/")) && files.contains(&file_name(path))
        }
    };
    let (links, regular): (Vec<_>, Vec<_>) =
        all_entries(&debs, is_wanted)?.into_iter().partition(|entry| entry.kind.is_symlink());
    let mut kept = Vec::new();
    for entry in regular.iter().filter(|entry| entry.kind.is_file()) {
        kept.push((file_name(&entry.path).to_owned(), draft.keep_bytes(&entry.contents)?));
    }
    for link in links {
        let target = String::from_utf8_lossy(&link.contents);
        if let Some((_, digest)) = kept.iter().find(|(name, _)| name == file_name(&target)) {
            kept.push((file_name(&link.path).to_owned(), digest.clone()));
        }
    }
    Ok(kept)
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}
