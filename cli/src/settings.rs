//! `vmrun config`, `trust` and `secret`.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, Result};
use serde_json::json;
use vmrun_sandbox::choices::Choices;
use vmrun_sandbox::secrets::{self, Secrets};
use vmrun_sandbox::settings::{Layers, Settings, Shown};
use vmrun_sandbox::state::Name;
use vmrun_sandbox::{Folders, Handle, current_project};

use crate::arguments::Secret;
use crate::{advise, output, say, terminal};

const MAX_SECRET_BYTES: u64 = 64 << 10;

pub fn show(name: Option<Name>, as_json: bool) -> Result<u8> {
    let layers = match name {
        Some(name) => Handle::find(Some(name))?.layers()?,
        None => Layers::load(&Folders::of_user()?, current_project()?.root(), Settings::default())?,
    };
    layers.warning().iter().for_each(|line| say::note(line));
    if as_json {
        return output::json(&layers.explain());
    }
    let rows = layers.explain().into_iter().map(|Shown { key, value, source, .. }| [key, value.to_string(), source]);
    output::print(&output::table(["SETTING", "VALUE", "FROM"], rows))
}

pub fn trust(revoke: bool) -> Result<u8> {
    let (folders, project) = (Folders::of_user()?, current_project()?);
    if revoke {
        Choices::change(project.root(), &folders, |choices| choices.approved = None)?;
        say::note("this project's vmrun.toml can now only tighten");
        return Ok(0);
    }
    let layers = Layers::load(&folders, project.root(), Settings::default())?;
    let file = layers.project.as_ref().with_context(|| format!("{} has no vmrun.toml", project.root().display()))?;
    if layers.loosening.is_empty() {
        say::note("vmrun.toml only tightens, so it needs no approval");
        return Ok(0);
    }
    say::note(&format!("{} loosens the sandbox like this:", file.path.display()));
    let rows = layers.loosening.iter().map(|set| [set.key.clone(), set.value.to_string(), meaning(set).into()]);
    output::print(&output::table(["SETTING", "VALUE", "WHICH"], rows))?;
    if layers.is_approved {
        say::note("you have approved it; `vmrun trust --revoke` takes that back");
        return Ok(0);
    }
    let unasked = || advise("an approval is given only on a terminal", "in a script, give these settings as flags");
    if !terminal::confirm("Approve this file, exactly as it is now?").ok_or_else(unasked)? {
        return Ok(1);
    }
    Choices::change(project.root(), &folders, |choices| choices.approved = Some(file.digest.clone()))?;
    say::note("approved, until the file changes");
    Ok(0)
}

fn meaning(setting: &Shown) -> &'static str {
    match setting.key.split('.').next().unwrap_or_default() {
        "allow" | "net" | "provider-tools" => "lets data leave that way",
        "tunnel" => "lets data leave that way, uninspected",
        "connect-to" => "sends that traffic elsewhere, your own network included",
        "secret" => "sends that secret of yours to that host",
        "host-port" => "opens that service on your machine to the sandbox",
        "publish" => "listens on your loopback",
        "mount" | "include" => "shows those files of yours to the sandbox",
        "share" => "lets the sandbox change your files as it works",
        "allow-push" => "lets the sandbox push its branch with your login",
        "guest-login" | "host-login" => "changes how the agent signs in to your account",
        "sign" => "signs the sandbox's commits with your key",
        "env" => "sets that variable for the agent",
        _ => "goes beyond your own setting",
    }
}

pub fn secret(command: Secret) -> Result<u8> {
    let store = Secrets::of(&Folders::of_user()?);
    match command {
        Secret::Set { variable } => {
            secrets::check_name(&variable)?;
            let value = match io::stdin().is_terminal() {
                true => terminal::ask_hidden(&format!("{variable}:"))?,
                false => io::read_to_string(io::stdin().take(MAX_SECRET_BYTES + 1)).context("cannot read the value")?,
            };
            anyhow::ensure!(
                value.len() as u64 <= MAX_SECRET_BYTES,
                "a secret is at most {} KiB",
                MAX_SECRET_BYTES >> 10
            );
            say::note(&format!("{variable} is kept in {}", store.set(&variable, &value)?));
            Ok(0)
        }
        Secret::Ls(json) if json.json => output::json(
            &store.list()?.into_iter().map(|(name, place)| json!({"name": name, "place": place})).collect::<Vec<_>>(),
        ),
        Secret::Ls(_) => output::print(&output::table(["NAME", "KEPT IN"], store.list()?.into_iter().map(Into::into))),
        Secret::Rm { variable } => store.remove(&variable).map(|()| 0),
    }
}
