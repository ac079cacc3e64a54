//! Reads apt's sources and Debian's keyring out of a container image.

use std::io::{self, Read};

use super::mirror::System;
use crate::oci::Registry;
use crate::{Cause, Progress};

/// The official image is one layer of about 30 MB.
const MAX_IMAGE_BYTES: u64 = 256 << 20;
const MAX_FILE_BYTES: u64 = 4 << 20;

pub fn read(image: &str, progress: &dyn Progress) -> Result<System, Cause> {
    let (downloads, mut system) = (tempfile::tempdir()?, System::default());
    let image = Registry::open(&image.parse()?, None, None)?.pull(downloads.path(), Some(MAX_IMAGE_BYTES), progress)?;
    for layer in &image.layers {
        let mut archive = tar::Archive::new(layer.open()?);
        for entry in archive.entries()? {
            let entry = entry?;
            let path = entry.path()?.to_string_lossy().trim_start_matches("./").to_owned();
            // Debian 13 keeps the keyring as `.pgp`, and `.gpg` is a link to it.
            let is_keyring = path.starts_with("usr/share/keyrings/debian-archive-keyring.");
            if entry.header().entry_type().is_file() && (is_keyring || path.starts_with("etc/apt/sources.list")) {
                let mut bytes = Vec::new();
                entry.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
                if is_keyring {
                    system.keyring = Some(bytes)
                } else {
                    system.source_lists.push(String::from_utf8(bytes)?)
                }
            }
        }
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
    }
    Ok(system)
}
