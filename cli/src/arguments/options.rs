//! The command line. Its comments are the help text.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use vmrun_gateway::policy::Preset;
use vmrun_gateway::{ConnectTo, Rule};
use vmrun_sandbox::Engine;
use vmrun_sandbox::settings::{Bytes, Settings};
use vmrun_sandbox::shares::Mount;
use vmrun_sandbox::state::Name;

/// Give a coding agent a machine of its own.
///
/// The sandbox gets a private clone of the project and a filtered network. Its work comes back as a new branch.
#[derive(Parser)]
#[command(name = "vmrun", version, after_help = "Example:\n  vmrun claude")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run Claude Code in a sandbox, with no permission prompts
    #[command(after_help = "Example:\n  vmrun claude -p 'fix the failing test' -- --model opus")]
    Claude {
        /// Work on this without a screen, print the answer, and exit
        #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
        prompt: Option<OsString>,
        #[command(flatten)]
        options: Options,
        /// Arguments for the agent itself
        #[arg(last = true, value_name = "AGENT ARGUMENTS")]
        arguments: Vec<OsString>,
    },
    /// Open a shell in a sandbox
    #[command(after_help = "Example:\n  vmrun shell --name experiment")]
    Shell {
        #[command(flatten)]
        options: Options,
    },
    /// Run one command in a sandbox, which is then removed unless it is named
    #[command(after_help = "Example:\n  vmrun run --net locked -- npm test")]
    Run {
        #[command(flatten)]
        options: Options,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Show what a sandbox has changed
    #[command(after_help = "Example:\n  vmrun diff --stat")]
    Diff {
        /// The sandbox [default: this project's only one]
        name: Option<Name>,
        /// Show only how much each file changed
        #[arg(long)]
        stat: bool,
        /// List the files as JSON
        #[arg(long, conflicts_with = "stat")]
        json: bool,
    },
    /// Merge a sandbox's changes into your files; on a conflict, nothing changes
    #[command(after_help = "Example:\n  vmrun apply -- .vscode/settings.json")]
    Apply {
        /// The sandbox [default: this project's only one]
        name: Option<Name>,
        /// Protected, hidden or ignored files to take as well
        #[arg(last = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Merge your newer work into a sandbox; on a conflict, nothing changes
    #[command(after_help = "Example:\n  vmrun sync experiment")]
    Sync {
        /// The sandbox [default: this project's only one]
        name: Option<Name>,
    },
    /// List the sandboxes
    #[command(after_help = "Example:\n  vmrun ls --json")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove stopped sandboxes; their branches stay
    #[command(after_help = "Example:\n  vmrun rm experiment")]
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
        /// Remove it even if it holds work that has not come back
        #[arg(short, long)]
        force: bool,
    },
    /// Check that this machine can run sandboxes
    #[command(after_help = "Example:\n  vmrun doctor")]
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args, Default)]
pub struct Options {
    /// Keep the sandbox under this name, or resume the one that has it
    #[arg(long)]
    pub name: Option<Name>,

    /// How many CPUs [default: all]
    #[arg(long, value_name = "COUNT", help_heading = "Machine")]
    cpus: Option<u8>,
    /// How much memory [default: half the host's, 16G at most]
    #[arg(long, value_name = "SIZE", help_heading = "Machine")]
    memory: Option<Bytes>,
    /// The size of its disk, which takes only the space that is used [default: 100G]
    #[arg(long, value_name = "SIZE", help_heading = "Machine")]
    disk: Option<Bytes>,
    /// Set a variable inside; without a value, pass on your own
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable, help_heading = "Machine")]
    env: Vec<(String, String)>,
    /// What runs the machine [default: kvm, where the CPU can]
    #[arg(long, value_parser = engine(), help_heading = "Machine")]
    engine: Option<Engine>,

    /// The new branch that work returns to [default: vmrun/NAME]
    #[arg(long, value_name = "NAME", help_heading = "Files")]
    pub branch: Option<String>,
    /// Work in your own files, live, in place of a clone
    #[arg(long, help_heading = "Files")]
    share: bool,
    /// Show another folder inside, read-only unless it ends in `:rw`
    #[arg(long, value_name = "SRC[:DST][:rw]", value_parser = |text: &str| Mount::try_from(text.to_owned()), help_heading = "Files")]
    mount: Vec<Mount>,
    /// Keep out paths that were never committed
    #[arg(long, value_name = "GLOB", help_heading = "Files")]
    hide: Vec<String>,
    /// Add a path that is ignored, or has a secret name
    #[arg(long, value_name = "PATH", help_heading = "Files")]
    include: Vec<PathBuf>,

    /// What the sandbox may reach [default: balanced]
    #[arg(long, value_name = "PRESET", value_parser = preset(), help_heading = "Network")]
    net: Option<Preset>,
    /// Also allow [METHOD[,METHOD] ]HOST[:PORT][/PATH-GLOB]; `*.` before a host means its subdomains
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    allow: Vec<Rule>,
    /// Dial ADDRESS:PORT in place of HOST:PORT, as curl does; this allows nothing by itself
    #[arg(long, value_name = "HOST:PORT:ADDRESS:PORT", help_heading = "Network")]
    connect_to: Vec<ConnectTo>,
}

impl Options {
    pub fn named(name: Name) -> Self {
        Self { name: Some(name), ..Self::default() }
    }

    pub fn settings(self) -> Settings {
        let Self { cpus, memory, disk, env, engine, share, mount, hide, include, net, allow, connect_to, .. } = self;
        let (env, share) = (env.into_iter().collect(), share.then_some(true));
        Settings {
            cpus,
            memory,
            disk,
            env,
            engine,
            share,
            mount,
            hide,
            include,
            net,
            allow,
            connect_to,
            ..Settings::default()
        }
    }
}

fn variable(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some(("", _)) => Err("the variable has no name".into()),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => Ok((text.into(), std::env::var(text).map_err(|_| format!("{text} is not set; write {text}=VALUE"))?)),
    }
}

fn engine() -> impl TypedValueParser<Value = Engine> {
    PossibleValuesParser::new(["kvm", "emulated"]).try_map(|name| serde_json::from_value(name.into()))
}

fn preset() -> impl TypedValueParser<Value = Preset> {
    let presets = [
        PossibleValue::new("locked").alias("deny-all").help("only the agent's model"),
        PossibleValue::new("balanced").help("that, and downloads from package registries, forges and documentation"),
        PossibleValue::new("open").alias("allow-all").help("every public address"),
    ];
    PossibleValuesParser::new(presets).try_map(|name| serde_json::from_value(name.into()))
}
