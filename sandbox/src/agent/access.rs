//! How an agent reaches its model: what the gateway gets, and what stands in for that in the guest.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Deserialize;
use vmrun_gateway::model::{self, Format, Model};
use vmrun_gateway::{ConnectTo, Rule, Secret};
use vmrun_protocol::File;

use super::endpoint::{BaseUrl, Endpoint, without_slash};
use super::host_login::HostLogin;
use super::{Agent, LookUp, template};
use crate::{Folders, advise};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SignIn {
    /// A key or token from the user's variables.
    Variable,
    /// The agent's own sign-in on the host.
    Host,
    /// The agent's own sign-in, inside the sandbox.
    Guest,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Provider {
    routes: BTreeMap<Format, Vec<Rule>>,
    #[serde(default)]
    query: Vec<String>,
    /// The first one that is set is used.
    #[serde(default)]
    credentials: Vec<Credential>,
    host_login: Option<HostLogin>,
    base_url: Option<BaseUrl>,
    /// Written at each start that lends a credential for this provider.
    #[serde(default)]
    files: template::Files,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Credential {
    variable: String,
    placeholder: String,
    header: String,
    #[serde(default)]
    prefix: String,
    /// Where the user gets one.
    source: String,
    /// How real ones begin.
    begins: Option<String>,
    #[serde(default)]
    subscription: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GuestLogin {
    routes: Vec<Rule>,
    /// What the user does inside.
    how: String,
}

#[derive(Default)]
pub struct Access {
    pub models: Vec<Model>,
    /// For the agent's own sign-in. These pass as they are.
    pub allow: Vec<Rule>,
    pub connect_to: Vec<ConnectTo>,
    /// Placeholders and base URLs. They go over the user's `-e`.
    pub environment: BTreeMap<String, String>,
    pub files: Vec<File>,
    /// The name of each credential that is lent, and its host.
    pub lent: Vec<String>,
    /// What else the user should know.
    pub notes: Vec<String>,
    /// The user pays no list prices, though a budget counts them.
    pub subscription: bool,
}

impl Access {
    /// Fails if the gateway could not hold the agent to a budget.
    pub fn check_budget(&self) -> Result<()> {
        let reason = if self.models.is_empty() || !self.models.iter().all(Model::is_metered) {
            "vmrun cannot read what this agent's requests cost"
        } else if self.models.iter().any(|model| model.credential.is_none()) {
            "with --guest-login the sandbox holds the credential, and could spend past the meter"
        } else {
            return Ok(());
        };
        Err(advise(format!("--budget cannot be enforced: {reason}"), "limit the run with --timeout instead"))
    }

    fn add(&mut self, provider: &Provider, endpoint: Option<Endpoint>, lent: Option<model::Credential>) -> Result<()> {
        for (format, routes) in &provider.routes {
            let routes = match &endpoint {
                Some(endpoint) => routes.iter().filter_map(|route| endpoint.route(route)).collect::<Result<_>>()?,
                None => routes.clone(),
            };
            self.models.push(Model {
                routes,
                endpoint_named_by_user: endpoint.is_some(),
                plain_http: endpoint.as_ref().is_some_and(|endpoint| endpoint.url.scheme() == "http"),
                format: *format,
                query: provider.query.clone(),
                credential: lent.clone(),
            });
        }
        if let Some((endpoint, base_url)) = endpoint.zip(provider.base_url.as_ref()) {
            self.environment.insert(base_url.variable.clone(), without_slash(&endpoint.url).into());
            self.connect_to.extend(endpoint.connect_to);
        }
        Ok(())
    }

    /// Adds the provider if the user has a credential for it, or a server of their own.
    fn lend(&mut self, provider: &Provider, look_up: LookUp<'_>) -> Result<()> {
        let endpoint = provider.endpoint(look_up)?;
        let (way, value) = match (provider.find(look_up), provider.credentials.first()) {
            (Some((way, value)), _) => {
                let host = endpoint.as_ref().map_or_else(|| provider.host(), |endpoint| endpoint.shown.clone());
                self.lent.push(format!("{} for {host}", way.variable));
                (way, value)
            }
            // Agents insist on a key even for a server that takes none.
            (None, Some(way)) if let Some(endpoint) = &endpoint => {
                self.notes.push(format!("using the model at {} with no credential", endpoint.shown));
                (way, way.placeholder.clone())
            }
            _ => return Ok(()),
        };
        let secret = Secret::new(&value).ok_or_else(|| {
            advise(format!("{} holds a space, or a character that no key has", way.variable), "copy the key again")
        })?;
        let url =
            endpoint.as_ref().map(|endpoint| &endpoint.url).or(provider.base_url.as_ref().map(|url| &url.default));
        let words = [("{placeholder}", way.placeholder.as_str()), ("{base-url}", url.map_or("", without_slash))];
        self.files.extend(template::render_all(&provider.files, &words)?);
        self.environment.insert(way.variable.clone(), way.placeholder.clone());
        self.subscription |= way.subscription;
        let lent =
            model::Credential { header: way.header.clone(), prefix: way.prefix.clone(), secret, account: Vec::new() };
        self.add(provider, endpoint, Some(lent))
    }
}

impl Provider {
    fn host(&self) -> String {
        self.routes.values().flatten().find_map(Rule::exact_host).map(ToString::to_string).unwrap_or_default()
    }

    fn endpoint(&self, look_up: LookUp<'_>) -> Result<Option<Endpoint>> {
        self.base_url.as_ref().map_or(Ok(None), |base_url| base_url.endpoint(look_up))
    }

    fn find(&self, look_up: LookUp<'_>) -> Option<(&Credential, String)> {
        self.credentials.iter().find_map(|way| Some((way, look_up(&way.variable).filter(|value| !value.is_empty())?)))
    }
}

impl Agent {
    pub fn access(&self, sign_in: SignIn, folders: &Folders, look_up: LookUp<'_>) -> Result<Access> {
        let mut access = Access::default();
        let lacks = |flag: &str| advise(format!("{flag} does not work with {}", self.title), self.choices());
        match sign_in {
            SignIn::Variable if self.lacks_credential(look_up) => {
                return Err(advise(format!("{} needs a credential for its model", self.title), self.choices()));
            }
            SignIn::Variable => self.providers.iter().try_for_each(|provider| access.lend(provider, look_up))?,
            SignIn::Host => {
                let (provider, login) = self.host_login().ok_or_else(|| lacks("--host-login"))?;
                let borrowed = login.read(&self.personal.host_path(&login.file, folders, look_up))?;
                access.files = template::render_all(&provider.files, &[("{account}", &borrowed.account)])?;
                access.add(provider, None, Some(borrowed.credential))?;
                access.lent.push(format!("your {} sign-in for {}", self.title, provider.host()));
                access.notes.extend(borrowed.hours_left.map(|hours| format!("your sign-in lasts {hours} more hours")));
            }
            SignIn::Guest => {
                let login = self.guest_login.as_ref().ok_or_else(|| lacks("--guest-login"))?;
                self.providers
                    .iter()
                    .try_for_each(|provider| access.add(provider, provider.endpoint(look_up)?, None))?;
                access.allow.clone_from(&login.routes);
                access.notes.push(format!("to sign in, {}; the token then lives in this sandbox", login.how));
            }
        }
        access.subscription |= sign_in != SignIn::Variable;
        Ok(access)
    }

    /// Whether [`SignIn::Variable`] would find nothing.
    pub fn lacks_credential(&self, look_up: LookUp<'_>) -> bool {
        let is_set =
            |provider: &Provider| provider.find(look_up).is_some() || !matches!(provider.endpoint(look_up), Ok(None));
        !self.providers.is_empty() && !self.providers.iter().any(is_set)
    }

    pub fn credential_variables(&self) -> impl Iterator<Item = &str> {
        self.credentials().map(|way| way.variable.as_str())
    }

    /// The variable that a pasted key or token belongs in, if its beginning shows that.
    pub fn variable_for(&self, token: &str) -> Option<&str> {
        let fit =
            |way: &Credential| way.begins.as_ref().filter(|start| token.trim().starts_with(*start)).map(String::len);
        let best = self.credentials().filter(|way| fit(way).is_some()).max_by_key(|way| fit(way));
        best.or(self.credentials().next().filter(|_| self.credentials().count() == 1)).map(|way| way.variable.as_str())
    }

    pub fn has_host_login(&self) -> bool {
        self.host_login().is_some()
    }

    /// The ways to give this agent a credential, in several lines.
    pub fn choices(&self) -> String {
        let mut credentials: Vec<_> = self.credentials().collect();
        // Most people have a subscription, and few a server of their own.
        credentials.sort_by_key(|way| (!way.subscription, way.begins.is_none()));
        let mut ways: Vec<_> = credentials.iter().map(|way| (way.variable.as_str(), way.source.as_str())).collect();
        ways.extend(
            self.host_login().map(|_| ("--host-login", "borrow your sign-in on this machine, until it expires")),
        );
        ways.extend(
            self.guest_login.as_ref().map(|_| ("--guest-login", "sign in inside, where the agent can read the token")),
        );
        let width = ways.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
        let lines: String = ways.iter().map(|(name, what)| format!("\n  {name:width$}  {what}")).collect();
        let has_subscriptions = self.guest_login.is_some() || self.credentials().any(|way| way.subscription);
        let terms = if has_subscriptions { " The provider's terms govern the use of a subscription." } else { "" };
        format!("give it one of these:{lines}\nA variable's value stays outside the sandbox.{terms}")
    }

    fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.providers.iter().flat_map(|provider| &provider.credentials)
    }

    fn host_login(&self) -> Option<(&Provider, &HostLogin)> {
        self.providers.iter().find_map(|provider| Some((provider, provider.host_login.as_ref()?)))
    }
}
