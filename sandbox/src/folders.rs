//! Where vmrun keeps things, by the XDG conventions.

use std::path::PathBuf;

use anyhow::{Context, Result};
use etcetera::base_strategy::{BaseStrategy, Xdg};
use vmrun_rootfs::Store;

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Folders {
    pub home: PathBuf,
    /// The folder for all programs' configuration, not only ours.
    pub config_home: PathBuf,
    /// Can be deleted at any time.
    pub cache: PathBuf,
    pub data: PathBuf,
}

impl Folders {
    pub fn of_user() -> Result<Self> {
        let xdg = Xdg::new().context("cannot find your home folder; set HOME")?;
        let (cache, data) = (xdg.cache_dir().join("vmrun"), xdg.data_dir().join("vmrun"));
        Ok(Self { home: xdg.home_dir().into(), config_home: xdg.config_dir(), cache, data })
    }

    pub fn config_file(&self) -> PathBuf {
        self.config_home.join("vmrun/config.toml")
    }

    pub(crate) fn store(&self) -> Result<Store> {
        Ok(Store::open(self.cache.clone())?)
    }
}

#[cfg(test)]
pub(crate) mod tests {
    /// The folders last as long as the first value does.
    pub fn temporary() -> (tempfile::TempDir, super::Folders) {
        let folder = tempfile::tempdir().unwrap();
        let [home, config_home, cache, data] = ["home", "config", "cache", "data"].map(|name| folder.path().join(name));
        (folder, super::Folders { home, config_home, cache, data })
    }
}
