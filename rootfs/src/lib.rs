//! What a guest's root is made of: Debian's packages, OCI images, layers, and the store that keeps them.
//!
//! This crate fetches and checks. It describes builds and runs no machine, and it never unpacks an archive to a
//! path that the archive chose.

pub mod debian;
mod download;
pub mod emulator;
pub mod npm;
pub mod oci;
pub mod recipe;
pub mod registries;
mod store;

use std::io;
use std::path::{Path, PathBuf};

pub use crate::store::{Digest, Draft, Listed, Store};

/// Where long work reports to.
pub trait Progress: Sync {
    /// Begins a step, which ends the one before.
    fn step(&self, title: &str, size: Size);
    fn advance(&self, amount: u64);
    /// Something that the user should read, which stays on the screen.
    fn note(&self, text: &str);
}

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
pub enum Size {
    Unknown,
    Bytes(u64),
    Items(u64),
}

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {path}")]
    File { path: PathBuf, source: io::Error },
    #[error("cannot download {url}")]
    Download { url: String, source: Cause },
    #[error("{url} does not match its checksum")]
    Checksum { url: String },
    #[error("the release file of {suite} cannot be trusted: {reason}")]
    Untrusted { suite: String, reason: String },
    #[error("cannot read {what}")]
    Malformed { what: String, source: Cause },
    #[error("{0}")]
    Image(String),
    #[error("Debian's archive has no package {0}")]
    NoPackage(String),
    #[error("cannot find a Debian mirror in {place}; set `debian-mirror` and `debian-keyring` in config.toml")]
    NoMirror { place: String, source: Cause },
}

/// The HTTP clients have no default, and panic without one.
#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is a far larger C build")]
fn choose_tls_provider() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Adds to an error what it was about.
trait About<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
    fn reading(self, what: &str) -> Result<T, Error>;
}

impl<T, E: Into<Cause>> About<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|source| Error::File { path: path.into(), source: io::Error::other(source) })
    }

    fn reading(self, what: &str) -> Result<T, Error> {
        self.map_err(|source| Error::Malformed { what: what.into(), source: source.into() })
    }
}

#[cfg(test)]
struct Silent;

#[cfg(test)]
impl Progress for Silent {
    fn step(&self, _: &str, _: Size) {}
    fn advance(&self, _: u64) {}
    fn note(&self, _: &str) {}
}
