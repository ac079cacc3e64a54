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
use vmrun_workspace::{Project, Seed, Workspace};

use crate::agent::Agent;
use crate::image::{Images, copy_sparse};
use crate::settings::Settings;
use crate::state::{Name, Record, Sandbox};
use crate::supervisor::Launch;
use crate::{Engine, Folders, advise, guest_files};

/// They describe the user's terminal, and hold nothing private.
const TERMINAL_VARIABLES: [&str; 5] = ["TERM", "COLORTERM", "TERM_PROGRAM", "NO_COLOR", "TZ"];
const MAX_NAMED_PATHS: usize = 8;

pub enum Task {
    Agent { name: &'static str, prompt: Option<OsString>, arguments: Vec<OsString> },
    Shell,
    Run(Vec<OsString>),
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
pub fn prepare(task: &Task, name: Option<Name>, flags: Settings, progress: &dyn Progress) -> Result<Prepared> {
    let folders = Folders::of_user()?;
    let (agent, kind) = match task {
        Task::Agent { name, .. } => (Some(Agent::named(name)?), *name),
        Task::Shell => (None, "shell"),
        Task::Run(_) => (None, "run"),
    };
    Sandbox::sweep(&folders);
    let keep = name.is_some() || agent.is_some();
    let sandbox = name.map_or_else(|| Sandbox::claim_new(&folders, kind), |name| Sandbox::claim(&folders, name))?;
    let existing = sandbox.record()?;
    let is_new = existing.is_none();
    let start = Start { folders, sandbox: &sandbox, task, agent, progress };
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
    progress: &'a dyn Progress,
}

impl Start<'_> {
    fn launch(&self, existing: Option<Record>, flags: Settings, keep: bool) -> Result<Launch> {
        // All that can be wrong with the request is found before any download.
        let lent = self.agent.as_ref().map(Agent::credential).transpose()?;
        let flags = match &existing {
            Some(record) => self.resumed_flags(record, flags)?,
            None => flags,
        };
        let settings = flags.clone().over(Settings::of_user(&self.folders)?);
        settings.check()?;
        let here = std::env::current_dir().context("cannot tell which folder this is")?;
        let project =
            existing.as_ref().map_or_else(|| Project::find(&here), |record| Ok(record.workspace.project.clone()))?;
        let engine = Engine::choose(settings.engine)?;
        if engine == Engine::Emulated && settings.engine.is_none() {
            self.progress.note("this CPU has no hardware virtualisation, so the sandbox is emulated, which is slower");
        }

        let images = Images::open(&self.folders, &settings, engine, self.progress)?;
        let resumed = existing.is_some();
        let (record, seed, mut files) = match existing {
            Some(mut record) => {
                record.flags = flags;
                (record, None, Vec::new())
            }
            None => {
                self.create(&images, project.clone(), flags).map(|(record, seed, files)| (record, Some(seed), files))?
            }
        };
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
        // Last, so that `-e` cannot carry the real key in by mistake.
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
            command: self.command(folder, environment, resumed),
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
        if flags.disk.is_some() && flags.disk != record.flags.disk {
            return Err(advise(
                format!("the disk of {name} cannot change its size"),
                "leave out --disk, or use another name",
            ));
        }
        Ok(flags.over(record.flags.clone()))
    }

    /// Fills the sandbox's folder. The record is written later, once the project is inside.
    fn create(&self, images: &Images<'_>, project: Project, flags: Settings) -> Result<(Record, Seed, Vec<File>)> {
        let sandbox = self.sandbox;
        sandbox.clear()?;
        let base = images.base()?;
        let agent_layer = self.agent.as_ref().map(|agent| images.agent(&base, agent)).transpose()?;
        let (workspace, snapshot) = Workspace::create(project, &sandbox.path("repository"))?;
        let secrets = self.tell_left_out(&snapshot.secrets, "their names suggest secrets");
        self.tell_left_out(&snapshot.nested, "they are repositories of their own");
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
        let briefing =
            self.agent.iter().map(|agent| File::new(&agent.briefing, guest_files::briefing(&secrets), User::Root));
        Ok((record, seed, briefing.collect()))
    }

    /// Gives the paths that it named.
    fn tell_left_out(&self, paths: &[OsString], reason: &str) -> Vec<String> {
        let mut named: Vec<String> =
            paths.iter().take(MAX_NAMED_PATHS).map(|path| path.to_string_lossy().into()).collect();
        if paths.len() > MAX_NAMED_PATHS {
            named.push(format!("and {} more", paths.len() - MAX_NAMED_PATHS));
        }
        if !named.is_empty() {
            self.progress.note(&format!("left out because {reason}: {}", named.join(", ")));
        }
        named
    }

    fn command(&self, folder: &Path, environment: BTreeMap<String, String>, resumed: bool) -> Command {
        let arguments = match (self.task, &self.agent) {
            (Task::Agent { prompt, arguments, .. }, Some(agent)) => {
                agent.command_line(prompt.as_ref(), arguments, resumed)
            }
            (Task::Run(arguments), _) => arguments.clone(),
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
