//! The kinds of value that settings have, each with the text that it is read from and written as.

use std::fmt;
use std::num::NonZeroU16;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use vmrun_gateway::stored_as_text;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
const LONGEST: Duration = Duration::from_secs(366 * 86_400);

/// A size such as `512M` or `4G`, in whole mebibytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd)]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.trim().to_ascii_uppercase();
        let (number, unit) = upper.split_at(upper.find(|character: char| character.is_ascii_alphabetic()).unwrap_or(0));
        let mib = match unit.trim_end_matches('B').trim_end_matches('I') {
            "M" => Some(1),
            "G" => Some(1 << 10),
            "T" => Some(1 << 20),
            _ => None,
        };
        let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
        let size = || {
            let scaled = format!("{whole}{fraction}").parse::<u64>().ok()?.checked_mul(mib?)?;
            (scaled / 10u64.checked_pow(fraction.len().try_into().ok()?)?).checked_mul(MIB)
        };
        size().map(Self).ok_or_else(|| format!("{text:?} is not a size such as 512M or 4G"))
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_multiple_of(GIB) {
            write!(formatter, "{}G", self.0 / GIB)
        } else {
            write!(formatter, "{}M", self.0 / MIB)
        }
    }
}

stored_as_text!(Bytes);

/// A length of time such as `8h` or `1h30m`.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span =
            humantime::parse_duration(text).ok().filter(|span| (Duration::from_secs(1)..=LONGEST).contains(span));
        span.map(Self).ok_or_else(|| format!("{text:?} is not a time from 1s to 366d, such as 90s, 30m or 8h"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(formatter)
    }
}

stored_as_text!(Span);

#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Dollars(pub f64);

impl TryFrom<f64> for Dollars {
    type Error = String;

    fn try_from(amount: f64) -> Result<Self, String> {
        (amount > 0.0 && amount.is_finite())
            .then_some(Self(amount))
            .ok_or_else(|| "a budget is more than 0 dollars".into())
    }
}

impl From<Dollars> for f64 {
    fn from(dollars: Dollars) -> Self {
        dollars.0
    }
}

impl FromStr for Dollars {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = text.trim_start_matches('$').parse::<f64>();
        amount.map_err(|_| format!("{text:?} is not a number of dollars, such as 20 or 2.50"))?.try_into()
    }
}

/// `[HOSTPORT:]PORT`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Publish {
    /// With 0, the system chooses.
    pub host: u16,
    pub guest: NonZeroU16,
}

impl FromStr for Publish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, guest) = text.split_once(':').unwrap_or((text, text));
        let ports = host.parse().ok().zip(guest.parse().ok());
        ports.map(|(host, guest)| Self { host, guest }).ok_or_else(|| {
            format!("{text:?} is not [HOSTPORT:]PORT, such as 3000 or 8080:3000; it is always on the host's loopback")
        })
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.guest)
    }
}

stored_as_text!(Publish);

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn prints_as_itself<T: FromStr<Err = String> + ToString + PartialEq>(text: &str) -> bool {
        text.parse::<T>().ok().is_none_or(|value| value.to_string().parse() == Ok(value))
    }

    proptest! {
        #[test]
        fn what_parses_prints_as_itself(size in "[0-9.]{0,22} ?[mGTk]?(iB|b)?", other in "[0-9:hms]{0,8}") {
            prop_assert!(prints_as_itself::<Bytes>(&size));
            prop_assert!(prints_as_itself::<Span>(&other) && prints_as_itself::<Publish>(&other));
        }
    }
}
