//! The two programs, each with the same size of machine, an empty environment and a home of its own.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

pub struct Rivals {
    pub folder: PathBuf,
    pub rounds: usize,
    cpus: String,
}

impl Rivals {
    pub fn set_up(folder: PathBuf, peer_image: &str, rounds: usize, cpus: &str) -> Self {
        ["home", "small"].iter().for_each(|name| fs::create_dir(folder.join(name)).unwrap());
        let rivals = Self { folder, rounds, cpus: cpus.into() };
        output(rivals.msb("load -i").arg(peer_image));
        for arguments in ["init -q", "-c user.name=bench -c user.email=bench@example.test commit -qm first"] {
            fs::write(rivals.folder.join("small/notes.txt"), "first\n").unwrap();
            output(&mut rivals.command("small", "git", arguments));
            output(&mut rivals.command("small", "git", "add ."));
        }
        // The copy has new inodes, which git would otherwise find out about at every run.
        output(&mut rivals.command("large", "git", "status"));
        rivals
    }

    pub fn our_size(&self) -> String {
        format!("--cpus {} --memory 2G", self.cpus)
    }

    pub fn their_size(&self) -> String {
        format!("-q --pull never -c {} -m 2G", self.cpus)
    }

    pub fn vmrun(&self, project: &str, arguments: &str) -> Command {
        self.command(project, self.folder.join("vmrun"), arguments)
    }

    pub fn msb(&self, arguments: &str) -> Command {
        let mut command = self.command("small", self.folder.join("bin/msb"), arguments);
        let library = fs::read_dir(self.folder.join("lib")).unwrap().next().unwrap().unwrap();
        command.env("MSB_LIBKRUNFW_PATH", library.path());
        command
    }

    /// `arguments` are split at spaces.
    pub fn command(&self, project: &str, program: impl AsRef<std::ffi::OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(self.folder.join(project)).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", self.folder.join("home"));
        command.env("XDG_CACHE_HOME", self.folder.join("cache"));
        command
    }

    /// Takes turns between the trials, which each give one figure. The first round only warms up.
    pub fn alternate<const N: usize>(&self, mut trials: [&mut dyn FnMut() -> f64; N]) -> [Vec<f64>; N] {
        let rounds: Vec<_> = (0..=self.rounds).map(|_| trials.each_mut().map(|trial| trial())).collect();
        std::array::from_fn(|index| rounds[1..].iter().map(|round| round[index]).collect())
    }
}

pub fn output(command: &mut Command) -> String {
    let ran = command.output().unwrap();
    assert!(ran.status.success(), "{command:?}: {}\n{}", ran.status, String::from_utf8_lossy(&ran.stderr));
    String::from_utf8_lossy(&ran.stdout).into()
}

/// How long the whole command takes, in milliseconds. What the one before it left to do gets a second to end.
pub fn time(commands: impl IntoIterator<Item = Command>) -> f64 {
    std::thread::sleep(std::time::Duration::from_secs(1));
    let start = Instant::now();
    commands.into_iter().for_each(|mut command| drop(output(&mut command)));
    start.elapsed().as_secs_f64() * 1e3
}
