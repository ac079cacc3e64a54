//! The credentials that the gateway adds for a sandbox, other than the model's: `--secret`, and registries' logins.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use url::Url;
use vmrun_gateway::{Loan, Rule, Secret, stored_as_text};
use vmrun_rootfs::registries::{Login, Proof};

use crate::advise;
use crate::secrets::{self, Secrets};

/// What the guest holds in place of a secret.
pub const PLACEHOLDER: &str = "the-secret-is-outside-vmrun";
/// A shorter password could occur in a package by chance, and masking it would spoil the download.
const SHORTEST_MASKED: usize = 12;

/// `VAR@HOST[:HEADER]`. In place of the host, any rule without a wildcard narrows where the secret goes.
#[derive(Debug, Clone, PartialEq)]
pub struct SecretFlag {
    pub variable: String,
    pub rule: Rule,
    header: Option<String>,
}

impl FromStr for SecretFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (variable, place) = text.split_once('@').filter(|(variable, _)| secrets::is_variable(variable)).ok_or(
            "expected VAR@HOST[:HEADER], such as API_TOKEN@api.example.com; the value comes from the variable or `vmrun secret set`",
        )?;
        let is_header = |name: &str| {
            name.starts_with(|first: char| first.is_ascii_alphabetic())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let (rule, header) = match place.rsplit_once(':') {
            Some((rule, header)) if is_header(header) => (rule.parse::<Rule>()?, Some(header.to_ascii_lowercase())),
            _ => (place.parse()?, None),
        };
        rule.exact_host().ok_or("a secret is lent for one exact host")?;
        Ok(Self { variable: variable.into(), rule, header })
    }
}

impl fmt::Display for SecretFlag {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}@{}", self.variable, self.rule)?;
        self.header.iter().try_for_each(|header| write!(formatter, ":{header}"))
    }
}

stored_as_text!(SecretFlag);

impl SecretFlag {
    pub(crate) fn loan(&self, secrets: &Secrets) -> Result<Loan> {
        let name = &self.variable;
        let missing = || {
            advise(
                format!("--secret names {name}, which is not set"),
                format!("set it, or run `vmrun secret set {name}`"),
            )
        };
        Ok(Loan {
            name: name.clone(),
            routes: vec![self.rule.clone()],
            except: Vec::new(),
            header: self.header.clone().unwrap_or("authorization".into()),
            prefix: if self.header.is_some() { "" } else { "Bearer " }.into(),
            secret: secrets::checked(name, &secrets.find(name)?.ok_or_else(missing)?)?,
            decoded: None,
            downloads_only: false,
            without_tls: false,
        })
    }
}

/// Gives `None` for a login that no header can carry.
pub fn of_registry(login: &Login) -> Option<Loan> {
    let reads = |url: &Url| -> Option<Rule> {
        format!("GET,HEAD {}:{}{}*", url.host_str()?, url.port_or_known_default()?, url.path()).parse().ok()
    };
    let (prefix, secret, decoded) = match &login.proof {
        Proof::Bearer(token) => ("Bearer ", token.clone(), None),
        Proof::Raw(value) => value
            .split_at_checked(value.rfind(' ').map_or(0, |space| space + 1))
            .map(|(prefix, token)| (prefix, token.into(), None))?,
        Proof::Basic(name, password) => {
            let token = if password.is_empty() { name } else { password };
            let decoded = Secret::new(token).filter(|_| token.len() >= SHORTEST_MASKED);
            ("Basic ", BASE64_STANDARD.encode(format!("{name}:{password}")), decoded)
        }
    };
    Some(Loan {
        name: format!("{}'s login", login.client),
        routes: login.places.iter().map(reads).collect::<Option<_>>()?,
        except: login.except.iter().map(reads).collect::<Option<_>>()?,
        header: "authorization".into(),
        prefix: prefix.into(),
        secret: Secret::new(&secret)?,
        decoded,
        downloads_only: true,
        without_tls: login.places.first()?.scheme() == "http",
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_port_is_told_from_a_header_and_a_value_is_never_repeated() {
        let parts = |text: &str| text.parse::<SecretFlag>().map(|flag| (flag.rule.to_string(), flag.header));
        assert_eq!(parts("A@a.test:8443"), Ok(("a.test:8443".into(), None)));
        assert_eq!(parts("A@GET a.test:8443/v1/*:X-Key"), Ok(("GET a.test:8443/v1/*".into(), Some("x-key".into()))));
        assert!(parts("A@*.a.test").is_err() && !parts("A=canary@a.test").unwrap_err().contains("canary"));
    }

    proptest! {
        #[test]
        fn what_parses_prints_as_itself(text in "[A1]{0,2}@(GET )?[a.]{1,3}(:[1x]{1,2})?(/[a:]{0,3})?(:[1x])?") {
            if let Ok(flag) = text.parse::<SecretFlag>() {
                prop_assert_eq!(flag.to_string().parse(), Ok(flag));
            }
        }
    }
}
