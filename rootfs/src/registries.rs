//! The package registries that the user has chosen, from their user-level and system configuration. A project's own
//! files are never read for this: they could open any host.

mod cargo;
mod ini;
mod npm;
mod pip;

use std::collections::BTreeMap;
use std::path::Path;

use url::Url;

/// Each is without its name, password and query, which stay on the host.
#[derive(Debug, Default, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Mirrors {
    pub npm: Option<Url>,
    npm_scopes: BTreeMap<String, Url>,
    pip: Option<Url>,
    pip_extra: Vec<Url>,
    /// What stands in for cargo's default registry.
    cargo: Option<Url>,
    /// Each with whether the user has a token for it.
    cargo_others: BTreeMap<String, (Url, bool)>,
    conda: Vec<Url>,
}

/// The user's login to a registry. It cannot be printed.
pub struct Login {
    /// Whose configuration holds it.
    pub client: &'static str,
    /// It serves reads under these.
    pub places: Vec<Url>,
    /// The parts of those that are about the account and not about packages.
    pub except: Vec<Url>,
    pub proof: Proof,
}

pub enum Proof {
    Bearer(String),
    /// A name and a password.
    Basic(String, String),
    /// The whole value of the header.
    Raw(String),
}

/// Where to look. `root` is `/`, except in tests.
pub struct Sources<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<String>,
    pub home: &'a Path,
    pub config: &'a Path,
    pub root: &'a Path,
}

impl Mirrors {
    pub fn of_user(sources: &Sources<'_>) -> (Self, Vec<Login>) {
        let (mut mirrors, mut logins) = (Self::default(), Vec::new());
        for read in [npm::read, pip::read, cargo::read] {
            read(sources, &mut mirrors, &mut logins);
        }
        // Channels and their aliases are the only URLs in this file that have no proxy's key before them.
        let conda = [sources.home.join(".condarc"), sources.root.join("etc/conda/.condarc")]
            .map(|path| ini::text(&path))
            .join("\n");
        let lines = conda
            .lines()
            .map(str::trim)
            .filter(|line| !["#", "http:", "https:"].iter().any(|start| line.starts_with(start)));
        let words = lines.flat_map(|line| line.split([' ', ',', '[', ']', '"', '\'']).take_while(|word| *word != "#"));
        mirrors.conda = words.filter_map(web_url).filter_map(|url| without_login(&url).join("/").ok()).collect();
        (mirrors, logins)
    }

    /// What makes the guest's clients use the same mirrors. As files, they yield to a project's own settings.
    pub fn guest_files(&self) -> Vec<(&'static str, String)> {
        [npm::guest_files, pip::guest_files, cargo::guest_files].into_iter().flat_map(|files| files(self)).collect()
    }

    pub fn urls(&self) -> impl Iterator<Item = &Url> {
        let npm = self.npm.iter().chain(self.npm_scopes.values());
        let cargo = self.cargo.iter().chain(self.cargo_others.values().map(|(url, _)| url));
        npm.chain(&self.pip).chain(&self.pip_extra).chain(cargo).chain(&self.conda)
    }
}

fn web_url(text: &str) -> Option<Url> {
    text.parse().ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"))
}

fn without_login(url: &Url) -> Url {
    let mut url = url.clone();
    let _ = (url.set_username(""), url.set_password(None), url.set_query(None));
    // Some services take a token as a part of the path. Without it the mirror fails, which is better than having
    // the guest look for the user's private packages in a public registry.
    let parts =
        url.path().split('/').map(|part| if looks_like_token(part) { "the-token-is-outside-vmrun" } else { part });
    url.set_path(&parts.collect::<Vec<_>>().join("/"));
    url
}

fn looks_like_token(part: &str) -> bool {
    let count = |kind: fn(&u8) -> bool| part.bytes().filter(kind).count();
    let (upper, lower, digits) =
        (count(u8::is_ascii_uppercase), count(u8::is_ascii_lowercase), count(u8::is_ascii_digit));
    part.len() >= 16
        && (upper >= 4 && lower >= 2 && digits + upper >= 6
            || digits >= 4 && lower >= 4 && !part.contains(['-', '_', '.']))
}

/// With a slash at its end, so that names can be joined to it.
fn as_folder(url: &Url) -> Url {
    let mut folder = without_login(url);
    folder.set_path(&format!("{}/", folder.path().trim_end_matches('/')));
    folder
}

fn login_in(url: &Url) -> Option<Proof> {
    let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let (name, password) = (url.username(), url.password().unwrap_or_default());
    (!name.is_empty() || !password.is_empty()).then(|| Proof::Basic(decoded(name), decoded(password)))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The mirrors, the guest's files, and each login with its places.
    fn read(files: &[(&str, &str)]) -> (Vec<String>, String, Vec<String>) {
        let home = tempfile::tempdir().unwrap();
        let home = home.path();
        for (path, text) in files {
            fs::create_dir_all(home.join(path).parent().unwrap())
                .and_then(|()| fs::write(home.join(path), text))
                .unwrap();
        }
        let variable = |name: &str| (name == "NPM_TOKEN").then(|| "canary-1".into());
        let (mirrors, logins) = Mirrors::of_user(&Sources { variable: &variable, home, config: home, root: home });
        let describe = |Login { places, proof, .. }| {
            let proof = match proof {
                Proof::Bearer(token) | Proof::Raw(token) => token,
                Proof::Basic(name, password) => format!("{name}:{password}"),
            };
            format!("{proof} {}", places[0])
        };
        let guest: String = mirrors.guest_files().into_iter().map(|(_, text)| text).collect();
        assert!(!format!("{guest}{mirrors:?}").contains("canary"));
        (mirrors.urls().map(Url::to_string).collect(), guest, logins.into_iter().map(describe).collect())
    }

    #[test]
    fn npm_is_read_as_people_save_it_and_its_tokens_stay_outside() {
        assert_eq!(read(&[]).0, [""; 0]);
        let npmrc = "\u{feff}registry = \"http://npm.test:81/r/\" ; ours\r\n;registry=https://old.test\r\n@a:registry=https://a.test\r\n\
                     //npm.test:81/r/:_authToken=${NPM_TOKEN}\r\n//a.test/:_auth=bWU6Y2FuYXJ5LTI=\r\n//b.test/:_authToken=${UNSET}\r\n";
        let (urls, guest, logins) = read(&[(".npmrc", npmrc)]);
        assert_eq!(urls, ["http://npm.test:81/r/", "https://a.test/"]);
        assert_eq!(logins, ["me:canary-2 https://a.test/", "canary-1 http://npm.test:81/r/"]);
        assert!(guest.contains("@a:registry=https://a.test/\n"));
    }

    #[test]
    fn pip_takes_a_login_from_its_url_or_from_netrc() {
        let conf = "[global]\nindex_url: https://me:canary%401@pip.test/x/simple?token=canary\nextra-index-url =\n  https://more.test/simple\n";
        let netrc = "machine other.test login no password canary\nmachine more.test\n login you\n password canary-2\n";
        let (urls, _, logins) = read(&[("etc/pip.conf", conf), (".netrc", netrc)]);
        assert_eq!(urls, ["https://pip.test/x/simple", "https://more.test/simple"]);
        assert_eq!(logins, ["me:canary@1 https://pip.test/x/simple/", "you:canary-2 https://more.test/simple/"]);
    }

    #[test]
    fn a_token_in_a_mirrors_path_stays_outside_and_a_long_name_does_not() {
        let mirror = |part: &str| read(&[(".npmrc", &format!("registry=https://a.test/{part}/npm/"))]).0.remove(0);
        assert_eq!(mirror("canaryQ7Kx2LmZ9T"), "https://a.test/the-token-is-outside-vmrun/npm/");
        for name in ["OurCompanyPackages", "0b5c1f3e-9d2a-4c67-8e11-52aa0c7d9f40"] {
            assert_eq!(mirror(name), format!("https://a.test/{name}/npm/"));
        }
    }

    #[test]
    fn cargo_and_conda_name_their_mirrors_and_a_token_for_publishing_is_not_lent() {
        let config = "[source.crates-io]\nreplace-with = 'near'\n[source.near]\nregistry = 'sparse+https://near.test/i/'\n\
                      [registries.ours]\nindex = 'sparse+https://ours.test/i/'\n";
        let credentials = "[registry]\ntoken = 'canary-0'\n[registries.ours]\ntoken = 'canary-1'\n";
        let condarc = "channels:\n  - https://conda.test/t/canary/a # https://no.test\nproxy_servers:\n  http: http://proxy.test\n";
        let (urls, guest, logins) =
            read(&[(".cargo/config.toml", config), (".cargo/credentials.toml", credentials), (".condarc", condarc)]);
        assert_eq!(urls, ["https://near.test/i/", "https://ours.test/i/", "https://conda.test/"]);
        assert_eq!(logins, ["canary-1 https://ours.test/i/"]);
        assert!(guest.contains("sparse+https://near.test/i/"));
    }
}
