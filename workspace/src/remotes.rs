//! The project's remotes, reached by the host's git with the user's own login, whatever that is.
//!
//! The guest never talks to a remote. It is told the remote's refs and asks for some; the host fetches those into a
//! *mirror* beside the private repository, and the guest fetches from that. A push is of a commit that was saved.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vmrun_protocol::{File, User};

use crate::git::{Git, Oid, os_string, quote, revisions};
use crate::settings::{Settings, without_credentials};
use crate::{Error, Mirror, Workspace};

const HELPER: &str = include_str!("../guest/remote.sh");
const GUEST_FOLDER: &str = "/etc/vmrun";

/// The user's configuration as it was at the start. It may hold passwords, and is never stored.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Remotes {
    pub list: Vec<Remote>,
    pub(crate) config: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Remote {
    pub name: String,
    /// As the guest knows it, with no credential.
    pub url: String,
    /// It is the one that git pushes to.
    pub takes_pushes: bool,
    /// Git fetches single objects from it as they are needed.
    pub is_promisor: bool,
}

impl Remotes {
    /// What makes the guest's git ask the host about these remotes.
    pub fn guest_files(&self) -> Vec<File> {
        let helper = format!("{GUEST_FOLDER}/git-remote.sh");
        let mut config = format!("[alias]\n\tremote-vmrun = !bash {helper}\n").into_bytes();
        let mut files = Vec::new();
        for (index, remote) in self.list.iter().enumerate() {
            let path = format!("{GUEST_FOLDER}/remote-{index}");
            let glob: String = remote
                .url
                .chars()
                .flat_map(|next| "*?[\\".contains(next).then_some('\\').into_iter().chain([next]))
                .collect();
            let condition = quote(format!("hasconfig:remote.*.url:{glob}").as_bytes());
            config.extend([&b"[includeIf "[..], &condition, format!("]\n\tpath = {path}\n").as_bytes()].concat());
            let section = [&b"[remote "[..], &quote(remote.name.as_bytes()), b"]\n\tvcs = vmrun\n"].concat();
            files.push(File::new(path, section, User::Root));
        }
        files.extend((!self.list.is_empty()).then(|| File::new(helper, HELPER, User::Root)));
        files.push(File::new("/etc/gitconfig", config, User::Root));
        files
    }
}

/// The host, the port and the path of a remote that is on a network.
pub(crate) fn place(url: &str) -> Option<(String, u16, String)> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("scp", url));
    let default_port = match scheme {
        "https" => 443,
        "http" => 80,
        "ssh" | "scp" => 22,
        _ => return None,
    };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (authority, path) = (authority.rsplit('@').next()?, path.split('?').next()?);
    match authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
        Some((host, start)) if scheme == "scp" => Some((host.into(), default_port, format!("{start}{path}"))),
        Some((host, port)) => Some((host.into(), port.parse().ok()?, path.into())),
        None => (scheme != "scp").then(|| (authority.into(), default_port, path.into())),
    }
}

impl Workspace {
    pub fn remotes(&self) -> Result<Remotes, Error> {
        if !self.state.project.is_repository() || self.state.review.is_some() {
            return Ok(Remotes::default());
        }
        let settings = Settings::of_user(self)?;
        let urls = settings.remote_urls();
        let only = (urls.len() == 1).then(|| urls[0].0.as_bytes());
        let pushed_to = settings.get("remote.pushdefault").or(only).unwrap_or(b"origin");
        let list = urls.iter().map(|&(name, url)| Remote {
            name: name.into(),
            url: String::from_utf8_lossy(&without_credentials(url)).into(),
            takes_pushes: name.as_bytes() == pushed_to,
            is_promisor: settings.get(&format!("remote.{name}.promisor")).is_some(),
        });
        let is_usable = |remote: &Remote| {
            !remote.name.starts_with('-') && !remote.url.contains(char::is_control) && place(&remote.url).is_some()
        };
        let list = list.filter(is_usable).collect();
        Ok(Remotes { list, config: settings.transport() })
    }

    pub fn mirror(&self, remotes: Remotes) -> Mirror {
        Mirror::new(self.mirror_folder(), self.state.project.clone(), remotes)
    }

    fn mirror_folder(&self) -> PathBuf {
        self.folder.join("mirror")
    }

    /// The commits and tags that the guest has fetched from the project's remotes.
    pub(crate) fn mirrored(&self) -> Result<Vec<Oid>, Error> {
        if !self.mirror_folder().exists() {
            return Ok(Vec::new());
        }
        Git::private(&self.mirror_folder(), &self.state.project)?
            .call(["for-each-ref", "--format=%(objectname)"])
            .oids()
    }

    /// Pushes a commit of the last save to a remote's branch, unless that takes force or publishes too much.
    pub fn push_saved(&self, remote: &Remote, commit: &Oid, branch: &str) -> Result<(), Error> {
        let saved = self.state.saved.iter().flat_map(|saved| saved.commits());
        let outside = self.private.call(["rev-list", "--stdin", "--max-count=1"]).feed(&revisions([commit], saved));
        if !outside.is_ok_and(|listed| listed.is_empty()) {
            return Err(Error::Unusable("that commit is on no branch of the project in the sandbox".into()));
        }
        if let Some(path) = self.users_untracked_in(commit)?.first() {
            return Err(Error::Unusable(format!("it holds {path:?}, which the user had left untracked")));
        }
        // What a signing program prints is not for the guest.
        let commit =
            self.deliver(commit).map_err(|_| Error::Unusable("the host cannot take or sign those commits".into()))?;
        self.push(remote, &commit, branch)
    }

    /// The branch that work last returned to, and where the user's repository has it now.
    pub fn returned_branch(&self) -> Result<Option<(String, Oid)>, Error> {
        let Some((name, _)) = &self.state.returned else { return Ok(None) };
        let user = self.state.project.git(&self.folder)?;
        let tips = user.call(["for-each-ref", "--format=%(objectname)", &format!("refs/heads/{name}")]).oids()?;
        Ok(tips.into_iter().next().map(|tip| (name.clone(), tip)))
    }

    /// The files that the user had not added to git, and that some new commit in this history has. One that was
    /// moved or copied is known by its contents.
    pub fn users_untracked_in(&self, commit: &Oid) -> Result<Vec<String>, Error> {
        let (history, empty) =
            (revisions([commit], &self.state.given), self.private.call(["hash-object", "--stdin"]).oid()?);
        let untracked = &self.state.untracked;
        let paths: HashSet<_> = untracked.iter().map(|(path, _)| &path[..]).collect();
        let contents: HashSet<_> =
            untracked.iter().filter(|(_, oid)| *oid != empty).map(|(_, oid)| oid.as_str().as_bytes()).collect();
        let is_included = |path: &[u8]| {
            self.state.selection.include.iter().any(|include| Path::new(&os_string(path)).starts_with(include))
        };
        self.private.call(["rev-list", "--stdin", "--objects"]).stream(&mut &history[..], |output| {
            let mut held = Vec::new();
            for line in BufReader::new(output).split(b'\n') {
                if let [oid, path] = line?.splitn(2, |&byte| byte == b' ').collect::<Vec<_>>()[..]
                    && (paths.contains(path) || contents.contains(oid) || is_included(path))
                    && held.len() < 100
                {
                    held.push(String::from_utf8_lossy(path).into_owned());
                }
            }
            Ok(held)
        })
    }

    /// One ref and nothing with it, never by force.
    pub fn push(&self, remote: &Remote, commit: &Oid, branch: &str) -> Result<(), Error> {
        let user = self.state.project.git(&self.folder)?.with_login();
        let user = user.with_config(&[(format!("remote.{}.mirror", remote.name).into(), b"false".into())]);
        let options = ["push", "--quiet", "--no-follow-tags", "--recurse-submodules=no", &remote.name];
        user.call(options).arg(format!("{commit}:refs/heads/{branch}")).output().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_remotes_on_a_network_have_a_place() {
        let of = |url| place(url).map(|(host, port, path)| format!("{host} {port} {path}")).unwrap_or_default();
        assert_eq!(
            ["https://a.test/b:c", "git@a.test:b/c", "ssh://git@[::1]:9/b"].map(of),
            ["a.test 443 /b:c", "a.test 22 b/c", "[::1] 9 /b"]
        );
        assert_eq!(["/a/b", "../a:b", "file:///a", "a"].map(of), [""; 4]);
    }
}
