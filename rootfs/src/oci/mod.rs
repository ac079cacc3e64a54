//! OCI images, from a registry or an archive. Layers are fetched and checked here, and unpacked only in a machine.

mod archive;
mod login;
mod reference;
mod registry;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

pub use self::archive::read_archive;
pub use self::login::{Login, users_login};
pub use self::reference::Reference;
pub use self::registry::Registry;
use crate::{About, Digest, Error};

/// Of a manifest or a configuration.
const MAX_JSON_BYTES: u64 = 4 << 20;
const MAX_LAYERS: usize = 500;
const MAX_LAYER_BYTES: u64 = 256 << 30;

pub struct Image {
    pub config: Config,
    /// The lowest first.
    pub layers: Vec<Layer>,
}

/// What an image says about running it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Config {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub labels: Option<BTreeMap<String, String>>,
}

/// A range of a file that holds a tar archive, compressed or not.
pub struct Layer {
    file: PathBuf,
    offset: u64,
    pub size: u64,
    /// Of the archive itself.
    digest: Digest,
}

#[derive(Deserialize)]
struct Descriptor {
    digest: String,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    #[serde(default)]
    architecture: String,
    #[serde(default)]
    os: String,
}

/// A manifest, or an index of them.
#[derive(Deserialize)]
struct Manifest {
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }
}

impl Descriptor {
    fn checksum(&self) -> Result<Digest, Error> {
        checksum(&self.digest)
    }

    /// Gives `bytes` if they are what this describes.
    fn check(&self, bytes: Vec<u8>) -> Result<Vec<u8>, Error> {
        let is_right = hex::encode(Sha256::digest(&bytes)) == self.checksum()?.as_str();
        if is_right { Ok(bytes) } else { Err(Error::Checksum { url: self.digest.clone() }) }
    }
}

fn checksum(digest: &str) -> Result<Digest, Error> {
    Digest::try_from(digest.strip_prefix("sha256:").unwrap_or_default().to_owned()).reading("a digest of the image")
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(bytes).reading("the image's description")
}

/// Follows indexes to the manifest for this CPU, and gives its configuration and its layers.
fn choose(
    top: &[u8],
    fetch: impl Fn(&Descriptor) -> Result<Vec<u8>, Error>,
) -> Result<(Descriptor, Vec<Descriptor>), Error> {
    let mut manifest: Manifest = parse(top)?;
    for _ in 0..4 {
        let Some(list) = manifest.manifests else { break };
        let ours = list.iter().find(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
        let ours = ours.ok_or_else(|| Error::Image("it has no version for Linux on x86-64".into()))?;
        manifest = parse(&ours.check(fetch(ours)?)?)?;
    }
    let config = manifest.config.ok_or_else(|| Error::Image("its manifest is of a kind that is not in use".into()))?;
    Ok((config, manifest.layers))
}

/// Reads an image's configuration. Also gives the digests of its layers, which must be `count`.
fn read_config(bytes: &[u8], count: usize) -> Result<(Config, Vec<Digest>), Error> {
    #[derive(Deserialize)]
    struct Whole {
        config: Option<Config>,
        #[serde(default)]
        rootfs: Root,
    }
    #[derive(Default, Deserialize)]
    struct Root {
        diff_ids: Vec<String>,
    }
    let (Whole { config, rootfs }, platform) = (parse(bytes)?, parse::<Platform>(bytes)?);
    if !platform.is_ours() {
        return Err(Error::Image(format!(
            "it is for {:.20}/{:.20}, not linux/amd64",
            platform.os, platform.architecture
        )));
    } else if rootfs.diff_ids.len() != count || count > MAX_LAYERS {
        return Err(Error::Image(format!("its layers are not those that it lists, or more than {MAX_LAYERS}")));
    }
    Ok((config.unwrap_or_default(), rootfs.diff_ids.iter().map(|id| checksum(id)).collect::<Result<_, _>>()?))
}

impl Layer {
    /// The tar archive. Its end is an error unless all of it was as the image says.
    pub fn open(&self) -> Result<impl Read + Send, Error> {
        let mut file = File::open(&self.file).at(&self.file)?;
        file.seek(SeekFrom::Start(self.offset)).at(&self.file)?;
        let source = decompressed(file.take(self.size)).at(&self.file)?.take(MAX_LAYER_BYTES);
        Ok(Checked { source, hasher: Sha256::new(), wanted: self.digest.clone() })
    }
}

/// Media types are often wrong, so the first bytes decide.
fn decompressed(source: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
    let mut source = BufReader::with_capacity(128 << 10, source);
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(source)?),
        _ => Box::new(source),
    })
}

struct Checked<R> {
    source: R,
    hasher: Sha256,
    wanted: Digest,
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        if length == 0 && !buffer.is_empty() && hex::encode(self.hasher.clone().finalize()) != self.wanted.as_str() {
            return Err(io::Error::other(format!("the layer {:.12} does not match its digest", self.wanted.as_str())));
        }
        Ok(length)
    }
}
