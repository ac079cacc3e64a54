//! A project's layer. A few are cached for each project, so that changing branches does not rebuild it each time.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vmrun_rootfs::{Digest, Size, recipe};
use vmrun_workspace::{LAYER_SCRIPT, Layer, Workspace};

use super::builder::Builder;
use super::{Base, Images, key};

const LAYERS_PER_PROJECT: usize = 3;

#[derive(Serialize, Deserialize)]
pub struct ProjectLayer {
    pub contents: Layer,
    pub digest: Digest,
    built_at: Duration,
}

impl Images<'_> {
    /// A cached layer that can stand in for `wanted`, or else a new one in place of the oldest.
    pub fn project(&self, base: &Base, workspace: &Workspace, wanted: &Layer) -> Result<ProjectLayer> {
        let root = workspace.state.project.root().as_os_str().as_bytes();
        let prefix = key("project", &[root, LAYER_SCRIPT.as_bytes(), recipe::version().as_str().as_bytes()]);
        let keys = (0..LAYERS_PER_PROJECT).map(|slot| format!("{prefix}-{slot}"));
        let mut slots: Vec<_> = keys.map(|key| (self.store.get::<ProjectLayer>(&key), key)).collect();
        slots.sort_by_key(|(layer, _)| layer.as_ref().map(|layer| (layer.contents == *wanted, layer.built_at)));
        let oldest = slots[0].1.clone();

        let usable = |layer: &ProjectLayer| workspace.can_reuse(&layer.contents, wanted);
        if let Some(layer) = slots.into_iter().rev().filter_map(|(layer, _)| layer).find(usable) {
            return Ok(layer);
        }
        let built = self.store.get_or_build(&oldest, self.progress, usable, |draft| -> Result<_> {
            self.blank_disk(base)?;
            self.progress.step("Copying the project in", Size::Unknown);
            let builder = Builder::for_layer(self, base, draft)?;
            let recipe = recipe::layer(LAYER_SCRIPT, wanted.script_arguments(workspace));
            let digest = workspace.with_layer_pack(wanted, |pack| {
                builder.make_layer(draft, recipe, pack, |_| ()).map_err(io::Error::other)
            })?;
            Ok(ProjectLayer { contents: wanted.clone(), digest, built_at: crate::since_epoch() })
        });
        built.context("cannot copy the project in")
    }
}
