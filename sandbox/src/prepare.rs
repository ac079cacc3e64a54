//! Everything that comes before a sandbox runs: checks, images, and its folder. It happens in the process that the
//! user started, so that it shows progress and Ctrl+C ends it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use vmrun_gateway::policy::{Policy, Preset};
use vmrun_protocol::process::{Command, Streams, View};
use vmrun_protocol::{File, User, disk};
use vmrun_rootfs::Progress;
use vmrun_workspace::{Project, Seed, Selection, Snapshot, Workspace};

use crate::agent::Agent;
use crate::image::{Images, copy_sparse};
use crate::settings::Settings;
use crate::shares::Shared;
use crate::state::{Name, Record, Sandbox};
use crate::supervisor::Launch;
use crate::{Engine, Folders, advise, guest_files};

/// They describe the user's terminal, and hold nothing private.
const TERMINAL_VARIABLES: [&str; 5] = ["TERM", "COLORTERM", "TERM_PROGRAM", "NO_COLOR", "TZ"];
const MAX_NAMED_PATHS: usize = 8;

pub enum Task {
    Agent {
        name: &'static str,
        prompt: Option<OsString>,
        arguments: Vec<OsString>,
    },
    Shell,
    Run(Vec<OsString>),
    /// Starts a stopped sandbox just to merge the user's newer work into it.
    Sync,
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
}

/// Makes a new sandbox for the project in the current folder, or takes up the one called `name`.
pub fn prepare(
    task: &Task,
    name: Option<Name>,
    branch: Option<String>,
    flags: Settings,
    progress: &dyn Progress,
) -> Result<Prepared> {
    let folders = Folders::of_user()?;
    let (agent, kind) = match task {
        Task::Agent { name, .. } => (Some(Agent::named(name)?), *name),
        Task::Shell => (None, "shell"),
        Task::Run(_) | Task::Sync => (None, "run"),
    };
    Sandbox::sweep(&folders);
    let keep = name.is_some() || agent.is_some();
    let sandbox = name.map_or_else(|| Sandbox::claim_new(&folders, kind), |name| Sandbox::claim(&folders, name))?;
    let existing = sandbox.record()?;
    let is_new = existing.is_none();
    let start = Start { folders, sandbox: &sandbox, task, agent, branch, progress };
    match start.launch(existing, flags, keep) {
        Ok(launch) => Ok(Prepared { sandbox, launch }),
        Err(error) => {
            if is_new {
                let _ = sandbox.remove();
            }
            Err(error)
        }
    }
}

struct Start<'a> {
    folders: Folders,
    sandbox: &'a Sandbox,
    task: &'a Task,
    agent: Option<Agent>,
    branch: Option<String>,
    progress: &'a dyn Progress,
}

impl Start<'_> {
    fn launch(&self, existing: Option<Record>, flags: Settings, keep: bool) -> Result<Launch> {
        // All that can be wrong with the request is found before any download.
        let lent = self.agent.as_ref().map(Agent::credential).transpose()?;
        let mut flags = match &existing {
            Some(record) => self.resumed_flags(record, flags)?,
            None => flags,
        };
        let mut settings = flags.clone().over(Settings::of_user(&self.folders)?);
        // People add `-e` for the key out of habit. It must neither go in nor be stored with the flags.
        for variable in self.agent.iter().flat_map(Agent::credential_variables) {
            flags.env.remove(variable);
            settings.env.remove(variable);
        }
        settings.check()?;
        let here = std::env::current_dir().context("cannot tell which folder this is")?;
        let project =
            existing.as_ref().map_or_else(|| Project::find(&here), |record| Ok(record.workspace.project.clone()))?;
        let shares = if existing.is_none() { self.shares(&settings, &project)? } else { Vec::new() };
        let engine = Engine::choose(settings.engine)?;
        if engine == Engine::Emulated && settings.engine.is_none() {
            self.progress.note("this CPU has no hardware virtualisation, so the sandbox is emulated, which is slower");
        }

        let images = Images::open(&self.folders, &settings, engine, self.progress)?;
        let (mut record, seed, mut files) = match existing {
            Some(mut record) => {
                record.flags = flags;
                (record, None, Vec::new())
            }
            None => self
                .create(&images, project.clone(), &settings, flags)
                .map(|(record, seed, files)| (record, Some(seed), files))?,
        };
        record.shares.extend(shares);
        let workspace = self.sandbox.workspace(&record)?;
        record.shares.iter_mut().try_for_each(|share| share.prepare(&workspace))?;
        let preset = settings.net.unwrap_or_default();
        let mut registries = [images.named_registries(), record.apt.clone()].concat();
        if preset == Preset::Balanced {
            registries.extend(images.learned_registries()?);
        }

        let mut environment: BTreeMap<_, _> = guest_files::network_variables().collect();
        environment
            .extend(TERMINAL_VARIABLES.into_iter().filter_map(|name| Some((name.into(), std::env::var(name).ok()?))));
        environment.extend(self.agent.iter().flat_map(|agent| agent.environment.clone()));
        environment.extend(settings.env.clone());
        environment.extend(lent.iter().map(|lent| (lent.variable.clone(), lent.placeholder.clone())));
        files.extend(self.agent.iter().flat_map(|agent| agent.first_run_files(project.root())));
        let folder = if here.starts_with(project.root()) { &here } else { project.root() };
        Ok(Launch {
            folders: self.folders.clone(),
            name: self.sandbox.name.clone(),
            hardware: images.hardware.clone(),
            policy: Policy::new(preset, settings.allow.clone(), registries, lent.map(|lent| lent.model)),
            connect_to: settings.connect_to.clone(),
            mirrors: images.mirrors.clone(),
            command: self.command(folder, environment),
            save_interval: settings.save_interval(),
            sync_first: matches!(self.task, Task::Sync),
            record,
            seed,
            files,
            keep,
        })
    }

    fn resumed_flags(&self, record: &Record, flags: Settings) -> Result<Settings> {
        let name = &self.sandbox.name;
        if let Some(agent) = self.agent.as_ref().filter(|agent| record.agent.as_ref() != Some(&agent.name)) {
            return Err(advise(
                format!("the sandbox {name} was made without {}", agent.title),
                "use another name for a new sandbox",
            ));
        }
        let moves_branch = self.branch.as_ref().is_some_and(|branch| *branch != record.branch);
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
        self.branch.iter().try_for_each(|branch| workspace.check_new_branch(branch))?;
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
        let (workspace, snapshot, secrets) = self.workspace(project, settings)?;
        let base = images.base()?;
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
        record.branch = self.branch.clone().unwrap_or(record.branch);
        let briefing = self.agent.iter().map(|agent| {
            File::new(&agent.briefing, guest_files::briefing(record.workspace.shared, &secrets), User::Root)
        });
        let files = briefing.collect();
        Ok((record, seed, files))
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

    fn command(&self, folder: &Path, environment: BTreeMap<String, String>) -> Command {
        let arguments = match (self.task, &self.agent) {
            (Task::Agent { prompt, arguments, .. }, Some(agent)) => agent.command_line(prompt.as_ref(), arguments),
            (Task::Run(arguments), _) => arguments.clone(),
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
            streams: Streams::default(),
        }
    }
}
