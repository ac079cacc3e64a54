//! The package mirrors that the user has chosen, from their user-level and system configuration. A project's own
//! files are never read for this: they could open any host.

use std::fs;
use std::path::{Path, PathBuf};

use url::Url;

/// Each is without its name, password and query, which stay on the host.
#[derive(Debug, Default, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Mirrors {
    pub npm: Option<Url>,
    pub pip: Option<Url>,
}

impl Mirrors {
    /// `variable` looks in the environment, and `root` is `/`, except in tests.
    pub fn of_user(variable: impl Fn(&str) -> Option<String>, home: &Path, config: &Path, root: &Path) -> Self {
        let npm_files =
            [home.join(".npmrc"), root.join("usr/local/etc/npmrc"), root.join("usr/etc/npmrc"), root.join("etc/npmrc")];
        let pip_files = [
            config.join("pip/pip.conf"),
            home.join(".pip/pip.conf"),
            root.join("etc/pip.conf"),
            root.join("etc/xdg/pip/pip.conf"),
        ];
        let npm = variable("npm_config_registry").or_else(|| variable("NPM_CONFIG_REGISTRY"));
        Self {
            npm: npm.or_else(|| first_setting(&npm_files, "registry")).and_then(without_login),
            pip: variable("PIP_INDEX_URL").or_else(|| first_setting(&pip_files, "index-url")).and_then(without_login),
        }
    }

    /// What makes the guest's clients use the same mirrors. As files, they yield to a project's own settings.
    pub fn guest_files(&self) -> [(&'static str, String); 2] {
        let npm = self.npm.iter().map(|url| format!("registry={url}\n")).collect::<String>();
        let pip = self.pip.iter().map(|url| format!("index-url = {url}\n")).collect::<String>();
        [
            ("/etc/npmrc", format!("{npm}prefix=${{HOME}}/.local\nupdate-notifier=false\nfund=false\n")),
            // The machine is the agent's own, so there is no system to protect from `pip install`.
            (
                "/etc/pip.conf",
                format!("[global]\n{pip}break-system-packages = true\ndisable-pip-version-check = true\n"),
            ),
        ]
    }

    pub fn urls(&self) -> impl Iterator<Item = &Url> {
        self.npm.iter().chain(&self.pip)
    }
}

fn first_setting(files: &[PathBuf], key: &str) -> Option<String> {
    files.iter().find_map(|file| setting(&String::from_utf8_lossy(&fs::read(file).ok()?), key))
}

/// The last value of `key` in an INI file, in whichever section.
fn setting(text: &str, key: &str) -> Option<String> {
    text.trim_start_matches('\u{feff}').lines().rev().find_map(|line| {
        let (name, value) = line.split_once(['=', ':'])?;
        let value = value.split_whitespace().next()?.trim_matches(['"', '\'']);
        (name.trim().replace('_', "-") == key).then(|| value.to_owned())
    })
}

fn without_login(text: String) -> Option<Url> {
    let mut url = text.parse().ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"))?;
    url.set_query(None);
    crate::download::shown(&url).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mirrors_are_read_as_people_save_them_and_lose_their_passwords() {
        let home = tempfile::tempdir().unwrap();
        let home = home.path();
        let read = |variable: Option<&str>| {
            Mirrors::of_user(|name| variable.filter(|_| name == "PIP_INDEX_URL").map(Into::into), home, home, home)
        };
        assert_eq!(read(None), Mirrors::default());

        let npmrc = "\u{feff}registry = \"https://npm.test/r/\" ; ours\r\n;registry=https://old.test\r\n@a:registry=https://a.test\r\n";
        fs::write(home.join(".npmrc"), npmrc).unwrap();
        fs::create_dir(home.join("etc")).unwrap();
        fs::write(home.join("etc/pip.conf"), "[global]\nindex_url: https://me:canary@pip.test/simple?token=canary\n")
            .unwrap();
        assert_eq!(
            read(None).urls().map(Url::as_str).collect::<Vec<_>>(),
            ["https://npm.test/r/", "https://pip.test/simple"]
        );
        assert_eq!(read(Some("http://env.test/")).pip.unwrap().as_str(), "http://env.test/");
    }
}
