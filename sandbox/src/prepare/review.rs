//! What differs when the project is a stranger's pull request. It holds for every later start of that sandbox too.

use std::time::Duration;

use anyhow::{Context, Result};
use vmrun_gateway::policy::Preset;
use vmrun_rootfs::Size;
use vmrun_workspace::{Project, Selection, Snapshot, Workspace};

use super::{Review, Start};
use crate::settings::{Dollars, Settings, Setup, Span};
use crate::{advise, quoted};

const TIME_LIMIT: Span = Span(Duration::from_secs(30 * 60));
const BUDGET: Dollars = Dollars(5.0);

impl Start<'_> {
    pub(super) fn pull_request(
        &self,
        project: Project,
        review: &Review,
        settings: &Settings,
    ) -> Result<(Workspace, Snapshot)> {
        self.progress.step("Fetching the pull request", Size::Unknown);
        let (folder, base) = (self.sandbox.path("repository"), review.base.as_deref());
        let selection = Selection { hide: settings.hide.clone(), ..Selection::default() };
        let (mut workspace, snapshot) =
            Workspace::of_pull_request(project, &review.source, base, self.agent.is_some(), selection, &folder)
                .context("cannot fetch the pull request")?;
        settings.workspace_folder.iter().try_for_each(|place| workspace.state.move_to(place))?;
        if let Some(stored) = &mut workspace.state.review {
            stored.allows_ssh = review.allows_ssh;
            self.progress.note(&format!("running commit {}, which is {}", stored.commit, stored.origin));
            let changed: Vec<_> = stored.agent_files.iter().map(Into::into).collect();
            self.tell(&changed, "it changes what agents take orders from; the agent gets the base's version of");
        }
        Ok((workspace, snapshot))
    }
}

pub fn limits() -> Settings {
    Settings { timeout: Some(TIME_LIMIT), budget: Some(BUDGET), ..Settings::default() }
}

/// Takes from the user's settings only what is named here. Whatever else loosens needs a flag, or is not to be had.
pub fn restrict(all: Settings, flags: &Settings) -> Result<Settings> {
    let refused = [
        ("--share", flags.share == Some(true)),
        ("--mount", !flags.mount.is_empty()),
        ("--include", !flags.include.is_empty()),
        ("--host-port", !flags.host_port.is_empty()),
        ("--secret", !flags.secret.is_empty()),
        ("--allow-push", flags.allow_push == Some(true)),
        ("--sign", flags.sign == Some(true)),
        ("--guest-login", flags.guest_login == Some(true)),
    ];
    if let Some((flag, _)) = refused.into_iter().find(|(_, is_given)| *is_given) {
        let hint = "leave it out; code that you trust with that can be checked out and started with `vmrun run`";
        return Err(advise(
            format!("a pull request gets none of your files, services or credentials, so no {flag}"),
            hint,
        ));
    }
    Ok(Settings {
        timeout: all.timeout,
        budget: all.budget,
        net: flags.net.or(Some(all.preset().min(Preset::Balanced))),
        ask: Some(false),
        env: flags.env.clone(),
        tunnel: flags.tunnel.clone(),
        publish: flags.publish.clone(),
        stall: all.stall,
        notify: all.notify,
        cpus: all.cpus,
        memory: all.memory,
        disk: all.disk,
        engine: all.engine,
        image: all.image,
        build: all.build,
        user: all.user,
        kernel: all.kernel,
        docker: all.docker,
        setup: all.setup,
        on_create: all.on_create,
        on_start: all.on_start,
        background: all.background,
        workspace_folder: all.workspace_folder,
        hide: all.hide,
        // A rule for a whole host, or with a port, can open a private address.
        allow: all.allow.into_iter().filter(|rule| !rule.may_be_private() || flags.allow.contains(rule)).collect(),
        deny: all.deny,
        connect_to: flags.connect_to.clone(),
        host_login: all.host_login,
        debian_mirror: all.debian_mirror,
        debian_security_mirror: all.debian_security_mirror,
        debian_keyring: all.debian_keyring,
        debian_image: all.debian_image,
        ..Settings::default()
    })
}

/// The user's set-up, to run in the sandbox itself, so that nothing of it is cached.
pub fn setup_script(setup: &Setup) -> Option<String> {
    let names: Vec<_> = setup.packages.iter().map(|name| quoted(name)).collect();
    let install = format!(
        "sudo apt-get update -q && sudo DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends -- {}",
        names.join(" ")
    );
    let steps = (!names.is_empty()).then_some(&install).into_iter().chain(&setup.steps);
    let failure = "{ status=$?; echo \"vmrun: the set-up failed with status $status\"; exit $status; }";
    let guarded =
        steps.map(|step| format!("bash -eo pipefail -c {} || {failure}", quoted(&step.replace("\r\n", "\n"))));
    guarded.reduce(|script, step| format!("{script}\n{step}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn n8_p4_the_users_own_loosening_does_not_reach_a_pull_request() {
        let parse = |text: &str| toml::from_str::<Settings>(text).unwrap();
        let own = parse(
            "net = 'open'\ntunnel = ['a.test']\nenv = {A = 'b'}\nmount = ['/a']\nshare = true\nsecret = ['A@a.test']\nallow = ['GET b.test', 'localhost:3000', 'intranet.test']",
        );
        let limited = restrict(own.clone(), &Settings::default()).unwrap();
        assert!(
            limited.tunnel.is_empty()
                && limited.env.is_empty()
                && limited.mount.is_empty()
                && limited.secret.is_empty()
        );
        assert_eq!((limited.net, limited.share, limited.allow.len()), (Some(Preset::Balanced), None, 1));
        assert_eq!(restrict(own.clone(), &parse("tunnel = ['a.test']")).unwrap().tunnel.len(), 1);
        assert!(restrict(own, &parse("host-port = [5432]")).is_err());
    }
}
