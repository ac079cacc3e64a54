//! A project's layer. A few are cached for each project, so that changing branches does not rebuild it each time.

use std::io;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vmrun_rootfs::{Digest, Size, recipe};
use vmrun_workspace::{LAYER_SCRIPT, Layer, Snapshot, Workspace};

use super::builder::Builder;
use super::{Base, Images, key};

#[derive(Serialize, Deserialize)]
pub struct ProjectLayer {
    pub contents: Layer,
    pub digest: Digest,
}

impl Images<'_> {
    /// A cached layer that can stand in for the snapshot's, or else a new one. None is made of a pull request.
    pub fn project(&self, base: &Base, workspace: &Workspace, snapshot: &Snapshot) -> Result<Option<ProjectLayer>> {
        let (state, Some(wanted)) = (&workspace.state, workspace.layer(snapshot)?) else { return Ok(None) };
        let [root, place] = [state.project.root(), state.place()].map(|path| path.as_os_str().as_bytes());
        let prefix = key("project", &[root, place, LAYER_SCRIPT.as_bytes(), recipe::version().as_str().as_bytes()]);
        let usable = |layer: &ProjectLayer| workspace.can_reuse(&layer.contents, &wanted);
        let cached = || self.store.versions(&prefix).into_iter().filter_map(|key| self.store.get::<ProjectLayer>(&key));
        if state.review.is_some() {
            return Ok(cached().find(usable));
        }
        // An exact match spares the guest from running git.
        let has_exact = cached().any(|layer| layer.contents == wanted);
        let best = |layer: &ProjectLayer| if has_exact { layer.contents == wanted } else { usable(layer) };
        let built = self.store.get_or_build_among(&prefix, self.progress, best, |draft| -> Result<_> {
            draft.about = state.project.root().display().to_string();
            self.blank_disk(base)?;
            self.progress.step("Copying the project in", Size::Unknown);
            let builder = Builder::for_layer(self, base, draft)?;
            let recipe = recipe::layer(LAYER_SCRIPT, wanted.script_arguments(workspace));
            let digest = workspace.with_layer_pack(&wanted, |pack| {
                builder.make_layer(draft, recipe, pack, |_| ()).map_err(io::Error::other)
            })?;
            Ok(ProjectLayer { contents: wanted.clone(), digest })
        });
        built.map(Some).context("cannot copy the project in")
    }
}
