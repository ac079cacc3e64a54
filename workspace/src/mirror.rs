//! A repository beside the private one, into which the host fetches what the guest asks of a remote, and from which
//! the guest then fetches. It borrows the user's objects, so all that it serves must be led to by its own refs.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use crate::git::{self, Git, Oid};
use crate::remotes::{Remote, Remotes, place};
use crate::{Error, Project};

const MAX_REMEMBERED: usize = 1 << 20;
const MAX_REQUEST_BYTES: usize = 4 << 20;
const MAX_SHALLOW_COMMITS: usize = 256;

pub struct Mirror {
    folder: PathBuf,
    project: Project,
    pub remotes: Remotes,
    /// Each with the name of the remote that listed it.
    offered: HashSet<(String, Oid)>,
}

impl Mirror {
    pub(crate) fn new(folder: PathBuf, project: Project, remotes: Remotes) -> Self {
        Self { folder, project, remotes, offered: HashSet::new() }
    }

    /// The host, the port and the path that git would really use, once `insteadOf` has been applied.
    pub fn place_of(&self, remote: &Remote) -> Result<(String, u16, String), Error> {
        let url = self.online()?.call(["ls-remote", "--get-url", &remote.name]).output()?;
        place(String::from_utf8_lossy(&url).trim_end())
            .ok_or_else(|| Error::Unusable("that remote is not on a network".into()))
    }

    fn git(&self) -> Result<Git, Error> {
        if !self.folder.join("HEAD").exists() {
            git::create_private(&self.folder, &self.project)?;
        }
        Git::private(&self.folder, &self.project)
    }

    fn online(&self) -> Result<Git, Error> {
        Ok(self.git()?.online(&self.remotes.config))
    }

    /// The remote's refs, as lines of a remote helper's `list`.
    pub fn list(&mut self, remote: &Remote) -> Result<Vec<Vec<u8>>, Error> {
        let listed = self.online()?.call(["ls-remote", "--symref", &remote.name]).output()?;
        let (mut lines, mut symbolic) = (Vec::new(), &b""[..]);
        if self.offered.len() > MAX_REMEMBERED {
            self.offered.clear();
        }
        for line in listed.split(|&byte| byte == b'\n') {
            let [value, name] = line.splitn(2, |&byte| byte == b'\t').collect::<Vec<_>>()[..] else { continue };
            if let Some(target) = value.strip_prefix(b"ref: ") {
                symbolic = name;
                lines.push([b"@", target, b" ", name].concat());
            } else {
                self.offered.insert((remote.name.clone(), Oid::parse(value)?));
                lines.extend((name != symbolic).then(|| [value, b" ", name].concat()));
            }
        }
        Ok(lines)
    }

    /// Only what was listed can be asked for. Git would find any other commit of the user's without asking the remote.
    pub fn fetch(&self, remote: &Remote, wanted: &[Oid], all_history: bool) -> Result<(), Error> {
        if let Some(oid) = wanted.iter().find(|oid| !self.offered.contains(&(remote.name.clone(), (*oid).clone()))) {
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
        online.call(options).arg(&remote.name).feed(refspecs.as_bytes()).map(drop)
    }

    /// Speaks version 0 of git's protocol, in which a client can want only the tips of refs.
    pub fn serve(&self, guest: &UnixStream) -> Result<(), Error> {
        let call = self.git()?.call(["upload-pack", "--strict", "--timeout=120"]).arg(&self.folder).limited();
        call.stream(&mut Checked { mirror: self, guest, request: None }, |output| {
            let sent = io::copy(output, &mut &*guest as &mut dyn Write);
            let _ = guest.shutdown(std::net::Shutdown::Both);
            Ok(sent.map(drop)?)
        })
    }

    /// The client's packets up to its first flush. A client that says where its history ends can ask for what lies
    /// beyond, so such a claim passes only for a commit that the mirror's refs lead to.
    fn read_request(&self, mut guest: &UnixStream) -> Result<Vec<u8>, Error> {
        let (mut request, mut claims) = (Vec::new(), 0);
        while request.len() < MAX_REQUEST_BYTES && claims <= MAX_SHALLOW_COMMITS {
            let mut header = [0; 4];
            guest.read_exact(&mut header)?;
            let Some(length) = str::from_utf8(&header).ok().and_then(|digits| usize::from_str_radix(digits, 16).ok())
            else {
                break;
            };
            let mut line = vec![0; length.saturating_sub(header.len())];
            guest.read_exact(&mut line)?;
            if let Some(claim) = line.strip_prefix(b"shallow ") {
                claims += 1;
                let holders =
                    self.git()?.call(["for-each-ref", "--count=1", "--contains"]).arg(Oid::parse(claim)?).output();
                if !holders.is_ok_and(|holders| !holders.is_empty()) {
                    continue;
                }
            }
            request.extend([&header[..], &line].concat());
            if length <= header.len() {
                return Ok(request);
            }
        }
        Err(Error::Refused("the request to fetch makes no sense".into()))
    }
}

/// What the guest sends, which comes only once the server has spoken.
struct Checked<'a> {
    mirror: &'a Mirror,
    guest: &'a UnixStream,
    request: Option<io::Cursor<Vec<u8>>>,
}

impl Read for Checked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let request = match &mut self.request {
            Some(request) => request,
            none => none.insert(io::Cursor::new(self.mirror.read_request(self.guest).map_err(io::Error::other)?)),
        };
        request.chain(self.guest).read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_to_fetch_has_a_limit_of_size_and_of_claims() {
        let folder = tempfile::tempdir().unwrap();
        let mirror = Mirror::new(folder.path().join("mirror"), Project::plain(folder.path()), Remotes::default());
        let takes = |packet: String, count: usize| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            let request = format!("{:04x}{packet}", packet.len() + 4).repeat(count) + "0000";
            std::thread::spawn(move || theirs.write_all(request.as_bytes()));
            mirror.read_request(&ours).is_ok()
        };
        let (long, claim) = ("x".repeat(1020), format!("shallow {}\n", "a".repeat(40)));
        assert!(takes(long.clone(), 4095) && !takes(long, 4096));
        assert!(takes(claim.clone(), MAX_SHALLOW_COMMITS) && !takes(claim, MAX_SHALLOW_COMMITS + 1));
    }
}
