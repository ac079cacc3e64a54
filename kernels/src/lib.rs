//! The guest's kernel, which is Debian's stock cloud kernel, and the initramfs that goes with it.

mod image;
pub mod initramfs;
mod modules;

use serde::{Deserialize, Serialize};
use vmrun_rootfs::debian::{Archive, Deb};
use vmrun_rootfs::{Digest, Draft};

/// Depends on the package of the current kernel.
const META_PACKAGE: &str = "linux-image-cloud-amd64";

/// What init needs before it has a root. All other modules are in the base layer.
pub const BOOT_MODULES: [&str; 9] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_rng",
    "virtio_balloon",
    "nd_pmem",
    "virtio_pmem",
    "vmw_vsock_virtio_transport",
    "erofs",
    "overlay",
];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Kernel {
    pub release: String,
    /// The uncompressed ELF file.
    pub image: Digest,
    /// An initramfs that holds the boot modules.
    pub modules: Digest,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Rootfs(#[from] vmrun_rootfs::Error),
    #[error("the kernel's package has no {0}")]
    Missing(String),
    #[error("cannot unpack the kernel")]
    Unpack(#[from] std::io::Error),
}

/// Downloads the kernel and keeps what it takes to boot. Also gives its package, for the other modules.
pub fn fetch(archive: &Archive<'_>, draft: &mut Draft<'_>) -> Result<(Kernel, Deb), Error> {
    let mut packages = archive.closure(&[META_PACKAGE])?;
    packages.retain(|package| package.name.starts_with("linux-image-") && package.name != META_PACKAGE);
    let deb = archive.fetch("Downloading the kernel", &packages)?.pop().ok_or(Error::Missing("kernel".into()))?;
    let entries = deb.entries(|path| path.starts_with("boot/vmlinuz-") || path.ends_with(".ko.xz"))?;
    let (release, compressed) = entries
        .iter()
        .find_map(|entry| Some((entry.path.strip_prefix("boot/vmlinuz-")?.to_owned(), &entry.contents)))
        .ok_or(Error::Missing("vmlinuz".into()))?;
    let image = draft.keep_bytes(&image::unpack(compressed)?)?;
    let modules = draft.keep_bytes(&initramfs::of_modules(&modules::in_load_order(&entries, &BOOT_MODULES)?)?)?;
    Ok((Kernel { release, image, modules }, deb))
}

/// Keeps a user's own kernel, which has its drivers built in.
pub fn adopt(bytes: &[u8], draft: &mut Draft<'_>) -> Result<Kernel, Error> {
    let (image, modules) = (draft.keep_bytes(&image::unpack(bytes)?)?, draft.keep_bytes(&initramfs::of_modules(&[])?)?);
    Ok(Kernel { release: "the user's own".into(), image, modules })
}
