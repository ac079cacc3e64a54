//! `vmrun net` and `vmrun port`.

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use serde_json::json;
use vmrun_gateway::Remedy;
use vmrun_sandbox::choices::{Choices, RuleChange};
use vmrun_sandbox::settings::{Layers, Publish, Settings};
use vmrun_sandbox::state::Name;
use vmrun_sandbox::{Folders, Handle, Logged, Probe, access, current_project};

use crate::arguments::{self, Net};
use crate::{advise, output, say};

/// The exit code of `net check` for a request that would be refused.
const REFUSED: u8 = 1;

pub fn run(command: Net) -> Result<u8> {
    match command {
        Net::Log { sandbox, follow, denied, json } => {
            let mut lines = Lines { partial: Vec::new(), only_denied: denied, as_json: json.json };
            output::written(Handle::find(sandbox.name)?.read_network_log(&mut lines, follow))
        }
        Net::Allow(change) => change_rule(&RuleChange::Allow(change.rule.clone()), change),
        Net::Deny(change) => change_rule(&RuleChange::Deny(change.rule.clone()), change),
        Net::Check { name, url, method, json } => check(name, &probe(&url, &method)?, json.json),
    }
}

/// Takes the log as it is stored, and prints it.
struct Lines {
    partial: Vec<u8>,
    only_denied: bool,
    as_json: bool,
}

impl Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.partial.extend(bytes);
        let whole = self.partial.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        let mut text = String::new();
        for line in String::from_utf8_lossy(&self.partial[..whole]).lines() {
            // A full disk can leave half a line.
            let Ok(logged) = serde_json::from_str::<Logged>(line) else { continue };
            if !self.only_denied || logged.verdict != "allowed" {
                text += &if self.as_json { output::inert_json(line) } else { say::inert(&describe(&logged)) };
                text.push('\n');
            }
        }
        self.partial.drain(..whole);
        io::stdout().write_all(text.as_bytes()).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

fn describe(logged: &Logged) -> String {
    let Logged { verdict, host, port, rule, .. } = logged;
    let port = if matches!(port, 80 | 443) { String::new() } else { format!(":{port}") };
    let request = format!(
        "{} {host}{port}{}",
        logged.method.as_deref().unwrap_or("TCP"),
        logged.path.as_deref().unwrap_or_default()
    );
    let status = logged.status.map(|status| format!(" {status}")).unwrap_or_default();
    let bytes = format!("sent {}, received {}", output::bytes(logged.sent), output::bytes(logged.received));
    let dropped = if logged.dropped_credential { "; its own credential was dropped" } else { "" };
    let remedy = logged.remedy.as_ref().map(|remedy| format!("; to allow it: {}", remedy.flag())).unwrap_or_default();
    format!("{} {verdict:7} {request}{status} ({bytes}) {rule}{dropped}{remedy}", output::clock(logged.time, "%T"))
}

/// What to type to allow something. A sandbox that is gone has only the flag for the next start.
pub fn how_to_allow(remedy: &Remedy, sandbox: Option<&Name>) -> String {
    match (remedy, sandbox) {
        (Remedy::Allow(rule), Some(name)) => format!("vmrun net allow {name} {}", rule.for_shell()),
        _ => format!("add {}", remedy.flag()),
    }
}

fn change_rule(
    change: &RuleChange,
    arguments::RuleChange { sandbox, rule, remember }: arguments::RuleChange,
) -> Result<u8> {
    let folders = Folders::of_user()?;
    let sandboxes = match sandbox.name {
        None if remember => Handle::of_project(&folders)?.into_iter().filter(Handle::is_running).collect(),
        name => vec![Handle::find(name)?],
    };
    let verb = if let RuleChange::Allow(_) = change { "allowed" } else { "denied" };
    if remember {
        let project =
            sandboxes.first().map_or_else(current_project, |sandbox| Ok(sandbox.record()?.workspace.project))?;
        Choices::change(project.root(), &folders, |choices| change.apply(&mut choices.allow, &mut choices.deny))?;
        say::note(&format!("{verb} {rule} for new sandboxes of {}", project.root().display()));
    }
    for sandbox in &sandboxes {
        sandbox.change_rule(change)?;
        say::note(&format!("{verb} {rule} for {}", sandbox.name));
        if let RuleChange::Allow(_) = change
            && let Some(denial) =
                sandbox.layers()?.explain().iter().find(|set| set.key == "deny" && overlaps(&set.value, &rule))
        {
            say::labelled(
                say::WARNING,
                "warning:",
                &format!("deny {} ({}) still wins where it applies", denial.value, denial.source),
            );
        }
    }
    Ok(0)
}

fn overlaps(denial: &serde_json::Value, rule: &vmrun_gateway::Rule) -> bool {
    let denial = denial.as_str().and_then(|text| text.parse::<vmrun_gateway::Rule>().ok());
    denial.zip(rule.exact_host()).is_some_and(|(denial, host)| denial.names(host))
}

fn probe(text: &str, method: &str) -> Result<Probe> {
    let unusable = || {
        advise(format!("{text:?} is not a URL"), "give one such as https://example.com/path, or tcp://example.com:22")
    };
    let url: url::Url =
        if text.contains("://") { text.into() } else { format!("https://{text}") }.parse().map_err(|_| unusable())?;
    let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or_else(unusable)?;
    let request =
        matches!(url.scheme(), "http" | "https" | "ws" | "wss").then(|| (method.to_uppercase(), url.path().into()));
    Ok(Probe {
        host: host.parse().map_err(|error: String| anyhow!(error))?,
        port,
        tls: url.scheme().ends_with("s") && url.scheme() != "ws",
        request,
    })
}

fn check(name: Option<Name>, probe: &Probe, as_json: bool) -> Result<u8> {
    let sandbox = match name {
        Some(name) => Some(Handle::find(Some(name))?),
        None => Handle::find(None).ok().filter(Handle::is_running),
    };
    let verdict = match &sandbox {
        Some(sandbox) => sandbox.check(probe)?,
        None => {
            let folders = Folders::of_user()?;
            let layers = Layers::load(&folders, current_project()?.root(), Settings::default())?;
            layers.warnings().iter().for_each(|line| say::note(line));
            probe.against(&access::planned(&folders, &layers.effective())?)
        }
    };
    let name = sandbox.as_ref().map(|sandbox| &sandbox.name);
    let remedy = verdict.as_ref().err().and_then(|refusal| refusal.remedy.as_ref());
    let (word, rule) = verdict.as_ref().map_or_else(|refusal| ("refused", &refusal.reason), |rule| ("allowed", rule));
    if as_json {
        output::json(&json!({"verdict": word, "rule": rule, "remedy": remedy, "sandbox": name}))?;
    } else {
        output::print(&format!("{word}: {}\n", say::inert(rule)))?;
        remedy.inspect(|remedy| say::hint(&format!("to allow it: {}", how_to_allow(remedy, name))));
    }
    Ok(if verdict.is_ok() { 0 } else { REFUSED })
}

pub fn port(words: &[String], as_json: bool) -> Result<u8> {
    let (name, ports) = match words {
        [ports] if ports.starts_with(|first: char| first.is_ascii_digit()) && ports.parse::<Publish>().is_ok() => {
            (None, Some(ports))
        }
        _ => (words.first(), words.get(1)),
    };
    let name = name.map(|name| {
        name.parse().map_err(anyhow::Error::msg).with_context(|| format!("{name:?} is neither a sandbox nor a port"))
    });
    let published = Handle::find(name.transpose()?)?
        .publish(ports.map(|ports| ports.parse().map_err(anyhow::Error::msg)).transpose()?)?;
    if as_json {
        return output::json(
            &published.iter().map(|ports| json!({"host": ports.host, "guest": ports.guest})).collect::<Vec<_>>(),
        );
    }
    let rows = published.iter().map(|ports| [ports.guest.to_string(), format!("http://localhost:{}", ports.host)]);
    output::print(&output::table(["PORT", "ON THE HOST"], rows))
}

pub fn note_published(published: &[Publish]) {
    published
        .iter()
        .for_each(|ports| say::note(&format!("its port {} is at http://localhost:{}", ports.guest, ports.host)));
}
