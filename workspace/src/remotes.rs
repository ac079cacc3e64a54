//! The project's remotes, reached by the host's git with the user's own login, whatever that is.
//!
//! The guest never talks to a remote. It is told the remote's refs and asks for some; the host fetches those into a
//! *mirror* beside the private repository, and the guest fetches from that. A push is of a commit that was saved.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vmrun_protocol::{File, User};

use crate::git::{self, Git, Oid, os_string, quote, records, revisions};
use crate::settings::{Settings, without_credentials};
use crate::{Error, Project, Workspace};

const HELPER: &str = include_str!("../guest/remote.sh");
const GUEST_FOLDER: &str = "/etc/vmrun";

/// The sections of the user's configuration that say how to reach a remote and log in.
const TRANSPORT_KEYS: [&str; 7] =
    ["credential.", "http.", "url.", "ssh.", "core.sshcommand", "core.askpass", "remote."];

/// The user's configuration as it was at the start. It may hold passwords, and is never stored.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Remotes {
    /// The one that pushes go to comes first.
    pub list: Vec<Remote>,
    config: Vec<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Remote {
    pub name: String,
    /// As the guest knows it, with no credential.
    pub url: String,
    pub host: String,
    pub port: u16,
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

/// The host and port of a remote that is on a network.
fn place(url: &str) -> Option<(String, u16)> {
    let (scheme, rest) = url.split_once("://").unwrap_or(("scp", url));
    let default_port = match scheme {
        "https" => 443,
        "http" => 80,
        "ssh" | "scp" => 22,
        _ => return None,
    };
    let authority = rest.split('/').next()?.rsplit('@').next()?;
    let (host, port) = match authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
        Some((host, _)) if scheme == "scp" => (host, default_port),
        Some((host, port)) => (host, port.parse().ok()?),
        None if scheme == "scp" => return None,
        None => (authority, default_port),
    };
    Some((host.into(), port))
}

impl Workspace {
    pub fn remotes(&self) -> Result<Remotes, Error> {
        if !self.state.project.is_repository() {
            return Ok(Remotes::default());
        }
        let settings = Settings::of_user(self)?;
        let mut list: Vec<Remote> = Vec::new();
        for (key, value) in settings.entries() {
            let name = str::from_utf8(key).ok().and_then(|key| key.strip_prefix("remote.")?.strip_suffix(".url"));
            let url = String::from_utf8_lossy(&without_credentials(value)).into_owned();
            // Git fetches from a remote's first URL.
            if let Some(name) = name.filter(|name| list.iter().all(|known| known.name != *name))
                && !name.starts_with('-')
                && !url.contains(char::is_control)
                && let Some((host, port)) = place(&url)
            {
                let is_promisor = settings.get(&format!("remote.{name}.promisor")).is_some();
                list.push(Remote { name: name.into(), url, host, port, is_promisor });
            }
        }
        let default = settings.get("remote.pushdefault");
        list.sort_by_key(|remote| (Some(remote.name.as_bytes()) != default, remote.name != "origin"));
        let is_transport = |key: &[u8]| {
            TRANSPORT_KEYS.iter().any(|start| key.starts_with(start.as_bytes()))
                && ![".fetch", ".mirror", ".promisor", ".partialclonefilter"]
                    .iter()
                    .any(|end| key.ends_with(end.as_bytes()))
        };
        Ok(Remotes { list, config: settings.entries().iter().filter(|(key, _)| is_transport(key)).cloned().collect() })
    }

    pub fn mirror(&self, remotes: Remotes) -> Mirror {
        Mirror { folder: self.mirror_folder(), project: self.state.project.clone(), remotes, offered: HashSet::new() }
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
        self.push(remote, &self.deliver(commit)?, branch)
    }

    /// The branch that work last returned to, and where the user's repository has it now.
    pub fn returned_branch(&self) -> Result<Option<(String, Oid)>, Error> {
        let Some((name, _)) = &self.state.returned else { return Ok(None) };
        let user = self.state.project.git(&self.folder)?;
        let tips = user.call(["for-each-ref", "--format=%(objectname)", &format!("refs/heads/{name}")]).oids()?;
        Ok(tips.into_iter().next().map(|tip| (name.clone(), tip)))
    }

    /// The files that the user had not added to git, and that some new commit in this history has.
    pub fn users_untracked_in(&self, commit: &Oid) -> Result<Vec<String>, Error> {
        let history = revisions([commit], &self.state.given);
        let touched = self
            .private
            .call(["log", "--stdin", "-m", "-z", "--format=", "--name-only", "--no-renames"])
            .feed(&history)?;
        let touched: HashSet<_> = records(&touched).collect();
        // A file that was moved or copied is known by its contents.
        let objects = self.private.call(["rev-list", "--stdin", "--objects", "--no-object-names"]).feed(&history)?;
        let objects: HashSet<_> = objects.split(|&byte| byte == b'\n').collect();
        let empty = self.private.call(["hash-object", "--stdin"]).oid()?;
        let is_held = |(path, oid): &&(Vec<u8>, Oid)| {
            touched.contains(&path[..]) || *oid != empty && objects.contains(oid.as_str().as_bytes())
        };
        Ok(self.state.untracked.iter().filter(is_held).map(|(path, _)| String::from_utf8_lossy(path).into()).collect())
    }

    /// One ref and nothing with it, never by force.
    pub fn push(&self, remote: &Remote, commit: &Oid, branch: &str) -> Result<(), Error> {
        let user = self.state.project.git(&self.folder)?.with_login();
        let user = user.with_config(&[(format!("remote.{}.mirror", remote.name).into(), b"false".into())]);
        let options = ["push", "--quiet", "--no-follow-tags", "--recurse-submodules=no", &remote.name];
        user.call(options).arg(format!("{commit}:refs/heads/{branch}")).output().map(drop).map_err(without_logins)
    }
}

/// It holds only what a remote has offered and the guest has asked for.
pub struct Mirror {
    folder: PathBuf,
    project: Project,
    pub remotes: Remotes,
    offered: HashSet<Oid>,
}

impl Mirror {
    fn git(&self) -> Result<Git, Error> {
        if !self.folder.join("HEAD").exists() {
            git::create_private(&self.folder, &self.project)?;
        }
        Git::private(&self.folder, &self.project)
    }

    fn online(&self) -> Result<Git, Error> {
        // The user's files were read at the start. Reading them again would run each credential helper twice.
        Ok(self.git()?.with_login().with("GIT_CONFIG_GLOBAL", "/dev/null").with_config(&self.remotes.config))
    }

    /// The remote's refs, as lines of a remote helper's `list`.
    pub fn list(&mut self, remote: &Remote) -> Result<Vec<Vec<u8>>, Error> {
        let listed = self.online()?.call(["ls-remote", "--symref", &remote.name]).output().map_err(without_logins)?;
        let (mut lines, mut symbolic) = (Vec::new(), &b""[..]);
        self.offered.clear();
        for line in listed.split(|&byte| byte == b'\n') {
            let [value, name] = line.splitn(2, |&byte| byte == b'\t').collect::<Vec<_>>()[..] else { continue };
            if let Some(target) = value.strip_prefix(b"ref: ") {
                symbolic = name;
                lines.push([b"@", target, b" ", name].concat());
            } else {
                self.offered.insert(Oid::parse(value)?);
                lines.extend((name != symbolic).then(|| [value, b" ", name].concat()));
            }
        }
        Ok(lines)
    }

    /// Only what was listed can be asked for. Git would find any other commit of the user's without asking the remote.
    pub fn fetch(&self, remote: &Remote, wanted: &[Oid], all_history: bool) -> Result<(), Error> {
        if let Some(oid) = wanted.iter().find(|oid| !self.offered.contains(oid)) {
            return Err(Error::Unusable(format!("{oid} is not the tip of one of the remote's refs")));
        }
        let online = self.online()?;
        let is_shallow = std::fs::metadata(self.folder.join("shallow")).is_ok_and(|file| file.len() > 0);
        let depth = if all_history && is_shallow { "--unshallow" } else { "--update-shallow" };
        let refspecs: String = wanted.iter().map(|oid| format!("{oid}:refs/fetched/{oid}\n")).collect();
        let options = [
            "fetch",
            "--quiet",
            "--stdin",
            "--no-tags",
            "--no-prune",
            "--no-recurse-submodules",
            "--no-auto-gc",
            depth,
        ];
        online.call(options).arg(&remote.name).feed(refspecs.as_bytes()).map(drop).map_err(without_logins)
    }

    /// Speaks version 0 of git's protocol, in which a client gets only what the refs lead to. Gives the bytes sent.
    pub fn serve(&self, guest: &UnixStream) -> Result<u64, Error> {
        let call = self.git()?.call(["upload-pack", "--strict", "--timeout=120"]).arg(&self.folder);
        call.stream(&mut &*guest, |output: &mut (dyn Read + Send)| {
            let sent = io::copy(output, &mut &*guest as &mut dyn Write);
            let _ = guest.shutdown(std::net::Shutdown::Both);
            Ok(sent?)
        })
    }
}

/// Git's message as one line, without the tokens that a URL in it may hold.
fn without_logins(error: Error) -> Error {
    let Error::Git { command, message } = error else { return error };
    let lines = message.lines().filter(|line| !line.starts_with("hint:"));
    let words = lines.flat_map(str::split_whitespace).map(|word| os_string(&without_credentials(word.as_bytes())));
    Error::Git { command, message: words.collect::<Vec<_>>().join(" ".as_ref()).to_string_lossy().into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_remotes_on_a_network_have_a_place() {
        let of = |url| place(url).map(|(host, port)| format!("{host} {port}")).unwrap_or_default();
        assert_eq!(
            ["https://a.test/b:c", "git@a.test:b/c", "ssh://git@[::1]:9/b"].map(of),
            ["a.test 443", "a.test 22", "[::1] 9"]
        );
        assert_eq!(["/a/b", "../a:b", "file:///a", "a"].map(of), [""; 4]);
    }
}
