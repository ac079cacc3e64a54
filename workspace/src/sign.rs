//! Puts a sandbox's commits into the user's repository, signed on the host if that was asked for.
//!
//! A signature changes a commit's name, so the file `signed` in the private repository pairs the guest's names with
//! the signed ones. Signing again then changes nothing, and a branch that was pushed can be pushed further.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read, Write};

use crate::git::{Oid, os_string, revisions};
use crate::settings::Settings;
use crate::{Error, Workspace};

const MAX_COMMITS: usize = 2000;
const MAX_LOG_BYTES: u64 = 32 << 20;
const IDENTITY: [&str; 6] = [
    "GIT_AUTHOR_NAME",
    "GIT_AUTHOR_EMAIL",
    "GIT_AUTHOR_DATE",
    "GIT_COMMITTER_NAME",
    "GIT_COMMITTER_EMAIL",
    "GIT_COMMITTER_DATE",
];
/// A commit's name, parents and tree, then [`IDENTITY`], then its message.
const FORMAT: &str = "--format=%H%x00%P%x00%T%x00%an%x00%ae%x00@%ad%x00%cn%x00%ce%x00@%cd%x00%B";

impl Workspace {
    /// Gives the commit as the user's repository has it.
    pub(crate) fn deliver(&self, commit: &Oid) -> Result<Oid, Error> {
        let user = self.state.project.git(&self.folder)?;
        self.with_pack(&revisions([commit], &self.state.given), |pack| {
            let indexed =
                user.call(["index-pack", "--stdin"]).stream(pack, |output| Ok(io::copy(output, &mut io::sink())?));
            indexed.map_err(io::Error::other)
        })?;
        if self.state.signs { self.sign(commit) } else { Ok(commit.clone()) }
    }

    /// The guest's name for a commit that may have been signed.
    pub(crate) fn unsigned(&self, commit: &Oid) -> Result<Oid, Error> {
        let found = self.signed_so_far()?.into_iter().find(|(_, signed)| signed == commit);
        Ok(found.map_or_else(|| commit.clone(), |(original, _)| original))
    }

    fn signed_so_far(&self) -> Result<HashMap<Oid, Oid>, Error> {
        let text = match fs::read_to_string(self.folder.join("signed")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(HashMap::new()),
            other => other?,
        };
        // The user may have deleted the branch since, and git may have pruned its commits.
        let swapped: String =
            text.lines().filter_map(|line| line.split_once(' ')).map(|(old, new)| format!("{new} {old}\n")).collect();
        let present =
            self.private.call(["cat-file", "--batch-check=%(rest) %(objectname)"]).feed(swapped.as_bytes())?;
        let pair = |line: &str| {
            let (old, new) = line.split_once(' ')?;
            Some((Oid::parse(old.as_bytes()).ok()?, Oid::parse(new.as_bytes()).ok()?))
        };
        Ok(String::from_utf8_lossy(&present).lines().filter_map(pair).collect())
    }

    /// Signs what was committed in the user's name. Commits that came from a remote keep their names.
    fn sign(&self, tip: &Oid) -> Result<Oid, Error> {
        let user = self.state.project.git(&self.folder)?.with_login();
        let settings = Settings::of_user(self)?;
        let theirs =
            [user.call(["for-each-ref", "--format=%(objectname)", "refs/remotes"]).oids()?, self.mirrored()?].concat();
        let options = ["log", "--ignore-missing", "--stdin", "--topo-order", "--reverse", "--date=raw", "-z", FORMAT];
        let (history, mut log) = (revisions([tip], self.state.given.iter().chain(&theirs)), Vec::new());
        let too_much = || {
            Error::Unusable(format!(
                "cannot sign more than {MAX_COMMITS} commits or 32 MiB of messages; resume with --sign=false"
            ))
        };
        self.private.call(options).stream(&mut &history[..], |output| {
            if output.take(MAX_LOG_BYTES).read_to_end(&mut log)? as u64 == MAX_LOG_BYTES {
                Err(too_much())
            } else {
                Ok(())
            }
        })?;
        let fields: Vec<_> = log.split(|&byte| byte == 0).collect();
        let (commits, _) = fields.as_chunks::<10>();
        if commits.len() > MAX_COMMITS {
            return Err(too_much());
        }

        let mut signed = self.signed_so_far()?;
        let mut pairs = fs::File::options().create(true).append(true).open(self.folder.join("signed"))?;
        for [name, parents, tree, identity @ .., message] in commits {
            let name = Oid::parse(name)?;
            let parents = parents.split(|&byte| byte == b' ').filter(|parent| !parent.is_empty());
            let parents = parents.map(Oid::parse).collect::<Result<Vec<_>, _>>()?;
            let is_users = identity[4] == settings.identity().1;
            if signed.contains_key(&name) || !is_users && parents.iter().all(|parent| !signed.contains_key(parent)) {
                continue;
            }
            let git = IDENTITY
                .iter()
                .zip(identity)
                .fold(user.clone(), |git, (variable, value)| git.with(variable, os_string(value)));
            let call =
                git.call(["commit-tree", if is_users { "--gpg-sign" } else { "--no-gpg-sign" }]).arg(Oid::parse(tree)?);
            let call =
                parents.iter().fold(call, |call, parent| call.arg("-p").arg(signed.get(parent).unwrap_or(parent)));
            let made = call.feed(message).map_err(|error| {
                Error::Unusable(format!(
                    "cannot sign ({error}); make `git commit -S` work, or resume with --sign=false"
                ))
            })?;
            let made = Oid::parse(&made)?;
            writeln!(pairs, "{name} {made}")?;
            signed.insert(name, made);
        }
        Ok(signed.remove(tip).unwrap_or_else(|| tip.clone()))
    }
}
