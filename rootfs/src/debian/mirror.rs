//! Finds Debian's mirror and keyring: in the settings, else in the host's apt if the host is Debian, else in the
//! official container image. No mirror's name is built in.

use std::fs;
use std::path::{Path, PathBuf};

use deb822_fast::Deb822;
use url::Url;

use super::{RELEASE, container};
use crate::{About, Cause, Error, Progress, Size};

const KEYRING: &str = "usr/share/keyrings/debian-archive-keyring.gpg";

#[derive(Debug, Default, Clone)]
pub struct MirrorSettings {
    pub mirror: Option<Url>,
    pub security_mirror: Option<Url>,
    pub keyring: Option<PathBuf>,
    /// The container image to look in, when the host is not Debian.
    pub image: Option<String>,
}

pub struct Mirror {
    pub main: Url,
    pub security: Option<Url>,
    pub(super) keyring: Vec<u8>,
    /// It comes from this machine's configuration, and not from the container image.
    pub named_by_user: bool,
}

/// What a Debian system, the host or an image, says of its archive.
#[derive(Default)]
pub(super) struct System {
    /// The contents of apt's source lists, in both formats.
    pub source_lists: Vec<String>,
    pub keyring: Option<Vec<u8>>,
}

impl Mirror {
    /// `host_root` is `/`, except in tests.
    pub fn find(settings: &MirrorSettings, host_root: &Path, progress: &dyn Progress) -> Result<Self, Error> {
        let mut found = Found {
            main: settings.mirror.clone(),
            security: settings.security_mirror.clone(),
            keyring: settings.keyring.as_ref().map(|path| fs::read(path).at(path)).transpose()?,
        };
        if let Some(host) = debian_host(host_root) {
            found.fill_from(host, host_root);
        }
        let named_by_user = found.main.is_some();
        let image = settings.image.clone().unwrap_or_else(|| format!("docker.io/library/debian:{RELEASE}-slim"));
        let no_mirror = |source: Cause| Error::NoMirror { place: format!("the container image {image}"), source };
        if found.main.is_none() || found.keyring.is_none() {
            progress.step(&format!("Finding Debian's mirror in {image}"), Size::Unknown);
            found.fill_from(container::read(&image, progress).map_err(no_mirror)?, host_root);
        }
        let (Some(main), Some(keyring)) = (found.main, found.keyring) else {
            return Err(no_mirror("it has no apt source or no keyring".into()));
        };
        Ok(Self { main: as_folder(main), security: found.security.map(as_folder), keyring, named_by_user })
    }

    /// Each suite that guests use, with the root of its archive.
    pub fn suites(&self) -> Vec<(&Url, String)> {
        let security = self.security.iter().map(|root| (root, format!("{RELEASE}-security")));
        std::iter::once((&self.main, RELEASE.into())).chain(security).collect()
    }

    /// The guest's apt sources. A password in the mirror's URL stays on the host.
    pub fn guest_sources(&self) -> String {
        let source = |(root, suite): (&Url, String)| {
            format!(
                "Types: deb\nURIs: {}\nSuites: {suite}\nComponents: main\nSigned-By: /{KEYRING}\n\n",
                crate::download::shown(root)
            )
        };
        self.suites().into_iter().map(source).collect()
    }
}

struct Found {
    main: Option<Url>,
    security: Option<Url>,
    keyring: Option<Vec<u8>>,
}

impl Found {
    fn fill_from(&mut self, system: System, host_root: &Path) {
        self.keyring = self.keyring.take().or(system.keyring);
        if self.main.is_some() {
            return;
        }
        let sources: Vec<_> = system.source_lists.iter().flat_map(|list| parse_sources(list)).collect();
        let first = |security: bool| {
            let mut debians =
                sources.iter().filter(|source| source.is_debians() && source.suite.ends_with("-security") == security);
            debians.find_map(|source| source.url(host_root))
        };
        self.main = first(false);
        self.security = self.security.take().or_else(|| first(true));
    }
}

fn debian_host(root: &Path) -> Option<System> {
    let release = fs::read_to_string(root.join("etc/os-release")).ok()?;
    release.lines().any(|line| line.replace('"', "").trim() == "ID=debian").then_some(())?;
    let mut extra: Vec<_> = fs::read_dir(root.join("etc/apt/sources.list.d"))
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .collect();
    extra.retain(|path| path.extension().is_some_and(|extension| extension == "list" || extension == "sources"));
    // Other makers' lists can look just like Debian's, so the files that Debian itself writes go first.
    extra.sort_by_key(|path| (path.file_stem().is_none_or(|stem| stem != "debian"), path.clone()));
    let lists = std::iter::once(root.join("etc/apt/sources.list")).chain(extra);
    Some(System {
        source_lists: lists.filter_map(|path| fs::read_to_string(path).ok()).collect(),
        keyring: fs::read(root.join(KEYRING)).ok(),
    })
}

#[derive(Debug, PartialEq)]
struct Source {
    uri: String,
    suite: String,
    has_main: bool,
    has_foreign_key: bool,
}

impl Source {
    fn is_debians(&self) -> bool {
        let releases = ["bookworm", "trixie", "forky", "duke", "sid", "oldstable", "stable", "testing", "unstable"];
        self.has_main && !self.has_foreign_key && releases.contains(&self.suite.trim_end_matches("-security"))
    }

    /// Debian's cloud images name a file that lists the mirrors.
    fn url(&self, host_root: &Path) -> Option<Url> {
        let uri = match self.uri.strip_prefix("mirror+file:") {
            Some(path) => {
                let list = fs::read_to_string(host_root.join(path.trim_start_matches('/'))).ok()?;
                list.lines()
                    .filter(|line| !line.starts_with('#'))
                    .find_map(|line| line.split_whitespace().next())?
                    .to_owned()
            }
            None => self.uri.clone(),
        };
        uri.parse().ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"))
    }
}

/// Reads either format of sources.list(5).
fn parse_sources(list: &str) -> Vec<Source> {
    let lines: Vec<_> =
        list.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim_start().starts_with('#')).collect();
    let is_foreign = |key: &str| !key.contains("debian-archive-");
    let one_line = lines.iter().filter_map(|line| {
        let rest = line.trim().strip_prefix("deb").filter(|rest| rest.starts_with(char::is_whitespace))?.trim_start();
        let (options, rest) = rest.strip_prefix('[').map_or(Some(("", rest)), |rest| rest.split_once(']'))?;
        let mut words = rest.split_whitespace();
        Some(Source {
            uri: words.next()?.into(),
            suite: words.next()?.into(),
            has_main: words.any(|component| component == "main"),
            has_foreign_key: options.contains("signed-by") && is_foreign(options),
        })
    });
    let stanzas = (lines.join("\n") + "\n").parse::<Deb822>().into_iter().flatten().flat_map(|stanza| {
        let words = |field| stanza.get(field).unwrap_or_default().split_whitespace();
        let enabled = words("Types").any(|kind| kind == "deb") && stanza.get("Enabled") != Some("no");
        let sources = words("URIs").filter(|_| enabled).flat_map(|uri| {
            words("Suites").map(|suite| Source {
                uri: uri.into(),
                suite: suite.into(),
                has_main: words("Components").any(|component| component == "main"),
                has_foreign_key: stanza.get("Signed-By").is_some_and(is_foreign),
            })
        });
        sources.collect::<Vec<_>>()
    });
    one_line.chain(stanzas).collect()
}

fn as_folder(mut url: Url) -> Url {
    if !url.path().ends_with('/') {
        url.set_path(&format!("{}/", url.path()));
    }
    url
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Silent;

    fn find(files: &[(&str, &str)], settings: &MirrorSettings) -> (String, Option<String>) {
        let root = tempfile::tempdir().unwrap();
        for (path, contents) in [("etc/os-release", "NAME=x\nID=debian\n"), (KEYRING, "key")].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, contents)).unwrap();
        }
        let mirror = Mirror::find(settings, root.path(), &Silent).unwrap();
        (mirror.main.into(), mirror.security.map(Into::into))
    }

    #[test]
    fn a_debian_hosts_own_mirror_is_told_from_other_sources() {
        let old_format = "# deb http://off.test/ trixie main\r\ndeb cdrom:[x]/ trixie main\r\n\
            deb [signed-by=/etc/vendor.gpg] http://vendor.test/ stable main\r\n\
            deb [arch=amd64] http://main.test/debian bookworm contrib main # note\r\n\
            deb\thttp://safe.test/ bookworm-security main\r\n";
        let expected = ("http://main.test/debian/".into(), Some("http://safe.test/".into()));
        assert_eq!(find(&[("etc/apt/sources.list", old_format)], &MirrorSettings::default()), expected);

        let new_format = "Types: deb deb-src\n# note\nURIs: mirror+file:///etc/apt/m.list\nSuites: trixie trixie-updates\n\
            Components: main\n\nTypes: deb\nURIs: http://safe.test\nSuites: trixie-security\nComponents: main\n";
        let files = [
            ("etc/apt/sources.list.d/chrome.list", "deb http://vendor.test/ stable main\n"),
            ("etc/apt/sources.list.d/debian.sources", new_format),
            ("etc/apt/m.list", "http://main.test/debian\tpriority:1\n"),
        ];
        assert_eq!(find(&files, &MirrorSettings::default()), expected);

        let settings = MirrorSettings { mirror: "http://set.test/d".parse().ok(), ..MirrorSettings::default() };
        assert_eq!(find(&files, &settings), ("http://set.test/d/".into(), None));
    }

    proptest! {
        #[test]
        fn any_list_gives_only_sources_that_it_spells_out(list in r"(deb |Types: deb\n|URIs: |Suites: |[\[\] a#:\n]){0,24}") {
            for source in parse_sources(&list) {
                prop_assert!(list.contains(&source.uri) && list.contains(&source.suite));
            }
        }
    }
}
