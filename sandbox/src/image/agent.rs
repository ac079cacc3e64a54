//! An agent's layer, and newer versions of it.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use vmrun_rootfs::npm::Install;
use vmrun_rootfs::{Digest, Progress, Size};

use super::builder::Builder;
use super::{Base, Images};
use crate::agent::Agent;
use crate::settings::Settings;
use crate::{Engine, Folders};

/// One for each agent, so that a new version takes the old one's room in the cache.
#[derive(Serialize, Deserialize)]
struct Built {
    from: Digest,
    layer: Digest,
}

#[derive(Debug)]
pub struct AgentUpdate {
    pub title: String,
    /// The version before.
    pub version: String,
    /// The version now, if there was a newer one.
    pub outcome: Result<Option<String>>,
}

/// Brings each built-in agent that is in the cache up to its registry's latest version. One that fails stays as it
/// was, and does not stop the others.
pub fn update_agents(folders: &Folders, settings: &Settings, progress: &dyn Progress) -> Result<Vec<AgentUpdate>> {
    let images = Images::open(folders, settings, Engine::choose(settings.engine)?, progress)?;
    let mut updates = Vec::new();
    for agent in Agent::all(folders)? {
        let is_in_use = agent.built_in && images.store.get::<Built>(&key(&agent)).is_some();
        let Some(package) = agent.install.npm.as_ref().filter(|_| is_in_use) else { continue };
        let update = || {
            progress.step(&format!("Looking for a newer {}", agent.title), Size::Unknown);
            let Some(newer) = package.newer(&images.npm_registries()?)? else { return Ok(None) };
            images.install(&images.base()?, &agent, &Install { npm: Some(newer.clone()), ..agent.install.clone() })?;
            agent.record_update(&newer, folders)?;
            Ok(Some(newer.version))
        };
        updates.push(AgentUpdate { title: agent.title.clone(), version: package.version.clone(), outcome: update() });
    }
    Ok(updates)
}

impl Images<'_> {
    pub fn agent(&self, base: &Base, agent: &Agent) -> Result<Digest> {
        self.install(base, agent, &agent.install)
    }

    fn install(&self, base: &Base, agent: &Agent, install: &Install) -> Result<Digest> {
        let from = install.identity();
        let built = self.store.get_or_build(
            &key(agent),
            self.progress,
            |built: &Built| built.from == from,
            |draft| -> Result<_> {
                draft.about = install.npm.as_ref().map(|package| package.version.clone()).unwrap_or_default();
                let registries = if install.npm.is_some() { self.npm_registries()? } else { Vec::new() };
                let mut archive = install.fetch(&registries, &draft.downloads(), self.progress)?;
                self.progress.step(&format!("Installing {}", agent.title), Size::Unknown);
                let builder = Builder::for_layer(self, base, draft)?;
                let layer = builder.make_layer(draft, install.recipe(&agent.name), &mut archive, |_| ())?;
                Ok(Built { from: from.clone(), layer })
            },
        );
        Ok(built.with_context(|| format!("cannot install {}", agent.title))?.layer)
    }
}

fn key(agent: &Agent) -> String {
    format!("agent-{}", agent.name)
}
