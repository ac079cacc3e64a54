//! Gets what a sandbox boots from, building whatever the cache lacks. Each build runs in a machine of its own.

mod agent;
mod base;
mod builder;
pub mod cache;
mod dockerfile;
mod oci;
mod project;
mod registries;
mod setup;
mod stack;
mod tools;
mod workshop;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use vmrun_protocol::process::Command;
use vmrun_rootfs::debian::{Archive, Mirror};
use vmrun_rootfs::registries::{Login, Mirrors};
use vmrun_rootfs::{Digest, Draft, Progress, Size, Store, emulator, recipe};
use vmrun_vmm::emulated;

pub use self::agent::{AgentUpdate, update_agents};
pub use self::base::{Base, update_base};
use self::builder::Builder;
pub use self::builder::copy_sparse;
pub use self::oci::archive_identity;
pub use self::registries::{downloads_from, known_registries, users_registries};
pub use self::stack::{Stack, Tree};
use crate::machine::Hardware;
use crate::settings::{Bytes, Settings};
use crate::{Engine, Folders};

pub struct Images<'a> {
    pub store: Store,
    pub hardware: Hardware,
    pub mirrors: Mirrors,
    /// Whether an image, a toolchain and a set-up are made again even if they are in the cache.
    pub rebuild: bool,
    logins: Vec<Login>,
    folders: &'a Folders,
    settings: &'a Settings,
    progress: &'a dyn Progress,
}

impl<'a> Images<'a> {
    /// Fetches the emulator too, if the engine needs it.
    pub fn open(
        folders: &'a Folders,
        settings: &'a Settings,
        engine: Engine,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let (mirrors, logins) = users_registries(folders);
        let templates = Some(folders.cache.join(cache::TEMPLATES));
        let hardware =
            Hardware { emulator: None, templates, cpus: settings.cpu_count(), memory_mib: settings.memory_mib() };
        let mut images =
            Self { store: folders.store()?, hardware, mirrors, rebuild: false, logins, folders, settings, progress };
        images.hardware.emulator = (engine == Engine::Emulated).then(|| images.emulator()).transpose()?;
        Ok(images)
    }

    fn emulator(&self) -> Result<PathBuf> {
        let wanted = [&emulated::FIRMWARE[..], &[emulated::PROGRAM]].concat();
        let key = key("emulator", &[vmrun_rootfs::debian::RELEASE.as_bytes(), wanted.join(" ").as_bytes()]);
        let files = self.store.get_or_build(
            &key,
            self.progress,
            |_| true,
            |draft| -> Result<_> { Ok(emulator::fetch(&self.archive(draft)?.1, draft, &wanted)?) },
        )?;
        Ok(self.store.folder_of(&files)?)
    }

    fn archive(&self, draft: &Draft<'_>) -> Result<(Mirror, Archive<'a>)> {
        let mirror = Mirror::find(&self.settings.mirror(), Path::new("/"), self.progress)?;
        let archive = Archive::open(&mirror, draft.downloads(), self.progress)?;
        Ok((mirror, archive))
    }

    /// A formatted, empty disk of the size that the settings ask for.
    pub fn blank_disk(&self, base: &Base) -> Result<PathBuf> {
        let bytes = self.settings.disk_bytes();
        let identity: [&[u8]; 3] =
            [&bytes.to_le_bytes(), base.layer.as_str().as_bytes(), &script_identity([&recipe::blank_disk()])];
        let digest = self.store.get_or_build(
            &key("blank-disk", &identity),
            self.progress,
            |_| true,
            |draft| -> Result<_> {
                draft.about = Bytes(bytes).to_string();
                self.progress.step(&format!("Formatting a disk of {}", Bytes(bytes)), Size::Unknown);
                let mut builder = Builder::start(
                    self,
                    &Stack::of(base),
                    draft,
                    builder::Needs { output_bytes: bytes, ..Default::default() },
                )?;
                builder.run(recipe::blank_disk(), &mut io::empty(), |_| ())?;
                Ok(draft.keep_as(&builder.finish(), Digest::of_parts(&identity))?)
            },
        )?;
        Ok(self.store.blob(&digest))
    }
}

/// A record's name: what it is, and the start of a digest of all that went into it.
fn key(kind: &str, inputs: &[&[u8]]) -> String {
    format!("{kind}-{:.16}", Digest::of_parts(inputs).as_str())
}

/// What a recipe consists of, for a [`key`].
fn script_identity<'a>(commands: impl IntoIterator<Item = &'a Command>) -> Vec<u8> {
    commands.into_iter().flat_map(|command| command.arguments.join("\0".as_ref()).into_encoded_bytes()).collect()
}

/// It differs once the file has been written to. Reading all of it at each start would take too long.
fn file_identity(path: &Path) -> Result<String> {
    let file = std::fs::metadata(path)?;
    anyhow::ensure!(file.is_file(), "it is not a file");
    Ok(format!("{:?}", (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
}
