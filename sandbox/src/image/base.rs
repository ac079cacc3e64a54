//! The kernel and the base layer. They are built together, because the layer holds the kernel's modules.

use std::{fs, io, thread};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vmrun_gateway::policy::Download;
use vmrun_kernels::{Kernel, initramfs};
use vmrun_protocol::{File, User, disk};
use vmrun_rootfs::debian::all_entries;
use vmrun_rootfs::{Digest, Draft, Progress, Size, recipe};

use super::builder::{Builder, LAYER_ROOM_BYTES, Needs, scratch_disk};
use super::registries::{downloads_from, reached};
use super::{Images, Stack, key};
use crate::settings::Settings;
use crate::{Engine, Folders, since_epoch};

const OLD_DAYS: u64 = 30;
const SCRATCH_BYTES: u64 = 16 << 30;

#[derive(Clone, Serialize, Deserialize)]
pub struct Base {
    pub kernel: Kernel,
    pub layer: Digest,
    /// Debian's mirror, and wherever it sent apt.
    pub apt: Vec<Download>,
    /// Seconds since 1970.
    built_at: u64,
}

/// Builds the base again, from the packages that Debian has now. Until that has worked, the old one stays.
pub fn update_base(folders: &Folders, settings: &Settings, progress: &dyn Progress) -> Result<()> {
    let (images, asked_at) =
        (Images::open(folders, settings, Engine::choose(settings.engine)?, progress)?, since_epoch().as_secs());
    let is_new = |base: &Base| base.built_at > asked_at;
    let built = images.store.get_or_build(&Base::key(settings), progress, is_new, |draft| images.build_base(draft));
    images.blank_disk(&built.context("cannot build the base image")?).map(drop)
}

impl Base {
    pub fn warning(&self) -> Option<String> {
        let days = since_epoch().as_secs().saturating_sub(self.built_at) / 86_400;
        (days >= OLD_DAYS).then(|| {
            format!("the image is {days} days old; `vmrun image update` brings security fixes and newer agents")
        })
    }

    pub fn key(settings: &Settings) -> String {
        let mirrors = format!(
            "{:?}",
            [&settings.debian_mirror, &settings.debian_security_mirror].map(|url| url.as_ref().map(url::Url::as_str))
        );
        key("base", &[recipe::version().as_str(), &vmrun_kernels::BOOT_MODULES.join(" "), &mirrors].map(str::as_bytes))
    }
}

impl Images<'_> {
    pub fn base(&self) -> Result<Base> {
        let built =
            self.store.get_or_build(&Base::key(self.settings), self.progress, |_| true, |draft| self.build_base(draft));
        built.context("cannot build the base image")
    }

    fn build_base(&self, draft: &mut Draft<'_>) -> Result<Base> {
        self.progress.note("building the base image from Debian's packages; later starts use it as it is");
        let (mirror, archive) = self.archive(draft)?;
        let (kernel, kernel_package) = vmrun_kernels::fetch(&archive, draft)?;
        draft.about = format!("Debian, Linux {}", kernel.release);
        // `base-files` goes first, because it has the links from `/bin` and `/lib` into `/usr`.
        let essential = [&["base-files"], &archive.essential()[..], &recipe::BUILDER_PACKAGES].concat();
        let essential_count = archive.closure(&essential)?.len();
        let packages = archive.closure(&[&essential[..], &recipe::BASE_PACKAGES].concat())?;
        let debs = archive.fetch(&format!("Downloading {} packages", packages.len()), &packages)?;

        self.progress.step("Starting the builder", Size::Unknown);
        let is_needed = |path: &str| {
            !["doc", "info", "locale", "man"].iter().any(|name| path.starts_with(&format!("usr/share/{name}/")))
        };
        let root = draft.folder().join("root.cpio");
        fs::write(&root, initramfs::of_packages(&all_entries(&debs[..essential_count], is_needed)?)?)?;
        let mut apt = downloads_from(mirror.suites().into_iter().map(|(url, _)| url), mirror.named_by_user);
        let (network, channel) = self.open_network(apt.clone())?;
        let needs = Needs {
            output_bytes: LAYER_ROOM_BYTES,
            disks: vec![scratch_disk(disk::WRITABLE, &draft.folder().join("scratch"), SCRATCH_BYTES)?],
            initramfs: Some(root),
            network: Some(channel),
            files: vec![File::new("/run/vmrun/ca.pem", network.trust.bundle.clone(), User::Root)],
            // Several CPUs are safe here even if emulated: dpkg and its scripts do not patch their running code.
            cpus: Some(self.settings.cpus_or_all()),
            ..Needs::default()
        };
        let builder = Builder::start(self, &Stack::bare(kernel.clone()), draft, needs)?;

        // dpkg reports on each package twice: when it unpacks it, and when it sets it up.
        self.progress.step("Installing the packages", Size::Items(2 * debs.len() as u64));
        let on_line = |line: &str| match line.split(": ").collect::<Vec<_>>()[..] {
            ["processing", "install" | "configure", _] => self.progress.advance(1),
            ["step", title] => self.progress.step(title, Size::Unknown),
            _ => {}
        };
        let (mut input, output) = io::pipe()?;
        let layer = thread::scope(|scope| {
            let writer = scope.spawn(|| recipe::write_packages(&debs, &kernel_package, output));
            let layer =
                builder.make_layer(draft, recipe::base(essential_count, &mirror.guest_sources()), &mut input, on_line);
            drop(input);
            let written = writer.join().expect("the thread does not panic");
            layer.and_then(|layer| Ok(written.map(|()| layer)?))
        })?;
        apt.extend(reached(network));
        Ok(Base { kernel, layer, apt, built_at: since_epoch().as_secs() })
    }
}
