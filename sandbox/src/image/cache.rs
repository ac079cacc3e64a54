//! `vmrun image ls`, `rm` and `prune`. A kept sandbox has its own links to its layers, so none of this can harm one.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::Result;
use serde::Serialize;
use vmrun_rootfs::{Listed, Progress};

use crate::state::Name;
use crate::{Folders, Handle};

#[derive(Serialize)]
pub struct Cached {
    pub name: String,
    pub about: String,
    pub bytes: u64,
    /// Seconds since 1970.
    pub last_used: u64,
    /// The sandboxes that boot from it. Its room is free only once they are gone too.
    pub used_by: Vec<Name>,
}

pub(super) const TEMPLATES: &str = "templates";

pub fn list(folders: &Folders) -> Result<Vec<Cached>> {
    let files = |folder: &Path| {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect::<Vec<_>>()
    };
    let identities = |paths: &[PathBuf]| -> HashSet<_> {
        paths.iter().flat_map(fs::metadata).map(|file| (file.dev(), file.ino())).collect()
    };
    let sandboxes: Vec<_> =
        Handle::all(folders)?.into_iter().map(|handle| (identities(&files(&handle.folder)), handle.name)).collect();
    let templates = files(&folders.cache.join(TEMPLATES));
    let used_at = templates.iter().filter_map(|path| fs::metadata(path).ok()?.accessed().ok()).max();
    let templates =
        used_at.map(|used_at| Listed { key: TEMPLATES.into(), about: String::new(), blobs: templates, used_at });
    let describe = |Listed { key, about, blobs, used_at }: Listed| {
        // Two bases can have one kernel, so each is known by its largest part.
        let largest = blobs.iter().flat_map(fs::metadata).max_by_key(fs::Metadata::len);
        let own = largest.map(|file| (file.dev(), file.ino()));
        Cached {
            name: key,
            about,
            bytes: blobs.iter().flat_map(fs::metadata).map(|file| file.blocks() * 512).sum(),
            last_used: used_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
            used_by: sandboxes
                .iter()
                .filter(|(held, _)| own.is_some_and(|own| held.contains(&own)))
                .map(|(_, name)| name.clone())
                .collect(),
        }
    };
    let mut all: Vec<_> = folders.store()?.list().into_iter().chain(templates).map(describe).collect();
    all.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(all)
}

/// Also removes what builds that were cut short have left.
pub fn remove(folders: &Folders, chosen: &[&Cached], progress: &dyn Progress) -> Result<()> {
    let (templates, keys): (Vec<_>, Vec<_>) =
        chosen.iter().map(|cached| cached.name.clone()).partition(|name| name == TEMPLATES);
    templates.iter().try_for_each(|name| fs::remove_dir_all(folders.cache.join(name)))?;
    Ok(folders.store()?.remove(&keys, progress)?)
}
