//! What fixed recipes of ours make, for all projects alike: toolchains, Docker, and a user's own kernel.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vmrun_kernels::Kernel;
use vmrun_rootfs::{Digest, Draft, Size, recipe};

use super::builder::Builder;
use super::{Base, Images, Stack, file_identity, key, script_identity};
use crate::network::Network;
use crate::settings::Toolchain;

const MAX_KERNEL_BYTES: u64 = 2 << 30;

#[derive(Serialize, Deserialize)]
struct Installed {
    layer: Digest,
    /// Which versions could not be had.
    notes: Vec<String>,
}

impl Images<'_> {
    pub(super) fn toolchains(&self, base: &Base, wanted: &[Toolchain]) -> Result<Digest> {
        let names: Vec<_> = wanted.iter().map(Toolchain::to_string).collect();
        let (install, capture) = (recipe::toolchains(&names), recipe::capture(None, []));
        let key = key("toolchain", &[base.layer.as_str().as_bytes(), &script_identity([&install, &capture])]);
        let built = self.store.get_or_build(
            &key,
            self.progress,
            |_| !self.rebuild,
            |draft| -> Result<_> {
                draft.about = names.join(", ");
                let ((mut builder, _network), mut notes) = (self.downloading_builder(base, draft)?, Vec::new());
                builder.run(install, &mut io::empty(), |line| match line.split_once(' ') {
                    Some(("step", title)) => self.progress.step(title, Size::Unknown),
                    Some(("note", text)) if notes.len() < names.len() => notes.push(text.to_owned()),
                    _ => {}
                })?;
                Ok(Installed { layer: builder.capture(draft, None, [], |_| ())?, notes })
            },
        );
        let Installed { layer, notes } = built.with_context(|| format!("cannot install {}", names.join(", ")))?;
        notes.iter().for_each(|note| self.progress.note(&format!("{note}; `vmrun image build --force` tries again")));
        Ok(layer)
    }

    pub(super) fn docker(&self, base: &Base) -> Result<Digest> {
        let key = key("docker", &[base.layer.as_str().as_bytes(), &script_identity([&recipe::docker()])]);
        let built = self.store.get_or_build(
            &key,
            self.progress,
            |_| true,
            |draft| {
                let (builder, _network) = self.downloading_builder(base, draft)?;
                self.progress.step("Installing Docker", Size::Unknown);
                builder.make_layer(draft, recipe::docker(), &mut io::empty(), |_| ())
            },
        );
        built.context("cannot install Docker")
    }

    fn downloading_builder(&self, base: &Base, draft: &Draft<'_>) -> Result<(Builder, Network)> {
        let (network, channel) = self.network_for_packages(base)?;
        let needs = self.needs_for_layer(base, draft)?.with_network(self, &network, channel);
        Ok((Builder::start(self, &Stack::of(base), draft, needs)?, network))
    }

    pub fn own_kernel(&self, path: &Path) -> Result<Kernel> {
        let adopt = || {
            let key = key("kernel", &[path.as_os_str().as_bytes(), file_identity(path)?.as_bytes()]);
            self.store.get_or_build(
                &key,
                self.progress,
                |_| true,
                |draft| -> Result<_> {
                    draft.about = path.display().to_string();
                    ensure!(fs::metadata(path)?.len() <= MAX_KERNEL_BYTES, "it is over {} GiB", MAX_KERNEL_BYTES >> 30);
                    Ok(vmrun_kernels::adopt(&fs::read(path)?, draft)?)
                },
            )
        };
        let hint = "give --kernel a Linux kernel for x86-64, such as the one that kernels/build.sh makes";
        adopt().with_context(|| crate::Advice::new(format!("cannot use the kernel {}", path.display()), hint))
    }
}
