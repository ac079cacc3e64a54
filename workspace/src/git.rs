//! The one way in which git runs on the host: with a named repository, a cleared environment and no hooks.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, fmt, thread};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde::{Deserialize, Serialize};

use crate::{Error, Project};

/// For a [limited](Call::limited) run. The limit on data leaves out mapped files, so the user's own packs do not count.
const LIMITS: [(Resource, u64); 2] = [(Resource::Data, 4 << 30), (Resource::Cpu, 600)];

/// A full object name. Nothing else from a guest ever reaches git's command line.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Oid(String);

impl Oid {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let bytes = bytes.trim_suffix(b"\n");
        let text = String::from_utf8_lossy(bytes);
        if matches!(bytes.len(), 40 | 64) && bytes.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
            Ok(Self(text.into()))
        } else {
            Err(Error::Refused(format!("{:?} is not an object's name", text.chars().take(80).collect::<String>())))
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Oid {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        Self::parse(text.as_bytes())
    }
}

impl fmt::Display for Oid {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

impl AsRef<OsStr> for Oid {
    fn as_ref(&self) -> &OsStr {
        self.0.as_ref()
    }
}

/// Input for `--stdin` and `--revs`: what is reachable from `wanted` and not from `known`.
pub fn revisions<'a>(wanted: impl IntoIterator<Item = &'a Oid>, known: impl IntoIterator<Item = &'a Oid>) -> Vec<u8> {
    let wanted = wanted.into_iter().map(|oid| format!("{oid}\n"));
    wanted.chain(known.into_iter().map(|oid| format!("^{oid}\n"))).collect::<String>().into()
}

/// The records of output that was asked for with `-z`.
pub fn records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|&byte| byte == 0).filter(|record| !record.is_empty())
}

/// What credential helpers, SSH and signing programs look for. `GPG_TTY` is not among them: a passphrase that is typed
/// on the user's terminal would go to the guest.
#[rustfmt::skip]
pub const LOGIN_VARIABLES: [&str; 30] = [
    "HOME", "USER", "LOGNAME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY",
    "SSH_AUTH_SOCK", "GIT_SSH", "GIT_SSH_COMMAND", "GIT_ASKPASS", "GNUPGHOME", "GH_TOKEN", "GITHUB_TOKEN",
    "GIT_SSL_CAINFO", "GIT_SSL_CAPATH", "SSL_CERT_FILE", "SSL_CERT_DIR",
    "http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY",
];

#[derive(Clone)]
pub struct Git {
    program: PathBuf,
    environment: Vec<(OsString, OsString)>,
    folder: PathBuf,
}

impl Git {
    /// With the user's own configuration, in `folder`, where git looks for a repository unless one is named later.
    pub fn as_user(folder: &Path) -> Result<Self, Error> {
        let inherited = ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM"];
        let mut git = Self::bare(folder)?;
        git.environment.extend(inherited.into_iter().filter_map(|name| Some((name.into(), env::var_os(name)?))));
        Ok(git)
    }

    /// The private repository, which sees no configuration but ours.
    pub fn private(folder: &Path, project: &Project) -> Result<Self, Error> {
        let git = Self::bare(project.root())?.with("GIT_DIR", folder).with("GIT_CONFIG_NOSYSTEM", "1");
        Ok(Self { folder: folder.into(), ..git.with("GIT_ATTR_NOSYSTEM", "1") })
    }

    /// No program is ever found through the project: `.` in `PATH` would run a planted `git`.
    fn bare(folder: &Path) -> Result<Self, Error> {
        let root = folder.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(folder);
        let holds_home = env::home_dir().is_none_or(|home| home.starts_with(root));
        let path = env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        let trusted: Vec<_> = env::split_paths(&path)
            .filter(|entry| entry.is_absolute() && (holds_home || !entry.starts_with(root)))
            .collect();
        let is_program = |path: &PathBuf| {
            fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        let program = trusted.iter().map(|entry| entry.join("git")).find(is_program).ok_or(Error::NoGit)?;
        let mut environment = vec![("PATH".into(), env::join_paths(trusted).map_err(io::Error::other)?)];
        let fixed = [
            ("LC_ALL", "C"),
            ("GIT_OPTIONAL_LOCKS", "0"),
            ("GIT_NO_REPLACE_OBJECTS", "1"),
            ("GIT_LITERAL_PATHSPECS", "1"),
        ];
        // With no protocol allowed, a partial clone cannot start fetching.
        let offline = [("GIT_ALLOW_PROTOCOL", "none"), ("GIT_NO_LAZY_FETCH", "1")];
        environment.extend(fixed.into_iter().chain(offline).map(|(name, value)| (name.into(), value.into())));
        Ok(Self { program, environment, folder: folder.into() })
    }

    pub fn with(&self, variable: &str, value: impl AsRef<OsStr>) -> Self {
        let mut git = self.clone();
        git.environment.push((variable.into(), value.as_ref().into()));
        git
    }

    /// Lets git reach a network, and find the user's agents, keyring and proxy.
    pub fn with_login(&self) -> Self {
        let git = self.with("GIT_ALLOW_PROTOCOL", "https:http:ssh");
        let git = git.with("GIT_HTTP_LOW_SPEED_LIMIT", "1").with("GIT_HTTP_LOW_SPEED_TIME", "300");
        LOGIN_VARIABLES
            .iter()
            .filter_map(|name| Some((name, env::var_os(name)?)))
            .fold(git, |git, (name, value)| git.with(name, value))
    }

    /// The same with `transport` in place of the user's files, which would run each credential helper a second time.
    pub fn online(&self, transport: &[(Vec<u8>, Vec<u8>)]) -> Self {
        self.with_login().with("GIT_CONFIG_GLOBAL", "/dev/null").with_config(transport)
    }

    /// Through the environment, since a value may be a password and other users can read arguments.
    pub fn with_config(&self, entries: &[(Vec<u8>, Vec<u8>)]) -> Self {
        entries.iter().enumerate().fold(
            self.with("GIT_CONFIG_COUNT", entries.len().to_string()),
            |git, (index, (key, value))| {
                git.with(&format!("GIT_CONFIG_KEY_{index}"), os_string(key))
                    .with(&format!("GIT_CONFIG_VALUE_{index}"), os_string(value))
            },
        )
    }

    pub fn call<S: AsRef<OsStr>>(&self, arguments: impl IntoIterator<Item = S>) -> Call {
        let mut command = Command::new(&self.program);
        command.current_dir(&self.folder).env_clear().envs(self.environment.iter().cloned());
        // A split index would put its shared part into the user's repository.
        for setting in ["core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false", "gc.auto=0"] {
            command.args(["-c", setting]);
        }
        let arguments: Vec<OsString> = arguments.into_iter().map(|argument| argument.as_ref().into()).collect();
        command.args(&arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Call { command, name: arguments[0].to_string_lossy().into(), is_limited: false }
    }
}

fn limit(child: &Child) -> io::Result<()> {
    for (resource, amount) in LIMITS {
        let amount = Some(getrlimit(resource).maximum.unwrap_or(amount).min(amount));
        prlimit(Some(Pid::from_child(child)), resource, Rlimit { current: amount, maximum: amount })?;
    }
    Ok(())
}

fn read_all(output: &mut (dyn Read + Send)) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    output.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// One run of git that has yet to start.
pub struct Call {
    command: Command,
    name: String,
    is_limited: bool,
}

impl Call {
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    /// Caps git's memory and CPU time before it gets any input, for work on what a guest or a stranger made.
    pub fn limited(self) -> Self {
        Self { is_limited: true, ..self }
    }

    pub fn output(self) -> Result<Vec<u8>, Error> {
        self.read(read_all)
    }

    /// As [`Self::stream`], with no input, which saves a pipe and a thread.
    pub fn read<T>(mut self, consume: impl FnOnce(&mut (dyn Read + Send)) -> Result<T, Error>) -> Result<T, Error> {
        self.command.stdin(Stdio::null());
        self.stream(&mut io::empty(), consume)
    }

    pub fn oid(self) -> Result<Oid, Error> {
        Oid::parse(&self.output()?)
    }

    pub fn oids(self) -> Result<Vec<Oid>, Error> {
        self.output()?.split_inclusive(|&byte| byte == b'\n').map(Oid::parse).collect()
    }

    pub fn feed(self, mut input: &[u8]) -> Result<Vec<u8>, Error> {
        self.stream(&mut input, read_all)
    }

    /// Feeds `input` to git while `consume` reads its output. If that gives up, git is ended.
    pub fn stream<T>(
        mut self,
        input: &mut (dyn Read + Send),
        consume: impl FnOnce(&mut (dyn Read + Send)) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut child = self.command.spawn()?;
        let started = if self.is_limited { limit(&child) } else { Ok(()) };
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (stdin, Some(mut stdout), Some(mut stderr)) = pipes else { unreachable!("both are piped") };
        thread::scope(|scope| {
            if let Some(mut stdin) = stdin.filter(|_| started.is_ok()) {
                scope.spawn(move || io::copy(input, &mut stdin).is_ok());
            }
            let errors = scope.spawn(move || {
                let mut start = Vec::new();
                let _ = (&mut stderr)
                    .take(2000)
                    .read_to_end(&mut start)
                    .and_then(|_| io::copy(&mut stderr, &mut io::sink()));
                start
            });
            let consumed = started.map_err(Error::from).and_then(|()| consume(&mut stdout));
            if consumed.is_err() {
                let _ = child.kill();
            }
            drop(stdout);
            let status = child.wait()?;
            let message = String::from_utf8_lossy(&errors.join().unwrap_or_default()).trim().to_owned();
            // When git failed by itself, that is the cause of whatever went wrong with its output.
            if status.success() || consumed.is_err() && (status.code().is_none() || message.is_empty()) {
                return consumed;
            }
            Err(Error::Git {
                command: self.name,
                message: if message.is_empty() { status.to_string() } else { message },
            })
        })
    }
}

/// Lays out an empty bare repository that borrows the project's objects. It takes no template, and no process.
pub fn create_private(folder: &Path, project: &Project) -> Result<Git, Error> {
    fs::create_dir_all(folder.join("objects/info"))?;
    fs::create_dir_all(folder.join("refs"))?;
    fs::write(folder.join("HEAD"), "ref: refs/heads/none\n")?;
    fs::write(folder.join("config"), project.format_config())?;
    if let Some(common) = project.common_folder() {
        borrow_objects(&folder.join("objects"), &common.join("objects"))?;
        fs::write(folder.join("shallow"), project.shared_file("shallow")?)?;
    }
    Git::private(folder, project)
}

pub fn borrow_objects(objects: &Path, from: &Path) -> io::Result<()> {
    fs::create_dir_all(objects.join("info"))?;
    fs::File::create(objects.join("info/alternates"))?
        .write_all(&[&quote(from.as_os_str().as_bytes())[..], b"\n"].concat())
}

/// A string in double quotes, as both a configuration file and a list of alternates read it.
pub fn quote(text: &[u8]) -> Vec<u8> {
    let escaped = text.iter().flat_map(|&byte| match byte {
        b'"' | b'\\' => vec![b'\\', byte],
        b'\n' => b"\\n".to_vec(),
        _ => vec![byte],
    });
    std::iter::once(b'"').chain(escaped).chain(*b"\"").collect()
}

pub fn os_string(bytes: &[u8]) -> OsString {
    OsString::from_vec(bytes.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_limited_run_has_its_cpu_time_capped() {
        let folder = tempfile::tempdir().unwrap();
        let git = Git::bare(folder.path()).unwrap();
        // The shell asks about git, and only once its input has ended, by when the limits are set.
        let call = || git.call(["-c", "alias.limits=!cat; grep 'cpu time' /proc/$PPID/limits", "limits"]);
        let is_capped = |call: Call| String::from_utf8(call.feed(&[]).unwrap()).unwrap().contains(" 600 ");
        assert!(is_capped(call().limited()) && !is_capped(call()));
    }
}
