//! The gateway, seen from the process that started it: it gets its configuration and look-ups, and its events are
//! counted. The gateway reads the guest's bytes, so what it sends is not trusted either.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader};
use std::net::ToSocketAddrs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use vmrun_gateway::policy::Policy;
use vmrun_gateway::process::{Answer, Notice};
use vmrun_gateway::{Config, ConnectTo, Event, Host, Outcome, Resolved};
use vmrun_protocol::frame;
use vmrun_vmm::handoff;

use crate::lock;
use crate::role::{Owned, Role};

const MAX_PLACES: usize = 200;
const MAX_REASON_CHARACTERS: usize = 300;
const RESOLVERS: usize = 4;

/// The first thing that went wrong with one destination, and how often something did.
#[derive(Debug, Serialize, Deserialize)]
pub struct Trouble {
    pub host: Host,
    pub port: u16,
    pub refused: bool,
    pub reason: String,
    /// The flag that would allow it.
    pub flag: Option<String>,
    pub count: u64,
}

#[derive(Default)]
pub struct Tally {
    pub reached: BTreeSet<(Host, u16)>,
    pub troubles: BTreeMap<(Host, u16), Trouble>,
    /// How the gateway ended, if it did so before it was told to.
    pub died: Option<String>,
}

/// The certificates that a guest must trust, in PEM.
pub struct Trust {
    pub authority: String,
    /// The authority, and also the host's roots if some connections are not inspected.
    pub bundle: String,
}

pub struct Network {
    process: Owned,
    listener: JoinHandle<Tally>,
    pub trust: Trust,
}

impl Network {
    /// Starts a gateway. Also gives the channel on which it takes a machine's connections.
    pub fn start(policy: Policy, connect_to: Vec<ConnectTo>) -> Result<(Self, OwnedFd)> {
        let (for_machine, for_gateway) = handoff::channel()?;
        let (mut errors, log) = io::pipe()?;
        let (child, channel) = Role::Gateway.start(&[for_gateway.as_fd()], Some(&log))?;
        let mut process = Owned(child);
        drop(log);

        let trust_roots: Vec<_> =
            rustls_native_certs::load_native_certs().certs.iter().map(|root| root.to_vec()).collect();
        // Tools parse the whole bundle each time they start, so it holds only what the guest can meet.
        let roots: String = trust_roots.iter().filter(|_| policy.tunnels()).map(|root| pem(root)).collect();
        let ready =
            frame::write(&channel, &Config { policy, connect_to, trust_roots }).and_then(|()| frame::read(&channel));
        let Ok(Notice::Ready { authority_pem: authority }) = ready else {
            process.end()?;
            bail!("the gateway did not start: {}", io::read_to_string(&mut errors)?.trim());
        };
        let listener = thread::Builder::new().spawn(move || listen(channel)).context("cannot start a thread")?;
        Ok((Self { process, listener, trust: Trust { bundle: format!("{authority}{roots}"), authority } }, for_machine))
    }

    pub fn stop(mut self) -> Tally {
        let died = self.process.0.try_wait().ok().flatten().map(|status| status.to_string());
        let _ = self.process.end();
        Tally { died, ..self.listener.join().unwrap_or_default() }
    }
}

fn pem(der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

fn listen(channel: UnixStream) -> Tally {
    let mut tally = Tally::default();
    let Ok(answers) = channel.try_clone().map(Mutex::new).map(Arc::new) else { return tally };
    let (questions, waiting) = mpsc::sync_channel::<Host>(4096);
    let waiting = Arc::new(Mutex::new(waiting));
    for _ in 0..RESOLVERS {
        let (waiting, answers) = (waiting.clone(), answers.clone());
        thread::spawn(move || {
            while let Ok(host) = { lock(&waiting).recv() } {
                let result = resolve(&host).map_err(|error| error.to_string());
                let _ = frame::write(&*lock(&answers), &Answer { host, result });
            }
        });
    }
    let mut reader = BufReader::new(channel);
    while let Ok(notice) = frame::read(&mut reader) {
        match notice {
            Notice::Resolve(host) => drop(questions.send(host)),
            Notice::Event(event) => tally.add(event),
            Notice::Ready { .. } => break,
        }
    }
    tally
}

/// Uses the host's own resolver, so that names on a VPN work.
fn resolve(host: &Host) -> io::Result<Resolved> {
    let addresses = (host.bare(), 0).to_socket_addrs()?.map(|address| address.ip()).collect();
    let own_networks = if_addrs::get_if_addrs()?.into_iter().filter_map(|interface| {
        let prefix = match &interface.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        IpNet::new(interface.ip(), prefix).ok()
    });
    Ok(Resolved { addresses, own_networks: own_networks.collect() })
}

impl Tally {
    fn add(&mut self, Event { host, port, outcome }: Event) {
        let place = (host.clone(), port);
        let (refused, reason, flag) = match outcome {
            Outcome::Reached => return self.reached.extend((self.reached.len() < MAX_PLACES).then_some(place)),
            Outcome::Refused(refusal) => (true, refusal.reason.clone(), refusal.flag()),
            Outcome::Failed(reason) => (false, reason, None),
        };
        if self.troubles.len() < MAX_PLACES || self.troubles.contains_key(&place) {
            let short = |text: String| text.chars().take(MAX_REASON_CHARACTERS).collect();
            let first = Trouble { host, port, refused, reason: short(reason), flag: flag.map(short), count: 0 };
            self.troubles.entry(place).or_insert(first).count += 1;
        }
    }
}
