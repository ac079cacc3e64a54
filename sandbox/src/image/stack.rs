//! The layers that a project's sandbox is made of, from the bottom up.

use std::collections::BTreeMap;

use anyhow::Result;
use vmrun_kernels::Kernel;
use vmrun_protocol::disk;
use vmrun_rootfs::Digest;
use vmrun_workspace::{Snapshot, Workspace};

use super::project::ProjectLayer;
use super::{Base, Images};
use crate::detect;

/// The project, for builds that run its code.
pub struct Tree<'a> {
    pub workspace: &'a Workspace,
    pub snapshot: &'a Snapshot,
    pub layer: Option<&'a ProjectLayer>,
}

#[derive(Clone)]
pub struct Stack {
    pub kernel: Kernel,
    /// The root's layers by their serial numbers, topmost first.
    pub layers: Vec<(&'static str, Digest)>,
    /// Those that are not part of the root.
    pub tools: Vec<(&'static str, Digest)>,
    /// Those that its image sets.
    pub variables: BTreeMap<String, String>,
    /// Its image runs commands as root.
    pub is_root: bool,
}

impl Stack {
    pub fn bare(kernel: Kernel) -> Self {
        Self { kernel, layers: Vec::new(), tools: Vec::new(), variables: BTreeMap::new(), is_root: false }
    }

    pub fn of(base: &Base) -> Self {
        Self { layers: vec![(disk::BASE, base.layer.clone())], ..Self::bare(base.kernel.clone()) }
    }

    pub fn put_on_top(&mut self, serial: &'static str, layer: Option<Digest>) {
        self.layers.splice(..0, layer.map(|digest| (serial, digest)));
    }

    /// What Docker stores is in no layer, so a set-up has no use for it.
    pub fn without_docker(&self) -> Self {
        Self {
            tools: self.tools.iter().filter(|(serial, _)| *serial != disk::DOCKER).cloned().collect(),
            ..self.clone()
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &(&'static str, Digest)> {
        self.layers.iter().chain(&self.tools)
    }
}

impl Images<'_> {
    /// All that lies below the agent and the project. `tree` is needed only to build a Dockerfile.
    pub fn environment(&self, base: &Base, root: &std::path::Path, tree: Option<&Tree<'_>>) -> Result<Stack> {
        let (settings, mut stack) = (self.settings, Stack::of(base));
        // What nobody asked for must not stand in the way of a start.
        let if_possible = |what: &str, layer: Result<Digest>| {
            let note = |error: &anyhow::Error| {
                self.progress.note(&format!("going on without {what}: {:.300}", format!("{error:#}")))
            };
            layer.inspect_err(note).ok()
        };
        if let Some(source) = &settings.image {
            let image = self.oci(base, source, tree)?;
            stack.tools = std::mem::replace(&mut stack.layers, vec![(disk::IMAGE, image.layer)]);
            (stack.variables, stack.is_root) = (image.variables, image.is_root);
        }
        let toolchains = match &settings.setup {
            Some(setup) if settings.image.is_some() && !setup.toolchains.is_empty() => {
                self.progress.note("toolchains are for vmrun's own base, so the image must bring its own");
                None
            }
            Some(setup) => {
                (!setup.toolchains.is_empty()).then(|| self.toolchains(base, &setup.toolchains)).transpose()?
            }
            None => Some(detect::toolchains(root))
                .filter(|found| settings.image.is_none() && !found.is_empty())
                .and_then(|found| if_possible("the project's toolchain", self.toolchains(base, &found))),
        };
        stack.put_on_top(disk::TOOLCHAIN, toolchains);
        let docker = match settings.docker {
            Some(wanted) => wanted.then(|| self.docker(base)).transpose()?,
            None if settings.kernel.is_none() && detect::uses_docker(root) => if_possible("Docker", self.docker(base)),
            None => None,
        };
        stack.tools.extend(docker.map(|digest| (disk::DOCKER, digest)));
        Ok(stack)
    }
}
