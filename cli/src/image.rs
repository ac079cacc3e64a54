//! `vmrun image`.

use anyhow::Result;
use vmrun_sandbox::cache::{self, Cached};
use vmrun_sandbox::settings::{ImageSource, Settings};
use vmrun_sandbox::{Advice, AgentUpdate, Folders, Task, Which, Wish, prepare, update_agents, update_base};

use crate::arguments::Image;
use crate::progress::Bars;
use crate::{OWN_FAILURE, advise, output, say};

const PRUNE_AGE_SECONDS: u64 = 7 * 86_400;

pub fn run(command: Image) -> Result<u8> {
    let all = || cache::list(&Folders::of_user()?);
    match command {
        Image::Ls(json) if json.json => output::json(&all()?),
        Image::Ls(_) => {
            let row = |Cached { name, about, bytes, last_used, used_by }| {
                let users: Vec<_> = used_by.iter().map(ToString::to_string).collect();
                [name, output::bytes(bytes), output::age(last_used), users.join(","), about]
            };
            output::print(&output::table(
                ["NAME", "SIZE", "LAST USED", "SANDBOXES", "FOR"],
                all()?.into_iter().map(row),
            ))
        }
        Image::Build { force, options } => {
            let wish = Wish { rebuild: force, which: Which::New, ..options.wish(Task::Shell) };
            prepare(&wish, &Bars::new())?.discard()?;
            say::note("this project's layers are built");
            Ok(0)
        }
        Image::Rm { names } => {
            let all = all()?;
            if let Some(name) = names.iter().find(|name| !all.iter().any(|cached| is_named(cached, name))) {
                return Err(advise(format!("nothing in the cache is called {name}"), "`vmrun image ls` lists it all"));
            }
            remove(
                &all.iter().filter(|cached| names.iter().any(|name| is_named(cached, name))).collect::<Vec<_>>(),
                false,
            )
        }
        Image::Prune { all: any_age, dry_run } => {
            let now = vmrun_sandbox::since_epoch().as_secs();
            let is_spare =
                |cached: &&Cached| cached.used_by.is_empty() && (any_age || cached.last_used + PRUNE_AGE_SECONDS < now);
            remove(&all()?.iter().filter(is_spare).collect::<Vec<_>>(), dry_run)
        }
        Image::Update { agents } => update(agents),
    }
}

fn is_named(cached: &Cached, name: &str) -> bool {
    let whole = name.parse::<ImageSource>().map(|source| source.to_string());
    !name.is_empty() && (cached.name.starts_with(name) || cached.about == name || whole.as_ref() == Ok(&cached.about))
}

fn remove(chosen: &[&Cached], dry_run: bool) -> Result<u8> {
    if !dry_run {
        cache::remove(&Folders::of_user()?, chosen, &Bars::new())?;
    }
    let (held, freed): (Vec<&Cached>, Vec<_>) = chosen.iter().partition(|cached| !cached.used_by.is_empty());
    held.iter().for_each(|cached| say::note(&format!("{} keeps its own link to {}", cached.used_by[0], cached.name)));
    let (verb, bytes) = (if dry_run { "would free" } else { "freed" }, freed.iter().map(|cached| cached.bytes).sum());
    say::note(&format!("{verb} {}", output::bytes(bytes)));
    output::print(&chosen.iter().map(|cached| format!("{}\n", cached.name)).collect::<String>())
}

fn update(only_agents: bool) -> Result<u8> {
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
