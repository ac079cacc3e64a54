//! A user's project, a sandbox's private repository, and a folder that stands in for the guest's root.

use std::ffi::OsString;
use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};

use tempfile::TempDir;
use vmrun_protocol::SANDBOX_FROM_TOOLS;
use vmrun_protocol::process::{Command, Runner};
use vmrun_workspace::{Error, Merged, Project, Returned, Selection, Snapshot, Workspace};

/// A repository with one commit, which has the files `a` and `b`.
pub const ONE_COMMIT: &str = "git init -q -b main; echo a > a; echo b > b; git add .; git commit -qm one";

pub struct World {
    pub folder: TempDir,
    pub project: PathBuf,
}

pub struct Sandbox<'a> {
    world: &'a World,
    pub workspace: Workspace,
    pub snapshot: Snapshot,
    pub guest: Guest,
}

pub struct Guest {
    root: PathBuf,
}

fn bash(folder: &Path) -> process::Command {
    let mut command = process::Command::new("bash");
    command
        .current_dir(folder)
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("GIT_CONFIG_NOSYSTEM", "1");
    command
}

fn run(mut command: process::Command, script: &str) -> String {
    let output = command.args(["-euo", "pipefail", "-c", script]).output().unwrap();
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}

impl World {
    /// Runs `script` in a new project folder, whose name is awkward.
    pub fn new(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let project = folder.path().join(OsString::from_vec(b"a: \"pro\\ject\"\n\xff".into()));
        fs::create_dir(&project).unwrap();
        let world = Self { folder, project };
        world.host(script);
        world
    }

    pub fn host(&self, script: &str) -> String {
        let mut command = bash(&self.project);
        command.env("OUTSIDE", self.folder.path()).env("GIT_ALLOW_PROTOCOL", "file");
        command.envs(["AUTHOR", "COMMITTER"].map(|role| (format!("GIT_{role}_NAME"), "user")));
        command.env("EMAIL", "user@example.test");
        run(command, script)
    }

    /// A digest of every file under the project, `.git` included.
    pub fn fingerprint(&self) -> String {
        self.host("find . -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum")
    }

    pub fn start(&self) -> Sandbox<'_> {
        self.start_with(Selection::default()).unwrap()
    }

    pub fn start_with(&self, selection: Selection) -> Result<Sandbox<'_>, Error> {
        let folder = tempfile::tempdir_in(&self.folder).unwrap().keep();
        let (workspace, snapshot) =
            Workspace::create(Project::find(&self.project).unwrap(), selection, &folder.join("private"))?;
        let guest = Guest { root: folder.join("guest") };
        let seed = workspace.seed(&snapshot, None).unwrap();
        for file in &seed.files {
            let path = guest.path(file.path.as_ref());
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, &file.contents)).unwrap();
        }
        workspace.enter(&seed, &guest).unwrap();
        Ok(Sandbox { world: self, workspace, snapshot, guest })
    }
}

impl Sandbox<'_> {
    /// Runs `script` in the guest's project, as an agent would.
    pub fn agent(&self, script: &str) -> String {
        run(bash(&self.guest.path(&self.world.project)), script)
    }

    pub fn save(&mut self) -> bool {
        self.workspace.save(&self.guest).unwrap()
    }

    pub fn apply(&mut self, named: &[&str]) -> Merged {
        assert!(self.save());
        let backup = tempfile::tempdir_in(&self.world.folder).unwrap().keep().join("backup");
        self.workspace.apply(&named.iter().map(Into::into).collect::<Vec<_>>(), &backup).unwrap()
    }

    pub fn sync(&mut self) -> Merged {
        self.workspace.sync(&self.guest).unwrap()
    }

    pub fn finish(&mut self) -> Returned {
        assert!(self.save());
        self.workspace.give_back("vmrun/test").unwrap()
    }
}

impl Guest {
    fn path(&self, inside: &Path) -> PathBuf {
        self.root.join(inside.strip_prefix("/").unwrap())
    }
}

impl Runner for Guest {
    fn run(&self, command: Command, stdin: &mut (dyn Read + Send), stdout: &mut dyn Write) -> io::Result<()> {
        let arguments = command.arguments[1..].iter().map(|argument| {
            match argument.as_bytes().strip_prefix(SANDBOX_FROM_TOOLS.as_bytes()) {
                Some(path) => OsString::from_vec([self.root.as_os_str().as_bytes(), path].concat()),
                None => argument.clone(),
            }
        });
        let mut input = tempfile::tempfile()?;
        io::copy(stdin, &mut input).and_then(|_| io::Seek::rewind(&mut input))?;
        let output = bash(&self.root).args(arguments).stdin(input).stderr(Stdio::piped()).output()?;
        stdout.write_all(&output.stdout)?;
        if output.status.success() { Ok(()) } else { Err(io::Error::other(String::from_utf8_lossy(&output.stderr))) }
    }
}
