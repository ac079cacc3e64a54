//! `vmrun config`, `trust` and `secret`.

use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;
use vmrun_sandbox::choices::Choices;
use vmrun_sandbox::secrets::{self, Secrets};
use vmrun_sandbox::settings::{Layers, ProjectFile, Settings, Shown};
use vmrun_sandbox::state::Name;
use vmrun_sandbox::{Advice, Folders, Handle, current_project};

use crate::arguments::Secret;
use crate::{OWN_FAILURE, advise, output, say, terminal};

const MAX_SECRET_BYTES: u64 = 64 << 10;

pub fn show(name: Option<Name>, as_json: bool) -> Result<u8> {
    let layers = match name {
        Some(name) => Handle::find(Some(name))?.layers()?,
        None => Layers::load(&Folders::of_user()?, current_project()?.root(), Settings::default())?,
    };
    layers.warnings().iter().for_each(|line| say::note(line));
    if as_json {
        return output::json(&layers.explain());
    }
    let rows = layers.explain().into_iter().map(|Shown { key, value, source, .. }| [key, value.to_string(), source]);
    output::print(&output::table(["SETTING", "VALUE", "FROM"], rows))
}

pub fn trust(revoke: bool) -> Result<u8> {
    let (folders, project) = (Folders::of_user()?, current_project()?);
    if revoke {
        Choices::change(project.root(), &folders, Choices::revoke)?;
        say::note("this project's files can now only tighten");
        return Ok(0);
    }
    let layers = Layers::load(&folders, project.root(), Settings::default())?;
    if layers.project.is_empty() {
        return Err(advise(format!("{} has no vmrun.toml", project.root().display()), "`vmrun init` writes one"));
    }
    let statuses = layers.project.iter().map(|file| trust_file(file, project.root(), &folders));
    Ok(statuses.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0))
}

fn trust_file(file: &ProjectFile, root: &Path, folders: &Folders) -> Result<u8> {
    if let Some(mistake) = &file.mistake {
        say::error(&Advice {
            message: mistake.clone(),
            hint: "correct that; the file counts for nothing until then".into(),
        });
        return Ok(OWN_FAILURE);
    }
    file.remark().iter().for_each(|line| say::note(line));
    if file.loosening.is_empty() {
        say::note(&format!("{} only tightens, so it needs no approval", file.name));
        return Ok(0);
    }
    say::note(&format!("{} loosens the sandbox like this:", root.join(file.name).display()));
    let rows = file.loosening.iter().map(|set| [set.key.clone(), set.value.to_string(), meaning(set).into()]);
    output::print(&output::table(["SETTING", "VALUE", "WHICH"], rows))?;
    if file.is_approved {
        say::note("you have approved it; `vmrun trust --revoke` takes that back");
        return Ok(0);
    }
    let unasked = || advise("an approval is given only on a terminal", "in a script, give these settings as flags");
    if !terminal::confirm("Approve this file, exactly as it is now?").ok_or_else(unasked)? {
        return Ok(1);
    }
    Choices::change(root, folders, |choices| choices.approve(file))?;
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
        "image" | "build" | "kernel" => "chooses what the sandbox boots; an image is pulled with your Docker logins",
        "on-create" | "on-start" | "background" => "runs that inside",
        "user" | "workspace-folder" | "docker" => "changes how it is laid out inside",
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
