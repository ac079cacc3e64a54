//! An image's name, as Docker reads it.

use std::fmt;
use std::str::FromStr;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Debug, Clone, PartialEq)]
pub struct Reference {
    /// With its port, if it has one.
    pub registry: String,
    pub(super) repository: String,
    /// A tag, or a digest.
    pub(super) version: String,
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let is_host = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
        let (registry, path) = name.split_once('/').filter(is_host).unwrap_or((DOCKER_HUB, name));
        let registry = if registry == "index.docker.io" { DOCKER_HUB } else { registry };
        let is_word = |word: &str, more: &str| {
            word.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
                && word.chars().all(|next| next.is_ascii_alphanumeric() || more.contains(next))
        };
        let is_valid = is_word(registry, ".-:")
            && path.split('/').all(|part| is_word(part, "._-") && part == part.to_lowercase())
            && is_word(tag, "._-")
            && digest.is_none_or(|digest| super::checksum(digest).is_ok());
        let prefix = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let (repository, version) = (format!("{prefix}{path}"), digest.unwrap_or(tag).into());
        is_valid.then(|| Self { registry: registry.into(), repository, version }).ok_or_else(|| {
            format!("{text:?} is not an image's name, such as node:26; the path of a file starts with ./ or /")
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if self.version.contains(':') { '@' } else { ':' };
        write!(formatter, "{}/{}{separator}{}", self.registry, self.repository, self.version)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn short_names_are_completed_and_odd_ones_refused() {
        let whole = |text: &str| text.parse::<Reference>().map(|name| name.to_string()).unwrap_or_default();
        let digest = format!("sha256:{}", "a".repeat(64));
        assert_eq!(whole("node"), "docker.io/library/node:latest");
        assert_eq!(whole("a/b:1.2"), "docker.io/a/b:1.2");
        assert_eq!(whole("localhost:5000/a"), "localhost:5000/a:latest");
        assert_eq!(whole(&format!("r.test/a:1@{digest}")), format!("r.test/a@{digest}"));
        assert_eq!(["", "Node", "a/../b", "a:b?c", "a@sha256:1", "me@r.test/a"].map(whole), [""; 6]);
    }

    proptest! {
        #[test]
        fn what_parses_prints_as_itself(text in "[ab.:/_-]{0,10}") {
            if let Ok(name) = text.parse::<Reference>() {
                prop_assert_eq!(name.to_string().parse(), Ok(name));
            }
        }
    }
}
