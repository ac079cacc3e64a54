//! The layer that a project's `[setup]` makes. It is for that project alone.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use vmrun_protocol::User;
use vmrun_protocol::process::{Command, View};
use vmrun_rootfs::{Digest, Draft, Size, recipe};
use vmrun_workspace::Found;

use super::{Base, Images, Stack, Tree, key, script_identity};
use crate::detect::MANIFESTS;
use crate::settings::Setup;

const MAX_OUTPUTS: usize = 2000;

#[derive(Serialize, Deserialize)]
pub struct SetupLayer {
    pub digest: Digest,
    /// What it has in the project.
    pub outputs: Vec<String>,
    from: Digest,
}

impl Images<'_> {
    /// `below` is what it is built on, and only ever used on.
    pub fn setup(&self, base: &Base, below: &Stack, tree: &Tree<'_>) -> Result<Option<SetupLayer>> {
        let has_work = |setup: &&Setup| !setup.packages.is_empty() || !setup.steps.is_empty();
        let Some(setup) = self.settings.setup.as_ref().filter(has_work) else { return Ok(None) };
        let (state, from) = (&tree.workspace.state, identity(setup, below, tree)?);
        let usable = |built: &SetupLayer| {
            !self.rebuild
                && built.from == from
                && tree.workspace.is_covered_by(tree.snapshot, &built.outputs).is_ok_and(|is| !is)
        };
        let prefix = key("setup", &[state.project.root().as_os_str().as_bytes()]);
        let build = |draft: &mut Draft<'_>| {
            draft.about = state.project.root().display().to_string();
            let (digest, outputs) = self.run_setup(base, below, setup, tree, draft)?;
            Ok(SetupLayer { digest, outputs, from: from.clone() })
        };
        self.store.get_or_build_among(&prefix, self.progress, usable, build).map(Some)
    }

    fn run_setup(
        &self,
        base: &Base,
        below: &Stack,
        setup: &Setup,
        tree: &Tree<'_>,
        draft: &mut Draft<'_>,
    ) -> Result<(Digest, Vec<String>)> {
        let (state, workshop) = (&tree.workspace.state, self.workshop(base, below.without_docker(), tree, draft, [])?);
        let mark = Command::script(": >/mnt/run/vmrun/began", [], User::Root, View::Tools);
        workshop.run("the set-up", mark, &mut io::empty(), |_| ())?;
        if !setup.packages.is_empty() {
            self.progress.step(&format!("Set-up: installing {:.200}", setup.packages.join(", ")), Size::Unknown);
            workshop.run(
                "installing the set-up's packages",
                recipe::packages(&setup.packages),
                &mut io::empty(),
                |_| (),
            )?;
        }
        for step in &setup.steps {
            let title = format!("{:.200}", step.trim().lines().next().unwrap_or_default());
            self.progress.step(&format!("Set-up: {title}"), Size::Unknown);
            let script = format!("set -eo pipefail; exec >&2\n{}", step.replace("\r\n", "\n"));
            let command =
                Command { folder: state.place().into(), ..Command::script(&script, [], User::Agent, View::Sandbox) };
            workshop.run(&format!("the set-up step `{title}`"), command, &mut io::empty(), |_| ())?;
        }

        self.progress.step("Making a layer of the set-up", Size::Unknown);
        let (mut outputs, mut dropped) = (Vec::new(), Vec::new());
        let included = state.selection.include.iter().map(|path| state.place().join(path).into());
        let digest =
            workshop.builder.capture(draft, Some(state.place()), included, |line| match line.split_once(' ') {
                Some(("output", path)) if outputs.len() <= MAX_OUTPUTS => outputs.push(path.to_owned()),
                Some(("dropped", path)) if dropped.len() < 8 => dropped.push(path.to_owned()),
                _ => {}
            })?;
        let is_inside = |path: &String| {
            !path.is_empty() && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
        };
        ensure!(outputs.len() <= MAX_OUTPUTS, "the set-up left more than {MAX_OUTPUTS} separate things in the project");
        ensure!(outputs.iter().all(is_inside), "the set-up's account of its work makes no sense");
        if !dropped.is_empty() {
            self.progress.note(&format!(
                "the set-up's changes to files that git does not ignore are not kept: {}",
                dropped.join(", ")
            ));
        }
        Ok((digest, outputs))
    }
}

/// All that the result depends on, as far as that can be known: the steps, the files that they name, and lockfiles.
fn identity(setup: &Setup, below: &Stack, tree: &Tree<'_>) -> Result<Digest> {
    let words = setup
        .steps
        .iter()
        .flat_map(|step| step.split(|next: char| next.is_whitespace() || "'\";&|<>()=".contains(next)));
    let tidy = |path: &str| path.trim_start_matches("./").trim_end_matches('/').to_owned();
    let words: Vec<_> = words.filter(|word| !word.is_empty()).map(tidy).collect();
    let manifests = words.iter().flat_map(|folder| MANIFESTS.map(|name| format!("{folder}/{name}")));
    let named = setup.files.iter().map(|path| tidy(path)).chain(MANIFESTS.map(Into::into)).chain(manifests);
    let paths: Vec<_> = named.chain(words.iter().cloned()).collect();
    let found = tree.workspace.find(tree.snapshot, &paths.iter().map(String::as_str).collect::<Vec<_>>())?;
    if let Some((path, _)) = setup.files.iter().zip(&found).find(|(_, found)| **found == Found::Nothing) {
        let message = format!("the set-up's `files` has {path}, which is no file or folder that goes into the sandbox");
        return Err(crate::advise(message, "correct it; for a wildcard, name the folder"));
    }
    // A step that names a folder rarely depends on more of it than its manifests.
    let counts = |(index, found): &(usize, Found)| *index < setup.files.len() || matches!(found, Found::File(_));
    let found: Vec<_> = found.into_iter().enumerate().filter(counts).collect();
    let state = &tree.workspace.state;
    let inputs = format!("{:?}", (setup, found, &below.layers, state.place(), &state.selection));
    Ok(Digest::of_parts(&[inputs.as_bytes(), &script_identity([&recipe::capture(None, [])])]))
}
