//! The first start of an agent that has no credential.

use anyhow::Result;
use vmrun_sandbox::agent::Agent;
use vmrun_sandbox::secrets::Secrets;
use vmrun_sandbox::{Advice, Folders};

use crate::{advise, say, terminal};

/// Explains the choices, and keeps the token that the user pastes.
pub fn take_token(agent: &str, choices: &Advice) -> Result<()> {
    let folders = Folders::of_user()?;
    let agent = Agent::named(agent, &folders)?;
    say::note(&choices.message);
    say::hint(&choices.hint);
    let token = terminal::ask_hidden("Paste a key or a token to keep it, or press Enter to stop:")?;
    anyhow::ensure!(!token.trim().is_empty(), "no credential was given");
    let unknown = || {
        advise(
            "that does not begin as any of those does",
            "`vmrun secret set VARIABLE` stores it under the name that you choose",
        )
    };
    let variable = agent.variable_for(&token).ok_or_else(unknown)?;
    let place = Secrets::of(&folders).set(variable, &token)?;
    say::note(&format!("{variable} is kept in {place}; `vmrun secret rm {variable}` forgets it"));
    Ok(())
}
