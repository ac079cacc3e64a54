//! The project going in and the work coming back.
//!
//! Three repositories take part. The *user's* is only read, until the end, when it gets one branch. The *guest's* is
//! made from packs, and no program on the host ever runs in it. Between them stands the sandbox's *private*
//! repository on the host, which borrows the user's objects, records the starting point, and takes the guest's packs
//! once they have been checked.

mod branch;
mod git;
mod names;
mod project;
mod quarantine;
mod save;
mod seed;
mod snapshot;

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use crate::branch::{Changes, Returned};
use crate::git::Git;
pub use crate::git::Oid;
pub use crate::project::Project;
pub use crate::quarantine::Limits;
pub use crate::save::Saved;
pub use crate::seed::{LAYER_SCRIPT, Layer, Seed};
pub use crate::snapshot::Snapshot;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("git is not installed; install it with your package manager")]
    NoGit,
    #[error("`git {command}` failed: {message}")]
    Git { command: String, message: String },
    #[error("{0}")]
    Unusable(String),
    #[error("the work was refused: {0}")]
    Refused(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What `git --version` says, for the git that vmrun would use.
pub fn git_version() -> Result<String, Error> {
    Ok(String::from_utf8_lossy(&Git::as_user(Path::new("/"))?.call(["version"]).output()?).trim().into())
}

/// What is stored about a sandbox's project.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct State {
    pub project: Project,
    /// The commit that the sandbox started on, if there was one.
    head: Option<Oid>,
    /// The user's index and work tree at the start.
    staged: Oid,
    baseline: Oid,
    /// The commits and tags that the guest was given.
    given: Vec<Oid>,
    saved: Option<Saved>,
    /// The branch that was last written, and what it was set to.
    returned: Option<(String, Oid)>,
}

/// A project together with one sandbox's private repository.
pub struct Workspace {
    pub state: State,
    folder: PathBuf,
    private: Git,
    pub limits: Limits,
}

impl Workspace {
    /// Makes a private repository in `folder`, and records the project as it is now.
    pub fn create(project: Project, folder: &Path) -> Result<(Self, Snapshot), Error> {
        let private = git::create_private(folder, &project)?;
        let snapshot = Snapshot::take(&project, folder)?;
        let state = State {
            project,
            head: snapshot.head.clone(),
            staged: snapshot.staged.clone(),
            baseline: snapshot.work.clone(),
            given: snapshot.tips(),
            saved: None,
            returned: None,
        };
        Ok((Self { state, folder: folder.into(), private, limits: Limits::default() }, snapshot))
    }

    pub fn open(state: State, folder: &Path) -> Result<Self, Error> {
        Ok(Self {
            private: Git::private(folder, &state.project)?,
            state,
            folder: folder.into(),
            limits: Limits::default(),
        })
    }

    /// The private repository, which users can fetch from.
    pub fn folder(&self) -> &Path {
        &self.folder
    }
}
