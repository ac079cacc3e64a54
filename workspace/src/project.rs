//! Finds the project that a folder belongs to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::git::{Git, os_string};

/// Places that the guest's own system fills, so that no project can be put at the same path.
const RESERVED: [&str; 4] = ["/dev", "/proc", "/sys", "/run/vmrun"];
const SYSTEM_FOLDERS: [&str; 12] =
    ["/", "/etc", "/home", "/opt", "/run", "/tmp", "/usr", "/usr/bin", "/usr/lib", "/usr/local", "/var", "/var/tmp"];

/// Paths are kept as `OsString`, which can be stored whatever bytes it holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Project {
    root: OsString,
    /// `None` for a folder that is no repository.
    repository: Option<Repository>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Repository {
    git_folder: OsString,
    /// Differs from `git_folder` in a linked worktree.
    common_folder: OsString,
    sha256: bool,
}

impl Project {
    /// The work tree that holds `folder`, or else `folder` itself.
    pub fn find(folder: &Path) -> Result<Self, Error> {
        // Git's own search would also take any folder that looks like a bare repository, whoever wrote it.
        let plain = Self::plain(folder);
        let Some(top) = folder.ancestors().find(|folder| folder.join(".git").exists()) else {
            return plain.check_place().map(|()| plain);
        };
        let git = Git::as_user(top)?.with("GIT_CEILING_DIRECTORIES", top.parent().unwrap_or(top));
        let ask =
            |questions: &[&str]| git.call([&["rev-parse", "--path-format=absolute"], questions].concat()).output();
        let questions = ["--show-object-format", "--show-toplevel", "--git-dir", "--git-common-dir"];
        let project = match ask(&questions) {
            Ok(output) => {
                let mut answers: Vec<_> = output.split_inclusive(|&byte| byte == b'\n').map(<[u8]>::to_vec).collect();
                if answers.len() != questions.len() {
                    // A path holds a line break, so the answers cannot be told apart in one piece.
                    answers = questions.iter().map(|question| ask(&[question])).collect::<Result<_, _>>()?;
                }
                let [format, root, git_folder, common_folder] =
                    [0, 1, 2, 3].map(|index| os_string(&answers[index][..answers[index].len() - 1]));
                Self { root, repository: Some(Repository { git_folder, common_folder, sha256: format == "sha256" }) }
            }
            Err(Error::Git { message, .. })
                if message.contains("not a git repository") && top.join(".git").is_dir() =>
            {
                plain
            }
            Err(Error::Git { message, .. }) if message.contains("must be run in a work tree") => {
                return Err(Error::Unusable("this is a bare repository; start in a work tree".into()));
            }
            Err(error) => return Err(error),
        };
        project.check_place()?;
        Ok(project)
    }

    pub(crate) fn plain(folder: &Path) -> Self {
        Self { root: folder.into(), repository: None }
    }

    fn check_place(&self) -> Result<(), Error> {
        let root = self.root();
        let home = env::home_dir().and_then(|home| home.canonicalize().ok());
        let reason = if home.is_some_and(|home| home.starts_with(root)) {
            "holds your home folder, and with it your credentials"
        } else if is_systems(root) {
            "belongs to the system"
        } else {
            return Ok(());
        };
        let advice = if self.is_repository() {
            "run `git init` in the project's own folder"
        } else {
            "start in a project's folder"
        };
        Err(Error::Unusable(format!("the project would be {}, which {reason}; {advice}", root.display())))
    }

    pub fn root(&self) -> &Path {
        self.root.as_ref()
    }

    /// Whether there is a repository at `folder`, with no link on the way. A guest with a share can plant links.
    pub(crate) fn is_really_at(folder: &Path) -> bool {
        folder.canonicalize().is_ok_and(|real| real == folder) && folder.join(".git").exists()
    }

    pub fn is_repository(&self) -> bool {
        self.repository.is_some()
    }

    pub(crate) fn common_folder(&self) -> Option<&Path> {
        Some(self.repository.as_ref()?.common_folder.as_ref())
    }

    pub(crate) fn index(&self) -> Option<PathBuf> {
        Some(Path::new(&self.repository.as_ref()?.git_folder).join("index"))
    }

    pub(crate) fn is_sha256(&self) -> bool {
        self.repository.as_ref().is_some_and(|repository| repository.sha256)
    }

    /// The settings that say how a repository of this project is stored.
    pub(crate) fn format_config(&self) -> &'static str {
        match self.is_sha256() {
            true => "[core]\n\trepositoryformatversion = 1\n[extensions]\n\tobjectformat = sha256\n",
            false => "[core]\n\trepositoryformatversion = 0\n",
        }
    }

    /// A file that all work trees of the repository share. It is empty if it is absent.
    pub(crate) fn shared_file(&self, name: &str) -> io::Result<Vec<u8>> {
        read_if_there(self.common_folder(), name)
    }

    /// As [`Self::shared_file`], for one that each work tree has to itself.
    pub(crate) fn own_file(&self, name: &str) -> io::Result<Vec<u8>> {
        read_if_there(self.repository.as_ref().map(|repository| repository.git_folder.as_ref()), name)
    }

    /// Git on the user's work tree. For a plain folder, the private repository stands in for theirs.
    pub(crate) fn git(&self, private: &Path) -> Result<Git, Error> {
        let git_folder =
            self.repository.as_ref().map_or(private.into(), |repository| PathBuf::from(&repository.git_folder));
        Ok(Git::as_user(self.root())?.with("GIT_DIR", git_folder).with("GIT_WORK_TREE", self.root()))
    }
}

fn is_systems(place: &Path) -> bool {
    RESERVED.iter().any(|folder| place.starts_with(folder))
        || SYSTEM_FOLDERS.iter().any(|folder| place == Path::new(folder))
}

pub fn check_guest_place(place: &Path) -> Result<(), Error> {
    if !place.is_absolute() || place.iter().any(|part| part == "..") || is_systems(place) {
        let place = place.display();
        return Err(Error::Unusable(format!(
            "the project cannot be at {place} in the sandbox; give a path such as /workspace"
        )));
    }
    Ok(())
}

pub fn read_if_there(folder: Option<&Path>, name: &str) -> io::Result<Vec<u8>> {
    match folder.map(|folder| fs::read(folder.join(name))) {
        Some(Err(error)) if error.kind() != io::ErrorKind::NotFound => Err(error),
        other => Ok(other.and_then(Result::ok).unwrap_or_default()),
    }
}
