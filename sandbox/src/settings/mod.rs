//! Options. Each has the same name as a flag, in the user's `config.toml`, and in a project's `vmrun.toml`.

mod claude;
mod devcontainer;
mod environment;
mod layers;
mod project;
mod values;

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use url::Url;
use vmrun_gateway::policy::Preset;
use vmrun_gateway::{ConnectTo, Rule, Tunnel};
use vmrun_rootfs::debian::MirrorSettings;

pub(crate) use self::devcontainer::substitute;
pub use self::environment::{Build, ImageSource, Setup, Toolchain};
pub use self::layers::{Layers, Shown};
pub(crate) use self::project::read_small;
pub use self::project::{OWN_FILE, ProjectFile};
pub use self::values::{Bytes, Dollars, Publish, Span};
use self::values::{GIB, MIB};
use crate::agent::SignIn;
pub use crate::loans::SecretFlag;
use crate::shares::Mount;
use crate::{Engine, Folders, advise};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    pub timeout: Option<Span>,
    pub budget: Option<Dollars>,
    /// How long an unattended sandbox may be silent before the user is told.
    pub stall: Option<Span>,
    /// A shell command that takes the place of desktop notifications.
    pub notify: Option<String>,
    pub cpus: Option<u8>,
    pub memory: Option<Bytes>,
    pub disk: Option<Bytes>,
    pub engine: Option<Engine>,
    pub env: BTreeMap<String, String>,
    pub image: Option<ImageSource>,
    pub build: Option<Build>,
    /// Whom to run as in an image. If it is empty, whom the image names, even if that is root.
    pub user: Option<String>,
    pub kernel: Option<PathBuf>,
    pub docker: Option<bool>,
    pub setup: Option<Setup>,
    /// Shell commands that run inside before the first command, and before each start's.
    pub on_create: Vec<String>,
    pub on_start: Vec<String>,
    /// The same for each start, but beside its command.
    pub background: Vec<String>,
    pub workspace_folder: Option<PathBuf>,
    pub never_mount: Vec<PathBuf>,
    pub share: Option<bool>,
    pub mount: Vec<Mount>,
    pub hide: Vec<String>,
    /// As `hide`, but what git's history has of it goes in all the same, and is named.
    pub withhold: Vec<String>,
    pub include: Vec<PathBuf>,
    /// Seconds between saves of the project.
    pub save_interval: Option<NonZeroU32>,
    pub net: Option<Preset>,
    pub allow: Vec<Rule>,
    pub deny: Vec<Rule>,
    pub tunnel: Vec<Tunnel>,
    /// Whether a request to an unknown host waits for a person who is attached.
    pub ask: Option<bool>,
    pub host_port: Vec<NonZeroU16>,
    pub publish: Vec<Publish>,
    pub connect_to: Vec<ConnectTo>,
    pub secret: Vec<SecretFlag>,
    pub provider_tools: Vec<String>,
    pub guest_login: Option<bool>,
    pub host_login: Option<bool>,
    pub allow_push: Option<bool>,
    pub sign: Option<bool>,
    pub debian_mirror: Option<Url>,
    pub debian_security_mirror: Option<Url>,
    pub debian_keyring: Option<PathBuf>,
    pub debian_image: Option<String>,
}

impl Settings {
    pub fn of_user(folders: &Folders) -> Result<Self> {
        let path = folders.config_file();
        let mut settings: Self = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Self::default(),
            other => parse(&path, &other.with_context(|| format!("cannot read {}", path.display()))?)?,
        };
        settings.start_images_from(path.parent().unwrap_or(&path));
        Ok(settings)
    }

    /// Takes the paths of an image and a kernel as starting from `folder`.
    pub fn start_images_from(&mut self, folder: &Path) {
        self.image.iter_mut().for_each(|image| image.start_from(folder));
        self.kernel.iter_mut().for_each(|kernel| *kernel = folder.join(&kernel));
    }

    /// What holds where nothing but the `engine` is set.
    fn defaults(engine: Option<Engine>) -> Self {
        let none = Self { engine, ..Self::default() };
        Self {
            stall: Some(Span(none.stall_time())),
            cpus: Some(none.cpu_count()),
            memory: Some(Bytes(u64::from(none.memory_mib()) * MIB)),
            disk: Some(Bytes(none.disk_bytes())),
            share: Some(false),
            save_interval: u32::try_from(none.save_interval().as_secs()).ok().and_then(NonZeroU32::new),
            net: Some(none.preset()),
            ask: Some(true),
            allow_push: Some(false),
            sign: Some(false),
            ..none
        }
    }

    /// These settings, with `lower` for whatever they leave open. Lists add up.
    pub fn over(self, mut lower: Self) -> Self {
        if self.image.is_some() && lower.image.is_some() && self.image != lower.image {
            // These were said of the other image.
            (lower.user, lower.build) = (None, None);
        }
        Self {
            timeout: self.timeout.or(lower.timeout),
            budget: self.budget.or(lower.budget),
            stall: self.stall.or(lower.stall),
            notify: self.notify.or(lower.notify),
            cpus: self.cpus.or(lower.cpus),
            memory: self.memory.or(lower.memory),
            disk: self.disk.or(lower.disk),
            engine: self.engine.or(lower.engine),
            env: lower.env.into_iter().chain(self.env).collect(),
            image: self.image.or(lower.image),
            build: self.build.or(lower.build),
            user: self.user.or(lower.user),
            kernel: self.kernel.or(lower.kernel),
            docker: self.docker.or(lower.docker),
            setup: self.setup.or(lower.setup),
            on_create: [lower.on_create, self.on_create].concat(),
            on_start: [lower.on_start, self.on_start].concat(),
            background: [lower.background, self.background].concat(),
            workspace_folder: self.workspace_folder.or(lower.workspace_folder),
            never_mount: joined(self.never_mount, lower.never_mount),
            share: self.share.or(lower.share),
            mount: joined(self.mount, lower.mount),
            hide: joined(self.hide, lower.hide),
            withhold: joined(self.withhold, lower.withhold),
            include: joined(self.include, lower.include),
            save_interval: self.save_interval.or(lower.save_interval),
            net: self.net.or(lower.net),
            allow: joined(self.allow, lower.allow),
            deny: joined(self.deny, lower.deny),
            tunnel: joined(self.tunnel, lower.tunnel),
            ask: self.ask.or(lower.ask),
            host_port: joined(self.host_port, lower.host_port),
            publish: joined(self.publish, lower.publish),
            connect_to: joined(self.connect_to, lower.connect_to),
            secret: joined(self.secret, lower.secret),
            provider_tools: joined(self.provider_tools, lower.provider_tools),
            guest_login: self.guest_login.or(lower.guest_login),
            host_login: self.host_login.or(lower.host_login),
            allow_push: self.allow_push.or(lower.allow_push),
            sign: self.sign.or(lower.sign),
            debian_mirror: self.debian_mirror.or(lower.debian_mirror),
            debian_security_mirror: self.debian_security_mirror.or(lower.debian_security_mirror),
            debian_keyring: self.debian_keyring.or(lower.debian_keyring),
            debian_image: self.debian_image.or(lower.debian_image),
        }
    }

    pub(crate) fn sign_in(&self) -> SignIn {
        match (self.guest_login, self.host_login) {
            (Some(true), _) => SignIn::Guest,
            (_, Some(true)) => SignIn::Host,
            _ => SignIn::Variable,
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
        } else if let Some(port) = self.publish.iter().find(|port| self.host_port.contains(&port.guest)) {
            (format!("port {} cannot both lead to the host and be published", port.guest), "--publish or --host-port")
        } else if self.allow_push == Some(true) && (self.preset() == Preset::Locked || !self.hide.is_empty()) {
            ("the project's remotes are shut under --net locked and under --hide".into(), "--allow-push")
        } else if self.user.is_some() && self.image.is_none() {
            ("a user can be chosen only in an image".into(), "--user or --image")
        } else {
            return Ok(());
        };
        Err(advise(problem.0, format!("change {}", problem.1)))
    }

    pub(crate) fn cpu_count(&self) -> u8 {
        match Engine::expected(self.engine) {
            Engine::Kvm => self.cpus_or_all(),
            // QEMU reads an instruction a piece at a time. If another CPU patches it meanwhile, as Java's compiler
            // does, a mix of the old and the new one runs.
            Engine::Emulated => self.cpus.unwrap_or(1),
        }
    }

    pub(crate) fn cpus_or_all(&self) -> u8 {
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

    pub(crate) fn preset(&self) -> Preset {
        self.net.unwrap_or(Preset::Balanced)
    }

    pub(crate) fn stall_time(&self) -> Duration {
        self.stall.map_or(Duration::from_secs(1800), |span| span.0)
    }

    pub(crate) fn save_interval(&self) -> Duration {
        Duration::from_secs(self.save_interval.map_or(180, |seconds| seconds.get().into()))
    }

    /// The first of these flags that differs from `saved` and that a sandbox cannot change once it is made.
    pub(crate) fn changes_fixed(&self, saved: &Self) -> Option<&'static str> {
        [
            ("--disk", self.disk.is_some() && self.disk != saved.disk),
            ("--image", self.image.is_some() && self.image != saved.image),
            ("--user", self.user.is_some() && self.user != saved.user),
            ("--kernel", self.kernel.is_some() && self.kernel != saved.kernel),
            ("--docker", self.docker.is_some() && self.docker != saved.docker),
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

/// Reads a settings file. A mistake is named by its line.
fn parse<T: serde::de::DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    let text = str::from_utf8(bytes).map_err(|error| mistake(path, bytes, error.valid_up_to(), "this is not UTF-8"))?;
    toml::from_str(text)
        .map_err(|error| mistake(path, bytes, error.span().map_or(0, |span| span.start), error.message()))
}

/// The same for JSON, with comments and trailing commas.
fn parse_json<T: serde::de::DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    let bytes = bytes.trim_prefix("\u{feff}".as_bytes());
    let text = str::from_utf8(bytes).map_err(|error| mistake(path, bytes, error.valid_up_to(), "this is not UTF-8"))?;
    let options = jsonc_parser::ParseOptions { allow_missing_commas: false, ..Default::default() };
    jsonc_parser::parse_to_serde_value(text, &options)
        .map_err(|error| mistake(path, bytes, error.range().start, &error.kind().to_string()))
}

fn mistake(path: &Path, bytes: &[u8], offset: usize, what: &str) -> anyhow::Error {
    let line = bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1;
    let (what, hint) = match likely_key(what) {
        Some((what, key)) => (what, format!("did you mean `{key}`?")),
        None => (what, "correct or remove that line".into()),
    };
    advise(format!("{}, line {line}: {what}", path.display()), hint)
}

/// serde lists all keys after one that it does not know. This gives its words without them, and the key that is near.
fn likely_key(message: &str) -> Option<(&str, &str)> {
    let (what, known) = message.split_once(", expected ")?;
    let typed = what.strip_circumfix("unknown field `", '`')?;
    let distances = known.split('`').skip(1).step_by(2).map(|key| (strsim::osa_distance(typed, key), key));
    distances.min().filter(|&(distance, _)| distance <= 2).map(|(_, key)| (what, key))
}

fn joined<T: PartialEq>(first: Vec<T>, second: Vec<T>) -> Vec<T> {
    first.into_iter().chain(second).fold(Vec::new(), |mut all, item| {
        all.extend((!all.contains(&item)).then_some(item));
        all
    })
}

pub(crate) fn host_memory() -> u64 {
    let host = rustix::system::sysinfo();
    host.totalram * u64::from(host.mem_unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Settings> {
        parse("config.toml".as_ref(), text.as_bytes())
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
    fn numbers_need_no_quotes_and_a_mistake_inside_a_list_is_named_by_its_own_line() {
        let settings = read("budget = 20\npublish = [3000, '8080:80']\ntimeout = '1h 30m'").unwrap();
        assert_eq!(settings.publish.iter().map(Publish::to_string).collect::<Vec<_>>(), ["3000:3000", "8080:80"]);
        assert_eq!((settings.budget, settings.timeout.unwrap().0.as_secs()), (Some(Dollars(20.0)), 5400));
        let error = read("tunnel = [\n 'a.test:22',\n 'GET b.test',\n]").unwrap_err().to_string();
        assert!(error.contains("line 3: a tunnel is HOST[:PORT]"), "{error}");
    }

    #[test]
    fn flags_win_and_lists_add_up() {
        let settings = read("cpus = 1\nallow = ['a.test']")
            .unwrap()
            .over(read("cpus = 2\nnet = 'open'\nallow = ['b.test', 'a.test']").unwrap());
        assert_eq!((settings.cpus, settings.net, settings.allow.len()), (Some(1), Some(Preset::Open), 2));
    }
}
