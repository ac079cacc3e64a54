//! The `vmrun` command: arguments, messages and the terminal.

mod arguments;
mod attach;
mod checkpoints;
mod ci;
mod completions;
mod copy;
mod detach_keys;
mod doctor;
mod exchange;
mod image;
mod init;
mod manage;
mod net;
mod output;
mod progress;
mod report;
mod say;
mod settings;
mod sign_in;
mod ssh;
mod start;
mod summary;
mod terminal;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser};
use vmrun_sandbox::agent::Agent;
use vmrun_sandbox::{Advice, Folders, Handle, Review, Task, Wish};

use crate::arguments::{AgentStart, Arguments, Command, ReviewStart, Sandbox};

/// The exit code for a failure of vmrun itself, as `timeout` and `env` use it.
const OWN_FAILURE: u8 = 125;

fn main() -> ExitCode {
    // A process must not go on without one of its threads. The profile's own setting for this would have every
    // dependency built twice, since tests need unwinding.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));
    if let Some(code) = vmrun_sandbox::role::play() {
        return code;
    }
    completions::answer_shell();
    let status = match Arguments::try_parse() {
        Ok(arguments) => run(arguments.command).unwrap_or_else(|error| {
            say::error(&Advice::of(&error));
            OWN_FAILURE
        }),
        Err(usage) => show_usage(&usage),
    };
    status.into()
}

fn run(command: Command) -> Result<u8> {
    ci::turn_commands_off(&command)?;
    let find = |sandbox: Sandbox| Handle::find(sandbox.name);
    match command {
        Command::Claude(start) => agent("claude", start),
        Command::Codex(start) => agent("codex", start),
        Command::Copilot(start) => agent("copilot", start),
        Command::Droid(start) => agent("droid", start),
        Command::Gemini(start) => agent("gemini", start),
        Command::Kiro(start) => agent("kiro", start),
        Command::Opencode(start) => agent("opencode", start),
        Command::Own(words) => own_agent(&words),
        Command::Shell(options) => start::run(&options.wish(Task::Shell)),
        Command::Run { options, command } => start::run(&options.wish(Task::Run(command))),
        Command::Pr(start) => review(*start),
        Command::Ssh { stdio: Some(host), .. } => ssh::serve(&host),
        Command::Ssh { setup: true, .. } => ssh::set_up(),
        Command::Ssh { sandbox, command, .. } => ssh::connect(&find(sandbox)?, command),
        Command::Init => init::run(),
        Command::Completions { shell } => completions::print_script(&shell),
        Command::Man { folder } => completions::write_man_pages(&folder),
        Command::Ls(json) => manage::list(json.json),
        Command::Attach(sandbox) => start::attach(&find(sandbox)?),
        Command::Exec { sandbox, command } => start::exec(&find(sandbox)?, command),
        Command::Cp { from, to, force } => copy::run(&from, &to, force),
        Command::Logs { sandbox, follow } => manage::logs(&find(sandbox)?, follow),
        Command::Stop { names, force } => manage::stop(names, force),
        Command::Rm { names, force } => manage::remove(names, force),
        Command::Prune { dry_run } => manage::prune(dry_run),
        Command::Diff { sandbox, stat, json } => exchange::diff(&find(sandbox)?, stat, json.json),
        Command::Apply { sandbox, paths } => exchange::apply(&find(sandbox)?, &paths),
        Command::Sync(sandbox) => exchange::sync(&find(sandbox)?),
        Command::Push { sandbox, remote, with_untracked } => exchange::push(&find(sandbox)?, remote, with_untracked),
        Command::Report { sandbox, html, json } => report::show(&find(sandbox)?, html, json.json),
        Command::Checkpoint { sandbox, list, json, .. } if list || json.json => {
            checkpoints::list(&find(sandbox)?, json.json)
        }
        Command::Checkpoint { sandbox, label, .. } => checkpoints::take(&find(sandbox)?, label),
        Command::Rewind { sandbox, to, no_resume } => checkpoints::rewind(&find(sandbox)?, to.as_deref(), !no_resume),
        Command::Fork { sandbox, new, from } => checkpoints::fork(&find(sandbox)?, from.as_deref(), new),
        Command::Net(command) => net::run(command),
        Command::Port { words, json } => net::port(&words, json.json),
        Command::Secret(command) => settings::secret(command),
        Command::Trust { revoke } => settings::trust(revoke),
        Command::Config { name, json } => settings::show(name, json.json),
        Command::Image(command) => image::run(command),
        Command::Doctor { verify, json } => doctor::run(verify, json.json),
    }
}

fn show_usage(usage: &clap::Error) -> u8 {
    let _ = usage.print();
    let context = |kind| usage.get(kind).map(ToString::to_string).unwrap_or_default();
    if usage.kind() == ErrorKind::UnknownArgument && !context(ContextKind::InvalidArg).starts_with('-') {
        match context(ContextKind::Usage) {
            line if line.contains("[-- <AGENT") => {
                say::hint("a task goes in quotes after -p, and the agent's own arguments after `--`")
            }
            line if line.contains("[-- <") => say::hint("what follows the options goes after `--`"),
            _ => {}
        }
    }
    if usage.use_stderr() { OWN_FAILURE } else { 0 }
}

fn own_agent(words: &[OsString]) -> Result<u8> {
    let name = words[0].to_string_lossy();
    let parsed = match Agent::names(&Folders::of_user()?)?.iter().any(|known| *known == name) {
        true => AgentStart::try_parse_from(words),
        // It is a mistyped command, for which clap has suggestions.
        false => {
            let strict = Arguments::command().external_subcommand_value_parser(None).allow_external_subcommands(false);
            strict.try_get_matches().and_then(|matches| AgentStart::from_arg_matches(&matches))
        }
    };
    parsed.map_or_else(|usage| Ok(show_usage(&usage)), |start| agent(&name, start))
}

fn agent(name: &str, AgentStart { prompt, options, arguments }: AgentStart) -> Result<u8> {
    start::run(&options.wish(Task::Agent { name: name.into(), prompt, arguments }))
}

fn review(ReviewStart { source, base, agent, prompt, out, ssh, options, command }: ReviewStart) -> Result<u8> {
    let task = match agent {
        Some(name) => Task::Agent { name, prompt, arguments: command },
        None if command.is_empty() => Task::Shell,
        None => Task::Run(command),
    };
    start::run(&Wish { review: Some(Review { source, base, allows_ssh: ssh, results: out }), ..options.wish(task) })
}

/// An error with a next step.
fn advise(message: impl Into<String>, hint: impl Into<String>) -> anyhow::Error {
    Advice { message: message.into(), hint: hint.into() }.into()
}
