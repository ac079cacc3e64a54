//! The gateway, seen from the process that started it: it gets its configuration, policy and look-ups, and what it
//! reports is counted. The gateway reads the guest's bytes, so what it sends is not trusted either.

mod places;
mod trust;

use std::io::{self, BufReader};
use std::net::{Shutdown, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, Once};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ipnet::IpNet;
use vmrun_gateway::policy::Policy;
use vmrun_gateway::process::{Notice, Order};
use vmrun_gateway::{Config, Event, Host, Proxies, Resolved, model};
use vmrun_protocol::frame;
use vmrun_vmm::handoff;

use self::places::Places;
pub use self::places::{Logged, Place, Trouble};
pub(crate) use self::trust::{Trust, ca_variables};
use crate::log::Log;
use crate::role::{Owned, Role};
use crate::{advise, lock};

const RESOLVERS: usize = 4;
const ANSWER_TIME: Duration = Duration::from_secs(10);

/// What the gateway's owner may want to act on.
pub(crate) enum Heard {
    Event(Event),
    Model(model::Notice),
    /// The gateway has gone.
    End,
}

pub(crate) struct Network {
    process: Mutex<Owned>,
    orders: Arc<Mutex<UnixStream>>,
    /// The policy, and word that the gateway has taken a new one. That channel closes when the gateway has gone.
    policy: Mutex<(Policy, Receiver<()>)>,
    places: Arc<Mutex<Places>>,
    /// What the gateway has written to its standard error.
    pub log_tail: Arc<Mutex<crate::tail::Tail>>,
    pub trust: Trust,
}

/// A gateway's process that has yet to be told anything.
pub(crate) struct Starting {
    process: Owned,
    channel: UnixStream,
    errors: io::PipeReader,
}

impl Starting {
    /// Also gives the channel on which it takes connections.
    pub fn new() -> Result<(Self, OwnedFd)> {
        let ((for_machine, for_gateway), (errors, errors_input)) = (handoff::channel()?, io::pipe()?);
        let (child, channel) = Role::Gateway.start(&[for_gateway.as_fd()], Some(&errors_input))?;
        Ok((Self { process: Owned(child), channel, errors }, for_machine))
    }

    /// It gets the host's proxy too.
    pub fn configure(
        self,
        config: Config,
        log: Option<Log>,
        heard: impl Fn(Heard) + Send + 'static,
    ) -> Result<Network> {
        let Self { mut process, channel, mut errors } = self;
        let config = Config { proxies: proxies()?, ..config };
        let ready = frame::write(&channel, &config).and_then(|()| frame::read(&channel));
        let Ok(Notice::Ready { authority_pem }) = ready else {
            process.end()?;
            bail!("the gateway did not start: {}", io::read_to_string(&mut errors)?.trim());
        };
        let log_tail = Arc::new(Mutex::default());
        crate::tail::follow(errors, log_tail.clone());
        // Tools parse the whole bundle each time they start, so it holds only what the guest can meet.
        let trust = Trust::new(authority_pem, &if config.policy.tunnels() { trust::host_roots() } else { Vec::new() })?;
        channel.set_write_timeout(Some(ANSWER_TIME))?;
        let (orders, places) = (Arc::new(Mutex::new(channel.try_clone()?)), Arc::new(Mutex::new(Places::new(log))));
        let (applied, has_applied) = mpsc::sync_channel(1);
        let (questions, for_listener) = (start_resolvers(&orders), places.clone());
        thread::Builder::new().spawn(move || listen(channel, &questions, &applied, &for_listener, heard))?;
        let (process, policy) = (process.into(), (config.policy, has_applied).into());
        Ok(Network { process, orders, policy, places, log_tail, trust })
    }
}

impl Network {
    /// For a builder, which has no log. Also gives the channel on which it takes connections.
    pub fn start(config: Config) -> Result<(Self, OwnedFd)> {
        let (starting, channel) = Starting::new()?;
        Ok((starting.configure(config, None, drop)?, channel))
    }

    pub fn policy(&self) -> Policy {
        lock(&self.policy).0.clone()
    }

    /// Returns once the change is in force. A gateway that does not say so is ended, since it may still allow too much.
    pub fn change(&self, change: impl FnOnce(&mut Policy)) -> Result<()> {
        let (policy, has_applied) = &mut *lock(&self.policy);
        change(policy);
        let sent = frame::write(&*lock(&self.orders), &Order::Policy(policy.clone().into()));
        let applied = sent.ok().and_then(|()| has_applied.recv_timeout(ANSWER_TIME).ok());
        applied.context("the gateway does not answer").inspect_err(|_| drop(lock(&self.process).end()))
    }

    /// For what the supervisor itself does on the guest's behalf.
    pub fn record(&self, event: &Event) {
        lock(&self.places).add(event);
    }

    pub fn places(&self) -> Vec<Place> {
        lock(&self.places).list()
    }

    /// The gateway first reports on the connections that were still open.
    pub fn stop(&self) {
        let _ = lock(&self.orders).shutdown(Shutdown::Write);
        let _ = lock(&self.policy).1.recv_timeout(ANSWER_TIME);
        let _ = lock(&self.process).end();
    }
}

pub(crate) fn proxies() -> Result<Proxies> {
    Proxies::from_variables(|name| std::env::var(name).ok()).map_err(|name| {
        advise(
            format!("{name} names a proxy that vmrun cannot use"),
            "give an http:// or https:// proxy in HTTP_PROXY and HTTPS_PROXY",
        )
    })
}

fn listen(
    channel: UnixStream,
    questions: &SyncSender<Host>,
    applied: &SyncSender<()>,
    places: &Mutex<Places>,
    heard: impl Fn(Heard),
) {
    let mut reader = BufReader::new(channel);
    while let Ok(notice) = frame::read(&mut reader) {
        match notice {
            Notice::Resolve(host) => drop(questions.send(host)),
            Notice::Event(event) => {
                lock(places).add(&event);
                heard(Heard::Event(event));
            }
            Notice::Model(notice) => heard(Heard::Model(notice)),
            Notice::Applied => drop(applied.try_send(())),
            Notice::Ready { .. } => break,
        }
    }
    heard(Heard::End);
}

fn start_resolvers(orders: &Arc<Mutex<UnixStream>>) -> SyncSender<Host> {
    let (questions, waiting) = mpsc::sync_channel::<Host>(4096);
    let (waiting, has_roots) = (Arc::new(Mutex::new(waiting)), Arc::new(Once::new()));
    for _ in 0..RESOLVERS {
        let (waiting, has_roots, orders) = (waiting.clone(), has_roots.clone(), orders.clone());
        let (next, send) = (move || lock(&waiting).recv(), move |order| drop(frame::write(&*lock(&orders), &order)));
        thread::spawn(move || {
            while let Ok(host) = next() {
                has_roots.call_once(|| send(Order::TrustRoots(trust::host_roots())));
                let result = resolve(&host).map_err(|error| error.to_string());
                send(Order::Resolved(host, result));
            }
        });
    }
    questions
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
