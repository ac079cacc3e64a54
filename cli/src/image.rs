//! `vmrun image update`.

use anyhow::Result;
use vmrun_sandbox::settings::Settings;
use vmrun_sandbox::{Advice, AgentUpdate, Folders, update_agents, update_base};

use crate::progress::Bars;
use crate::{OWN_FAILURE, say};

pub fn update(only_agents: bool) -> Result<u8> {
    let (folders, progress) = (Folders::of_user()?, Bars::new());
    let settings = Settings::of_user(&folders)?;
    if !only_agents {
        update_base(&folders, &settings, &progress)?;
        progress.clear();
        say::note("the base image and the kernel have Debian's latest packages");
    }
    let updates = update_agents(&folders, &settings, &progress)?;
    drop(progress);
    for AgentUpdate { title, version, outcome } in &updates {
        match outcome {
            Ok(Some(newer)) => say::note(&format!("{title} went from {version} to {newer}")),
            Ok(None) => say::note(&format!("{title} {version} is the latest")),
            Err(error) => say::error(&Advice::of(error)),
        }
    }
    say::note("new sandboxes get these, and those that exist keep what they have");
    Ok(if updates.iter().all(|update| update.outcome.is_ok()) { 0 } else { OWN_FAILURE })
}
