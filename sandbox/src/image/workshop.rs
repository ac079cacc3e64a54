//! A builder that runs a project's own code. It has the tree and the network policy that a sandbox would, and no
//! credential but those for reading the user's package registries.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result};
use vmrun_gateway::policy::Preset;
use vmrun_protocol::process::Command;
use vmrun_protocol::{File, disk};
use vmrun_rootfs::Draft;

use super::builder::Builder;
use super::{Base, Images, Stack, Tree};
use crate::network::Network;
use crate::{access, advise};

/// Unless `--timeout` says otherwise.
const TIME_LIMIT: Duration = Duration::from_secs(4 * 3600);

pub struct Workshop {
    pub builder: Builder,
    network: Network,
}

impl Images<'_> {
    pub(super) fn workshop(
        &self,
        base: &Base,
        mut stack: Stack,
        tree: &Tree<'_>,
        draft: &Draft<'_>,
        files: impl IntoIterator<Item = File>,
    ) -> Result<Workshop> {
        let mut config = access::for_build(self.folders, self.settings)?;
        access::allow_registries(&mut config.policy, &base.apt, || self.registries())?;
        let (network, channel) = Network::start(config)?;
        let seed = tree.workspace.seed(tree.snapshot, tree.layer.map(|layer| &layer.contents))?;
        stack.put_on_top(disk::PROJECT, tree.layer.map(|layer| layer.digest.clone()));
        let mut needs = self.needs_for_layer(base, draft)?.with_network(self, &network, channel);
        needs.files.extend(files.into_iter().chain(seed.files.iter().cloned()));
        (needs.memory_mib, needs.output_bytes) = (Some(self.hardware.memory_mib), self.settings.disk_bytes());
        let mut builder = Builder::start(self, &stack, draft, needs)?;
        builder.limit_time(self.settings.timeout.map_or(TIME_LIMIT, |span| span.0));
        tree.workspace.enter(&seed, builder.link()).context("cannot bring the project into the builder")?;
        Ok(Workshop { builder, network })
    }
}

impl Workshop {
    /// A failure has the end of the command's output, and says what the network refused.
    pub fn run(
        &self,
        what: &str,
        command: Command,
        input: &mut (dyn Read + Send),
        on_line: impl FnMut(&str),
    ) -> Result<()> {
        self.builder.try_run(command, input, on_line).map_err(|error| {
            self.network.stop();
            let places = self.network.places();
            let remedies = places.iter().filter_map(|place| Some(place.refused.as_ref()?.remedy.as_ref()?.flag()));
            let hint = match remedies.take(3).collect::<Vec<_>>().join(" ") {
                flags if flags.is_empty() => "nothing was cached, so the next start tries again".into(),
                _ if self.network.policy().preset == Preset::Locked => {
                    "the network is locked; after one `vmrun image build --net balanced`, starts need none".into()
                }
                flags => {
                    format!("the network refused it something; `vmrun image build {flags}` allows that for the build")
                }
            };
            advise(format!("{what} failed: {error}"), hint)
        })
    }
}
