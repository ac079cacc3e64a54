//! The settings that say what a sandbox's root is made of.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vmrun_gateway::stored_as_text;
use vmrun_rootfs::oci::Reference;

/// What `--image` names. Its text alone decides the kind, so that no file can take the place of a registry's image.
#[derive(Debug, Clone, PartialEq)]
pub enum ImageSource {
    Registry(Reference),
    Archive(PathBuf),
    Dockerfile(PathBuf),
}

impl FromStr for ImageSource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.rsplit('/').next().unwrap_or_default();
        let is_archive = [".tar", ".tar.gz", ".tgz", ".tar.zst", ".oci"].iter().any(|ending| name.ends_with(ending));
        let is_path = ["/", "./", "../"].iter().any(|start| text.starts_with(start));
        match name.contains("Dockerfile") || name.contains("Containerfile") {
            _ if is_archive => Ok(Self::Archive(text.into())),
            false if !is_path => text.parse().map(Self::Registry),
            _ => Ok(Self::Dockerfile(text.into())),
        }
    }
}

impl fmt::Display for ImageSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Registry(name) => name.fmt(formatter),
            Self::Archive(path) | Self::Dockerfile(path) => path.display().fmt(formatter),
        }
    }
}

stored_as_text!(ImageSource);

impl ImageSource {
    /// Takes a relative path as starting from `folder`.
    pub(crate) fn start_from(&mut self, folder: &Path) {
        if let Self::Archive(path) | Self::Dockerfile(path) = self {
            *path = crate::exchange::tidied(&folder.join(&path));
        }
    }
}

/// How a Dockerfile is built.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Build {
    /// From the Dockerfile's folder.
    pub context: Option<PathBuf>,
    pub args: BTreeMap<String, String>,
    pub target: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Setup {
    pub toolchains: Vec<Toolchain>,
    pub packages: Vec<String>,
    pub steps: Vec<String>,
    /// More files and folders whose change makes it run again.
    pub files: Vec<String>,
}

/// `NAME[@VERSION]`, as `rootfs/recipes/toolchain.sh` takes it.
#[derive(Debug, Clone, PartialEq)]
pub struct Toolchain(String);

const TOOLCHAINS: [&str; 10] = ["cmake", "go", "java", "node", "php", "pnpm", "ruby", "rust", "uv", "yarn"];

impl FromStr for Toolchain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, version) = text.split_once('@').unwrap_or((text, ""));
        // To npm, a version with a slash or an archive's ending is a place to fetch anyone's code from.
        let is_word = |word: &str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte));
        let is_version = version.len() <= 40
            && match name {
                "node" => version == "lts/*" || is_word(version.trim_start_matches("lts/")),
                "rust" => !version.starts_with(['-', '.']) && is_word(version),
                _ => {
                    version.split('.').all(|part| part.bytes().all(|byte| byte.is_ascii_digit()))
                        && !version.starts_with('.')
                }
            };
        (TOOLCHAINS.contains(&name) && is_version)
            .then(|| Self(text.into()))
            .ok_or_else(|| format!("{text:?} is not NAME or NAME@VERSION, with one of {}", TOOLCHAINS.join(", ")))
    }
}

impl fmt::Display for Toolchain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

stored_as_text!(Toolchain);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_images_kind_is_in_its_text() {
        let kind = |text: &str| format!("{:.8}", format!("{:?}", text.parse::<ImageSource>().unwrap()));
        assert_eq!(
            ["node:22", "a/b", "image.tar.gz", "Dockerfile", "ci/Containerfile.test", "./recipe"].map(kind),
            ["Registry", "Registry", "Archive(", "Dockerfi", "Dockerfi", "Dockerfi"]
        );
    }
}
