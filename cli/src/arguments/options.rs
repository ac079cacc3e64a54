//! The options of a start.

use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use vmrun_gateway::policy::Preset;
use vmrun_gateway::{ConnectTo, Rule, Tunnel};
use vmrun_sandbox::settings::{Bytes, Dollars, ImageSource, Publish, SecretFlag, Settings, Span};
use vmrun_sandbox::shares::Mount;
use vmrun_sandbox::state::Name;
use vmrun_sandbox::{Engine, Task, Which, Wish};

#[derive(Args)]
pub struct Options {
    /// Keep the sandbox under this name, or resume the one that has it
    #[arg(long, add = super::sandbox_names())]
    name: Option<Name>,
    /// Resume this project's latest sandbox
    #[arg(short = 'c', long = "continue", conflicts_with = "name")]
    latest: bool,
    /// Leave it running, and print its name
    #[arg(short, long)]
    detach: bool,
    /// End it after this long, such as 30m or 8h
    #[arg(long, value_name = "TIME")]
    timeout: Option<Span>,
    /// End it when its model has cost this much
    #[arg(long, value_name = "DOLLARS")]
    budget: Option<Dollars>,
    /// Tell you when it is unattended and has done nothing for this long [default: 30m]
    #[arg(long, value_name = "TIME")]
    stall: Option<Span>,

    /// How many CPUs [default: all, or 1 if emulated]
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
    /// An OCI image to use in place of vmrun's base: a name in a registry, a tar archive or a Dockerfile
    #[arg(long, value_name = "IMAGE", help_heading = "Machine")]
    image: Option<ImageSource>,
    /// Whom to run as in that image [default: its own user, unless that is root]
    #[arg(long, value_name = "NAME", help_heading = "Machine")]
    user: Option<String>,
    /// Give it a Docker daemon [default: if the project has a Dockerfile or a compose file]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, help_heading = "Machine")]
    docker: Option<bool>,
    /// Boot your own vmlinux or bzImage
    #[arg(long, value_name = "FILE", help_heading = "Machine")]
    kernel: Option<PathBuf>,
    /// What runs the machine [default: kvm, where the CPU can]
    #[arg(long, value_parser = engine(), help_heading = "Machine")]
    engine: Option<Engine>,
    /// Say at the end where the time went
    #[arg(long, conflicts_with = "detach", help_heading = "Machine")]
    timing: bool,

    /// The new branch that work returns to [default: vmrun/NAME]
    #[arg(long, value_name = "NAME", help_heading = "Files")]
    branch: Option<String>,
    /// Work in your own files, live, in place of a clone
    #[arg(long, help_heading = "Files")]
    share: bool,
    /// Show another folder inside, read-only unless it ends in `:rw`
    #[arg(long, value_name = "SRC[:DST][:rw]", help_heading = "Files")]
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
    /// Refuse what matches this rule, whatever else allows it
    #[arg(long, value_name = "RULE", help_heading = "Network")]
    deny: Vec<Rule>,
    /// Allow a host without inspection: raw TCP, or a client that pins its certificates
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Network")]
    tunnel: Vec<Tunnel>,
    /// Make this port of the sandbox's localhost lead to yours
    #[arg(long, value_name = "PORT", help_heading = "Network")]
    host_port: Vec<NonZeroU16>,
    /// Bring a server in the sandbox to your loopback
    #[arg(long, value_name = "[HOSTPORT:]PORT", help_heading = "Network")]
    publish: Vec<Publish>,
    /// Dial ADDRESS:PORT in place of HOST:PORT, as curl does; this allows nothing by itself
    #[arg(long, value_name = "HOST:PORT:ADDRESS:PORT", help_heading = "Network")]
    connect_to: Vec<ConnectTo>,

    /// Add that variable's value to requests to that host, as a bearer token unless a header is named
    #[arg(long, value_name = "VAR@HOST[:HEADER]", help_heading = "Credentials")]
    secret: Vec<SecretFlag>,
    /// Let the agent sign in inside; its token then lives in the sandbox
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, help_heading = "Credentials")]
    guest_login: Option<bool>,
    /// Borrow Codex's sign-in on this machine; its token stays outside
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, help_heading = "Credentials")]
    host_login: Option<bool>,
    /// Let the sandbox push its own branch to the project's remote
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, help_heading = "Credentials")]
    allow_push: Option<bool>,
    /// Sign its commits on the host as they come back
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true, help_heading = "Credentials")]
    sign: Option<bool>,
}

impl Options {
    pub fn wish(self, task: Task) -> Wish {
        let mut flags = Settings {
            timeout: self.timeout,
            budget: self.budget,
            stall: self.stall,
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            env: self.env.into_iter().collect(),
            engine: self.engine,
            image: self.image,
            user: self.user,
            docker: self.docker,
            kernel: self.kernel,
            share: self.share.then_some(true),
            mount: self.mount,
            hide: self.hide,
            include: self.include,
            net: self.net,
            allow: self.allow,
            deny: self.deny,
            tunnel: self.tunnel,
            host_port: self.host_port,
            publish: self.publish,
            connect_to: self.connect_to,
            secret: self.secret,
            guest_login: self.guest_login,
            host_login: self.host_login,
            allow_push: self.allow_push,
            sign: self.sign,
            ..Settings::default()
        };
        flags.start_images_from(&std::env::current_dir().unwrap_or_default());
        let which = self.name.map_or(if self.latest { Which::Latest } else { Which::New }, Which::Named);
        Wish {
            task,
            which,
            branch: self.branch,
            flags,
            detached: self.detach,
            timed: self.timing,
            rebuild: false,
            review: None,
            streams: crate::terminal::streams(),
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
