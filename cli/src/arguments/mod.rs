//! The command line. Its comments are the help text.

mod options;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use clap_complete::ArgValueCandidates;
use vmrun_gateway::Rule;
use vmrun_sandbox::Results;
use vmrun_sandbox::state::Name;
use vmrun_workspace::PullRequest;

pub use self::options::Options;

/// Give a coding agent a machine of its own.
///
/// The sandbox gets a private clone of the project and a filtered network. Its work comes back as a new branch.
#[derive(Parser)]
#[command(name = "vmrun", version, after_help = "Example:\n  vmrun claude")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

fn sandbox_names() -> ArgValueCandidates {
    ArgValueCandidates::new(crate::completions::sandbox_names)
}

#[derive(Args)]
pub struct Sandbox {
    /// The sandbox [default: this project's only one, or its only running one]
    #[arg(add = sandbox_names())]
    pub name: Option<Name>,
}

#[derive(Args)]
pub struct Json {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Parser)]
pub struct AgentStart {
    /// Work on this without a screen, print the answer, and exit
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<OsString>,
    #[command(flatten)]
    pub options: Options,
    /// Arguments for the agent itself
    #[arg(last = true, value_name = "AGENT ARGUMENTS")]
    pub arguments: Vec<OsString>,
}

#[derive(Args)]
pub struct ReviewStart {
    /// Its number on `upstream` or else `origin`, its URL, or a ref
    #[arg(value_name = "NUMBER|URL|REF", conflicts_with_all = ["latest", "branch"])]
    pub source: PullRequest,
    /// The branch that it is meant for [default: the remote's default]
    #[arg(long, value_name = "BRANCH")]
    pub base: Option<String>,
    /// Run this agent on it, with the base's instructions and settings
    #[arg(long, value_name = "AGENT")]
    pub agent: Option<String>,
    /// What the agent is to do, without a screen
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, requires = "agent")]
    pub prompt: Option<OsString>,
    /// Bring this file or folder back at the end, into the current folder unless a place is given
    #[arg(long, value_name = "PATH[:DESTINATION]")]
    pub out: Vec<Results>,
    /// Let `vmrun ssh` and editors connect, although an editor trusts the machine that it connects to
    #[arg(long)]
    pub ssh: bool,
    #[command(flatten)]
    pub options: Options,
    /// The program and its arguments, or the agent's arguments [default: a shell]
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
// Building every command's options would be most of the time that a short one takes.
#[command(defer = true)]
pub enum Command {
    /// Run Claude Code in a sandbox, with no permission prompts
    #[command(after_help = "Example:\n  vmrun claude -d -p 'fix the flaky tests' --timeout 8h --budget 20")]
    Claude(AgentStart),
    /// Run Codex
    #[command(after_help = "Example:\n  vmrun codex")]
    Codex(AgentStart),
    /// Run Copilot CLI
    #[command(after_help = "Example:\n  vmrun copilot")]
    Copilot(AgentStart),
    /// Run Droid
    #[command(after_help = "Example:\n  vmrun droid")]
    Droid(AgentStart),
    /// Run Gemini CLI
    #[command(after_help = "Example:\n  vmrun gemini")]
    Gemini(AgentStart),
    /// Run Kiro
    #[command(after_help = "Example:\n  vmrun kiro")]
    Kiro(AgentStart),
    /// Run OpenCode
    #[command(after_help = "Example:\n  vmrun opencode")]
    Opencode(AgentStart),
    /// An agent from the user's own profile.
    #[command(external_subcommand)]
    Own(Vec<OsString>),
    /// Open a shell in a sandbox
    #[command(after_help = "Example:\n  vmrun shell --name experiment")]
    Shell(Options),
    /// Run one command in a sandbox, which is then removed unless it is named
    #[command(after_help = "Example:\n  vmrun run --net locked -- npm test")]
    Run {
        #[command(flatten)]
        options: Options,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Run a stranger's pull request, with none of your files or credentials, for 30 minutes by default
    #[command(after_help = "Example:\n  vmrun pr 123 -- sh -c 'npm ci && npm test'")]
    Pr(Box<ReviewStart>),

    /// List the sandboxes
    #[command(after_help = "Example:\n  vmrun ls --json")]
    Ls(Json),
    /// Return to a running sandbox; Ctrl+] and then d leaves it again
    #[command(after_help = "Example:\n  vmrun attach experiment")]
    Attach(Sandbox),
    /// Run another command in a sandbox
    #[command(after_help = "Example:\n  vmrun exec experiment -- git log")]
    Exec {
        #[command(flatten)]
        sandbox: Sandbox,
        /// The program and its arguments [default: a shell]
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Connect with OpenSSH, or set that up for editors, scp and rsync
    #[command(after_help = "Example:\n  vmrun ssh --setup")]
    Ssh {
        #[command(flatten)]
        sandbox: Sandbox,
        /// Print the line for ~/.ssh/config, after which `ssh NAME.vmrun` works
        #[arg(long, conflicts_with_all = ["name", "command"])]
        setup: bool,
        /// Be the server for this host, as OpenSSH's ProxyCommand
        #[arg(long, value_name = "HOST", hide = true)]
        stdio: Option<String>,
        /// A command line [default: a shell]
        #[arg(last = true)]
        command: Vec<OsString>,
    },
    /// Copy a file or a folder into or out of a sandbox
    #[command(after_help = "Example:\n  vmrun cp experiment:dist/app.tar .")]
    Cp {
        /// A path of yours, or NAME:PATH, where PATH starts at the project's root
        from: OsString,
        /// The other of the two
        to: OsString,
        /// Replace a file that is there
        #[arg(short, long)]
        force: bool,
    },
    /// Show what a sandbox's command has written
    #[command(after_help = "Example:\n  vmrun logs -f")]
    Logs {
        #[command(flatten)]
        sandbox: Sandbox,
        /// Go on until the sandbox stops
        #[arg(short, long)]
        follow: bool,
    },
    /// End sandboxes and bring their work back
    #[command(after_help = "Example:\n  vmrun stop experiment")]
    Stop {
        /// [default: this project's only one, or its only running one]
        #[arg(value_name = "NAME", add = sandbox_names())]
        names: Vec<Name>,
        /// End it at once; what it had written to its disk is kept
        #[arg(short, long)]
        force: bool,
    },
    /// Remove stopped sandboxes once their work has come back; their branches stay
    #[command(after_help = "Example:\n  vmrun rm experiment")]
    Rm {
        #[arg(required = true, value_name = "NAME", add = sandbox_names())]
        names: Vec<Name>,
        /// Remove it even if it is running, or holds work that has not come back
        #[arg(short, long)]
        force: bool,
    },
    /// Remove unnamed sandboxes that were last started over a week ago, and whose work has come back
    #[command(after_help = "Example:\n  vmrun prune --dry-run")]
    Prune {
        /// Only say what would be removed
        #[arg(short = 'n', long)]
        dry_run: bool,
    },

    /// Show what a sandbox has changed
    #[command(after_help = "Example:\n  vmrun diff --stat")]
    Diff {
        #[command(flatten)]
        sandbox: Sandbox,
        /// Show only how much each file changed
        #[arg(long, conflicts_with = "json")]
        stat: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Merge a sandbox's changes into your files; on a conflict, nothing changes
    #[command(after_help = "Example:\n  vmrun apply -- .vscode/settings.json")]
    Apply {
        #[command(flatten)]
        sandbox: Sandbox,
        /// Protected, hidden or ignored files to take as well
        #[arg(last = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Merge your newer work into a sandbox; on a conflict, nothing changes
    #[command(after_help = "Example:\n  vmrun sync experiment")]
    Sync(Sandbox),
    /// Push a sandbox's branch, from the host
    #[command(after_help = "Example:\n  vmrun push experiment")]
    Push {
        #[command(flatten)]
        sandbox: Sandbox,
        /// [default: the one that git pushes to]
        #[arg(long, value_name = "REMOTE")]
        remote: Option<String>,
        /// Push it even if it holds files that you had left untracked
        #[arg(long)]
        with_untracked: bool,
    },
    /// Say how a sandbox's run ended, and what it changed, reached and spent
    #[command(after_help = "Example:\n  vmrun report --html > report.html")]
    Report {
        #[command(flatten)]
        sandbox: Sandbox,
        /// Print one self-contained page, with the diff
        #[arg(long, conflicts_with = "json")]
        html: bool,
        #[command(flatten)]
        json: Json,
    },

    /// Save a sandbox's disk, conversation included
    #[command(after_help = "Example:\n  vmrun checkpoint --label before-refactoring")]
    Checkpoint {
        #[command(flatten)]
        sandbox: Sandbox,
        /// A word to find it by, besides its number
        #[arg(long, conflicts_with_all = ["list", "json"])]
        label: Option<Name>,
        /// Show those that there are
        #[arg(long)]
        list: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Save the present, return to a checkpoint, and resume the agent
    #[command(after_help = "Example:\n  vmrun rewind --to before-refactoring")]
    Rewind {
        #[command(flatten)]
        sandbox: Sandbox,
        /// Its number or label [default: the latest that you made]
        #[arg(long, value_name = "CHECKPOINT")]
        to: Option<String>,
        /// Leave the sandbox stopped
        #[arg(long)]
        no_resume: bool,
    },
    /// Make a second sandbox from a checkpoint, or from the present
    #[command(after_help = "Example:\n  vmrun fork experiment --name other-way")]
    Fork {
        #[command(flatten)]
        sandbox: Sandbox,
        /// The new sandbox's name
        #[arg(long = "name", value_name = "NEW")]
        new: Option<Name>,
        /// A checkpoint's number or label
        #[arg(long, value_name = "CHECKPOINT")]
        from: Option<String>,
    },

    /// See and change what sandboxes may reach
    #[command(subcommand, after_help = "Example:\n  vmrun net log --denied")]
    Net(Net),
    /// Bring a server in a running sandbox to your loopback, or list those that are there
    #[command(
        after_help = "Example:\n  vmrun port experiment 8080:3000",
        override_usage = "vmrun port [OPTIONS] [NAME] [[HOSTPORT:]PORT]"
    )]
    Port {
        /// The sandbox, the port, or both; a host port of 0 takes any that is free
        #[arg(value_name = "NAME|PORT", num_args = 0..=2)]
        words: Vec<String>,
        #[command(flatten)]
        json: Json,
    },
    /// Keep credentials for `--secret` and for agents
    #[command(subcommand, after_help = "Example:\n  vmrun secret set API_TOKEN")]
    Secret(Secret),
    /// Write a vmrun.toml whose set-up installs this project's dependencies
    #[command(after_help = "Example:\n  vmrun init")]
    Init,
    /// Show what this project's settings files would loosen, and approve them
    #[command(after_help = "Example:\n  vmrun trust")]
    Trust {
        /// Take the approval back
        #[arg(long)]
        revoke: bool,
    },
    /// Show each setting that is in effect, and where it comes from
    #[command(after_help = "Example:\n  vmrun config")]
    Config {
        /// A sandbox, whose flags then count [default: a new one in this project]
        #[arg(add = sandbox_names())]
        name: Option<Name>,
        #[command(flatten)]
        json: Json,
    },
    /// Manage what sandboxes boot from
    #[command(subcommand, after_help = "Example:\n  vmrun image update")]
    Image(Image),
    /// Check that this machine can run sandboxes
    #[command(after_help = "Example:\n  vmrun doctor")]
    Doctor {
        /// Also boot a sandbox, and check each promise against files and servers that are made for the purpose
        #[arg(long)]
        verify: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Print the script that gives a shell its completions
    #[command(after_help = "Example:\n  vmrun completions bash > ~/.local/share/bash-completion/completions/vmrun")]
    Completions {
        #[arg(value_parser = ["bash", "elvish", "fish", "zsh"])]
        shell: String,
    },
    /// Write the man pages
    #[command(after_help = "Example:\n  vmrun man ~/.local/share/man/man1")]
    Man { folder: PathBuf },
}

#[derive(Subcommand)]
pub enum Net {
    /// Show each request with its verdict, its rule and its bytes
    #[command(after_help = "Example:\n  vmrun net log -f --denied")]
    Log {
        #[command(flatten)]
        sandbox: Sandbox,
        /// Go on until the sandbox stops
        #[arg(short, long)]
        follow: bool,
        /// Leave out what was allowed
        #[arg(long)]
        denied: bool,
        #[command(flatten)]
        json: Json,
    },
    /// Allow more, at once
    #[command(
        after_help = "Example:\n  vmrun net allow 'GET docs.example.com' --remember",
        allow_missing_positional = true
    )]
    Allow(RuleChange),
    /// Deny something, at once; what is open to it is closed
    #[command(after_help = "Example:\n  vmrun net deny experiment github.com", allow_missing_positional = true)]
    Deny(RuleChange),
    /// Name the rule that decides a request, without making it
    #[command(
        after_help = "Example:\n  vmrun net check -X POST https://api.github.com/gists",
        allow_missing_positional = true
    )]
    Check {
        /// A sandbox [default: this project's only running one, or else a new one]
        #[arg(add = sandbox_names())]
        name: Option<Name>,
        /// With `tcp://`, a connection that is not HTTP
        url: String,
        #[arg(short = 'X', long, default_value = "GET")]
        method: String,
        #[command(flatten)]
        json: Json,
    },
}

#[derive(Args)]
pub struct RuleChange {
    #[command(flatten)]
    pub sandbox: Sandbox,
    /// [METHOD[,METHOD] ]HOST[:PORT][/PATH-GLOB]
    pub rule: Rule,
    /// Keep it for this project's later sandboxes too
    #[arg(long)]
    pub remember: bool,
}

#[derive(Subcommand)]
pub enum Secret {
    /// Store a value, which is asked for or read from standard input
    #[command(after_help = "Example:\n  vmrun secret set ANTHROPIC_API_KEY")]
    Set { variable: String },
    /// List the names, and where their values are
    #[command(after_help = "Example:\n  vmrun secret ls")]
    Ls(Json),
    /// Forget a value
    #[command(after_help = "Example:\n  vmrun secret rm API_TOKEN")]
    Rm { variable: String },
}

#[derive(Subcommand)]
pub enum Image {
    /// List what is cached, with its size and the sandboxes that use it
    #[command(after_help = "Example:\n  vmrun image ls")]
    Ls(Json),
    /// Build this project's image, toolchain and set-up now, as a start with these options would
    #[command(after_help = "Example:\n  vmrun image build --force")]
    Build {
        /// Make them again, and look the image's tag up anew
        #[arg(short, long)]
        force: bool,
        #[command(flatten)]
        options: Box<Options>,
    },
    /// Remove things from the cache; sandboxes keep what they need
    #[command(after_help = "Example:\n  vmrun image rm docker.io/library/node:26")]
    Rm {
        /// A name that `vmrun image ls` shows, the start of one, or what it is for
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove what no sandbox uses and no start has used for a week
    #[command(after_help = "Example:\n  vmrun image prune --dry-run")]
    Prune {
        /// However recently it was used
        #[arg(short, long)]
        all: bool,
        /// Only say what would be removed
        #[arg(short = 'n', long)]
        dry_run: bool,
    },
    /// Get Debian's security fixes and newer agents, for new sandboxes
    #[command(after_help = "Example:\n  vmrun image update --agents")]
    Update {
        /// Only the agents, which is much quicker
        #[arg(long)]
        agents: bool,
    },
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn check_examples(command: &clap::Command) {
        let example = command.get_after_help().unwrap_or_else(|| panic!("{command} has no example")).to_string();
        let line = example.trim_start_matches("Example:").split(" > ").next().unwrap();
        let quoted = line.split('\'').enumerate();
        let words = quoted
            .flat_map(|(index, part)| if index % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        assert!(line.contains(command.get_name()) && Arguments::try_parse_from(words).is_ok(), "{line}");
        command.get_subcommands().filter(|inner| inner.get_name() != "help").for_each(check_examples);
    }

    #[test]
    fn every_command_has_an_example_that_is_understood() {
        let mut command = Arguments::command();
        command.build();
        check_examples(&command);
    }
}
