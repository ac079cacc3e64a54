//! Everything that comes before a sandbox runs: checks, images, and its folder. It happens in the process that the
//! user started, so that it shows progress and Ctrl+C ends it.

mod create;
mod review;
mod wish;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use vmrun_protocol::User;
use vmrun_protocol::process::{Command, View};
use vmrun_rootfs::Progress;
use vmrun_workspace::Project;

use self::create::Filled;
pub use self::wish::{Results, Review, Task, Which, Wish};
use crate::agent::{Access, Agent, SignIn};
use crate::image::Images;
use crate::role::Role;
use crate::settings::{Layers, Settings, substitute};
use crate::state::{Name, Record, Sandbox};
use crate::supervisor::{Launch, Manner};
use crate::{Advice, Engine, Folders, Handle, access, advise, guest_files, loans, quoted, timing};

/// Where a pull request of a repository that is not on this machine has its empty stand-in for a checkout.
const NO_CHECKOUT: &str = "no-checkout";

/// The one failure to prepare that a person at a terminal can mend on the spot.
#[derive(Debug, thiserror::Error)]
#[error("{choices}")]
pub struct NoCredential {
    pub agent: String,
    pub choices: Advice,
}

/// A locked sandbox, and the orders for its supervisor.
pub struct Prepared {
    pub(crate) sandbox: Sandbox,
    pub(crate) launch: Launch,
    /// It waits for them here, and exits if this is closed first.
    pub(crate) supervisor: UnixStream,
}

impl Prepared {
    pub fn program(&self) -> OsString {
        self.launch.command.arguments[0].clone()
    }

    /// For when only its images were wanted.
    pub fn discard(self) -> Result<()> {
        self.sandbox.remove()
    }

    pub fn outlives_caller(&self) -> bool {
        self.launch.manner.outlives_caller
    }
}

/// Makes a new sandbox for the project in the current folder, or takes one up again.
pub fn prepare(wish: &Wish, progress: &dyn Progress) -> Result<Prepared> {
    let folders = Folders::of_user()?;
    let (agent, kind) = match &wish.task {
        Task::Agent { name, .. } => (Some(Agent::named(name, &folders)?), &**name),
        Task::Shell => (None, "shell"),
        _ => (None, "run"),
    };
    let kind = if wish.review.is_some() { "pr" } else { kind };
    Sandbox::sweep(&folders);
    let sandbox = match &wish.which {
        Which::New => Sandbox::claim_new(&folders, kind),
        Which::Named(name) => Sandbox::claim(&folders, name.clone()),
        Which::Latest => Sandbox::open(&folders, latest(&folders, agent.as_ref())?),
    }?;
    // It is loaded while this process waits for git.
    let (_, supervisor) = Role::Supervisor.start(&[sandbox.lock.as_fd()], None)?;
    let existing = sandbox.record()?;
    let is_new = existing.is_none();
    if wish.review.is_some() && !is_new {
        return Err(advise(format!("a sandbox is named {} already", sandbox.name), "a pull request needs a new one"));
    }
    let is_review = wish.review.is_some() || existing.as_ref().is_some_and(|record| record.workspace.review.is_some());
    let start = Start { folders, sandbox: &sandbox, wish, agent, progress, is_review };
    match start.launch(existing) {
        Ok(launch) => Ok(Prepared { sandbox, launch, supervisor }),
        Err(error) => {
            if is_new {
                let _ = sandbox.remove();
            }
            sandbox.release();
            Err(error)
        }
    }
}

fn latest(folders: &Folders, agent: Option<&Agent>) -> Result<Name> {
    let all = Handle::of_project(folders)?.into_iter().filter_map(|handle| Some((handle.record().ok()?, handle.name)));
    let fitting = all.filter(|(record, _)| {
        record.workspace.review.is_none() && agent.is_none_or(|agent| record.agent.as_ref() == Some(&agent.name))
    });
    let (_, name) = fitting.max_by_key(|(record, _)| record.last_started).ok_or_else(|| {
        let kind = agent.map(|agent| format!(" with {}", agent.title)).unwrap_or_default();
        advise(format!("this project has no sandbox{kind} to continue"), "leave out -c to start a new one")
    })?;
    Ok(name)
}

struct Start<'a> {
    folders: Folders,
    sandbox: &'a Sandbox,
    wish: &'a Wish,
    agent: Option<Agent>,
    progress: &'a dyn Progress,
    /// The project is a stranger's.
    is_review: bool,
}

impl Start<'_> {
    fn launch(&self, existing: Option<Record>) -> Result<Launch> {
        timing::mark("");
        // All that can be wrong with the request is found before any download.
        let here = std::env::current_dir().context("cannot tell which folder this is")?;
        if existing.is_none() {
            self.sandbox.clear()?;
        }
        let project = match (&existing, &self.wish.review) {
            (Some(record), _) => record.workspace.project.clone(),
            (_, Some(review)) => review.source.project(&here, &self.sandbox.path(NO_CHECKOUT))?,
            _ => Project::find(&here)?,
        };
        let results = self.wish.review.as_ref().map(|review| review.results.clone()).unwrap_or_default();
        results
            .iter()
            .try_for_each(|results| crate::copy::check_destination(results, project.root(), &self.folders))?;
        let (flags, settings) = self.settings(existing.as_ref(), &project)?;
        let lent = self.access(&settings)?;
        let mut gateway = access::gateway(&self.folders, &settings, lent.models, self.is_review)?;
        gateway.policy.allow.extend(lent.allow);
        gateway.policy.deny.extend(self.agent.iter().flat_map(|agent| agent.unwanted.clone()));
        gateway.connect_to.extend(lent.connect_to);
        let resume = existing.is_some();
        let shares = if existing.is_none() { self.shares(&settings, &project)? } else { Vec::new() };
        let engine = Engine::choose(settings.engine)?;
        if engine == Engine::Emulated && settings.engine.is_none() {
            if self.wish.review.is_some() {
                let hint = "`--engine emulated` runs it under QEMU's emulator, which is not meant to hold hostile code as KVM is";
                return Err(advise("this CPU has no hardware virtualisation", hint));
            }
            self.progress.note("this CPU has no hardware virtualisation, so the sandbox is emulated, which is slower");
        }

        let mut images = Images::open(&self.folders, &settings, engine, self.progress)?;
        images.rebuild = self.wish.rebuild;
        let Filled { mut record, workspace, seed, mut files } = match existing {
            Some(record) => {
                let workspace = self.sandbox.workspace(&record)?;
                Filled { record: Record { flags, ..record }, workspace, seed: None, files: Vec::new() }
            }
            None => self.create(&images, project.clone(), &settings, flags)?,
        };
        let remotes = access::remotes(&workspace, &settings)?;
        record.shares.extend(shares);
        record.holds_login |= self.agent.is_some() && settings.sign_in() == SignIn::Guest;
        record.workspace.set_signing(settings.sign == Some(true));
        record.shares.iter_mut().try_for_each(|share| share.prepare(&workspace))?;
        access::allow_registries(&mut gateway.policy, &record.apt, || {
            record.registries =
                if resume { images.registries_again(record.registries.clone()) } else { images.registries()? };
            Ok(record.registries.clone())
        })?;
        let described = access::describe(&gateway.policy, &lent.lent, &remotes, settings.allow_push == Some(true));
        described.iter().chain(&lent.notes).for_each(|line| self.progress.note(line));

        let mut environment = record.variables.clone();
        environment.extend(guest_files::network_variables().chain(guest_files::terminal_variables()));
        environment.extend(self.agent.iter().flat_map(|agent| agent.environment.clone()));
        environment
            .extend(settings.env.iter().map(|(name, value)| (name.clone(), with_images_variables(value, &record))));
        environment.extend(settings.secret.iter().map(|secret| (secret.variable.clone(), loans::PLACEHOLDER.into())));
        environment.extend(lent.environment);
        files.extend(lent.files);
        let command = self.command(&record.workspace.in_guest(&here), environment, resume);
        gateway.policy.asking = !self.wish.detached && command.streams.interactive() && settings.ask != Some(false);
        timing::mark("fill the sandbox's folder");
        Ok(Launch {
            folders: self.folders.clone(),
            name: self.sandbox.name.clone(),
            hardware: images.hardware.clone(),
            mirrors: images.mirrors.clone(),
            manner: Manner { subscription: lent.subscription, ..self.manner(&record) },
            before: self.before(&settings, resume),
            results,
            after_limit: self.after_limit(),
            last_message: self.agent.as_ref().and_then(|agent| agent.last_message.clone()),
            settings: settings.clone(),
            gateway,
            remotes,
            command,
            record,
            seed,
            files,
        })
    }

    /// The script that runs before the command, with its output on standard error.
    fn before(&self, settings: &Settings, resume: bool) -> Option<String> {
        // They would run the pull request's code, which could give the agent its orders after all.
        if self.wish.is_errand() || self.is_review && self.agent.is_some() {
            return None;
        }
        let chain = |hooks: Vec<&String>| {
            hooks.iter().map(|hook| format!("sh -c {}", quoted(hook))).reduce(|a, b| format!("{a} && {b}"))
        };
        let setup = settings.setup.as_ref().filter(|_| self.is_review && !resume).and_then(review::setup_script);
        let hooks =
            chain(settings.on_create.iter().filter(|_| !resume).chain(&settings.on_start).collect()).map(|hooks| {
                format!("{hooks} || {{ echo \"vmrun: a life-cycle command failed with status $?\"; exit 0; }}")
            });
        let background = settings
            .background
            .iter()
            .map(|hook| format!("(set -m; sh -c {} >>/tmp/background.log 2>&1 &)", quoted(hook)));
        setup.into_iter().chain(hooks).chain(background).reduce(|script, line| format!("{script}\n{line}"))
    }

    fn after_limit(&self) -> Option<Vec<OsString>> {
        let Task::Agent { prompt: Some(_), arguments, .. } = &self.wish.task else { return None };
        let prompt = "The usage limit that stopped you has been reset. Go on with the task.".into();
        self.agent
            .as_ref()
            .filter(|agent| agent.can_resume(true))
            .map(|agent| agent.command_line(Some(&prompt), arguments, true))
    }

    fn access(&self, settings: &Settings) -> Result<Access> {
        let Some(agent) = &self.agent else {
            if self.wish.flags.budget.is_some() && !settings.secret.is_empty() {
                let message = "--budget meters an agent's model, and cannot see what a --secret is used for";
                return Err(advise(message, "leave it out, and limit the run with --timeout"));
            }
            return Ok(Access::default());
        };
        let secrets = crate::secrets::Secrets::of(&self.folders);
        let failure = std::cell::Cell::new(Ok(()));
        let look_up = |name: &str| secrets.find(name).map_err(|error| failure.set(Err(error))).ok().flatten();
        let access = agent.access(settings.sign_in(), &self.folders, &look_up);
        // A locked keyring is not a missing key.
        failure.replace(Ok(()))?;
        let access = access.map_err(|error| {
            match settings.sign_in() == SignIn::Variable && agent.lacks_credential(&look_up) {
                true => NoCredential { agent: agent.name.clone(), choices: Advice::of(&error) }.into(),
                false => error,
            }
        })?;
        settings.budget.iter().try_for_each(|_| access.check_budget())?;
        Ok(access)
    }

    /// The flags to store with the sandbox, and all the settings that are in effect.
    fn settings(&self, existing: Option<&Record>, project: &Project) -> Result<(Settings, Settings)> {
        let flags = self.wish.flags.clone();
        let mut flags =
            existing.map_or_else(|| Ok(flags.clone()), |record| self.resumed_flags(record, flags.clone()))?;
        let lowest = if self.is_review { review::limits() } else { Settings::default() };
        let layers = Layers::load_over(lowest, &self.folders, project.root(), flags.clone())?;
        layers.warnings().iter().filter(|_| !self.wish.is_errand()).for_each(|line| self.progress.note(line));
        let mut settings =
            if self.is_review { review::restrict(layers.effective(), &flags)? } else { layers.effective() };
        // People add `-e` for a key out of habit. It must neither go in nor be stored with the flags.
        let lent = settings.secret.iter().map(|secret| &*secret.variable);
        // A shell in an agent's sandbox is within that agent's reach.
        let resident = existing.and_then(|record| Agent::named(record.agent.as_ref()?, &self.folders).ok());
        for variable in self.agent.iter().chain(&resident).flat_map(Agent::credential_variables).chain(lent) {
            flags.env.remove(variable);
            settings.env.remove(variable);
        }
        if self.wish.is_errand() {
            // Bringing work back must not fail for a credential that the sandbox's job once had.
            let secrets = crate::secrets::Secrets::of(&self.folders);
            settings.secret.retain(|secret| secret.loan(&secrets).is_ok());
        }
        settings.check().map(|()| (flags, settings))
    }

    fn manner(&self, record: &Record) -> Manner {
        let Wish { task, which, detached, streams, .. } = self.wish;
        let has_terminal = streams.stdin_is_terminal || streams.stdout_is_terminal;
        Manner {
            keep: *detached || self.agent.is_some() && !self.is_review || !matches!(which, Which::New),
            detached: *detached,
            // A script that is killed expects its command to go with it.
            outlives_caller: *detached
                || self.agent.is_some() && !self.is_review
                || has_terminal && !self.wish.is_errand(),
            headless: self.wish.is_headless(),
            is_main: self.agent.is_some() || record.agent.is_none() && !self.wish.is_errand(),
            is_errand: self.wish.is_errand(),
            has_time_limit: !self.wish.is_errand() || self.is_review,
            sync_first: matches!(task, Task::Sync),
            subscription: false,
        }
    }

    fn resumed_flags(&self, record: &Record, flags: Settings) -> Result<Settings> {
        let name = &self.sandbox.name;
        if let Some(agent) = self.agent.as_ref().filter(|agent| record.agent.as_ref() != Some(&agent.name)) {
            return Err(advise(
                format!("the sandbox {name} was made without {}", agent.title),
                "use another name for a new sandbox",
            ));
        }
        let moves_branch = self.wish.branch.as_ref().is_some_and(|branch| *branch != record.branch);
        if let Some(flag) = flags.changes_fixed(&record.flags).or(moves_branch.then_some("--branch")) {
            return Err(advise(
                format!("{flag} cannot change for {name}, which exists"),
                format!("leave out {flag}, or use another name"),
            ));
        }
        Ok(flags.over(record.flags.clone()))
    }

    fn command(&self, folder: &Path, environment: BTreeMap<String, String>, resume: bool) -> Command {
        let arguments = match (&self.wish.task, &self.agent) {
            (Task::Agent { prompt, arguments, .. }, Some(agent)) => {
                agent.command_line(prompt.as_ref(), arguments, resume)
            }
            (Task::Run(arguments) | Task::Errand(arguments), _) => arguments.clone(),
            (Task::Sync, _) => vec!["true".into()],
            _ => vec!["bash".into()],
        };
        let environment = environment.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Command {
            arguments,
            environment,
            folder: folder.into(),
            user: User::Agent,
            view: View::Sandbox,
            streams: self.wish.command_streams(),
        }
    }
}

/// A `devcontainer.json` may build on its image's variables.
fn with_images_variables(value: &str, record: &Record) -> String {
    substitute(value, |kind, name, default| {
        let usual = if name == "PATH" { vmrun_protocol::PATH } else { default };
        (kind == "containerEnv").then(|| record.variables.get(name).map_or(usual, String::as_str).into())
    })
}
