//! The network log, and its sums for each destination.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vmrun_gateway::{Event, Host, Outcome, Remedy};

use crate::log::Log;

const MAX_PLACES: usize = 500;
const MAX_TEXT_CHARACTERS: usize = 300;

/// One line of the log.
#[derive(Debug, Serialize, Deserialize)]
pub struct Logged {
    /// Seconds since 1970, at its end.
    pub time: u64,
    /// `allowed`, `refused`, `held` or `failed`.
    pub verdict: String,
    pub method: Option<String>,
    pub host: Host,
    pub port: u16,
    /// Without its query.
    pub path: Option<String>,
    pub status: Option<u16>,
    /// The rule that allowed it, or else why it did not go through.
    pub rule: String,
    pub remedy: Option<Remedy>,
    pub sent: u64,
    pub received: u64,
    pub dropped_credential: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Place {
    pub host: Host,
    pub port: u16,
    pub reached: u64,
    pub sent: u64,
    pub received: u64,
    pub refused: Option<Trouble>,
    pub failed: Option<Trouble>,
}

/// The first of one kind of thing that went wrong, and how often one did.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Trouble {
    pub request: Option<String>,
    pub reason: String,
    pub remedy: Option<Remedy>,
    pub count: u64,
}

impl Place {
    pub fn name(&self) -> String {
        if matches!(self.port, 80 | 443) { self.host.to_string() } else { format!("{}:{}", self.host, self.port) }
    }
}

pub struct Places {
    log: Option<Log>,
    sums: BTreeMap<(Host, u16), Place>,
}

impl Places {
    pub fn new(log: Option<Log>) -> Self {
        Self { log, sums: BTreeMap::new() }
    }

    pub fn list(&self) -> Vec<Place> {
        self.sums.values().cloned().collect()
    }

    pub fn add(&mut self, event: &Event) {
        let line = Logged::of(event);
        if let Some((log, mut bytes)) = self.log.as_mut().zip(serde_json::to_vec(&line).ok()) {
            bytes.push(b'\n');
            log.add(&bytes);
        }
        let key = (line.host.clone(), line.port);
        // Made-up names, which are refused, must not crowd out the places that were reached.
        let room = if line.verdict == "allowed" { 2 * MAX_PLACES } else { MAX_PLACES };
        if line.verdict == "held" || self.sums.len() >= room && !self.sums.contains_key(&key) {
            return;
        }
        let Logged { host, port, method, path, rule: reason, remedy, sent, received, .. } = line;
        let place = self.sums.entry(key).or_insert(Place {
            host,
            port,
            reached: 0,
            sent: 0,
            received: 0,
            refused: None,
            failed: None,
        });
        (place.sent, place.received) = (place.sent.saturating_add(sent), place.received.saturating_add(received));
        let first = Trouble {
            request: method.zip(path).map(|(method, path)| format!("{method} {path}")),
            reason,
            remedy,
            count: 0,
        };
        *match event.outcome {
            Outcome::Refused(_) => &mut place.refused.get_or_insert(first).count,
            Outcome::Failed(_) => &mut place.failed.get_or_insert(first).count,
            _ => &mut place.reached,
        } += 1;
    }
}

impl Logged {
    fn of(event: &Event) -> Self {
        let short = |text: &String| format!("{text:.MAX_TEXT_CHARACTERS$}");
        let (verdict, rule, remedy) = match &event.outcome {
            Outcome::Reached(rule) => ("allowed", rule, None),
            Outcome::Refused(why) => ("refused", &why.reason, why.remedy.clone()),
            Outcome::Held(why) => ("held", &why.reason, why.remedy.clone()),
            Outcome::Failed(why) => ("failed", &why.reason, why.remedy.clone()),
        };
        let (method, path) = event.request.as_ref().map(|(method, path)| (short(method), short(path))).unzip();
        let &Event { port, status, sent, received, dropped_credential, .. } = event;
        Self {
            time: crate::since_epoch().as_secs(),
            verdict: verdict.into(),
            method,
            host: event.host.clone(),
            port,
            path,
            status,
            rule: short(rule),
            remedy: remedy.filter(|remedy| remedy.flag().len() < 2 * MAX_TEXT_CHARACTERS),
            sent,
            received,
            dropped_credential,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn n9_refused_places_cannot_crowd_out_those_that_were_reached() {
        let (mut places, refused) = (Places::new(None), Outcome::Refused(vmrun_gateway::Refusal::new("no")));
        for (first, outcome, kept) in [(0, refused, 500), (2000, Outcome::Reached("rule".into()), 1000)] {
            (first..first + 2000)
                .for_each(|port| places.add(&Event::new("a.test".parse().unwrap(), port, outcome.clone())));
            assert_eq!(places.list().len(), kept);
        }
    }
}
