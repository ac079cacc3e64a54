//! A user who has a temporary home, an empty environment and one project.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Output, Stdio};

use tempfile::TempDir;

use crate::mock::Mock;

pub struct User {
    pub home: TempDir,
    pub project: PathBuf,
    pub variables: Vec<(String, String)>,
    /// Passed to every command that starts a sandbox.
    pub options: Vec<String>,
}

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// A command that is still running. It is killed if the test fails first.
pub struct Running {
    pub child: Child,
    stdout: BufReader<ChildStdout>,
}

pub fn setting(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run these tests with scripts/test"))
}

impl User {
    /// With a project that is a plain folder, which is the quickest to start.
    pub fn with_folder() -> Self {
        assert!(!rustix::process::geteuid().is_root(), "these tests must not run as root");
        let home = tempfile::tempdir().unwrap();
        let project = home.path().join("my project");
        fs::create_dir(&project).unwrap();
        // The machine's own system bus is not the tests' to use.
        let no_bus = ("DBUS_SYSTEM_BUS_ADDRESS".into(), "unix:path=/none".into());
        let variables = vec![("XDG_CACHE_HOME".into(), setting("VMRUN_TEST_CACHE")), no_bus];
        let options = vec![format!("--engine={}", setting("VMRUN_TEST_ENGINE"))];
        let user = Self { home, project, variables, options };
        user.write(".gitconfig", "[user]\nname = Test\nemail = test@example.test\n");
        user.configure("");
        user
    }

    /// With a repository that has one commit, with the file `notes.txt`.
    pub fn with_repository() -> Self {
        let user = Self::with_folder();
        user.shell("git init -q -b main; echo first > notes.txt; git add .; git commit -qm first");
        user
    }

    pub fn write(&self, path: &str, contents: &str) -> PathBuf {
        let path = self.home.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, contents)).unwrap();
        path
    }

    pub fn configure(&self, settings: &str) {
        self.write(".config/vmrun/config.toml", &format!("memory = '1G'\n{settings}"));
    }

    pub fn set(&mut self, variable: &str, value: &str) {
        self.variables.push((variable.into(), value.into()));
    }

    /// Makes `host` lead to the mock, and makes this user trust the mocks' authority. It allows nothing.
    pub fn route(&mut self, host: &str, mock: &Mock) {
        self.route_to_port(host, mock.port);
    }

    pub fn route_to_port(&mut self, host: &str, port: u16) {
        self.options.push(format!("--connect-to={host}:443:127.0.0.1:{port}"));
        let roots = self.write("roots.pem", &crate::mock::authority_pem());
        self.set("SSL_CERT_FILE", roots.to_str().unwrap());
    }

    /// For a test that has mocks, and downloads packages too.
    pub fn trust_system_roots_too(&mut self) {
        self.set("SSL_CERT_DIR", "/etc/ssl/certs");
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.project).env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.home.path());
        command.envs(self.variables.iter().cloned()).stdin(Stdio::null());
        command
    }

    /// The arguments for `vmrun`, with this user's options where they apply.
    pub fn arguments(&self, arguments: &[&str]) -> Vec<String> {
        let starts_sandbox = matches!(
            arguments[0],
            "claude" | "codex" | "copilot" | "droid" | "gemini" | "opencode" | "shell" | "run" | "pr"
        );
        let options = self.options.iter().filter(|_| starts_sandbox).map(String::as_str);
        [arguments[0]].into_iter().chain(options).chain(arguments[1..].iter().copied()).map(Into::into).collect()
    }

    pub fn vmrun(&self, arguments: &[&str]) -> Ran {
        let mut command = self.command("timeout");
        command.args(["--signal=KILL", &crate::PATIENCE.as_secs().to_string(), &setting("VMRUN_TEST_PROGRAM")]);
        command.args(self.arguments(arguments)).output().unwrap().into()
    }

    /// Runs a bash script in a new sandbox. It stops at its first failure.
    pub fn inside(&self, options: &[&str], script: &str) -> Ran {
        self.vmrun(&[&["run"], options, &["--", "bash", "-euo", "pipefail", "-c", script]].concat())
    }

    /// The same, in a sandbox that exists.
    pub fn exec(&self, name: &str, script: &str) -> Ran {
        self.vmrun(&["exec", name, "--", "bash", "-euo", "pipefail", "-c", script])
    }

    pub fn spawn(&self, arguments: &[&str]) -> Running {
        let mut command = self.command(&setting("VMRUN_TEST_PROGRAM"));
        let mut child = command
            .args(self.arguments(arguments))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Running { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Runs a bash script on the host, where `vmrun` is a function that adds this user's options.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let options: Vec<_> = self.options.iter().map(|option| format!("'{option}'")).collect();
        let function = format!(
            "vmrun() {{ local more=(); [[ ! $1 =~ ^(run|shell)$ ]] || more=({}); timeout -s KILL 900 '{}' \"$1\" \"${{more[@]}}\" \"${{@:2}}\"; }}",
            options.join(" "),
            setting("VMRUN_TEST_PROGRAM"),
        );
        Ran::from(self.command("bash").args(["-euc", &format!("{function}\n{script}")]).output().unwrap()).ok()
    }

    pub fn sandboxes(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.home.path().join(".local/share/vmrun/sandboxes")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with(".copies")).collect()
    }
}

/// Sandboxes outlive the commands that start them, and must not outlive a test that fails.
impl Drop for User {
    fn drop(&mut self) {
        for sandbox in self.sandboxes().iter().filter(|sandbox| sandbox.join("control").exists()) {
            self.vmrun(&["stop", "--force", &sandbox.file_name().unwrap().to_string_lossy()]);
        }
    }
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Ran {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self.stdout.clone()
    }

    #[track_caller]
    pub fn says(&self, code: i32, words: &str) {
        assert!(self.code == Some(code) && self.stderr.contains(words), "expected {code} and {words:?}, got {self:#?}");
    }
}

impl Running {
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        if self.stdout.read_line(&mut line).unwrap() == 0 {
            panic!("the output ended: {:#?}", self.finish());
        }
        line.trim_end().into()
    }

    pub fn finish(&mut self) -> Ran {
        let status = crate::eventually("vmrun to exit", || self.child.try_wait().unwrap());
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        self.stdout
            .read_to_end(&mut stdout)
            .and_then(|_| self.child.stderr.as_mut().unwrap().read_to_end(&mut stderr))
            .unwrap();
        Output { status, stdout, stderr }.into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
