//! A host name or address, parsed once into the one form that is checked, logged and dialled.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use crate::stored_as_text;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Host(Kind);

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Kind {
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub fn address(&self) -> Option<IpAddr> {
        match self.0 {
            Kind::Name(_) => None,
            Kind::Address(address) => Some(address),
        }
    }

    /// The form without brackets, as certificates and resolvers want it.
    pub fn bare(&self) -> String {
        match &self.0 {
            Kind::Name(name) => name.clone(),
            Kind::Address(address) => address.to_string(),
        }
    }

    pub(crate) fn is_subdomain_of(&self, parent: &Self) -> bool {
        let (Kind::Name(name), Kind::Name(parent)) = (&self.0, &parent.0) else { return false };
        name.strip_suffix(parent).is_some_and(|labels| labels.ends_with('.'))
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(address) = text.parse::<Ipv4Addr>() {
            return Ok(Self(Kind::Address(address.into())));
        }
        let bracketed = text.strip_circumfix('[', ']');
        if let Some(address) = bracketed.and_then(|inner| inner.parse::<Ipv6Addr>().ok()) {
            return Ok(Self(Kind::Address(address.into())));
        }
        let name = text.trim_suffix('.').to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers read `2130706433` and `0x7f.1` as addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        if name.len() <= 253 && name.split('.').all(is_label) && !is_number {
            Ok(Self(Kind::Name(name)))
        } else {
            Err(format!("{text:?} is not a host name or an IP address"))
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Address(IpAddr::V6(address)) => write!(formatter, "[{address}]"),
            _ => formatter.write_str(&self.bare()),
        }
    }
}

stored_as_text!(Host);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn n3_spellings_of_one_name_are_equal_and_odd_ones_are_refused() {
        assert_eq!("OK.Test.".parse::<Host>(), "ok.test".parse());
        assert_eq!("[::1]".parse::<Host>().unwrap().address(), Some(Ipv6Addr::LOCALHOST.into()));
        let odd = ["", "a\0.test", "a\r.test", "a%2e.test", "a@b.test", "[a.test]", "ö.test", "a..test", "a.test.."];
        for text in odd.into_iter().chain(["2130706433", "0x7f.1", "127.1", "0177.0.0.1", "1.2.3.4.", "::1"]) {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
        }
    }

    proptest! {
        #[test]
        fn n3_what_parses_prints_as_itself(text in r"[a-cA0-2x.\[\]:%_-]{0,12}") {
            if let Ok(host) = text.parse::<Host>() {
                prop_assert_eq!(host.to_string().parse(), Ok(host));
            }
        }
    }
}
