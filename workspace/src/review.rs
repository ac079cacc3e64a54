//! A pull request, as a sandbox's project. Its objects go into the private repository and nowhere else on the host.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::git::{self, Oid};
use crate::remotes::place;
use crate::settings::Settings;
use crate::tree::Change;
use crate::{Error, Project, Selection, Snapshot, State, Workspace, names};

/// What the user named.
#[derive(Debug, Clone, PartialEq)]
pub enum PullRequest {
    Number(u64),
    Url { repository: String, number: u64 },
    Ref(String),
}

/// What is stored of one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Review {
    pub commit: Oid,
    /// Where it is from, in words.
    pub origin: String,
    /// The user has chosen to let editors connect.
    pub allows_ssh: bool,
    /// Instructions and settings for agents that it changes. An agent gets the base's.
    pub agent_files: Vec<String>,
}

impl FromStr for PullRequest {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() < 20
            && let Ok(number) = text.trim_start_matches(['#', '!']).parse()
        {
            return Ok(Self::Number(number));
        } else if !text.contains("://") {
            let is_plain = !text.is_empty() && !text.starts_with(['-', '+']) && !text.contains([':', '*']);
            return is_plain
                .then(|| Self::Ref(text.into()))
                .ok_or_else(|| format!("{text:?} is not the name of a ref"));
        }
        // GitLab's, GitHub's and Forgejo's.
        let found = ["/-/merge_requests/", "/pull/", "/pulls/"].into_iter().find_map(|middle| {
            let (repository, rest) = text.rsplit_once(middle)?;
            Some(Self::Url {
                repository: repository.into(),
                number: rest.split(['/', '#', '?', '.']).next()?.parse().ok()?,
            })
        });
        found.filter(|_| text.starts_with("http")).ok_or_else(|| "it is not the URL of a pull or merge request".into())
    }
}

impl PullRequest {
    /// The project that it belongs to: the one in `here`, unless a URL names another. That has nothing on this
    /// machine but `empty_folder`.
    pub fn project(&self, here: &Path, empty_folder: &Path) -> Result<Project, Error> {
        let found = Project::find(here).ok().filter(Project::is_repository);
        let Self::Url { repository, .. } = self else {
            return found.ok_or_else(|| Error::Unusable("this is no repository; start in one, or give a URL".into()));
        };
        if let Some(project) = found
            && remote_at(&Settings::read(&project, empty_folder)?, repository).is_some()
        {
            return Ok(project);
        }
        fs::create_dir_all(empty_folder)?;
        Ok(Project::plain(empty_folder))
    }
}

/// The name of the remote that is the repository at `url`, by whatever protocol.
fn remote_at(settings: &Settings, url: &str) -> Option<String> {
    let identity = |url: &str| {
        place(url)
            .map(|(host, _, path)| format!("{host}/{}", path.trim_matches('/').trim_end_matches(".git")).to_lowercase())
    };
    let mut remotes = settings.remote_urls().into_iter();
    remotes.find(|(_, own)| identity(&String::from_utf8_lossy(own)) == identity(url)).map(|(name, _)| name.into())
}

impl Workspace {
    /// As [`Self::create`]. `base` is the branch that it is meant for, if that is not the remote's default.
    pub fn of_pull_request(
        project: Project,
        wanted: &PullRequest,
        base: Option<&str>,
        for_agent: bool,
        selection: Selection,
        folder: &Path,
    ) -> Result<(Self, Snapshot), Error> {
        let empty_tree = git::create_private(folder, &project)?.call(["mktree"]).oid()?;
        let mut workspace = Self::open(State::new(project, selection, empty_tree), folder)?;
        let ([commit, base], origin) = workspace.find_commits(wanted, base)?;
        [&commit, &base].into_iter().try_for_each(|commit| workspace.check_paths(&workspace.private, commit))?;

        let tree = workspace.tree_of(&commit)?;
        let (mut work, mut agent_files) = (tree.clone(), Vec::new());
        if for_agent {
            let for_agents = |from: &Oid, to: &Oid| -> Result<Vec<Change>, Error> {
                Ok(workspace
                    .changes(from, to)?
                    .into_iter()
                    .filter(|change| names::is_for_agents(&change.path))
                    .collect())
            };
            work = workspace.with_changes(&tree, &for_agents(&commit, &base)?)?;
            let fork =
                workspace.private.call(["merge-base", commit.as_str(), base.as_str()]).oid().unwrap_or(base.clone());
            agent_files = for_agents(&fork, &commit)?.iter().take(100).map(Change::shown).collect();
        }
        let snapshot = Snapshot::of_commit(commit.clone(), tree, work.clone(), base);
        workspace.state.selection.check_history(&workspace.private, &snapshot.tips())?;
        let mut state = workspace.state;
        (state.head, state.baseline, state.given) = (Some(commit.clone()), work, snapshot.tips());
        if let (PullRequest::Url { repository, .. }, false) = (wanted, state.project.is_repository()) {
            let name = repository.rsplit('/').next().filter(|name| !name.starts_with('.')).unwrap_or("project");
            state.move_to(&Path::new("/workspaces").join(name))?;
        }
        state.review = Some(Review { commit, origin, allows_ssh: false, agent_files });
        workspace = Self::open(state, folder)?;
        Ok((workspace, snapshot))
    }

    /// A pull request's snapshot, as it would be for the base alone.
    pub fn base_of(&self, snapshot: &Snapshot) -> Result<Snapshot, Error> {
        let (_, base) = snapshot.refs.first().ok_or_else(|| Error::Unusable("there is no base".into()))?;
        let tree = self.tree_of(base)?;
        Ok(Snapshot::of_commit(base.clone(), tree.clone(), tree, base.clone()))
    }

    /// Gives the pull request's commit and its base's, and where they are from.
    fn find_commits(&self, wanted: &PullRequest, base: Option<&str>) -> Result<([Oid; 2], String), Error> {
        let (settings, user) = (Settings::of_user(self)?, self.state.project.git(&self.folder)?);
        let local = |name: &str| {
            user.call(["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{name}^{{commit}}")])
                .oid()
                .ok()
        };
        let usual =
            ["upstream", "origin"].into_iter().find(|name| settings.get(&format!("remote.{name}.url")).is_some());
        let (remote, candidates) = match wanted {
            PullRequest::Ref(name) if let Some(commit) = local(name).filter(|_| !settings.is_partial()) => {
                // The user's HEAD may be private, or be the pull request itself.
                let defaults = [
                    "upstream/HEAD",
                    "origin/HEAD",
                    "upstream/main",
                    "origin/main",
                    "upstream/master",
                    "origin/master",
                ];
                let base = base.map_or_else(
                    || defaults.into_iter().find_map(local),
                    |base| local(base).or_else(|| local(&format!("{}/{base}", usual?))),
                );
                let base =
                    base.ok_or_else(|| Error::Unusable("its base is not known; name that with --base".into()))?;
                return Ok(([commit, base], name.clone()));
            }
            PullRequest::Ref(name) => {
                let on_remote = usual.and_then(|remote| name.strip_prefix(remote)?.strip_prefix('/')).unwrap_or(name);
                (usual.map(Into::into), vec![on_remote.into()])
            }
            PullRequest::Number(number) => (usual.map(Into::into), numbered_refs(*number)),
            PullRequest::Url { repository, number } => {
                (Some(remote_at(settings, repository).unwrap_or(format!("{repository}.git"))), numbered_refs(*number))
            }
        };
        let no_remote = || Error::Unusable("this repository has neither `upstream` nor `origin`; give a URL".into());
        let remote: String = remote.ok_or_else(no_remote)?;
        if settings.is_partial() || !self.state.project.shared_file("shallow")?.is_empty() {
            // The server would leave out what it takes us to have.
            ["objects/info/alternates", "shallow"]
                .iter()
                .try_for_each(|name| fs::remove_file(self.folder.join(name)))?;
        }
        let online = self.private.online(&settings.transport());
        let listed =
            candidates.iter().fold(online.call(["ls-remote", "--", &remote]), |call, name| call.arg(name)).output()?;
        let shown = String::from_utf8_lossy_owned(crate::settings::without_credentials(remote.as_bytes()));
        // A forge hands out a commit by its whole name, although it lists only refs.
        let name = candidates
            .iter()
            .find(|name| String::from_utf8_lossy(&listed).contains(*name) || Oid::parse(name.as_bytes()).is_ok());
        let name = name.ok_or_else(|| {
            Error::Unusable(format!("{shown} has no {}; check the number or the name", candidates[0]))
        })?;
        let options = ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-auto-gc", "--", &remote];
        let specs = [format!("+{name}:refs/review/head"), format!("+{}:refs/review/base", base.unwrap_or("HEAD"))];
        specs.iter().fold(online.call(options).limited(), |call, spec| call.arg(spec)).output()?;
        let fetched =
            |name: &str| self.private.call(["rev-parse", "--verify", &format!("refs/review/{name}^{{commit}}")]).oid();
        Ok(([fetched("head")?, fetched("base")?], format!("{name} of {shown}")))
    }
}

fn numbered_refs(number: u64) -> Vec<String> {
    ["pull", "merge-requests"].map(|kind| format!("refs/{kind}/{number}/head")).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_refs_and_the_urls_of_three_forges_are_told_apart() {
        let url = |repository: &str| Ok(PullRequest::Url { repository: repository.into(), number: 7 });
        assert_eq!("#7".parse(), Ok(PullRequest::Number(7)));
        assert_eq!("origin/fix".parse(), Ok(PullRequest::Ref("origin/fix".into())));
        assert_eq!("https://a.test/b/c/pull/7/files#x".parse(), url("https://a.test/b/c"));
        assert_eq!("https://a.test/b/pull/c/-/merge_requests/7?x".parse(), url("https://a.test/b/pull/c"));
        assert_eq!("http://a.test:3000/b/c/pulls/7".parse(), url("http://a.test:3000/b/c"));
        for text in ["", "--upload-pack=x", "a:refs/heads/main", "https://a.test/b/c", "ext://x/pull/7"] {
            assert!(text.parse::<PullRequest>().is_err(), "{text}");
        }
    }
}
