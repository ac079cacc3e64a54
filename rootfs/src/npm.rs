//! An agent's own package: from the npm registry or the user's mirror of it, or else an archive at its maker's site.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::bufread::MultiGzDecoder;
use semver::Version;
use serde::{Deserialize, Serialize};
use url::Url;
use vmrun_protocol::process::Command;

use crate::download::{Downloader, Wanted};
use crate::{About, Digest, Error, Progress, Size, recipe};

const RECIPE: &str = include_str!("../recipes/agent.sh");
const MAX_MANIFEST_BYTES: u64 = 4 << 20;

/// One exact file, so that no server can change what an agent is.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Install {
    pub npm: Option<Package>,
    pub archive: Option<Archive>,
    /// Each command, and its program's path inside the package.
    pub commands: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Package {
    pub name: String,
    pub version: String,
    /// Left out, the server is asked.
    pub bytes: Option<u64>,
    /// As the registry gives it: `sha512-`, and base64.
    pub integrity: String,
}

/// A `.tar.gz` whose files are all in one folder.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    pub url: Url,
    pub sha256: String,
}

#[derive(Deserialize)]
struct Manifest {
    version: String,
    dist: Distribution,
}

#[derive(Deserialize)]
struct Distribution {
    integrity: String,
}

impl Install {
    pub fn check(&self) -> Result<(), &'static str> {
        match self.commands.keys().find(|name| name.is_empty() || name.contains('/')) {
            Some(_) => Err("a command's name cannot be empty or have a slash"),
            None => self.checksum().map(drop),
        }
    }

    /// In hexadecimal.
    fn checksum(&self) -> Result<String, &'static str> {
        let bytes = match (&self.npm, &self.archive) {
            (Some(package), None) => (package.integrity.strip_prefix("sha512-"))
                .and_then(|text| BASE64_STANDARD.decode(text).ok().filter(|bytes| bytes.len() == 64))
                .ok_or("`integrity` must be what `npm view PACKAGE@VERSION dist.integrity` prints")?,
            (None, Some(archive)) => (hex::decode(&archive.sha256).ok().filter(|bytes| bytes.len() == 32))
                .ok_or("`sha256` must have 64 hexadecimal digits")?,
            _ => return Err("`install` needs either `npm` or `archive`"),
        };
        Ok(hex::encode(bytes))
    }

    /// Changes whenever the layer would. The base does not depend on it.
    pub fn identity(&self) -> Digest {
        let (checksum, shared) = (self.checksum().unwrap_or_default(), recipe::version());
        let parts = [checksum.as_str(), shared.as_str(), RECIPE].into_iter().chain(self.command_words());
        Digest::of_parts(&parts.map(str::as_bytes).collect::<Vec<_>>())
    }

    /// Reads what [`Self::fetch`] gives.
    pub fn recipe(&self, name: &str) -> Command {
        recipe::layer(RECIPE, [name].into_iter().chain(self.command_words()).map(Into::into))
    }

    fn command_words(&self) -> impl Iterator<Item = &str> {
        self.commands.iter().flat_map(|(name, program)| [name.as_str(), program])
    }

    /// Downloads the package, and gives it as an uncompressed tar archive.
    pub fn fetch(
        &self,
        registries: &[Url],
        downloads: &Path,
        progress: &dyn Progress,
    ) -> Result<impl Read + Send + use<>, Error> {
        let (checksum, downloader) = (self.checksum().reading("the agent's profile")?, Downloader::new()?);
        let download = |url: Url, what: &str, bytes: Option<u64>| {
            let size = bytes.map_or_else(|| downloader.size(&url), Ok)?;
            progress.step(&format!("Downloading {what}"), Size::Bytes(size));
            downloader.file(&Wanted { url, size, checksum: checksum.clone() }, downloads, progress)
        };
        let path = match (&self.npm, &self.archive) {
            (Some(package @ Package { name, version, bytes, .. }), _) => from_any(registries, |registry| {
                let file = format!("-/{}-{version}.tgz", name.rsplit('/').next().unwrap_or(name));
                download(package.url(registry, &file)?, &format!("{name} {version}"), *bytes)
            })?,
            (None, Some(Archive { url, .. })) => download(url.clone(), url.path(), None)?,
            (None, None) => unreachable!("it has a checksum"),
        };
        Ok(MultiGzDecoder::new(BufReader::new(File::open(&path).at(&path)?)))
    }
}

impl Package {
    /// The version that the registry calls the latest, if that is newer. The registry's word for its checksum is taken.
    pub fn newer(&self, registries: &[Url]) -> Result<Option<Self>, Error> {
        let downloader = Downloader::new()?;
        from_any(registries, |registry| {
            let find = |version: &str| -> Result<Self, Error> {
                let text = downloader.bytes(&self.url(registry, version)?, MAX_MANIFEST_BYTES)?;
                let Manifest { version, dist } = serde_json::from_slice(&text).reading("the registry's answer")?;
                Ok(Self { name: self.name.clone(), version, bytes: None, integrity: dist.integrity })
            };
            let latest = find("latest")?;
            Version::parse(&latest.version).reading("the latest version")?;
            // Codex publishes each platform's build as a version with a suffix, such as `1.2.3-linux-x64`.
            let found = match self.version.split_once('-') {
                Some((_, platform)) => find(&format!("{}-{platform}", latest.version))?,
                None => latest,
            };
            Ok(found.supersedes(self).then_some(found))
        })
    }

    pub fn supersedes(&self, other: &Self) -> bool {
        let versions = Version::parse(&self.version).ok().zip(Version::parse(&other.version).ok());
        self.name == other.name && versions.is_some_and(|(ours, theirs)| ours > theirs)
    }

    fn url(&self, registry: &Url, rest: &str) -> Result<Url, Error> {
        format!("{}/{}/{rest}", registry.as_str().trim_end_matches('/'), self.name).parse().reading("the package's URL")
    }
}

/// If all fail, the error is the first one's.
fn from_any<T>(registries: &[Url], attempt: impl Fn(&Url) -> Result<T, Error>) -> Result<T, Error> {
    let (first, others) = registries.split_first().ok_or("npm named none").reading("the registry's address")?;
    attempt(first).or_else(|error| others.iter().find_map(|other| attempt(other).ok()).ok_or(error))
}

#[cfg(test)]
mod tests {
    use std::assert_matches;
    use std::io::{BufRead, Write};
    use std::net::TcpListener;

    use flate2::read::GzEncoder;
    use sha2::{Digest as _, Sha256, Sha512};

    use super::*;
    use crate::Silent;

    /// A registry whose latest version of `@maker/agent` is 1.10.0. Also gives that version's file.
    fn registry() -> (Url, Vec<u8>) {
        let mut file = Vec::new();
        GzEncoder::new(&b"the archive"[..], flate2::Compression::fast()).read_to_end(&mut file).unwrap();
        let integrity = format!("sha512-{}", BASE64_STANDARD.encode(Sha512::digest(&file)));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, served) = (format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap(), file.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let manifest = |version| format!(r#"{{"version":"{version}","dist":{{"integrity":"{integrity}"}}}}"#);
                let body = match head[0].split(' ').nth(1).unwrap() {
                    "/@maker/agent/latest" => manifest("1.10.0").into_bytes(),
                    "/@maker/agent/1.10.0-linux-x64" => manifest("1.10.0-linux-x64").into_bytes(),
                    "/@maker/agent/-/agent-1.10.0-linux-x64.tgz" | "/agent.tar.gz" => served.clone(),
                    other => panic!("{other}"),
                };
                let _ = stream.write_all(
                    &[format!("HTTP/1.0 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(), &body].concat(),
                );
            }
        });
        (url, file)
    }

    fn fetch(npm: Option<Package>, archive: Option<Archive>, registries: &[Url]) -> Result<String, Error> {
        let (install, folder) = (Install { npm, archive, commands: BTreeMap::new() }, tempfile::tempdir().unwrap());
        Ok(std::io::read_to_string(install.fetch(registries, folder.path(), &Silent)?).unwrap())
    }

    #[test]
    fn a_newer_version_is_found_for_the_same_platform_and_can_be_fetched() {
        let registries = [registry().0];
        let newer = |version: &str| {
            let (name, version) = ("@maker/agent".into(), version.into());
            Package { name, version, bytes: Some(1), integrity: String::new() }.newer(&registries).unwrap()
        };
        assert_eq!(newer("1.9.0").unwrap().version, "1.10.0");
        assert_eq!([newer("1.10.0"), newer("1.10.0-linux-x64"), newer("2.0.0")], [None, None, None]);
        assert_eq!(fetch(newer("1.9.0-linux-x64"), None, &registries).unwrap(), "the archive");
    }

    #[test]
    fn an_archive_must_match_its_checksum() {
        let (site, file) = registry();
        let archive = |bytes: &[u8]| Archive {
            url: site.join("agent.tar.gz").unwrap(),
            sha256: hex::encode(Sha256::digest(bytes)),
        };
        assert_eq!(fetch(None, Some(archive(&file)), &[]).unwrap(), "the archive");
        assert_matches!(fetch(None, Some(archive(b"another")), &[]), Err(Error::Checksum { .. }));
    }
}
