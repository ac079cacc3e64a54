//! What a sandbox may reach. Nothing here does I/O, and whatever no rule allows is refused.

use serde::{Deserialize, Serialize};

use crate::{Host, Refusal, Rule, Secret, Target};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Preset {
    #[serde(alias = "allow-all")]
    Open,
    #[default]
    Balanced,
    #[serde(alias = "deny-all")]
    Locked,
}

/// The default allows nothing.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    open: bool,
    allowed: Vec<Rule>,
    downloads: Vec<Download>,
    model: Option<Model>,
    web_search: bool,
}

/// A place that may be read from. A rule without methods means GET and HEAD.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Download {
    pub rule: Rule,
    /// The user's own configuration names it, so it may have a private address.
    pub named_by_user: bool,
}

/// An agent's model API, and the credential that is lent for it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Model {
    /// The only requests that get the credential, and only over TLS.
    pub routes: Vec<Rule>,
    /// The query parameters that pass. Providers also take keys there.
    pub query: Vec<String>,
    pub header: String,
    /// What precedes the secret in the header, such as `Bearer `.
    pub prefix: String,
    pub secret: Secret,
}

/// Why a request may go ahead, which decides what is done to it.
#[derive(Debug)]
pub(crate) enum Grant<'a> {
    AsItIs,
    Download,
    Model(&'a Model),
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Handling {
    Tunnel,
    Inspect,
    /// HTTP is still spoken, but only to say why not.
    Refuse,
}

impl Policy {
    /// `registries` count only in the balanced preset.
    pub fn new(preset: Preset, allowed: Vec<Rule>, registries: Vec<Download>, model: Option<Model>) -> Self {
        let downloads = match preset {
            Preset::Balanced => registries.into_iter().chain(balanced_downloads()).collect(),
            // The user's own mirrors are private addresses more often than not, which `open` alone would shut.
            Preset::Open => registries.into_iter().filter(|registry| registry.named_by_user).collect(),
            Preset::Locked => Vec::new(),
        };
        Self { open: preset == Preset::Open, allowed, downloads, model, web_search: preset != Preset::Locked }
    }

    /// Whether a guest may meet a server's real certificate.
    pub fn tunnels(&self) -> bool {
        self.open
    }

    pub(crate) fn web_search(&self) -> bool {
        self.web_search
    }

    pub(crate) fn is_model_host(&self, host: &Host) -> bool {
        self.model.iter().flat_map(|model| &model.routes).any(|route| route.host == *host)
    }

    pub(crate) fn handling(&self, target: &Target) -> Handling {
        let routes = self.model.iter().flat_map(|model| &model.routes);
        let downloads = self.downloads.iter().map(|download| &download.rule);
        if self.allowed.iter().chain(routes).chain(downloads).any(|rule| rule.covers(target)) {
            Handling::Inspect
        } else if self.open {
            Handling::Tunnel
        } else {
            Handling::Refuse
        }
    }

    /// Only an exact host and port from the user opens a private address. A wildcard or a preset never does.
    pub(crate) fn may_be_private(&self, target: &Target) -> bool {
        let mirrors = self.downloads.iter().filter(|download| download.named_by_user).map(|download| &download.rule);
        self.allowed.iter().chain(mirrors).any(|rule| !rule.subdomains && rule.covers(target))
    }

    pub(crate) fn judge(&self, target: &Target, tls: bool, method: &str, path: &str) -> Result<Grant<'_>, Refusal> {
        let plain = is_plain(path);
        let matches = |rule: &Rule| rule.matches(target, method, path) && (plain || rule.path.is_none());
        if let Some(model) = &self.model
            && tls
            && model.routes.iter().any(matches)
        {
            return Ok(Grant::Model(model));
        }
        // On a private host, `open` adds nothing to what the user's own rule says.
        if self.allowed.iter().any(matches) || self.open && !self.may_be_private(target) {
            return Ok(Grant::AsItIs);
        }
        let reads = matches!(method, "GET" | "HEAD");
        if self.downloads.iter().any(|Download { rule, .. }| (reads || !rule.methods.is_empty()) && matches(rule)) {
            return Ok(Grant::Download);
        }
        let host = Rule::for_host(target.host.clone(), target.port);
        Err(match self.handling(target) {
            Handling::Inspect if !plain => Refusal::new("its path has a dot segment or an encoded separator"),
            Handling::Inspect => {
                Refusal::new(format!("no rule allows this {method:.16} request")).unless(narrowest(host, method, path))
            }
            _ => Refusal::new("this host is not allowed").unless(if reads {
                host.narrowed(&["GET", "HEAD"], None)
            } else {
                host
            }),
        })
    }
}

/// The rule for just this request, leaving out what would not be safe to paste into a shell.
pub(crate) fn narrowest(host: Rule, method: &str, path: &str) -> Rule {
    let is_safe =
        path.len() <= 200 && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-~@%:+".contains(&byte));
    let is_method = method.len() <= 16 && method.bytes().all(|byte| byte.is_ascii_uppercase());
    let methods = if is_method { &[method][..] } else { &[] };
    host.narrowed(methods, (is_safe && path.starts_with('/') && !path.contains("://")).then_some(path))
}

/// Whether every server would read this path as a glob does.
fn is_plain(path: &str) -> bool {
    let path = path.to_ascii_lowercase().replace("%2e", ".").replace("%3b", ";");
    let is_dots = |segment: &str| matches!(segment.split(';').next(), Some("." | ".."));
    !["%2f", "%5c", "%25", "%00", "\\", ";"].iter().any(|odd| path.contains(odd)) && !path.split('/').any(is_dots)
}

fn balanced_downloads() -> impl Iterator<Item = Download> {
    let lines =
        include_str!("../presets/balanced.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| Download { rule: line.parse().expect("a test parses the preset"), named_by_user: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(policy: &Policy, request: &str) -> Result<String, Option<String>> {
        let [method, host, path] = request.split(' ').collect::<Vec<_>>()[..] else { panic!("{request}") };
        let verdict = policy.judge(&Target { host: host.parse().unwrap(), port: 443 }, true, method, path);
        verdict.map(|grant| format!("{grant:?}")).map_err(|refusal| refusal.allow.map(|rule| rule.to_string()))
    }

    fn preset(preset: Preset, allowed: &[&str]) -> Policy {
        Policy::new(preset, allowed.iter().map(|rule| rule.parse().unwrap()).collect(), Vec::new(), None)
    }

    #[test]
    fn n1_an_empty_policy_allows_nothing() {
        for policy in [Policy::default(), preset(Preset::Locked, &[])] {
            assert_eq!(judge(&policy, "GET github.com /"), Err(Some("GET,HEAD github.com".into())));
        }
        assert_eq!(judge(&preset(Preset::Locked, &["GET,HEAD github.com"]), "GET github.com /"), Ok("AsItIs".into()));
    }

    #[test]
    fn n8_balanced_fetches_and_never_pushes() {
        let policy = preset(Preset::Balanced, &[]);
        assert_eq!(judge(&policy, "GET github.com /a/b.git/info/refs"), Ok("Download".into()));
        assert_eq!(judge(&policy, "POST github.com /a/b.git/git-upload-pack"), Ok("Download".into()));
        assert_eq!(
            judge(&policy, "POST github.com /a/b.git/git-receive-pack"),
            Err(Some("POST github.com/a/b.git/git-receive-pack".into()))
        );
        assert_eq!(judge(&policy, "POST api.github.com /gists'$(x)"), Err(Some("POST api.github.com".into())));
    }

    #[test]
    fn n7_a_path_rule_takes_only_plain_paths() {
        let policy = preset(Preset::Locked, &["a.test/public/*"]);
        assert!(judge(&policy, "GET a.test /public/a..b/c").is_ok());
        for path in ["../x", "%2E%2e/x", "..;/x", "..%2fx", "..\\x", "%252e%252e/x", "./x"] {
            assert_eq!(judge(&policy, &format!("GET a.test /public/{path}")), Err(None), "{path}");
        }
    }

    #[test]
    fn n4_the_preset_has_no_wildcard_and_no_resolver() {
        assert!(balanced_downloads().count() > 20);
        for Download { rule, .. } in balanced_downloads() {
            assert!(!rule.subdomains && !rule.host.bare().contains("dns"), "{rule}");
            assert!(rule.methods.is_empty() || rule.path.is_some(), "{rule}");
        }
    }
}
