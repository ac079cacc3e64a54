//! Learns which hosts the package managers use. No registry's name is built in: a builder fetches one package with
//! each client, under the user's own choice of mirrors, and the gateway notes where that led.

use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{io, thread};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use url::Url;
use vmrun_gateway::policy::{Download, Policy, Preset};
use vmrun_gateway::{Config, Rule};
use vmrun_rootfs::registries::{Login, Mirrors, Sources};
use vmrun_rootfs::{Size, recipe};

use super::builder::{Builder, Needs};
use super::{Base, Images, Stack, key, script_identity};
use crate::network::Network;
use crate::settings::Settings;
use crate::{Advice, Folders, loans};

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

impl Learned {
    fn key(settings: &Settings, mirrors: &Mirrors) -> Result<String> {
        let probe = script_identity([&recipe::probe("")]);
        Ok(key("registries", &[Base::key(settings).as_bytes(), &probe, &serde_json::to_vec(mirrors)?]))
    }

    fn allowed(self) -> Vec<Download> {
        let npm = downloads_from(self.npm_registries.iter().take(1), false).into_iter();
        let audit = npm.map(|npm| Download { rule: npm.rule.narrowed(&["POST"], Some(NPM_AUDIT)), ..npm });
        self.downloads.into_iter().chain(audit).collect()
    }
}

pub fn users_registries(folders: &Folders) -> (Mirrors, Vec<Login>) {
    let variable = |name: &str| std::env::var(name).ok();
    Mirrors::of_user(&Sources {
        variable: &variable,
        home: &folders.home,
        config: &folders.config_home,
        root: "/".as_ref(),
    })
}

/// Those that have been learned so far. It builds nothing.
pub fn known_registries(folders: &Folders, settings: &Settings) -> Result<Vec<Download>> {
    let (store, key) = (folders.store()?, Learned::key(settings, &users_registries(folders).0)?);
    let apt = store.get::<Base>(&Base::key(settings)).map(|base| base.apt);
    Ok(apt.into_iter().chain(store.get(&key).map(Learned::allowed)).flatten().collect())
}

impl Images<'_> {
    /// Where the clients other than `apt` were seen to go. Only the balanced preset allows them.
    pub fn registries(&self) -> Result<Vec<Download>> {
        Ok(self.learn()?.allowed())
    }

    /// The same for a kept sandbox, which needs nothing from the cache and so must start whatever happens to that.
    /// Learning takes the base, which is not worth building again if something is `known` from its last start.
    pub fn registries_again(&self, known: Vec<Download>) -> Vec<Download> {
        if !known.is_empty() && self.store.get::<Base>(&Base::key(self.settings)).is_none() {
            return known;
        }
        self.registries().unwrap_or_else(|error| {
            let cause = Advice::of(&error).message;
            self.progress.note(&format!("some package registries may be refused until the next start: {cause}"));
            known
        })
    }

    /// For a builder on `base`, with the user's mirrors and that base's apt.
    pub(super) fn network_for_packages(&self, base: &Base) -> Result<(Network, OwnedFd)> {
        self.open_network([downloads_from(self.mirrors.urls(), true), base.apt.clone()].concat())
    }

    pub(super) fn npm_registries(&self) -> Result<Vec<Url>> {
        Ok(self.learn()?.npm_registries)
    }

    fn learn(&self) -> Result<Learned> {
        let key = Learned::key(self.settings, &self.mirrors)?;
        let usable = |learned: &Learned| learned.retry_at.is_none_or(|time| crate::since_epoch() < time);
        self.store.get_or_build(&key, self.progress, usable, |draft| {
            let base = &self.base()?;
            self.progress.step("Finding the package registries", Size::Unknown);
            let (network, channel) = self.network_for_packages(base)?;
            let builder =
                Builder::start(self, &Stack::of(base), draft, Needs::default().with_network(self, &network, channel))?;
            let probe = &|client| {
                let mut named = Vec::new();
                let ran =
                    builder.try_run(recipe::probe(client), &mut io::empty(), |line| named.extend(line.parse::<Url>()));
                (named, ran.is_err().then_some(client))
            };
            let probed = thread::scope(|scope| {
                let running = ["npm", "yarn", "pip", "cargo"].map(|client| scope.spawn(move || probe(client)));
                running.map(|thread| thread.join().expect("the thread does not panic"))
            });
            let mut failed = false;
            for client in probed.iter().filter_map(|(_, failure)| *failure) {
                self.progress.note(&format!("{client} cannot reach its registry from here; a later start tries again"));
                failed = true;
            }
            let [(mut npm_registries, _), (yarn_registries, _), ..] = probed;
            npm_registries.dedup();
            let earlier = self.store.get::<Learned>(&key).map_or(0, |learned| learned.failures);
            let pause = Duration::from_secs(RETRY_SECONDS[earlier.min(RETRY_SECONDS.len() - 1)]);
            let (failures, retry_at) =
                if failed { (earlier + 1, Some(crate::since_epoch() + pause)) } else { (0, None) };
            let downloads = [reached(network), downloads_from(yarn_registries.iter(), false)].concat();
            Ok(Learned { npm_registries, downloads, failures, retry_at })
        })
    }

    /// A gateway for a builder, which may reach any public address, and these mirrors wherever they are.
    pub(super) fn open_network(&self, mirrors: Vec<Download>) -> Result<(Network, OwnedFd)> {
        let loans = self.logins.iter().filter_map(loans::of_registry).collect();
        let policy = Policy { preset: Preset::Open, registries: mirrors, loans, ..Policy::default() };
        Network::start(Config { policy, connect_to: self.settings.connect_to.clone(), ..Config::default() })
    }
}

pub fn downloads_from<'a>(urls: impl Iterator<Item = &'a Url>, named_by_user: bool) -> Vec<Download> {
    let rules =
        urls.filter_map(|url| Some(Rule::for_host(url.host_str()?.parse().ok()?, url.port_or_known_default()?)));
    rules.map(|rule| Download { rule, named_by_user }).collect()
}

/// Stops a builder's gateway, and gives the hosts that it reached.
pub fn reached(network: Network) -> Vec<Download> {
    network.stop();
    let places = network.places().into_iter().filter(|place| place.reached > 0);
    places.map(|place| Download { rule: Rule::for_host(place.host, place.port), named_by_user: false }).collect()
}
