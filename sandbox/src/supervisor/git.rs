//! Answers the guest's git remote helper, one request at a time. `workspace/guest/remote.sh` is the other side.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use vmrun_gateway::policy::Preset;
use vmrun_gateway::{Event, Host, Outcome, Refusal};
use vmrun_protocol::Request;
use vmrun_workspace::{Error, Mirror, Oid, Remote, Workspace};

use super::run::Run;

/// Room for the tips of 25,000 refs.
const MAX_REQUEST_BYTES: u64 = 2 << 20;
const SILENCE: Duration = Duration::from_secs(120);

const FAILURES: [(&str, &str); 5] = [
    ("[rejected]", "it is not a fast-forward of the remote's branch"),
    ("[remote rejected]", "the remote rejected it"),
    ("Authentication failed", "the remote does not accept the user's login"),
    ("could not read Username", "the user's git has no stored login for the remote"),
    ("Permission denied", "the remote does not accept the user's SSH key"),
];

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
            return self.mirror.serve(helper).map_err(io::Error::other);
        }
        let found = self.mirror.remotes.list.iter().find(|remote| words.get(1) == Some(&&*remote.url)).cloned();
        let Some(remote) = found else { return helper.write_all(b"that is not one of the project's remotes\n") };
        if words[0] == "lends" {
            return helper.write_all(b"ok\n");
        }
        let place = self
            .mirror
            .place_of(&remote)
            .ok()
            .and_then(|(host, port, path)| Some((host.parse::<Host>().ok()?, port, path)));
        let Some((host, port, path)) = place else { return helper.write_all(b"that remote is not on a network\n") };
        let result = match self.run.network.policy().denial_of_repository(&host, port, &path) {
            Some(rule) => Err(Refusal::denied_by(rule).into()),
            None => self.perform(&remote, words[0], &words[2..]),
        };
        let (outcome, lines) = match result {
            Ok(lines) => (Outcome::Reached(format!("the project's remote {}", remote.name)), lines),
            Err(error) => (told(&error, &remote), Vec::new()),
        };
        let first = match &outcome {
            Outcome::Refused(why) | Outcome::Failed(why) => why.reason.replace('\n', " "),
            _ => "ok".into(),
        };
        let target = words.get(2).filter(|_| words[0] == "push").map(|target| format!(" {target}")).unwrap_or_default();
        let request = Some((format!("git-{:.8}", words[0]), format!(" {}{target}", remote.name)));
        self.run.network.record(&Event { request, ..Event::new(host, port, outcome) });
        helper.write_all(&[&[first.into_bytes()], &lines[..], &[Vec::new()]].concat().join(&b'\n'))
    }

    /// Gives the lines that follow `ok`.
    fn perform(&mut self, remote: &Remote, action: &str, arguments: &[&str]) -> Result<Vec<Vec<u8>>> {
        if self.run.network.policy().preset == Preset::Locked {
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
                check_push(self.may_push, remote.takes_pushes, &own, [target, commit, forced])?;
                // The push works on a copy, so that a remote that stalls holds up no save.
                let saved = self.run.with_workspace(|workspace| {
                    workspace
                        .save(&self.run.guest)
                        .map_err(|_| Refusal::new("the project cannot be saved just now"))?;
                    Ok(Workspace::open(workspace.state.clone(), workspace.folder())?)
                })?;
                saved.push_saved(remote, &oid(commit)?, &self.run.branch()?)?;
            }
            _ => bail!(Refusal::new("the request makes no sense")),
        }
        Ok(Vec::new())
    }
}

/// What git prints may quote a credential helper's command or a URL with a token, so it is only ever classified.
fn told(error: &anyhow::Error, remote: &Remote) -> Outcome {
    let cause = match (error.downcast_ref::<Refusal>(), error.downcast_ref()) {
        (Some(refusal), _) => return Outcome::Refused(refusal.clone()),
        (_, Some(Error::Unusable(reason))) => return Outcome::Refused(Refusal::new(reason)),
        (_, Some(Error::Git { message, .. })) => FAILURES.iter().find(|(sign, _)| message.contains(sign)),
        _ => None,
    };
    let advice = format!("the host's git failed; on the host, `git ls-remote {}` shows why", remote.name);
    Outcome::Failed(Refusal::new(cause.map_or(advice, |(_, cause)| (*cause).into())))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_push_filter() {
        const OWN: &str = "refs/heads/vmrun/a";
        let seed = format!("{OWN}\t{}\t", "a".repeat(40));
        vmrun_fuzz::bytes("push_filter", &[seed.as_bytes()], |bytes| {
            let line = String::from_utf8_lossy(bytes);
            let Ok(words) = <[&str; 3]>::try_from(line.split('\t').collect::<Vec<_>>()) else { return };
            assert!(check_push(false, true, OWN, words).is_err() && check_push(true, false, OWN, words).is_err());
            if let Some(commit) =
                check_push(true, true, OWN, words).ok().and_then(|()| Oid::try_from(words[1].to_owned()).ok())
            {
                assert_eq!(line.replace('\n', ""), format!("{OWN}\t{commit}\t"));
                assert!(commit.as_str().bytes().all(|byte| byte.is_ascii_hexdigit()));
            }
        });
    }
}
