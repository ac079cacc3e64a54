//! What users write to name destinations: rules, and `--connect-to`.

use std::fmt;
use std::str::FromStr;

use crate::{Host, Target, stored_as_text};

/// `[METHOD[,METHOD] ]HOST[:PORT][/PATH-GLOB]`. A host may start with `*.`, and a `*` in the path matches anything.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rule {
    /// Empty for all methods.
    pub(crate) methods: Vec<String>,
    pub(crate) host: Host,
    pub(crate) subdomains: bool,
    /// `None` for 80 and 443.
    pub(crate) port: Option<u16>,
    pub(crate) path: Option<String>,
}

impl Rule {
    /// A rule for one host and port, with all methods and paths.
    pub fn for_host(host: Host, port: u16) -> Self {
        Self {
            methods: Vec::new(),
            host,
            subdomains: false,
            port: (port != 80 && port != 443).then_some(port),
            path: None,
        }
    }

    pub fn narrowed(self, methods: &[&str], path: Option<&str>) -> Self {
        Self { methods: methods.iter().map(|&method| method.into()).collect(), path: path.map(Into::into), ..self }
    }

    /// Whether allowing it also lets its host have a private address.
    pub fn may_be_private(&self) -> bool {
        !self.subdomains && (self.methods.is_empty() || self.port.is_some())
    }

    /// The one host that it names, unless it has a wildcard.
    pub fn exact_host(&self) -> Option<&Host> {
        (!self.subdomains).then_some(&self.host)
    }

    /// As a shell reads it back.
    pub fn for_shell(&self) -> String {
        let text = self.to_string();
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-@%:+".contains(&byte));
        if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
    }

    /// Whether it is about all methods and paths.
    pub(crate) fn is_whole(&self) -> bool {
        self.methods.is_empty() && self.path.is_none()
    }

    pub(crate) fn only_reads(&self) -> bool {
        !self.methods.is_empty() && self.methods.iter().all(|method| method == "GET" || method == "HEAD")
    }

    pub fn names(&self, host: &Host) -> bool {
        if self.subdomains { host.is_subdomain_of(&self.host) } else { *host == self.host }
    }

    pub(crate) fn covers(&self, target: &Target) -> bool {
        self.port.map_or(matches!(target.port, 80 | 443), |port| port == target.port) && self.names(&target.host)
    }

    pub(crate) fn takes(&self, method: &str) -> bool {
        self.methods.is_empty() || self.methods.iter().any(|own| own == method)
    }

    pub(crate) fn matches(&self, target: &Target, method: &str, path: &str) -> bool {
        self.covers(target)
            && self.takes(method)
            && self.path.as_ref().is_none_or(|glob| crate::path::matches(path, glob))
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Some((_, rest)) = text.split_once("://") {
            return Err(format!("a rule has no scheme; write {:?}", rest.trim_end_matches('/')));
        }
        let (methods, place) = text.rsplit_once(' ').unwrap_or(("", text));
        let methods: Vec<_> =
            methods.split([',', ' ']).filter(|method| !method.is_empty()).map(str::to_uppercase).collect();
        if let Some(odd) = methods.iter().find(|method| !method.bytes().all(|byte| byte.is_ascii_uppercase())) {
            return Err(format!("{odd:?} is not an HTTP method; a rule is [METHOD[,METHOD] ]HOST[:PORT][/PATH]"));
        }
        let (authority, path) = place.split_at(place.find('/').unwrap_or(place.len()));
        if !path.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte)) {
            return Err("a rule's path is written as in a URL, without a query".into());
        }
        if authority == "*" {
            return Err("a rule names a host; `--net open` allows them all".into());
        }
        let parent = authority.strip_prefix("*.");
        let (host, port) = match fields(parent.unwrap_or(authority))[..] {
            [host] => (host.parse::<Host>()?, None),
            [host, number] => (host.parse()?, Some(port(number)?)),
            _ => return Err("an IPv6 address goes in brackets".into()),
        };
        if parent.is_some() && host.address().is_some() {
            return Err("an address has no subdomains".into());
        }
        Ok(Self { methods, host, subdomains: parent.is_some(), port, path: (!path.is_empty()).then(|| path.into()) })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.methods.is_empty() {
            write!(formatter, "{} ", self.methods.join(","))?;
        }
        write!(formatter, "{}{}", if self.subdomains { "*." } else { "" }, self.host)?;
        if let Some(port) = self.port {
            write!(formatter, ":{port}")?;
        }
        formatter.write_str(self.path.as_deref().unwrap_or_default())
    }
}

stored_as_text!(Rule);

/// `HOST[:PORT]`, whose bytes are passed on unread.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tunnel(pub(crate) Rule);

impl FromStr for Tunnel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rule: Rule = text.parse()?;
        if rule.is_whole() {
            Ok(Self(rule))
        } else {
            Err("a tunnel is HOST[:PORT]; nothing sees its methods or paths".into())
        }
    }
}

impl fmt::Display for Tunnel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

stored_as_text!(Tunnel);

/// `HOST:PORT:ADDRESS:PORT`, as in curl. An empty field matches anything, or changes nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConnectTo {
    from: (Option<Host>, Option<u16>),
    to: (Option<Host>, Option<u16>),
}

impl ConnectTo {
    /// Where to dial in place of this host and port, if this is about them.
    pub fn redirect(&self, host: Host, port: u16) -> Option<(Host, u16)> {
        self.apply(&Target { host, port }).map(|(target, _)| (target.host, target.port))
    }

    /// Where to dial in place of `target`, and whether the user named that host.
    pub(crate) fn apply(&self, target: &Target) -> Option<(Target, bool)> {
        let matches = self.from.0.as_ref().is_none_or(|host| *host == target.host)
            && self.from.1.is_none_or(|port| port == target.port);
        let host = self.to.0.as_ref().unwrap_or(&target.host).clone();
        matches.then(|| (Target { host, port: self.to.1.unwrap_or(target.port) }, self.to.0.is_some()))
    }
}

impl FromStr for ConnectTo {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [from_host, from_port, to_host, to_port] = fields(text)[..] else {
            return Err("expected HOST:PORT:ADDRESS:PORT, such as api.test:443:127.0.0.1:8443".into());
        };
        let side = |host: &str, number: &str| -> Result<_, String> {
            Ok((
                (!host.is_empty()).then(|| host.parse()).transpose()?,
                (!number.is_empty()).then(|| port(number)).transpose()?,
            ))
        };
        Ok(Self { from: side(from_host, from_port)?, to: side(to_host, to_port)? })
    }
}

impl fmt::Display for ConnectTo {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sides = [&self.from, &self.to].map(|(host, port)| {
            [host.as_ref().map(Host::to_string), port.map(|port| port.to_string())].map(Option::unwrap_or_default)
        });
        formatter.write_str(&sides.as_flattened().join(":"))
    }
}

stored_as_text!(ConnectTo);

/// Splits at the colons that are outside brackets.
fn fields(text: &str) -> Vec<&str> {
    let mut in_brackets = false;
    let is_separator = |character| {
        in_brackets = (in_brackets || character == '[') && character != ']';
        character == ':' && !in_brackets
    };
    text.split(is_separator).collect()
}

fn port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn target(host: &str, port: u16) -> Target {
        Target { host: host.parse().unwrap(), port }
    }

    #[test]
    fn n3_a_wildcard_matches_whole_labels_on_the_rules_ports() {
        let rule: Rule = "*.ok.test".parse().unwrap();
        assert!(rule.covers(&target("a.b.ok.test", 443)) && rule.covers(&target("a.ok.test", 80)));
        for (host, port) in [("xok.test", 443), ("ok.test", 443), ("a.ok.test.evil.test", 443), ("a.ok.test", 8443)] {
            assert!(!rule.covers(&target(host, port)), "{host}:{port}");
        }
    }

    #[test]
    fn methods_and_paths_narrow_a_rule() {
        let rule: Rule = "get, POST [::1]:8080/v1/*".parse().unwrap();
        let place = target("[::1]", 8080);
        assert!(rule.matches(&place, "GET", "/v1/a/b"));
        assert!(!rule.matches(&place, "PUT", "/v1/a") && !rule.matches(&place, "GET", "/v2/a"));
    }

    #[test]
    fn mistakes_say_what_to_write() {
        assert_eq!("https://a.test/".parse::<Rule>().unwrap_err(), "a rule has no scheme; write \"a.test\"");
        assert!("*".parse::<Rule>().unwrap_err().contains("--net open"));
        assert!("a.test b.test".parse::<Rule>().unwrap_err().contains("not an HTTP method"));
    }

    #[test]
    fn connect_to_fills_empty_fields_as_curl_does() {
        let apply = |text: &str| text.parse::<ConnectTo>().unwrap().apply(&target("a.test", 443));
        assert_eq!(apply("a.test:443:[::1]:9"), Some((target("[::1]", 9), true)));
        assert_eq!(apply(":::9"), Some((target("a.test", 9), false)));
        assert_eq!(apply("a.test:80:127.0.0.1:9"), None);
    }

    proptest! {
        #[test]
        fn what_parses_prints_as_itself(text in r"(GET |a,b )?(\*\.)?[ab1.:\[\]]{0,9}(/[a*?]{0,3})?") {
            if let Ok(rule) = text.parse::<Rule>() {
                prop_assert_eq!(rule.to_string().parse(), Ok(rule));
            }
            if let Ok(connect_to) = text.parse::<ConnectTo>() {
                prop_assert_eq!(connect_to.to_string().parse(), Ok(connect_to));
            }
        }
    }
}
