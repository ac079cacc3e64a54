//! Gives saved work to the user's repository as one branch. Nothing else there changes.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::git::{Git, Oid, os_string, revisions};
use crate::settings::Settings;
use crate::{Error, Workspace};

const MAX_LISTED: usize = 10;

/// What became of the last save.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Returned {
    /// `None` when the sandbox changed nothing.
    pub changes: Option<Changes>,
    /// Branches and stashes of the guest that the returned commit does not hold. They are in the private repository.
    pub set_aside: Vec<Oid>,
    /// Commits that were saved, and that the guest then reset or rewrote. They are there too, newest first.
    pub abandoned: Vec<Oid>,
    /// Repositories inside the project, whose files are only on the sandbox's disk.
    pub nested: Vec<String>,
    /// The private repository, where work that is not on the branch can be fetched.
    pub repository: String,
    /// The files are in the user's work tree already.
    pub shared: bool,
    /// The same for each of the user's repositories inside the project, by its path.
    pub inner: Vec<(String, Returned)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Changes {
    /// `None` for a folder that is no repository.
    pub branch: Option<String>,
    pub commit: Oid,
    pub commit_count: usize,
    /// The newest commits, each as its short name and subject.
    pub newest: Vec<String>,
    /// Such as "2 files changed, 3 insertions(+)".
    pub diffstat: String,
    /// For a pull request, the first few that changed.
    #[serde(default)]
    pub files: Vec<String>,
    /// Paths that deserve a look before they are used, each with the reason.
    pub flags: Vec<(String, String)>,
}

impl Returned {
    /// Whether removing the sandbox would lose nothing of the project.
    pub fn is_complete(&self) -> bool {
        self.inner.iter().all(|(_, inner)| inner.is_complete())
            && self.set_aside.is_empty()
            && self.nested.is_empty()
            && self.changes.as_ref().is_none_or(|changes| changes.branch.is_some())
    }
}

impl crate::State {
    /// The branch that work last returned to.
    pub fn branch(&self) -> Option<&str> {
        self.returned.as_ref().map(|(name, _)| &**name)
    }

    /// Makes this the state of a copy of the sandbox, whose work goes to a branch of its own.
    pub fn forget_branch(&mut self) {
        self.returned = None;
        self.inner.iter_mut().for_each(Self::forget_branch);
    }

    /// Whether commits are signed as they come back.
    pub fn set_signing(&mut self, signs: bool) {
        self.signs = signs;
        self.inner.iter_mut().for_each(|inner| inner.set_signing(signs));
    }
}

impl Workspace {
    /// Writes the last save to the branch `name`, or to a similar name if that one is the user's by now.
    pub fn give_back(&mut self, name: &str) -> Result<Returned, Error> {
        let Some(saved) = self.state.saved.clone() else { return Ok(Returned::default()) };
        let head = saved.head.as_ref().or(self.state.head.as_ref()).cloned();
        let nested = saved.nested.iter().map(|path| path.to_string_lossy().into()).collect();
        let set_aside = self.unreached(saved.tips.iter(), saved.head.iter())?;
        let abandoned = self.unreached(self.state.earlier_heads.iter().rev(), saved.commits())?;
        let repository = self.folder.to_string_lossy().into();
        let mut returned = Returned {
            changes: None,
            set_aside,
            abandoned,
            nested,
            repository,
            shared: self.state.shared,
            inner: Vec::new(),
        };
        self.for_each_inner(|inner| {
            let result = inner.give_back(name)?;
            returned.inner.push((inner.state.project.root().to_string_lossy().into(), result));
            Ok(())
        })?;
        if head == self.state.head && (self.state.shared || saved.tree == self.state.baseline) {
            return Ok(returned);
        }
        // A folder has no use for commits once their files are in it.
        if !self.state.project.is_repository() && (self.state.shared || saved.tree == self.state.baseline) {
            return Ok(returned);
        }
        // On a share, only commits are news: they are measured from the one that the sandbox started on.
        let start = match self.state.head.as_ref().filter(|_| self.state.shared) {
            Some(head) => self.tree_of(head)?,
            None => self.state.baseline.clone(),
        };
        let commit = self.final_commit(head, &saved.tree)?;
        self.private.call(["update-ref", &format!("refs/saved/{commit}"), commit.as_str()]).output()?;
        let takes_branch = self.state.project.is_repository() && self.state.review.is_none();
        let commit = if takes_branch { self.deliver(&commit)? } else { commit };
        let branch = takes_branch.then(|| self.write_branch(name, &commit)).transpose()?;
        let files = if self.state.review.is_some() { self.changes(&start, &saved.tree)? } else { Vec::new() };

        let new_commits = revisions([&commit], &self.state.given);
        let log = self.private.call(["log", "--stdin", "--format=%h %<(100,trunc)%s"]).feed(&new_commits)?;
        let log = String::from_utf8_lossy(&log);
        let diffstat =
            self.private.call(["diff-tree", "-r", "--shortstat", start.as_str(), saved.tree.as_str()]).output()?;
        returned.changes = Some(Changes {
            branch,
            commit,
            files: files.iter().take(MAX_LISTED).map(crate::tree::Change::shown).collect(),
            commit_count: log.lines().count(),
            newest: log.lines().take(MAX_LISTED).map(|line| line.trim_end().into()).collect(),
            flags: self.flags(&start, &saved.tree)?,
            diffstat: String::from_utf8_lossy(&diffstat).trim().into(),
        });
        Ok(returned)
    }

    /// Those of `commits` that are in the history of neither `kept` nor what the user has.
    fn unreached<'a>(
        &'a self,
        commits: impl Iterator<Item = &'a Oid>,
        kept: impl Iterator<Item = &'a Oid>,
    ) -> Result<Vec<Oid>, Error> {
        let known: HashSet<_> = self.state.given.iter().chain(kept).collect();
        let mut others: Vec<_> = commits.filter(|commit| !known.contains(commit)).cloned().collect();
        if !others.is_empty() {
            let unreached = self.private.call(["rev-list", "--stdin"]).feed(&revisions(&others, known))?;
            let unreached: HashSet<_> = unreached.split(|&byte| byte == b'\n').collect();
            others.retain(|tip| unreached.contains(tip.as_str().as_bytes()));
        }
        Ok(others)
    }

    /// The guest's HEAD, with one more commit if it left anything uncommitted.
    fn final_commit(&self, head: Option<Oid>, work: &Oid) -> Result<Oid, Error> {
        let head_tree = match &head {
            Some(head) => self.tree_of(head)?,
            None => self.empty_tree()?,
        };
        let tree = self.without_users_untracked(work, &head_tree)?;
        if let Some(head) = head.as_ref().filter(|_| tree == head_tree) {
            return Ok(head.clone());
        }
        if let Some((_, last)) = &self.state.returned {
            let last = &self.unsigned(last)?;
            let shape = self.private.call(["log", "-1", "--format=%T %P", last.as_str()]).output()?;
            if shape == format!("{tree} {}\n", head.as_ref().map_or("", Oid::as_str)).as_bytes() {
                return Ok(last.clone());
            }
        }
        let settings = Settings::of_user(self)?;
        let (name, email) = (os_string(settings.identity().0), os_string(settings.identity().1));
        let git = self.private.with("GIT_AUTHOR_NAME", &name).with("GIT_AUTHOR_EMAIL", &email);
        let git = git.with("GIT_COMMITTER_NAME", name).with("GIT_COMMITTER_EMAIL", email);
        let call = git.call(["commit-tree", "-m", "Add what was left uncommitted in the sandbox", tree.as_str()]);
        head.iter().fold(call, |call, parent| call.arg("-p").arg(parent)).oid()
    }

    /// Drops the files that the user had not added to git, where the agent neither changed nor committed them.
    fn without_users_untracked(&self, work: &Oid, head_tree: &Oid) -> Result<Oid, Error> {
        let users: HashSet<_> = self.state.untracked.iter().collect();
        let uncommitted = crate::untracked(&self.changes(head_tree, work)?);
        self.edit_tree(work, uncommitted.iter().filter(|file| users.contains(file)).map(|(path, _)| (&path[..], None)))
    }

    /// Refuses a name that git would, or that one of the user's branches has.
    pub fn check_new_branch(&self, name: &str) -> Result<(), Error> {
        let reference = format!("refs/heads/{name}");
        if name.starts_with('-')
            || name == "HEAD"
            || self.private.call(["check-ref-format", &reference]).output().is_err()
        {
            return Err(Error::Unusable(format!("{name:?} is not a valid name for a branch")));
        }
        if !self.state.project.git(&self.folder)?.call(["for-each-ref", "--count=1", &reference]).output()?.is_empty() {
            return Err(Error::Unusable(format!(
                "the branch {name} exists; work returns only to a new one, so choose another name"
            )));
        }
        Ok(())
    }

    fn write_branch(&mut self, wanted: &str, commit: &Oid) -> Result<String, Error> {
        let user = self.state.project.git(&self.folder)?;
        let last = self.state.returned.clone();
        let numbered = (2..100).map(|number| format!("{wanted}-{number}"));
        // A branch called `vmrun` leaves no room for any under `vmrun/`.
        let flat = wanted.replace('/', "-");
        let candidates = last.iter().map(|(name, _)| name.clone()).chain([wanted.into()]).chain(numbered).chain([flat]);
        let mut failure = Error::Unusable(format!("the branch {wanted} and all like it are taken"));
        for name in candidates {
            let ours = last.as_ref().filter(|(last_name, _)| *last_name == name).map(|(_, tip)| tip);
            match move_branch(&user, &name, ours, commit) {
                Ok(true) => {
                    self.state.returned = Some((name.clone(), commit.clone()));
                    return Ok(name);
                }
                Ok(false) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// Creates the branch, or moves it from `ours`. Gives `false` if the user has moved it or has it checked out.
fn move_branch(user: &Git, name: &str, ours: Option<&Oid>, commit: &Oid) -> Result<bool, Error> {
    let reference = format!("refs/heads/{name}");
    let found = user.call(["for-each-ref", "--format=%(objectname)%(symref)%(worktreepath)", &reference]).output()?;
    if found.starts_with(commit.as_str().as_bytes()) {
        return Ok(true);
    }
    let expected = match ours {
        _ if found.is_empty() => "",
        Some(tip) if found == format!("{tip}\n").as_bytes() => tip.as_str(),
        _ => return Ok(false),
    };
    user.call(["update-ref", "--no-deref", "--create-reflog", "-m", "vmrun", &reference, commit.as_str(), expected])
        .output()?;
    Ok(true)
}
