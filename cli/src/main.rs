//! The `vmrun` command: arguments, messages and the terminal.

mod arguments;
mod attach;
mod exchange;
mod filter;
mod manage;
mod progress;
mod say;
mod summary;
mod terminal;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use vmrun_sandbox::supervisor::Connection;
use vmrun_sandbox::{Advice, Exchange, Task};

use crate::arguments::{Arguments, Command, Options};

/// The exit code for a failure of vmrun itself, as `timeout` and `env` use it.
const OWN_FAILURE: u8 = 125;

fn main() -> ExitCode {
    if let Some(code) = vmrun_sandbox::role::play() {
        return code;
    }
    let status = match Arguments::try_parse() {
        Ok(arguments) => run(arguments.command).unwrap_or_else(|error| {
            say::error(&Advice::of(&error));
            OWN_FAILURE
        }),
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { OWN_FAILURE } else { 0 }
        }
    };
    status.into()
}

fn run(command: Command) -> Result<u8> {
    match command {
        Command::Claude { options, prompt, arguments } => {
            start(&Task::Agent { name: "claude", prompt, arguments }, options)
        }
        Command::Shell { options } => start(&Task::Shell, options),
        Command::Run { options, command } => start(&Task::Run(command), options),
        Command::Diff { name, stat, json } => exchange::diff(name, stat, json),
        Command::Apply { name, paths } => exchange::apply(name, &paths),
        Command::Sync { name } => {
            let sandbox = Exchange::with(name)?;
            sandbox.sync()?.map_or_else(
                || start(&Task::Sync, Options::named(sandbox.name)),
                |merged| Ok(exchange::show_sync(&merged)),
            )
        }
        Command::Ls { json } => manage::list(json),
        Command::Rm { names, force } => manage::remove(names, force),
        Command::Doctor { json } => manage::doctor(json),
    }
}

fn start(task: &Task, options: Options) -> Result<u8> {
    let progress = progress::Bars::new();
    let prepared =
        vmrun_sandbox::prepare(task, options.name.clone(), options.branch.clone(), options.settings(), &progress)?;
    let program = prepared.program();
    let streams = terminal::streams();
    let summary = attach::run(Connection::open(prepared, streams)?, streams, &progress)?;
    drop(progress);
    Ok(summary::show(&summary, task, &program))
}
