//! Everything that comes before a sandbox runs: checks, images, and its folder. It happens in the process that the
//! user started, so that it shows progress and Ctrl+C ends it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use vmrun_gateway::policy::Preset;
use vmrun_protocol::process::{Command, Streams, View, WindowSize};
use vmrun_protocol::{File, User, disk};
use vmrun_rootfs::Progress;
use vmrun_workspace::{Project, Seed, Selection, Snapshot, Workspace};

use crate::agent::{Access, Agent, Setting, SignIn};
use crate::image::{Images, copy_sparse};
use crate::settings::{Layers, Settings};
use crate::shares::Shared;
use crate::state::{Name, Record, Sandbox};
use crate::supervisor::{Launch, Manner};
use crate::{Advice, Engine, Folders, Handle, access, advise, guest_files, loans, timing};

const MAX_NAMED_PATHS: usize = 8;
/// The screen of a command that starts with no terminal, until one attaches.
const FIRST_SIZE: WindowSize = WindowSize { rows: 40, columns: 120 };

pub enum Task {
    Agent {
        name: String,
        prompt: Option<OsString>,
        arguments: Vec<OsString>,
    },
    Shell,
    Run(Vec<OsString>),
    /// Starts a stopped sandbox for one command that is not its job, and so leaves its report alone.
    Errand(Vec<OsString>),
    /// Starts a stopped sandbox just to merge the user's newer work into it.
    Sync,
}

#[derive(Default)]
pub enum Which {
    #[default]
    New,
    /// It is made if there is none.
    Named(Name),
    /// This project's latest that can do the task.
    Latest,
}

/// A start, as the user asked for it.
pub struct Wish {
    pub task: Task,
    pub which: Which,
    pub branch: Option<String>,
    pub flags: Settings,
    pub detached: bool,
    pub streams: Streams,
    /// Whether to say where the time went.
    pub timed: bool,
}

impl Wish {
    pub fn resume(name: &Name, task: Task, streams: Streams) -> Self {
        Self {
            task,
            which: Which::Named(name.clone()),
            branch: None,
            flags: Settings::default(),
            detached: false,
            timed: false,
            streams,
        }
    }

    fn is_headless(&self) -> bool {
        matches!(self.task, Task::Agent { prompt: Some(_), .. })
    }

    fn is_errand(&self) -> bool {
        matches!(self.task, Task::Errand(_) | Task::Sync)
    }

    /// A detached command that someone may attach to gets a terminal all the same.
    fn command_streams(&self) -> Streams {
        let Streams { size, .. } = self.streams;
        let is_screen = matches!(self.task, Task::Agent { prompt: None, .. } | Task::Shell);
        let (stdin_is_terminal, stdout_is_terminal, stderr_is_terminal, outputs_joined) = (true, true, true, true);
        let size = if size.columns == 0 { FIRST_SIZE } else { size };
        match (self.detached, is_screen) {
            (true, true) => Streams { stdin_is_terminal, stdout_is_terminal, stderr_is_terminal, outputs_joined, size },
            (true, false) => Streams::default(),
            (false, _) => self.streams,
        }
    }
}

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
}

impl Prepared {
    pub fn program(&self) -> OsString {
        self.launch.command.arguments[0].clone()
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
    Sandbox::sweep(&folders);
    let sandbox = match &wish.which {
        Which::New => Sandbox::claim_new(&folders, kind),
        Which::Named(name) => Sandbox::claim(&folders, name.clone()),
        Which::Latest => Sandbox::open(&folders, latest(&folders, agent.as_ref())?),
    }?;
    let existing = sandbox.record()?;
    let is_new = existing.is_none();
    let start = Start { folders, sandbox: &sandbox, wish, agent, progress };
    match start.launch(existing) {
        Ok(launch) => Ok(Prepared { sandbox, launch }),
        Err(error) => {
            if is_new {
                let _ = sandbox.remove();
            }
            Err(error)
        }
    }
}

fn latest(folders: &Folders, agent: Option<&Agent>) -> Result<Name> {
    let all = Handle::of_project(folders)?.into_iter().filter_map(|handle| Some((handle.record().ok()?, handle.name)));
    let fitting = all.filter(|(record, _)| agent.is_none_or(|agent| record.agent.as_ref() == Some(&agent.name)));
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
}

impl Start<'_> {
    fn launch(&self, existing: Option<Record>) -> Result<Launch> {
        timing::mark("");
        // Reading these takes as long as recording a small project does.
        let roots = std::thread::spawn(crate::network::host_roots);
        // All that can be wrong with the request is found before any download.
        let here = std::env::current_dir().context("cannot tell which folder this is")?;
        let project =
            existing.as_ref().map_or_else(|| Project::find(&here), |record| Ok(record.workspace.project.clone()))?;
        let (flags, settings) = self.settings(existing.as_ref(), &project)?;
        let lent = self.access(&settings)?;
        let mut gateway = access::gateway(&self.folders, &settings, lent.models)?;
        gateway.policy.allow.extend(lent.allow);
        gateway.policy.deny.extend(self.agent.iter().flat_map(|agent| agent.unwanted.clone()));
        gateway.connect_to.extend(lent.connect_to);
        let resume = existing.is_some();
        let shares = if existing.is_none() { self.shares(&settings, &project)? } else { Vec::new() };
        let engine = Engine::choose(settings.engine)?;
        if engine == Engine::Emulated && settings.engine.is_none() {
            self.progress.note("this CPU has no hardware virtualisation, so the sandbox is emulated, which is slower");
        }

        let images = Images::open(&self.folders, &settings, engine, self.progress)?;
        let (mut record, seed, mut files) = match existing {
            Some(record) => (Record { flags, ..record }, None, Vec::new()),
            None => self
                .create(&images, project.clone(), &settings, flags)
                .map(|(record, seed, files)| (record, Some(seed), files))?,
        };
        record.shares.extend(shares);
        record.holds_login |= self.agent.is_some() && settings.sign_in() == SignIn::Guest;
        record.workspace.set_signing(settings.sign == Some(true));
        let workspace = self.sandbox.workspace(&record)?;
        record.shares.iter_mut().try_for_each(|share| share.prepare(&workspace))?;
        gateway.policy.registries.extend(record.apt.clone());
        if settings.preset() == Preset::Balanced {
            gateway.policy.registries.extend(images.learned_registries()?);
        }
        let remotes = access::remotes(&workspace, &settings)?;
        let described = access::describe(&gateway.policy, &lent.lent, &remotes, settings.allow_push == Some(true));
        described.iter().chain(&lent.notes).for_each(|line| self.progress.note(line));

        let mut environment: BTreeMap<_, _> =
            guest_files::network_variables().chain(guest_files::terminal_variables()).collect();
        environment.extend(self.agent.iter().flat_map(|agent| agent.environment.clone()));
        environment.extend(settings.env.clone());
        environment.extend(settings.secret.iter().map(|secret| (secret.variable.clone(), loans::PLACEHOLDER.into())));
        environment.extend(lent.environment);
        files.extend(lent.files);
        let folder = if here.starts_with(project.root()) { &here } else { project.root() };
        let command = self.command(folder, environment, resume);
        gateway.policy.asking = !self.wish.detached && command.streams.interactive() && settings.ask != Some(false);
        gateway.trust_roots = roots.join().expect("the thread does not panic");
        timing::mark("fill the sandbox's folder, and read the host's certificates");
        Ok(Launch {
            folders: self.folders.clone(),
            name: self.sandbox.name.clone(),
            hardware: images.hardware.clone(),
            mirrors: images.mirrors.clone(),
            manner: Manner { subscription: lent.subscription, ..self.manner(&record) },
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

    fn after_limit(&self) -> Option<Vec<OsString>> {
        let Task::Agent { prompt: Some(_), arguments, .. } = &self.wish.task else { return None };
        let prompt = "The usage limit that stopped you has been reset. Go on with the task.".into();
        self.agent
            .as_ref()
            .filter(|agent| agent.can_resume(true))
            .map(|agent| agent.command_line(Some(&prompt), arguments, true))
    }

    fn access(&self, settings: &Settings) -> Result<Access> {
        let Some(agent) = &self.agent else { return Ok(Access::default()) };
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
        let layers = Layers::load(&self.folders, project.root(), flags.clone())?;
        layers.warning().iter().for_each(|line| self.progress.note(line));
        let mut settings = layers.effective();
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
            keep: *detached || self.agent.is_some() || !matches!(which, Which::New),
            detached: *detached,
            // A script that is killed expects its command to go with it.
            outlives_caller: *detached || self.agent.is_some() || has_terminal && !self.wish.is_errand(),
            headless: self.wish.is_headless(),
            is_main: self.agent.is_some() || record.agent.is_none() && !self.wish.is_errand(),
            is_errand: self.wish.is_errand(),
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

    fn shares(&self, settings: &Settings, project: &Project) -> Result<Vec<Shared>> {
        let shadow = |index: usize| self.sandbox.path(&format!("shadow-{index}"));
        let own = (settings.share == Some(true)).then(|| Shared::project(project.root(), &self.folders, shadow(0)));
        own.into_iter()
            .chain((1..).zip(&settings.mount).map(|(index, mount)| Shared::mount(mount, &self.folders, shadow(index))))
            .collect()
    }

    /// Records the project, and tells the user what stays outside. Also gives the secrets that it named.
    fn workspace(&self, project: Project, settings: &Settings) -> Result<(Workspace, Snapshot, Vec<String>)> {
        let include = settings
            .include
            .iter()
            .map(|path| crate::exchange::from_root(path, project.root()))
            .collect::<Result<Vec<_>>>()?;
        if let Some(path) = include.iter().find(|path| project.root().join(path).symlink_metadata().is_err()) {
            return Err(advise(
                format!("cannot include {}, which does not exist", path.display()),
                "correct --include",
            ));
        }
        let selection = Selection { include, hide: settings.hide.clone() };
        let (mut workspace, mut snapshot) = Workspace::create(project, selection, &self.sandbox.path("repository"))?;
        self.wish.branch.iter().try_for_each(|branch| workspace.check_new_branch(branch))?;
        if settings.share == Some(true) {
            workspace.share(&mut snapshot);
        }
        let secrets = self.tell(&snapshot.secrets, "left out because their names suggest secrets (--include adds one)");
        self.tell(&snapshot.empty_submodules, "these submodules are not checked out, and are empty inside too");
        self.tell(&snapshot.pointers, "Git LFS manages these, so inside they are only pointers");
        Ok((workspace, snapshot, secrets))
    }

    /// Fills the sandbox's folder. The record is written later, once the project is inside.
    fn create(
        &self,
        images: &Images<'_>,
        project: Project,
        settings: &Settings,
        flags: Settings,
    ) -> Result<(Record, Seed, Vec<File>)> {
        let sandbox = self.sandbox;
        sandbox.clear()?;
        timing::mark("find the project and read the settings");
        let (workspace, snapshot, secrets) = self.workspace(project, settings)?;
        timing::mark("record the project");
        let base = images.base()?;
        base.warning().iter().for_each(|line| self.progress.note(line));
        let agent_layer = self.agent.as_ref().map(|agent| images.agent(&base, agent)).transpose()?;
        let project_layer =
            workspace.layer(&snapshot)?.map(|wanted| images.project(&base, &workspace, &wanted)).transpose()?;
        let seed = workspace.seed(&snapshot, project_layer.as_ref().map(|layer| &layer.contents))?;

        let agent = self.agent.as_ref().map(|agent| agent.name.clone());
        let mut record = Record::new(&sandbox.name, agent, flags, workspace.state);
        let layers = [
            (disk::PROJECT, project_layer.map(|layer| layer.digest)),
            (disk::AGENT, agent_layer),
            (disk::BASE, Some(base.layer.clone())),
        ];
        for (name, digest) in layers.into_iter().filter_map(|(name, digest)| Some((name, digest?))) {
            sandbox.pin(name, &images.store.blob(&digest))?;
            record.layers.push(name.into());
        }
        sandbox.pin("kernel", &images.store.blob(&base.kernel.image))?;
        sandbox.pin("modules", &images.store.blob(&base.kernel.modules))?;
        copy_sparse(&images.blank_disk(&base)?, &sandbox.path("disk"))?;
        record.apt = base.apt;
        record.branch = self.wish.branch.clone().unwrap_or(record.branch);
        record.is_named = matches!(self.wish.which, Which::Named(_));
        let Some(agent) = &self.agent else { return Ok((record, seed, Vec::new())) };
        let briefing = &guest_files::briefing(record.workspace.shared, &secrets);
        let setting = Setting {
            project: record.workspace.project.root(),
            briefing,
            personal: true,
            hides_files: !settings.hide.is_empty(),
        };
        let home = agent.home(&setting, &self.folders, &|name| std::env::var(name).ok())?;
        home.note.iter().for_each(|note| self.progress.note(note));
        Ok((record, seed, home.files))
    }

    /// Gives the paths that it named.
    fn tell(&self, paths: &[OsString], heading: &str) -> Vec<String> {
        let mut named: Vec<String> =
            paths.iter().take(MAX_NAMED_PATHS).map(|path| path.to_string_lossy().into()).collect();
        if paths.len() > MAX_NAMED_PATHS {
            named.push(format!("and {} more", paths.len() - MAX_NAMED_PATHS));
        }
        if !named.is_empty() {
            self.progress.note(&format!("{heading}: {}", named.join(", ")));
        }
        named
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
