//! Options, from flags and from the user's `config.toml`, where each has the same name.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use url::Url;
use vmrun_gateway::policy::Preset;
use vmrun_gateway::{ConnectTo, Rule};
use vmrun_rootfs::debian::MirrorSettings;

use crate::shares::Mount;
use crate::{Engine, Folders, advise};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub cpus: Option<u8>,
    pub memory: Option<Bytes>,
    pub disk: Option<Bytes>,
    pub engine: Option<Engine>,
    pub env: BTreeMap<String, String>,
    pub share: Option<bool>,
    pub mount: Vec<Mount>,
    pub hide: Vec<String>,
    pub include: Vec<PathBuf>,
    /// Seconds between saves of the project.
    pub save_interval: Option<NonZeroU32>,
    pub net: Option<Preset>,
    pub allow: Vec<Rule>,
    pub connect_to: Vec<ConnectTo>,
    pub debian_mirror: Option<Url>,
    pub debian_security_mirror: Option<Url>,
    pub debian_keyring: Option<PathBuf>,
    pub debian_image: Option<String>,
}

impl Settings {
    pub fn of_user(folders: &Folders) -> Result<Self> {
        let path = folders.config_file();
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        toml::from_str(&text).map_err(|error| {
            let line = error.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
            advise(format!("{}, line {line}: {}", path.display(), error.message()), "correct or remove that line")
        })
    }

    /// These settings, with `lower` for whatever they leave open. Lists add up.
    pub fn over(self, lower: Self) -> Self {
        Self {
            cpus: self.cpus.or(lower.cpus),
            memory: self.memory.or(lower.memory),
            disk: self.disk.or(lower.disk),
            engine: self.engine.or(lower.engine),
            env: lower.env.into_iter().chain(self.env).collect(),
            share: self.share.or(lower.share),
            mount: joined(self.mount, lower.mount),
            hide: joined(self.hide, lower.hide),
            include: joined(self.include, lower.include),
            save_interval: self.save_interval.or(lower.save_interval),
            net: self.net.or(lower.net),
            allow: joined(self.allow, lower.allow),
            connect_to: joined(self.connect_to, lower.connect_to),
            debian_mirror: self.debian_mirror.or(lower.debian_mirror),
            debian_security_mirror: self.debian_security_mirror.or(lower.debian_security_mirror),
            debian_keyring: self.debian_keyring.or(lower.debian_keyring),
            debian_image: self.debian_image.or(lower.debian_image),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let host = host_memory();
        let problem = if self.cpus.is_some_and(|cpus| cpus == 0 || cpus > vmrun_vmm::MAX_CPUS) {
            (format!("a sandbox can have 1 to {} CPUs", vmrun_vmm::MAX_CPUS), "--cpus")
        } else if self.memory.is_some_and(|memory| !(256 * MIB..=host).contains(&memory.0)) {
            (format!("a sandbox's memory can be from 256M to this machine's {}M", host / MIB), "--memory")
        } else if self.disk.is_some_and(|disk| !(GIB..=4096 * GIB).contains(&disk.0)) {
            ("a sandbox's disk can be from 1G to 4096G".into(), "--disk")
        } else {
            return Ok(());
        };
        Err(advise(problem.0, format!("change {}", problem.1)))
    }

    pub(crate) fn cpu_count(&self) -> u8 {
        let all = std::thread::available_parallelism().map_or(1, usize::from);
        self.cpus.unwrap_or(u8::try_from(all).unwrap_or(u8::MAX).min(vmrun_vmm::MAX_CPUS))
    }

    /// Whole huge pages.
    pub(crate) fn memory_mib(&self) -> u32 {
        let bytes = self.memory.map_or_else(|| (host_memory() / 2).min(16 * GIB), |memory| memory.0);
        u32::try_from(bytes / MIB).unwrap_or(u32::MAX) & !1
    }

    pub(crate) fn disk_bytes(&self) -> u64 {
        self.disk.map_or(100 * GIB, |disk| disk.0)
    }

    pub(crate) fn save_interval(&self) -> std::time::Duration {
        std::time::Duration::from_secs(self.save_interval.map_or(180, |seconds| seconds.get().into()))
    }

    /// The first of these flags that differs from `saved` and that a sandbox cannot change once it is made.
    pub(crate) fn changes_fixed(&self, saved: &Self) -> Option<&'static str> {
        [
            ("--disk", self.disk.is_some() && self.disk != saved.disk),
            ("--share", self.share.is_some() && self.share != saved.share),
            ("--mount", !self.mount.is_empty() && self.mount != saved.mount),
            ("--hide", !self.hide.is_empty() && self.hide != saved.hide),
            ("--include", !self.include.is_empty() && self.include != saved.include),
        ]
        .into_iter()
        .find_map(|(flag, differs)| differs.then_some(flag))
    }

    pub(crate) fn mirror(&self) -> MirrorSettings {
        MirrorSettings {
            mirror: self.debian_mirror.clone(),
            security_mirror: self.debian_security_mirror.clone(),
            keyring: self.debian_keyring.clone(),
            image: self.debian_image.clone(),
        }
    }
}

fn joined<T: PartialEq>(mut first: Vec<T>, mut second: Vec<T>) -> Vec<T> {
    second.retain(|item| !first.contains(item));
    first.append(&mut second);
    first
}

pub(crate) fn host_memory() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

/// A size such as `512M` or `4G`, in whole mebibytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_ascii_uppercase();
        let (number, unit) = upper.split_at(upper.find(|character: char| character.is_ascii_alphabetic()).unwrap_or(0));
        let mib = match unit.trim_end_matches('B').trim_end_matches('I') {
            "M" => Some(1),
            "G" => Some(1 << 10),
            "T" => Some(1 << 20),
            _ => None,
        };
        let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
        let size = || {
            let scaled = format!("{whole}{fraction}").parse::<u64>().ok()?.checked_mul(mib?)?;
            (scaled / 10u64.checked_pow(fraction.len().try_into().ok()?)?).checked_mul(MIB)
        };
        size().map(Self).ok_or_else(|| format!("{text:?} is not a size such as 512M or 4G"))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_multiple_of(GIB) {
            write!(formatter, "{}G", self.0 / GIB)
        } else {
            write!(formatter, "{}M", self.0 / MIB)
        }
    }
}

impl TryFrom<String> for Bytes {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        bytes.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Result<Settings> {
        let folder = tempfile::tempdir().unwrap();
        let path = || folder.path().to_owned();
        let folders = Folders { home: path(), config_home: path(), cache: path(), data: path() };
        fs::create_dir(path().join("vmrun")).and_then(|()| fs::write(folders.config_file(), text)).unwrap();
        Settings::of_user(&folders)
    }

    #[test]
    fn n1_a_file_as_windows_saves_it_is_read_and_a_misspelt_key_stops_the_start() {
        let settings =
            read("\u{feff}# café\r\nnet = \"deny-all\"\r\nmemory = \"1.5 GiB\"\r\nallow = [\"a.test\"]\r\n").unwrap();
        assert_eq!((settings.net, settings.memory_mib(), settings.allow.len()), (Some(Preset::Locked), 1536, 1));
        assert!(read("cpus = 1\nalow = []\n").unwrap_err().to_string().contains("line 2: unknown field `alow`"));
        assert!(
            read("\n\nallow = [\"https://a.test\"]\n")
                .unwrap_err()
                .to_string()
                .contains("line 3: a rule has no scheme")
        );
    }

    #[test]
    fn flags_win_and_lists_add_up() {
        let settings = read("cpus = 1\nallow = ['a.test']")
            .unwrap()
            .over(read("cpus = 2\nnet = 'open'\nallow = ['b.test', 'a.test']").unwrap());
        assert_eq!((settings.cpus, settings.net, settings.allow.len()), (Some(1), Some(Preset::Open), 2));
    }

    proptest! {
        #[test]
        fn a_size_that_parses_prints_as_itself(text in "[0-9.]{0,22} ?[mGTk]?(iB|b)?") {
            if let Ok(size) = text.parse::<Bytes>() {
                prop_assert_eq!(size.to_string().parse(), Ok(size));
            }
        }
    }
}
