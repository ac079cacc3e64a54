//! Debian's archive, read without apt or root. Trust runs from the keyring to the signed release file, from there to
//! each index by its checksum, and from there to each package.

mod container;
mod deb;
mod index;
mod mirror;
mod release;

use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use lzma_rust2::XzReader;
use rayon::prelude::*;
use url::Url;

pub use self::deb::{Deb, Entry};
pub use self::index::Package;
pub use self::mirror::{Mirror, MirrorSettings};
use crate::download::{Downloader, Wanted};
use crate::{About, Error, Progress, Size};

/// The release that guests run: Debian 13.
pub const RELEASE: &str = "trixie";
const INDEX_PATH: &str = "main/binary-amd64/Packages.xz";
const MAX_RELEASE_BYTES: u64 = 4 << 20;
const PARALLEL_DOWNLOADS: usize = 8;

pub struct Archive<'a> {
    downloader: Downloader,
    downloads: PathBuf,
    progress: &'a dyn Progress,
    index: index::Index,
}

impl<'a> Archive<'a> {
    /// Fetches and checks the indexes. Packages will be kept in `downloads`.
    pub fn open(mirror: &Mirror, downloads: PathBuf, progress: &'a dyn Progress) -> Result<Self, Error> {
        let downloader = Downloader::new()?;
        progress.step("Reading Debian's package lists", Size::Unknown);
        let mut index = index::Index::default();
        for (root, suite) in mirror.suites() {
            let folder = join(root, &format!("dists/{suite}/"))?;
            let signed = downloader.bytes(&join(&folder, "InRelease")?, MAX_RELEASE_BYTES)?;
            let release = release::verify(&signed, &mirror.keyring, &suite, jiff::Timestamp::now())?;
            let (checksum, size) = release.file(INDEX_PATH)?;
            let fetch = |path: &str| {
                downloader.file(
                    &Wanted { url: join(&folder, path)?, size, checksum: checksum.clone() },
                    &downloads,
                    progress,
                )
            };
            // A mirror may be updated between two requests, and only the name by hash holds still. Not all have it.
            let by_hash = INDEX_PATH.replace("Packages.xz", &format!("by-hash/SHA256/{checksum}"));
            let path = fetch(&by_hash).or_else(|_| fetch(INDEX_PATH))?;
            let reader = XzReader::new(BufReader::new(File::open(&path).at(&path)?), true);
            index.add(root, BufReader::new(reader))?;
        }
        Ok(Self { downloader, downloads, progress, index })
    }

    /// The named packages and all that they need, each after its dependencies.
    pub fn closure(&self, names: &[&str]) -> Result<Vec<&Package>, Error> {
        self.index.closure(names)
    }

    /// The names of the packages that every other takes for granted.
    pub fn essential(&self) -> Vec<&str> {
        self.index.essential()
    }

    /// Downloads the packages, and gives them in the same order.
    pub fn fetch(&self, title: &str, packages: &[&Package]) -> Result<Vec<Deb>, Error> {
        self.progress.step(title, Size::Bytes(packages.iter().map(|package| package.file.size).sum()));
        let pool = rayon::ThreadPoolBuilder::new().num_threads(PARALLEL_DOWNLOADS).build().at(&self.downloads)?;
        pool.install(|| {
            let fetch = |package: &&Package| {
                Ok(Deb {
                    name: package.name.clone(),
                    path: self.downloader.file(&package.file, &self.downloads, self.progress)?,
                })
            };
            packages.par_iter().with_max_len(1).map(fetch).collect()
        })
    }
}

/// Every file of the packages, read on all cores.
pub fn all_entries(debs: &[Deb], wanted: impl Fn(&str) -> bool + Sync) -> Result<Vec<Entry>, Error> {
    let entries: Vec<_> = debs.par_iter().map(|deb| deb.entries(&wanted)).collect::<Result<_, _>>()?;
    Ok(entries.into_iter().flatten().collect())
}

fn join(folder: &Url, path: &str) -> Result<Url, Error> {
    folder.join(path).reading(path)
}
