//! What a sandbox may reach. Nothing here does I/O, and whatever no rule allows is refused.

use serde::{Deserialize, Serialize};

use crate::loan::Loan;
use crate::model::Model;
use crate::preset::BALANCED;
use crate::{Host, Refusal, Rule, Target, Tunnel, path};

/// From the tightest to the loosest.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    #[default]
    #[serde(alias = "deny-all")]
    Locked,
    Balanced,
    #[serde(alias = "allow-all")]
    Open,
}

/// The default allows nothing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Policy {
    pub preset: Preset,
    pub allow: Vec<Rule>,
    /// These win over everything else.
    pub deny: Vec<Rule>,
    pub tunnel: Vec<Tunnel>,
    /// The package registries, which the preset has no names for.
    pub registries: Vec<Download>,
    pub models: Vec<Model>,
    pub loans: Vec<Loan>,
    /// A person is there, so a request to an unknown host waits a while for a rule.
    pub asking: bool,
}

/// A place that may be read from. A rule without methods means GET and HEAD.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Download {
    pub rule: Rule,
    /// The user's own configuration names it, so it may have a private address.
    pub named_by_user: bool,
}

/// Why a request may go ahead, which decides what is done to it.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Grant<'a> {
    AsItIs,
    /// With the guest's own headers, but no body and no upgrade.
    Reading,
    /// As it is, unless the host has a private address: there `open` adds nothing to the user's own rule.
    IfPublic,
    Download,
    /// A download whose reply is an anonymous token for a container registry.
    PullToken,
    Loan(&'a Loan),
    Model(&'a Model),
}

/// A grant, and the rule that gave it, as the log names it.
pub(crate) type Verdict<'a> = Result<(Grant<'a>, String), Refusal>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Handling {
    /// With the rule that decides.
    Tunnel(String),
    Inspect,
    /// HTTP is still spoken, but only to say why not.
    Refuse,
}

impl Policy {
    /// Whether a guest may meet a server's real certificate.
    pub fn tunnels(&self) -> bool {
        self.preset == Preset::Open || !self.tunnel.is_empty()
    }

    /// The rule that shuts this port of a host altogether. One without a port shuts them all.
    pub fn denial(&self, host: &Host, port: u16) -> Option<&Rule> {
        self.deny.iter().find(|rule| rule.is_whole() && rule.names(host) && rule.port.is_none_or(|own| own == port))
    }

    /// What would become of a request: the rule that allows it, or the refusal. With no method it is raw TCP.
    pub fn check(&self, host: Host, port: u16, tls: bool, request: Option<(&str, &str)>) -> Result<String, Refusal> {
        let target = Target { host, port };
        match (self.handling(&target), request) {
            (Handling::Tunnel(rule), _) => Ok(format!("{rule}, not inspected")),
            (_, Some((method, path))) => self.judge(&target, tls, method, path).map(|(_, rule)| rule),
            (_, None) => Err(self.refuse_raw(&target)),
        }
    }

    /// A tunnel that the user asked for and cannot have, because a credential is lent for its host.
    pub fn tunnel_with_credential(&self) -> Option<&Tunnel> {
        let clashes = |tunnel: &Rule, route: &Rule| {
            let covers = |port| tunnel.covers(&Target { host: route.host.clone(), port });
            route.port.map_or_else(|| covers(443), covers)
        };
        self.tunnel.iter().find(|tunnel| self.credential_routes().any(|route| clashes(&tunnel.0, route)))
    }

    pub(crate) fn web_search(&self) -> bool {
        self.preset != Preset::Locked
    }

    pub(crate) fn model_at(&self, host: &Host) -> Option<&Model> {
        self.models.iter().find(|model| model.routes.iter().any(|route| route.host == *host))
    }

    pub(crate) fn has_credential(&self, target: &Target) -> bool {
        self.credential_routes().any(|route| route.covers(target))
    }

    fn credential_routes(&self) -> impl Iterator<Item = &Rule> {
        let models = self.models.iter().filter(|model| model.credential.is_some()).flat_map(|model| &model.routes);
        models.chain(self.loans.iter().flat_map(|loan| &loan.routes))
    }

    /// The rules that deny some requests to a target.
    pub(crate) fn denials<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = &'a Rule> {
        self.deny.iter().filter(|rule| rule.covers(target))
    }

    fn registries(&self) -> impl Iterator<Item = &Download> {
        self.registries.iter().filter(|registry| match self.preset {
            Preset::Balanced => true,
            // The user's own mirrors are private addresses more often than not, which `open` alone would shut.
            Preset::Open => registry.named_by_user,
            Preset::Locked => false,
        })
    }

    /// Each with where it comes from.
    fn downloads(&self) -> impl Iterator<Item = (&Rule, &'static str)> {
        let listed = BALANCED.downloads.iter().filter(|_| self.preset == Preset::Balanced);
        self.registries().map(|registry| (&registry.rule, "registry")).chain(listed.map(|rule| (rule, "balanced")))
    }

    pub(crate) fn handling(&self, target: &Target) -> Handling {
        let tunnel = self.tunnel.iter().find(|tunnel| tunnel.0.covers(target));
        let models = self.models.iter().flat_map(|model| &model.routes);
        let mut others = self.allow.iter().chain(models).chain(self.downloads().map(|(rule, _)| rule));
        let is_open = self.preset == Preset::Open;
        if self.denial(&target.host, target.port).is_some() {
            Handling::Refuse
        } else if self.has_credential(target) || (is_open || tunnel.is_some()) && self.denials(target).next().is_some()
        {
            Handling::Inspect
        } else if let Some(tunnel) = tunnel {
            Handling::Tunnel(format!("tunnel {tunnel}"))
        } else if others.any(|rule| rule.covers(target)) {
            Handling::Inspect
        } else if is_open {
            Handling::Tunnel("open".into())
        } else {
            Handling::Refuse
        }
    }

    /// Whether no rule at all speaks of the target.
    pub(crate) fn is_unknown(&self, target: &Target) -> bool {
        self.handling(target) == Handling::Refuse && self.denial(&target.host, target.port).is_none()
    }

    /// Only an exact host from the user opens a private address. A wildcard or a preset never does. Nor does a rule
    /// with methods and no port, which is what a refusal suggests for a name of the guest's choosing.
    pub(crate) fn may_be_private(&self, target: &Target) -> bool {
        let mirrors = self.registries().filter(|registry| registry.named_by_user).map(|registry| &registry.rule);
        let models = self.models.iter().filter(|model| model.endpoint_named_by_user).flat_map(|model| &model.routes);
        let loans = self.loans.iter().flat_map(|loan| &loan.routes);
        let allow = self.allow.iter().filter(|rule| rule.may_be_private());
        let mut named =
            allow.chain(self.tunnel.iter().map(|tunnel| &tunnel.0)).chain(mirrors).chain(loans).chain(models);
        named.any(|rule| !rule.subdomains && rule.covers(target))
    }

    /// The rule that keeps a repository at this place from being fetched, by whatever protocol.
    pub fn denial_of_repository(&self, host: &Host, port: u16, path: &str) -> Option<&Rule> {
        let path = format!("/{}/info/refs", path.trim_matches('/'));
        let is_named = |rule: &&Rule| rule.names(host) && rule.port.is_none_or(|own| own == port) && rule.takes("GET");
        self.deny.iter().filter(is_named).find(|rule| rule.path.as_ref().is_none_or(|glob| path::may_be(&path, glob)))
    }

    pub(crate) fn judge(&self, target: &Target, tls: bool, method: &str, path: &str) -> Verdict<'_> {
        let plain = path::is_plain(path);
        let denies =
            |rule: &&Rule| rule.takes(method) && rule.path.as_ref().is_none_or(|glob| path::may_be(path, glob));
        if let Some(rule) = self.denial(&target.host, target.port).or_else(|| self.denials(target).find(denies)) {
            return Err(Refusal::denied_by(rule));
        }
        let matches = |rule: &&Rule| rule.matches(target, method, path) && (plain || rule.path.is_none());
        if let Some(model) =
            self.models.iter().find(|model| (tls || model.plain_http) && model.routes.iter().any(|rule| matches(&rule)))
        {
            return Ok((Grant::Model(model), "the agent's model".into()));
        }
        let lends = |loan: &&Loan| {
            (tls || loan.without_tls)
                && method != "TRACE"
                && loan.routes.iter().any(|rule| matches(&rule))
                && !loan.except.iter().any(|rule| rule.path.as_ref().is_some_and(|glob| path::may_be(path, glob)))
        };
        if let Some(loan) = self.loans.iter().find(lends) {
            return Ok((Grant::Loan(loan), format!("credential {}", loan.name)));
        }
        let allowing = self.allow.iter().chain(self.tunnel.iter().map(|tunnel| &tunnel.0)).filter(matches);
        match allowing.min_by_key(|rule| rule.only_reads()) {
            Some(rule) if !rule.only_reads() => return Ok((Grant::AsItIs, format!("allow {rule}"))),
            _ if self.preset == Preset::Open && !self.may_be_private(target) => {
                return Ok((Grant::AsItIs, "open".into()));
            }
            Some(rule) => return Ok((Grant::Reading, format!("allow {rule}"))),
            None => {}
        }
        let reads = matches!(method, "GET" | "HEAD");
        if let Some((rule, source)) =
            self.downloads().find(|(rule, _)| (reads || !rule.methods.is_empty()) && matches(rule))
        {
            let issues_token = BALANCED.token_issuers.iter().any(|rule| matches(&rule));
            return Ok((if issues_token { Grant::PullToken } else { Grant::Download }, format!("{source} {rule}")));
        }
        if self.preset == Preset::Open {
            return Ok((Grant::IfPublic, "open".into()));
        }
        let host = Rule::for_host(target.host.clone(), target.port);
        Err(match self.handling(target) {
            Handling::Inspect if !plain => Refusal::new("its path has a dot segment or an encoded separator"),
            Handling::Inspect if !tls && self.has_credential(target) => {
                Refusal::new("a credential is lent for this host, and only over HTTPS")
            }
            Handling::Inspect => {
                Refusal::new(format!("no rule allows this {method:.16} request")).unless(narrowest(host, method, path))
            }
            _ if reads => Refusal::new("this host is not allowed").unless(host.narrowed(&["GET", "HEAD"], None)),
            _ => Refusal::new("this host is not allowed").unless(narrowest(host, method, "")),
        })
    }

    /// The refusal of a connection that is not tunnelled, and on which no request can be read.
    pub(crate) fn refuse_raw(&self, target: &Target) -> Refusal {
        match self.denial(&target.host, target.port) {
            Some(rule) => Refusal::denied_by(rule),
            None => Refusal::new("it does not speak HTTP").unless_tunnelled(target),
        }
    }
}

/// The rule for just this request, leaving out what would not be safe to paste into a shell.
pub(crate) fn narrowest(host: Rule, method: &str, path: &str) -> Rule {
    let is_safe =
        path.len() <= 200 && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-~@%:+".contains(&byte));
    let is_method = method.len() <= 16 && method.bytes().all(|byte| byte.is_ascii_uppercase());
    host.narrowed(
        &[if is_method { method } else { "POST" }],
        (is_safe && path.starts_with('/') && !path.contains("://")).then_some(path),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The deciding rule, or else the flag that would allow it.
    fn judge(policy: &Policy, request: &str) -> Result<String, Option<String>> {
        let [method, host, path] = request.split(' ').collect::<Vec<_>>()[..] else { panic!("{request}") };
        policy.check(host.parse().unwrap(), 443, true, Some((method, path))).map_err(|refusal| refusal.flag())
    }

    fn rules<T: std::str::FromStr<Err = String>>(rules: &[&str]) -> Vec<T> {
        rules.iter().map(|rule| rule.parse().unwrap()).collect()
    }

    fn preset(preset: Preset, allow: &[&str]) -> Policy {
        Policy { preset, allow: rules(allow), ..Policy::default() }
    }

    #[test]
    fn n1_an_empty_policy_allows_nothing() {
        assert_eq!(judge(&Policy::default(), "GET github.com /"), Err(Some("--allow 'GET,HEAD github.com'".into())));
        let policy = preset(Preset::Locked, &["GET,HEAD github.com"]);
        assert_eq!(judge(&policy, "GET github.com /"), Ok("allow GET,HEAD github.com".into()));
    }

    #[test]
    fn n8_balanced_fetches_and_never_pushes() {
        let policy = preset(Preset::Balanced, &[]);
        assert_eq!(judge(&policy, "GET github.com /a/b.git/info/refs"), Ok("balanced github.com".into()));
        assert!(judge(&policy, "POST github.com /a/b.git/git-upload-pack").is_ok());
        assert_eq!(
            judge(&policy, "POST github.com /a/b.git/git-receive-pack"),
            Err(Some("--allow 'POST github.com/a/b.git/git-receive-pack'".into()))
        );
        assert_eq!(
            judge(&policy, "POST api.github.com /gists'$(x)"),
            Err(Some("--allow 'POST api.github.com'".into()))
        );
    }

    #[test]
    fn n8_the_go_proxy_is_never_sent_to_a_strangers_host() {
        let policy = preset(Preset::Balanced, &[]);
        for start in ["proxy.golang.org ", "proxy.golang.org /sumdb/sum.golang.org/lookup", "sum.golang.org /lookup"] {
            assert!(judge(&policy, &format!("GET {start}/github.com/a/b/@v/list")).is_ok(), "{start}");
            assert!(judge(&policy, &format!("GET {start}/github.com.drop.test/data/@v/list")).is_err(), "{start}");
        }
    }

    #[test]
    fn n7_a_path_rule_takes_only_plain_paths() {
        let policy = preset(Preset::Locked, &["a.test/public/*"]);
        for path in ["a..b/c", "@scope%2fname"] {
            assert!(judge(&policy, &format!("GET a.test /public/{path}")).is_ok());
        }
        for path in ["../x", "%2E%2e/x", "..;/x", "..%2fx", "..\\x", "%252e%252e/x", "./x", "@a%2f..%2f..%2fx"] {
            assert_eq!(judge(&policy, &format!("GET a.test /public/{path}")), Err(None), "{path}");
        }
    }

    #[test]
    fn deny_wins_however_the_path_is_spelt_and_on_every_port() {
        let policy = Policy {
            deny: rules(&["DELETE a.test/admin/*", "*.b.test"]),
            tunnel: rules(&["a.test", "x.b.test:22"]),
            ..preset(Preset::Open, &["x.b.test"])
        };
        for path in ["/admin/x", "/%61dmin/x", "//Admin/x", "/y/../admin/x", "/admin;a/x"] {
            assert_eq!(judge(&policy, &format!("DELETE a.test {path}")), Err(None), "{path}");
        }
        assert!(judge(&policy, "GET a.test /admin/x").is_ok() && judge(&policy, "DELETE a.test /other").is_ok());
        let raw = |host: &str| policy.check(host.parse().unwrap(), 22, false, None).map_err(|refusal| refusal.reason);
        assert_eq!(raw("x.b.test"), Err("the rule `deny *.b.test` forbids it".into()));
        assert_eq!(raw("c.test"), Ok("open, not inspected".into()));
    }

    proptest! {
        #[test]
        fn a_denial_never_allows_anything(
            preset in prop::sample::select(&[Preset::Locked, Preset::Balanced, Preset::Open][..]),
            texts in prop::collection::vec(r"(GET |PUT )?(\*\.)?([ab]\.)?a\.test(/[xy*]{0,2})?", 3),
            request in r"(GET|PUT) ([ab]\.)?a\.test /[xy]{0,2}",
        ) {
            let mut policy = self::preset(preset, &[&texts[0], &texts[1]]);
            let before = judge(&policy, &request);
            policy.deny = rules(&[&texts[2]]);
            let named_by_denial = judge(&self::preset(Preset::Locked, &[&texts[2]]), &request).is_ok();
            prop_assert!(judge(&policy, &request).is_err() || before.is_ok() && !named_by_denial);
        }
    }
}
