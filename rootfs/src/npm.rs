//! An agent's own package, from the npm registry or the user's mirror of it.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::download::{Downloader, Wanted};
use crate::{About, Error, Progress, Size};

/// One exact file, so that no registry can change what an agent is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub name: String,
    pub version: String,
    pub bytes: u64,
    pub sha512: String,
}

impl Package {
    /// Downloads the package from the first registry that has it, and gives it as an uncompressed tar archive.
    pub fn fetch(
        &self,
        registries: &[Url],
        downloads: &Path,
        progress: &dyn Progress,
    ) -> Result<impl Read + Send + use<>, Error> {
        let Self { name, version, .. } = self;
        let unscoped = name.rsplit('/').next().unwrap_or(name);
        let download = |registry: &Url| {
            let url = format!("{}/{name}/-/{unscoped}-{version}.tgz", registry.as_str().trim_end_matches('/'));
            progress.step(&format!("Downloading {name} {version}"), Size::Bytes(self.bytes));
            let wanted = Wanted {
                url: url.parse().reading("the package's URL")?,
                size: self.bytes,
                checksum: self.sha512.clone(),
            };
            Downloader::new()?.file(&wanted, downloads, progress)
        };
        let (first, others) = registries.split_first().ok_or("npm named none").reading("the registry's address")?;
        let path =
            download(first).or_else(|error| others.iter().find_map(|other| download(other).ok()).ok_or(error))?;
        Ok(MultiGzDecoder::new(BufReader::new(File::open(&path).at(&path)?)))
    }
}
