//! What a sandbox may reach and what it is lent, worked out from its settings. Every start goes through here.

use anyhow::Result;
use vmrun_gateway::model::{Model, Prices};
use vmrun_gateway::policy::{Download, Policy, Preset};
use vmrun_gateway::{Config, Loan, Rule};
use vmrun_workspace::{Remotes, Workspace};

use crate::secrets::Secrets;
use crate::settings::Settings;
use crate::{Folders, advise, image, loans};

/// All but the registries that have to be learned. It checks what it can before any download.
pub fn gateway(folders: &Folders, settings: &Settings, models: Vec<Model>, is_review: bool) -> Result<Config> {
    crate::network::proxies()?;
    let secrets = Secrets::of(folders);
    let mut policy =
        policy(folders, settings, settings.secret.iter().map(|flag| flag.loan(&secrets)).collect::<Result<_>>()?)?;
    policy.models = models;
    policy.loans.retain(|_| !is_review);
    if let Some(tunnel) = policy.tunnel_with_credential() {
        let message = format!("{tunnel} cannot be tunnelled, because a credential is lent for it");
        return Err(advise(message, "leave out --tunnel; the gateway must see a request to add a credential"));
    }
    Ok(Config {
        policy,
        connect_to: settings.connect_to.clone(),
        budget: settings.budget.map(Into::into),
        prices: prices(folders)?,
        provider_tools: settings.provider_tools.clone(),
        ..Config::default()
    })
}

/// For a builder that runs the project's code.
pub(crate) fn for_build(folders: &Folders, settings: &Settings) -> Result<Config> {
    let policy = policy(folders, &Settings { host_port: Vec::new(), ..settings.clone() }, Vec::new())?;
    Ok(Config { policy, connect_to: settings.connect_to.clone(), ..Config::default() })
}

fn policy(folders: &Folders, settings: &Settings, mut lent: Vec<Loan>) -> Result<Policy> {
    let (mirrors, logins) = image::users_registries(folders);
    lent.extend(logins.iter().filter(|_| settings.preset() != Preset::Locked).filter_map(loans::of_registry));
    let host_ports =
        settings.host_port.iter().map(|port| format!("localhost:{port}").parse().map_err(anyhow::Error::msg));
    Ok(Policy {
        preset: settings.preset(),
        allow: settings.allow.clone(),
        deny: settings.deny.clone(),
        tunnel: settings.tunnel.iter().cloned().map(Ok).chain(host_ports).collect::<Result<_>>()?,
        registries: image::downloads_from(mirrors.urls(), true),
        loans: lent,
        ..Policy::default()
    })
}

/// Adds where package managers download from. Learning the `others` can take a boot, and only one preset allows them.
pub(crate) fn allow_registries(
    policy: &mut Policy,
    apt: &[Download],
    others: impl FnOnce() -> Result<Vec<Download>>,
) -> Result<()> {
    policy.registries.extend_from_slice(apt);
    if policy.preset == Preset::Balanced {
        policy.registries.extend(others()?);
    }
    Ok(())
}

/// The policy that a new sandbox without an agent would have, as far as the cache knows the registries.
pub fn planned(folders: &Folders, settings: &Settings) -> Result<Policy> {
    let mut policy = gateway(folders, settings, Vec::new(), false)?.policy;
    policy.registries.extend(image::known_registries(folders, settings)?);
    Ok(policy)
}

fn prices(folders: &Folders) -> Result<Prices> {
    let path = folders.config_file().with_file_name("prices.toml");
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(String::new()),
        other => other.map_err(|error| error.to_string()),
    };
    let prices = text.and_then(|text| Prices::with_overrides(&text));
    prices.map_err(|error| advise(format!("{}: {error}", path.display()), "correct the file, or remove it"))
}

/// The project's remotes that the host serves.
pub fn remotes(workspace: &Workspace, settings: &Settings) -> Result<Remotes> {
    // A remote may hold what was hidden.
    if settings.preset() == Preset::Locked || !workspace.state.selection.hide.is_empty() {
        return Ok(Remotes::default());
    }
    let mut remotes = workspace.remotes()?;
    // Git asks a partial clone's remote for objects that no ref names, which the host cannot tell from its own.
    remotes.list.retain(|remote| !remote.is_promisor);
    if settings.allow_push == Some(true) && !remotes.list.iter().any(|remote| remote.takes_pushes) {
        let message =
            "--allow-push needs the remote that git pushes to to be on HTTPS or SSH, and this to be a full clone of it";
        return Err(advise(message, "leave it out, and push from the host with `vmrun push`"));
    }
    Ok(remotes)
}

/// A line that names each credential. `models` names the agent's.
pub fn describe(policy: &Policy, models: &[String], remotes: &Remotes, may_push: bool) -> Option<String> {
    let host = |routes: &[Rule]| routes.iter().find_map(Rule::exact_host).map(ToString::to_string).unwrap_or_default();
    let loans = policy.loans.iter().map(|loan| {
        format!("{} for {}{}", loan.name, if loan.downloads_only { "downloads from " } else { "" }, host(&loan.routes))
    });
    let names: Vec<_> = remotes.list.iter().map(|remote| remote.name.as_str()).collect();
    let pushed_to = remotes.list.iter().find(|remote| may_push && remote.takes_pushes);
    let push = pushed_to.map(|remote| format!(" and pushing one branch to {}", remote.name)).unwrap_or_default();
    let git = (!names.is_empty()).then(|| format!("git's login for fetching {}{push}", names.join(", ")));
    let all: Vec<_> = models.iter().cloned().chain(loans).chain(git).collect();
    (!all.is_empty()).then(|| format!("lent, and kept outside: {}", all.join("; ")))
}
