//! Records the project as it is now, as objects in the private repository. The user's index is only read.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::git::{Git, Oid, os_string, records};
use crate::{Error, Project, Selection, both, names};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub(crate) head: Option<Oid>,
    pub(crate) head_tree: Option<Oid>,
    /// `None` for a detached HEAD.
    pub(crate) branch: Option<Vec<u8>>,
    /// The index and the work tree, without what is left out.
    pub(crate) staged: Oid,
    pub(crate) work: Oid,
    /// The tags in HEAD's history, and the remotes' default and upstream branches.
    pub(crate) refs: Vec<(Vec<u8>, Oid)>,
    /// For each remote that has one, its `HEAD` and the branch that this names.
    pub(crate) remote_heads: Vec<(Vec<u8>, Vec<u8>)>,
    /// Untracked files and edits that stay on the host because of their names.
    pub secrets: Vec<OsString>,
    /// Submodules that are not checked out, and so are empty inside too.
    pub empty_submodules: Vec<OsString>,
    /// Files that LFS manages. Inside they are pointers.
    pub pointers: Vec<OsString>,
    /// A tree of the ignored files that were asked for.
    pub(crate) ignored: Option<Oid>,
    /// The paths of repositories inside the project, and later their own snapshots.
    pub(crate) repositories: Vec<OsString>,
    pub(crate) inner: Vec<Snapshot>,
}

/// What `git status` reports.
#[derive(Default)]
struct Status {
    head: Option<Oid>,
    branch: Option<Vec<u8>>,
    upstream: Option<Vec<u8>>,
    /// Input for `update-index --index-info`, and for `update-index --stdin`.
    staged: Vec<u8>,
    unstaged: Vec<u8>,
    deleted: Vec<u8>,
    secrets: Vec<OsString>,
    nested: Vec<OsString>,
}

impl Snapshot {
    pub(crate) fn take(project: &Project, selection: &Selection, private: &Path) -> Result<Self, Error> {
        let user = project.git(private)?;
        let options =
            ["--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=all"];
        let status = user.call([&["status", "--ignore-submodules=dirty"], &options[..]].concat()).output()?;
        let status = parse_status(&status, selection)?;
        let Some(head) = status.head.clone() else { return Self::of_files(project, selection, private, status) };
        let upstream = status.upstream.clone();
        let (snapshot, refs) = both(
            || Self::of_files(project, selection, private, status),
            || list_refs(&user, &head, upstream.as_deref()),
        );
        let mut snapshot = snapshot?;
        snapshot.read_refs(&refs?)?;
        Ok(snapshot)
    }

    /// Of a pull request. `work` is its `tree`, but for the files that an agent is to get from `base`.
    pub(crate) fn of_commit(commit: Oid, tree: Oid, work: Oid, base: Oid) -> Self {
        Self {
            head: Some(commit),
            head_tree: Some(tree.clone()),
            branch: Some(b"pull-request".into()),
            staged: tree,
            work,
            refs: vec![(b"refs/heads/base".into(), base)],
            remote_heads: Vec::new(),
            secrets: Vec::new(),
            empty_submodules: Vec::new(),
            pointers: Vec::new(),
            ignored: None,
            repositories: Vec::new(),
            inner: Vec::new(),
        }
    }

    fn of_files(project: &Project, selection: &Selection, private: &Path, status: Status) -> Result<Self, Error> {
        let user = project.git(private)?;

        // The user's configuration says how files become objects, but the objects and the index are ours.
        let scratch = tempfile::tempdir_in(private)?;
        let git = user
            .with("GIT_OBJECT_DIRECTORY", private.join("objects"))
            .with("GIT_INDEX_FILE", scratch.path().join("index"));
        let head_tree =
            status.head.as_ref().map(|head| git.call(["rev-parse", &format!("{head}^{{tree}}")]).oid()).transpose()?;
        if let Some(tree) = head_tree
            .as_ref()
            .filter(|_| !status.staged.is_empty() || !status.unstaged.is_empty() || !status.deleted.is_empty())
        {
            git.call(["read-tree", "--no-sparse-checkout", tree.as_str()]).output()?;
        }
        let update = |before: Option<&Oid>, options: &[&str], input: &[u8]| match before {
            Some(tree) if input.is_empty() => Ok(tree.clone()),
            _ => {
                git.call([&["update-index", "-z", "--add", "--remove", "--replace"], options].concat()).feed(input)?;
                git.call(["write-tree", "--missing-ok"]).oid()
            }
        };
        let staged = update(head_tree.as_ref(), &["--index-info"], &status.staged)?;
        // Deletions go first, since a link may have taken the place of a folder.
        let remaining = update(Some(&staged), &["--force-remove", "--stdin"], &status.deleted)?;
        let work = update(Some(&remaining), &["--stdin"], &status.unstaged)?;

        let Status { head, branch, secrets, nested, .. } = status;
        let branch = if project.is_repository() { branch } else { Some(b"main".into()) };
        let ignored = included_tree(&user, &git.with("GIT_INDEX_FILE", scratch.path().join("ignored")), selection)?;
        let (mut repositories, empty_submodules): (Vec<_>, _) =
            submodules(project, &user)?.into_iter().partition(|path| Project::is_really_at(&project.root().join(path)));
        repositories.extend(nested);
        repositories.retain(|path| !selection.hides(path.as_bytes()));
        Ok(Self {
            head,
            head_tree,
            branch,
            staged,
            work,
            secrets,
            empty_submodules,
            ignored,
            repositories,
            pointers: pointers(project, &user)?,
            refs: Vec::new(),
            remote_heads: Vec::new(),
            inner: Vec::new(),
        })
    }

    /// Takes in the snapshot of the repository at `path`, with what it has to tell the user.
    pub(crate) fn adopt(&mut self, path: &OsString, mut inner: Self) {
        let lists = [
            (&mut self.secrets, &mut inner.secrets),
            (&mut self.empty_submodules, &mut inner.empty_submodules),
            (&mut self.pointers, &mut inner.pointers),
        ];
        for (ours, theirs) in lists {
            ours.extend(theirs.drain(..).map(|name| Path::new(path).join(name).into()));
        }
        self.inner.push(inner);
    }

    /// The commits and tags that the guest gets.
    pub(crate) fn tips(&self) -> Vec<Oid> {
        let mut tips: Vec<_> = self.refs.iter().map(|(_, oid)| oid).chain(&self.head).cloned().collect();
        tips.sort();
        tips.dedup();
        tips
    }

    fn read_refs(&mut self, listed: &[u8]) -> Result<(), Error> {
        for line in listed.split(|&byte| byte == b'\n') {
            let [oid, name, target] = line.split(|&byte| byte == b' ').collect::<Vec<_>>()[..] else { continue };
            if !target.is_empty() {
                self.remote_heads.push((name.into(), target.into()));
            }
            self.refs.push((if target.is_empty() { name } else { target }.into(), Oid::parse(oid)?));
        }
        self.refs.sort();
        self.refs.dedup();
        Ok(())
    }
}

/// The tags in the history of `head`, and the remotes' default and upstream branches.
fn list_refs(user: &Git, head: &Oid, upstream: Option<&[u8]>) -> Result<Vec<u8>, Error> {
    let list = || user.call(["for-each-ref", "--format=%(objectname) %(refname) %(symref)"]);
    let mut remotes = list().arg("refs/remotes/*/HEAD");
    if let Some(upstream) = upstream {
        remotes = remotes.arg(os_string(&[b"refs/remotes/", upstream].concat()));
    }
    let (tags, remotes) =
        both(|| list().arg(format!("--merged={head}")).arg("refs/tags").output(), || remotes.output());
    Ok([tags?, remotes?].concat())
}

/// `git` has an empty index of its own.
fn included_tree(user: &Git, git: &Git, selection: &Selection) -> Result<Option<Oid>, Error> {
    let mut paths = Vec::new();
    // A few at a time, since a command line has a limit.
    for batch in selection.include.chunks(500) {
        let list = user.call(["ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--"]);
        let listed = batch.iter().fold(list, |list, path| list.arg(path)).output()?;
        let wanted = records(&listed).filter(|path| !path.ends_with(b"/") && !selection.hides(path));
        paths.extend(wanted.flat_map(|path| [path, b"\0"].concat()));
    }
    if paths.is_empty() {
        return Ok(None);
    }
    git.call(["update-index", "-z", "--add", "--stdin"]).feed(&paths)?;
    git.call(["write-tree"]).oid().map(Some)
}

fn submodules(project: &Project, user: &Git) -> Result<Vec<OsString>, Error> {
    if !project.root().join(".gitmodules").exists() {
        return Ok(Vec::new());
    }
    let listed = user.call(["ls-files", "-z", "--stage"]).output()?;
    let links = records(&listed).filter(|record| record.starts_with(b"160000 "));
    let mut paths: Vec<_> =
        links.filter_map(|record| record.splitn(2, |&byte| byte == b'\t').nth(1)).map(os_string).collect();
    paths.dedup();
    Ok(paths)
}

fn pointers(project: &Project, user: &Git) -> Result<Vec<OsString>, Error> {
    if project.common_folder().is_none_or(|folder| !folder.join("lfs").exists()) {
        return Ok(Vec::new());
    }
    let listed = user.with("GIT_LITERAL_PATHSPECS", "0").call(["ls-files", "-z", ":(attr:filter=lfs)"]).output()?;
    Ok(records(&listed).map(os_string).collect())
}

/// Reads the format that git-status(1) calls "porcelain version 2".
fn parse_status(output: &[u8], selection: &Selection) -> Result<Status, Error> {
    let mut status = Status::default();
    for record in records(output) {
        let fields = |count| record.splitn(count, |&byte| byte == b' ').collect::<Vec<_>>();
        let (staged, in_work_tree, path) = match (record[0], &fields(3)[..]) {
            (b'#', [_, name, value]) => {
                match *name {
                    b"branch.oid" => status.head = Oid::parse(value).ok(),
                    b"branch.head" if *value != b"(detached)" => status.branch = Some(value.to_vec()),
                    b"branch.upstream" => status.upstream = Some(value.to_vec()),
                    _ => {}
                }
                continue;
            }
            (b'?', _) => (None, b'A', &record[2..]),
            // A conflict goes in as the file in the work tree, with its markers.
            (b'u', _) if let [.., path] = fields(11)[..] => (None, b'M', path),
            (b'1', _) if let [_, [index, tree], _, _, mode, _, _, oid, path] = fields(9)[..] => {
                ((*index != b'.').then_some([mode, b" ", oid, b"\t"].concat()), *tree, path)
            }
            _ => return Err(Error::Unusable("git's status has a form that vmrun does not know".into())),
        };
        if selection.hides(path) {
            continue;
        } else if let Some(folder) = path.strip_suffix(b"/") {
            status.nested.push(os_string(folder));
        } else if names::is_secret(path) && !selection.includes(path) {
            status.secrets.push(os_string(path));
        } else {
            status.staged.extend(staged.map(|entry| [&entry, path, b"\0"].concat()).unwrap_or_default());
            match in_work_tree {
                b'.' => {}
                b'D' => status.deleted.extend([path, b"\0"].concat()),
                _ => status.unstaged.extend([path, b"\0"].concat()),
            }
        }
    }
    Ok(status)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_path_survives_in_each_kind_of_record(path in r"[a-c \n\t?#ü]{1,12}") {
            let oid = "1".repeat(40);
            let output = format!("# branch.oid (initial)\0? {path}\01 AM N... 0 100644 0 {oid} {oid} {path}\0u UU N... 0 0 0 0 a b c {path}\0");
            let status = parse_status(output.as_bytes(), &Selection::default()).unwrap();
            prop_assert_eq!(status.staged, format!("100644 {oid}\t{path}\0").into_bytes());
            prop_assert_eq!(status.unstaged, format!("{path}\0").repeat(3).into_bytes());
        }
    }
}
