//! Answers the guest's git remote helper, one request at a time. `workspace/guest/remote.sh` is the other side.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use vmrun_gateway::policy::Preset;
use vmrun_gateway::{Event, Host, Outcome, Refusal};
use vmrun_protocol::Request;
use vmrun_workspace::{Error, Mirror, Oid, Remote};

use super::run::Run;

/// Room for the tips of 25,000 refs.
const MAX_REQUEST_BYTES: u64 = 2 << 20;
const SILENCE: Duration = Duration::from_secs(120);

pub struct Service<'a> {
    pub run: &'a Run,
    pub mirror: Mirror,
    pub may_push: bool,
}

impl Service<'_> {
    /// `first` has been asked for already, so that the guest listens before its command runs.
    pub fn serve(&mut self, first: UnixStream) {
        let mut next = Ok(first);
        while let Ok(helper) = next {
            let mut line = Vec::new();
            // A helper says nothing more until it has had its answer.
            let _ = BufReader::new((&helper).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line);
            match line.strip_suffix(b"\n").map(String::from_utf8_lossy) {
                Some(line) => drop(self.answer(&line.split('\t').collect::<Vec<_>>(), &helper)),
                None => std::thread::sleep(Duration::from_millis(100)),
            }
            drop(helper);
            next = self.run.guest.send(&Request::AcceptGit);
        }
    }

    fn answer(&mut self, words: &[&str], mut helper: &UnixStream) -> io::Result<()> {
        helper.set_read_timeout(Some(SILENCE)).and_then(|()| helper.set_write_timeout(Some(SILENCE)))?;
        if words == ["upload"] {
            helper.write_all(b"ok\n")?;
            return self.mirror.serve(helper).map(drop).map_err(io::Error::other);
        }
        let found = self.mirror.remotes.list.iter().find(|remote| words.get(1) == Some(&&*remote.url)).cloned();
        let Some((remote, host)) = found.and_then(|remote| remote.host.parse::<Host>().ok().map(|host| (remote, host)))
        else {
            return helper.write_all(b"that is not one of the project's remotes\n");
        };
        if words[0] == "lends" {
            return helper.write_all(b"ok\n");
        }
        let result = self.perform(&remote, &host, words[0], &words[2..]);
        let outcome = match &result {
            Ok(_) => Outcome::Reached(format!("the project's remote {}", remote.name)),
            Err(error) if let Some(refusal) = error.downcast_ref::<Refusal>() => Outcome::Refused(refusal.clone()),
            Err(error) if let Some(Error::Unusable(reason)) = error.downcast_ref() => {
                Outcome::Refused(Refusal::new(reason))
            }
            Err(error) => Outcome::Failed(Refusal::new(format!("{error:#}"))),
        };
        let target = words.get(2).filter(|_| words[0] == "push").map(|target| format!(" {target}")).unwrap_or_default();
        let request = Some((format!("git-{:.8}", words[0]), format!(" {}{target}", remote.name)));
        self.run.network.record(&Event { request, ..Event::new(host, remote.port, outcome) });
        match result {
            Ok(lines) => helper.write_all(&[&[b"ok".to_vec()], &lines[..], &[Vec::new()]].concat().join(&b'\n')),
            Err(error) => writeln!(helper, "{}", format!("{error:#}").replace('\n', " ")),
        }
    }

    /// Gives the lines that follow `ok`.
    fn perform(&mut self, remote: &Remote, host: &Host, action: &str, arguments: &[&str]) -> Result<Vec<Vec<u8>>> {
        let policy = self.run.network.policy();
        if let Some(rule) = policy.denial(host, remote.port) {
            bail!(Refusal::denied_by(rule));
        } else if policy.preset == Preset::Locked {
            bail!(Refusal::new("the sandbox's network is shut"));
        }
        let own = format!("refs/heads/{}", self.run.branch()?);
        let oid = |text: &&str| Oid::try_from((*text).to_owned());
        match (action, arguments) {
            ("list", [purpose]) => {
                let mut lines = self.mirror.list(remote)?;
                // Whether a push is a fast-forward is judged here, where the commits may have been signed.
                lines.retain(|line| *purpose != "for-push" || !line.ends_with(format!(" {own}").as_bytes()));
                return Ok(lines);
            }
            ("fetch", [depth_options, wanted @ ..]) => {
                self.mirror.fetch(
                    remote,
                    &wanted.iter().map(oid).collect::<Result<Vec<_>, _>>()?,
                    *depth_options != "0",
                )?;
            }
            ("push", [target, commit, forced]) => {
                let is_push_remote = self.mirror.remotes.list.first().is_some_and(|first| first.name == remote.name);
                check_push(self.may_push, is_push_remote, &own, [target, commit, forced])?;
                let (commit, branch) = (oid(commit)?, self.run.branch()?);
                self.run.with_workspace(|workspace| {
                    workspace.save(&self.run.guest).context("cannot save the project first")?;
                    Ok(workspace.push_saved(remote, &commit, &branch)?)
                })?;
            }
            _ => bail!(Refusal::new("the request makes no sense")),
        }
        Ok(Vec::new())
    }
}

fn check_push(
    may_push: bool,
    is_push_remote: bool,
    own: &str,
    [target, commit, forced]: [&str; 3],
) -> Result<(), Refusal> {
    Err(Refusal::new(if commit.is_empty() {
        "a sandbox never deletes a remote's ref".into()
    } else if !may_push {
        "pushing needs --allow-push; the user can also push the work afterwards, with `vmrun push`".into()
    } else if !forced.is_empty() {
        "a sandbox never pushes by force".into()
    } else if !is_push_remote {
        "that is not the remote that the project pushes to".into()
    } else if target != own {
        format!("only this sandbox's branch may be pushed: push HEAD:{own}")
    } else {
        return Ok(());
    }))
}
