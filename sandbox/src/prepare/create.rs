//! Fills a new sandbox's folder: its private repository, its layers and its disk.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use vmrun_protocol::{File, disk};
use vmrun_workspace::{Found, Project, Seed, Selection, Snapshot, Workspace};

use super::{Start, Which};
use crate::agent::Setting;
use crate::image::{Base, Images, Stack, Tree, archive_identity, copy_sparse};
use crate::settings::{ImageSource, Settings};
use crate::shares::Shared;
use crate::state::Record;
use crate::{advise, guest_files, timing};

const MAX_NAMED_PATHS: usize = 8;

/// A sandbox whose folder is ready.
pub(super) struct Filled {
    pub record: Record,
    pub workspace: Workspace,
    /// The project and the files that have yet to go in. A kept sandbox has them already.
    pub seed: Option<Seed>,
    pub files: Vec<File>,
}

impl Start<'_> {
    pub(super) fn shares(&self, settings: &Settings, project: &Project) -> Result<Vec<Shared>> {
        let (root, shadow) = (project.root(), |index: usize| self.sandbox.path(&format!("shadow-{index}")));
        let place = settings.workspace_folder.as_deref().unwrap_or(root);
        let own = (settings.share == Some(true)).then(|| Shared::project(root, place, &self.folders, shadow(0)));
        let in_full = |path: &PathBuf| {
            path.strip_prefix("~").map_or_else(|_| root.join(path), |rest| self.folders.home.join(rest))
        };
        let denied: Vec<_> = settings.never_mount.iter().map(in_full).collect();
        let mount = |(index, mount)| {
            let share = Shared::mount(mount, &self.folders, shadow(index))?;
            share.check_against(&denied).map(|()| share)
        };
        own.into_iter().chain((1..).zip(&settings.mount).map(mount)).collect()
    }

    /// The record is written later, once the project is inside.
    pub(super) fn create(
        &self,
        images: &Images<'_>,
        project: Project,
        settings: &Settings,
        flags: Settings,
    ) -> Result<Filled> {
        let sandbox = self.sandbox;
        // A missing archive must not be found only after the base has been built.
        if let Some(ImageSource::Archive(path)) = &settings.image {
            archive_identity(path).with_context(|| format!("cannot use the image {}", path.display()))?;
        }
        timing::mark("find the project and read the settings");
        let (mut workspace, snapshot) = match &self.wish.review {
            Some(review) => self.pull_request(project, review, settings)?,
            None => self.checkout(project, settings)?,
        };
        let secrets = self.tell(&snapshot.secrets, "left out because their names suggest secrets (--include adds one)");
        self.tell(&snapshot.empty_submodules, "these submodules are not checked out, and are empty inside too");
        self.tell(&snapshot.pointers, "Git LFS manages these, so inside they are only pointers");
        self.tell(
            &workspace.committed_anyway(&snapshot)?,
            "your settings deny reading these, but what is committed goes in",
        );
        timing::mark("record the project");

        let base = images.base()?;
        base.warning().iter().for_each(|line| self.progress.note(line));
        let project_layer = images.project(&base, &workspace, &snapshot)?;
        let tree = Tree { workspace: &workspace, snapshot: &snapshot, layer: project_layer.as_ref() };
        let mut stack = self.environment(images, &base, settings, &tree)?;
        let setup = if self.is_review { None } else { images.setup(&base, &stack, &tree)? };
        stack.put_on_top(disk::AGENT, self.agent.as_ref().map(|agent| images.agent(&base, agent)).transpose()?);
        stack.put_on_top(disk::PROJECT, project_layer.as_ref().map(|layer| layer.digest.clone()));
        stack.put_on_top(disk::SETUP, setup.as_ref().map(|layer| layer.digest.clone()));
        stack.kernel = settings.kernel.as_deref().map_or(Ok(stack.kernel), |path| images.own_kernel(path))?;
        workspace.state.outputs = setup.map(|layer| layer.outputs).unwrap_or_default();
        let seed = workspace.seed(&snapshot, project_layer.as_ref().map(|layer| &layer.contents))?;

        // A `.venv` that a pull request brings along would stand in for the user's own commands.
        let may_make_venv = self.is_review
            && self.agent.is_none()
            && settings.setup.iter().any(|setup| !setup.steps.is_empty())
            && workspace.find(&snapshot, &[".venv"])? == [Found::Nothing];

        let agent = self.agent.as_ref().map(|agent| agent.name.clone());
        let mut record = Record::new(&sandbox.name, agent, flags, workspace.state.clone());
        let kernel = [("kernel", stack.kernel.image.clone()), ("modules", stack.kernel.modules.clone())];
        stack.all().chain(&kernel).try_for_each(|(name, digest)| sandbox.pin(name, &images.store.blob(digest)))?;
        copy_sparse(&images.blank_disk(&base)?, &sandbox.path("disk"))?;
        let names = |layers: Vec<(&str, _)>| layers.into_iter().map(|(name, _)| name.into()).collect();
        (record.layers, record.tools, record.variables) = (names(stack.layers), names(stack.tools), stack.variables);
        // Claude Code asks root for permissions unless it is told where it is.
        record.variables.extend(stack.is_root.then(|| ("IS_SANDBOX".into(), "1".into())));
        if may_make_venv || record.workspace.outputs.iter().any(|output| output == ".venv/") {
            activate_python_environment(&mut record);
        }
        record.apt = base.apt;
        record.branch = self.wish.branch.clone().unwrap_or(record.branch);
        record.is_named = matches!(self.wish.which, Which::Named(_));
        let files = self.agents_home(&record, settings, &secrets)?;
        Ok(Filled { record, workspace, seed: Some(seed), files })
    }

    /// A pull request runs in what the user's own checkout calls for. A Dockerfile gets only what its base has.
    fn environment(&self, images: &Images<'_>, base: &Base, settings: &Settings, tree: &Tree<'_>) -> Result<Stack> {
        let root = tree.workspace.state.project.root();
        if !self.is_review || !matches!(settings.image, Some(ImageSource::Dockerfile(_))) {
            return images.environment(base, root, (!self.is_review).then_some(tree));
        }
        images.environment(
            base,
            root,
            Some(&Tree { snapshot: &tree.workspace.base_of(tree.snapshot)?, layer: None, ..*tree }),
        )
    }

    /// Records the user's checkout.
    fn checkout(&self, project: Project, settings: &Settings) -> Result<(Workspace, Snapshot)> {
        let include = settings.include.iter().map(|path| crate::exchange::from_root(path, project.root()));
        let include = include.collect::<Result<Vec<_>>>()?;
        if let Some(path) = include.iter().find(|path| project.root().join(path).symlink_metadata().is_err()) {
            return Err(advise(
                format!("cannot include {}, which does not exist", path.display()),
                "correct --include",
            ));
        }
        let (mut workspace, mut snapshot) = Workspace::create(
            project,
            Selection { include, hide: settings.hide.clone(), withhold: settings.withhold.clone() },
            &self.sandbox.path("repository"),
        )?;
        self.wish.branch.iter().try_for_each(|branch| workspace.check_new_branch(branch))?;
        settings.workspace_folder.iter().try_for_each(|place| workspace.state.move_to(place))?;
        if settings.share == Some(true) {
            workspace.share(&mut snapshot);
        }
        Ok((workspace, snapshot))
    }

    fn agents_home(&self, record: &Record, settings: &Settings, secrets: &[String]) -> Result<Vec<File>> {
        let (Some(agent), state) = (&self.agent, &record.workspace) else { return Ok(Vec::new()) };
        let setting = Setting {
            project: state.project.root(),
            place: state.place(),
            briefing: &guest_files::briefing(state, secrets),
            personal: !self.is_review,
            hides_files: !settings.hide.is_empty() || !settings.withhold.is_empty(),
        };
        let home = agent.home(&setting, &self.folders, &|name| std::env::var(name).ok())?;
        home.note.iter().for_each(|note| self.progress.note(note));
        Ok(home.files)
    }

    /// Gives the paths that it named.
    pub(super) fn tell(&self, paths: &[OsString], heading: &str) -> Vec<String> {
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
}

/// Nobody is there to activate a set-up's virtual environment before `vmrun run -- pytest`.
fn activate_python_environment(record: &mut Record) {
    if let Some(place) = record.workspace.place().to_str().filter(|place| !place.contains(':')) {
        let path = record.variables.get("PATH").map_or(vmrun_protocol::PATH, String::as_str);
        record.variables.insert("PATH".into(), format!("{place}/.venv/bin:{path}"));
    }
}
