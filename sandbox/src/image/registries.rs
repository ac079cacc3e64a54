//! Learns which hosts the package managers use. No registry's name is built in: a builder fetches one package with
//! each client, under the user's own choice of mirrors, and the gateway notes where that led.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use url::Url;
use vmrun_gateway::Rule;
use vmrun_gateway::policy::{Download, Policy, Preset};
use vmrun_rootfs::{Size, recipe};

use super::builder::{Builder, Needs};
use super::{Base, Images, key};
use crate::guest_files;
use crate::network::Network;

/// The pause after the first failure in a row, the second, and so on. The machine may just have been offline, or a
/// registry may be blocked for good, and each try slows a start down.
const RETRY_SECONDS: [u64; 4] = [0, 60, 600, 3600];
/// `npm install` asks for advisories here. It sends only the names and versions of packages.
const NPM_AUDIT: &str = "/*-/npm/v1/security/advisories/bulk";

#[derive(Serialize, Deserialize)]
struct Learned {
    /// The one that npm uses, and then its default if that is another.
    npm_registries: Vec<Url>,
    downloads: Vec<Download>,
    /// How many times in a row a client has failed, and when to try again.
    failures: usize,
    retry_at: Option<Duration>,
}

impl Images<'_> {
    /// The mirrors that the user's own configuration names.
    pub fn named_registries(&self) -> Vec<Download> {
        downloads_from(self.mirrors.urls(), true)
    }

    /// Where the clients were seen to go.
    pub fn learned_registries(&self) -> Result<Vec<Download>> {
        let learned = self.learn()?;
        let npm = downloads_from(learned.npm_registries.iter().take(1), false).into_iter();
        let audit = npm.map(|npm| Download { rule: npm.rule.narrowed(&["POST"], Some(NPM_AUDIT)), ..npm });
        Ok(learned.downloads.into_iter().chain(audit).collect())
    }

    pub(super) fn npm_registries(&self) -> Result<Vec<Url>> {
        Ok(self.learn()?.npm_registries)
    }

    fn learn(&self) -> Result<Learned> {
        let key = key("registries", &[Base::key(self.settings).as_bytes(), &serde_json::to_vec(&self.mirrors)?]);
        let usable = |learned: &Learned| learned.retry_at.is_none_or(|time| crate::since_epoch() < time);
        self.store.get_or_build(&key, self.progress, usable, |draft| {
            let base = &self.base()?;
            self.progress.step("Finding the package registries", Size::Unknown);
            let (network, channel) = self.open_network(self.named_registries())?;
            let files = guest_files::for_network(&network.trust, &self.mirrors);
            let builder =
                Builder::on_base(self, base, draft, Needs { network: Some(channel), files, ..Needs::default() })?;
            let (mut npm_registries, mut failed) = (Vec::new(), false);
            for client in ["npm", "pip"] {
                let mut probe = recipe::probe(client);
                probe
                    .environment
                    .extend(guest_files::network_variables().map(|(name, value)| (name.into(), value.into())));
                if builder.try_run(probe, &mut io::empty(), |line| npm_registries.extend(line.parse::<Url>())).is_err()
                {
                    self.progress
                        .note(&format!("{client} cannot reach its registry from here; a later start tries again"));
                    failed = true;
                }
            }
            npm_registries.dedup();
            let earlier = self.store.get::<Learned>(&key).map_or(0, |learned| learned.failures);
            let pause = Duration::from_secs(RETRY_SECONDS[earlier.min(RETRY_SECONDS.len() - 1)]);
            let (failures, retry_at) =
                if failed { (earlier + 1, Some(crate::since_epoch() + pause)) } else { (0, None) };
            Ok(Learned { npm_registries, downloads: reached(network), failures, retry_at })
        })
    }

    /// A gateway for a builder, which may reach any public address, and these mirrors wherever they are.
    pub(super) fn open_network(&self, mirrors: Vec<Download>) -> Result<(Network, OwnedFd)> {
        Network::start(Policy::new(Preset::Open, Vec::new(), mirrors, None), self.settings.connect_to.clone())
    }
}

pub fn downloads_from<'a>(urls: impl Iterator<Item = &'a Url>, named_by_user: bool) -> Vec<Download> {
    let rules =
        urls.filter_map(|url| Some(Rule::for_host(url.host_str()?.parse().ok()?, url.port_or_known_default()?)));
    rules.map(|rule| Download { rule, named_by_user }).collect()
}

/// Stops a builder's gateway, and gives the hosts that it reached.
pub fn reached(network: Network) -> Vec<Download> {
    let places = network.stop().reached.into_iter();
    places.map(|(host, port)| Download { rule: Rule::for_host(host, port), named_by_user: false }).collect()
}
