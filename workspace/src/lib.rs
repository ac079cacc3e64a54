//! The project going in and the work coming back.
//!
//! Three repositories take part. The *user's* is only read, until the end, when it gets one branch. The *guest's* is
//! made from packs, and no program on the host ever runs in it. Between them stands the sandbox's *private*
//! repository on the host, which borrows the user's objects, records the starting point, and takes the guest's packs
//! once they have been checked.

mod apply;
mod branch;
mod edits;
mod flags;
mod git;
mod inputs;
mod merge;
mod mirror;
mod names;
mod project;
mod quarantine;
mod remotes;
mod review;
mod save;
mod seed;
mod selection;
mod settings;
mod share;
mod sign;
mod snapshot;
mod sync;
mod tree;

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

pub use crate::apply::{ChangedFile, Merged};
pub use crate::branch::{Changes, Returned};
use crate::git::Git;
pub use crate::git::{LOGIN_VARIABLES, Oid};
pub use crate::inputs::Found;
pub use crate::mirror::Mirror;
pub use crate::names::{acts_unasked, is_secret};
pub use crate::project::Project;
pub use crate::quarantine::Limits;
pub use crate::remotes::{Remote, Remotes};
pub use crate::review::{PullRequest, Review};
pub use crate::save::Saved;
pub use crate::seed::{LAYER_SCRIPT, Layer, Seed};
pub use crate::selection::Selection;
use crate::settings::Settings;
pub use crate::share::ShareRules;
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
    pub selection: Selection,
    /// The user's commit that the sandbox builds on, if there is one.
    head: Option<Oid>,
    /// The tree that the user and the sandbox last had in common.
    baseline: Oid,
    /// The files that went in without being in the user's index, with their contents.
    untracked: Vec<(Vec<u8>, Oid)>,
    /// The commits and tags that the guest was given.
    given: Vec<Oid>,
    saved: Option<Saved>,
    /// Where the guest's HEAD was at earlier saves.
    earlier_heads: Vec<Oid>,
    /// The size of all packs taken so far.
    stored_bytes: u64,
    /// The branch that was last written, and what it was set to.
    returned: Option<(String, Oid)>,
    signs: bool,
    /// Submodules, and other repositories inside the project. Each goes in and comes back as a project of its own.
    inner: Vec<State>,
    /// The guest works in the user's own files, so only its commits come back.
    pub shared: bool,
    /// With a shared work tree, the repositories inside it are only asked what they ignore.
    shared_inner: Vec<Project>,
    /// Where the guest has the project, if that is not where the host has it.
    #[serde(default)]
    place: Option<OsString>,
    /// What a set-up layer adds to the project, from its root. Folders end in a slash.
    #[serde(default)]
    pub outputs: Vec<String>,
    /// The project is a pull request. Nothing of the user's goes in, and nothing comes back.
    #[serde(default)]
    pub review: Option<Review>,
}

impl State {
    fn new(project: Project, selection: Selection, baseline: Oid) -> Self {
        Self {
            project,
            selection,
            baseline,
            head: None,
            untracked: Vec::new(),
            given: Vec::new(),
            saved: None,
            earlier_heads: Vec::new(),
            stored_bytes: 0,
            returned: None,
            signs: false,
            inner: Vec::new(),
            shared: false,
            shared_inner: Vec::new(),
            place: None,
            outputs: Vec::new(),
            review: None,
        }
    }

    /// The project's root in the guest.
    pub fn place(&self) -> &Path {
        self.place.as_ref().map_or(self.project.root(), Path::new)
    }

    /// Where the guest has a folder of the host's. Any that is outside the project gives its root.
    pub fn in_guest(&self, folder: &Path) -> PathBuf {
        self.place()
            .components()
            .chain(folder.strip_prefix(self.project.root()).into_iter().flat_map(Path::components))
            .collect()
    }

    /// For a project that has yet to go in.
    pub fn move_to(&mut self, place: &Path) -> Result<(), Error> {
        project::check_guest_place(place)?;
        self.place = Some(place.components().collect::<PathBuf>().into());
        let places: Vec<_> = self.inner.iter().map(|inner| self.in_guest(inner.project.root())).collect();
        self.inner.iter_mut().zip(places).try_for_each(|(inner, place)| inner.move_to(&place))
    }
}

/// A project together with one sandbox's private repository.
pub struct Workspace {
    pub state: State,
    folder: PathBuf,
    private: Git,
    pub limits: Limits,
    /// The guest's fingerprint of the project as it went in.
    untouched: OnceLock<u64>,
    settings: OnceLock<Settings>,
}

impl Workspace {
    /// Makes a private repository in `folder`, and records the project as it is now.
    pub fn create(project: Project, selection: Selection, folder: &Path) -> Result<(Self, Snapshot), Error> {
        let private = git::create_private(folder, &project)?;
        let (snapshot, settings) =
            both(|| Snapshot::take(&project, &selection, folder), || Settings::read(&project, folder));
        let (mut snapshot, settings) = (snapshot?, settings?);
        selection.check_history(&private, &snapshot.tips())?;
        let mut inner = Vec::new();
        for path in std::mem::take(&mut snapshot.repositories) {
            let (project, selection) = (Project::find(&project.root().join(&path))?, selection.inside(path.as_bytes()));
            let (workspace, inner_snapshot) = Self::create(project, selection, &inner_folder(folder, inner.len()))?;
            snapshot.adopt(&path, inner_snapshot);
            inner.push(workspace.state);
        }
        let (head, given) = (snapshot.head.clone(), snapshot.tips());
        let state = State { head, given, inner, ..State::new(project, selection, snapshot.work.clone()) };
        let mut workspace = Self { settings: settings.into(), ..Self::open(state, folder)? };
        workspace.state.untracked = untracked(&workspace.changes(&snapshot.staged, &snapshot.work)?);
        Ok((workspace, snapshot))
    }

    /// Makes this a workspace whose guest will get the user's own work tree, and keep only a repository.
    pub fn share(&mut self, snapshot: &mut Snapshot) {
        let mut pending = std::mem::take(&mut self.state.inner);
        while let Some(mut inner) = pending.pop() {
            pending.append(&mut inner.inner);
            self.state.shared_inner.push(inner.project);
        }
        self.state.shared = true;
        (snapshot.inner, snapshot.pointers, snapshot.ignored) = (Vec::new(), Vec::new(), None);
    }

    pub fn open(state: State, folder: &Path) -> Result<Self, Error> {
        Ok(Self {
            private: Git::private(folder, &state.project)?,
            settings: state.review.as_ref().map_or_else(OnceLock::new, |_| Settings::default().into()),
            state,
            folder: folder.into(),
            limits: Limits::default(),
            untouched: OnceLock::new(),
        })
    }

    /// The files that were to be withheld, and that go in because they are committed.
    pub fn committed_anyway(&self, snapshot: &Snapshot) -> Result<Vec<OsString>, Error> {
        snapshot
            .head_tree
            .as_ref()
            .map_or(Ok(Vec::new()), |tree| self.state.selection.committed_anyway(&self.private, tree))
    }

    /// The private repository, which users can fetch from.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn inner(&self, index: usize) -> Result<Self, Error> {
        Ok(Self {
            limits: self.limits,
            ..Self::open(self.state.inner[index].clone(), &inner_folder(&self.folder, index))?
        })
    }

    /// Runs `action` on each repository inside the project, and keeps what it changed even if it fails.
    fn for_each_inner(&mut self, mut action: impl FnMut(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        for index in 0..self.state.inner.len() {
            let mut inner = self.inner(index)?;
            let result = action(&mut inner);
            self.state.inner[index] = inner.state;
            result?;
        }
        Ok(())
    }
}

/// Runs two things at once. Most of a start's time on the host goes to waiting for git.
fn both<A, B: Send>(first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
    std::thread::scope(|scope| {
        let second = scope.spawn(second);
        (first(), second.join().expect("the thread does not panic"))
    })
}

fn inner_folder(folder: &Path, index: usize) -> PathBuf {
    folder.join(format!("inner-{index}"))
}

/// The files that changes from the index to the work tree add.
fn untracked<'a>(changes: impl IntoIterator<Item = &'a tree::Change>) -> Vec<(Vec<u8>, Oid)> {
    let added = changes.into_iter().filter(|change| change.before.is_none());
    added.filter_map(|change| Some((change.path.clone(), change.after.as_ref()?.oid.clone()))).collect()
}
