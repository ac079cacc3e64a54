//! The gateway as a process. All that it knows comes over one channel from the supervisor: first a [`Config`], then
//! [`Order`]s. It sends [`Notice`]s back. When the orders end, it reports what was still open, and exits.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::thread;

use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use vmrun_protocol::frame;

use crate::live::Live;
use crate::policy::Policy;
use crate::upstream::{Network, Pending, Stream};
use crate::{Config, Error, Event, Gateway, Host, Resolved, lock};

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The first one, with the certificate that the guest must trust.
    Ready {
        authority_pem: String,
    },
    /// Only for a host that the policy has allowed.
    Resolve(Host),
    Event(Event),
    Model(crate::model::Notice),
    /// A new policy is in force.
    Applied,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// It comes before the first look-up is answered.
    TrustRoots(Vec<Vec<u8>>),
    Resolved(Host, Result<Resolved, String>),
    Policy(Box<Policy>),
}

/// A gateway that has made its system resources and started no thread, so that its process can be confined.
pub struct Process {
    runtime: Runtime,
}

impl Process {
    pub fn new() -> io::Result<Self> {
        Ok(Self { runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()? })
    }

    /// Serves the streams that `accept` gives, until it fails or the supervisor goes.
    pub fn run(
        self,
        channel: UnixStream,
        mut accept: impl FnMut() -> io::Result<UnixStream> + Send + 'static,
    ) -> Result<(), Error> {
        let config: Config = frame::read(&channel)?;
        let supervisor = Arc::new(Supervisor {
            channel: Mutex::new(channel.try_clone()?),
            waiting: Mutex::default(),
            roots: Mutex::default(),
        });
        let (reporter, notifier) = (supervisor.clone(), supervisor.clone());
        let report = move |event| drop(reporter.send(&Notice::Event(event)));
        let notify = move |notice| drop(notifier.send(&Notice::Model(notice)));
        let gateway = Gateway::new(config, supervisor.clone(), report, notify)?;
        supervisor.send(&Notice::Ready { authority_pem: gateway.authority.certificate_pem() })?;

        let (runtime, policy) = (self.runtime.handle().clone(), gateway.policy.clone());
        thread::spawn(move || {
            let _context = runtime.enter();
            while let Ok(stream) = accept() {
                if let Ok(stream) = stream.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(stream))
                {
                    runtime.spawn(gateway.clone().serve(stream));
                }
            }
        });
        let (alive, supervisor_gone) = oneshot::channel::<()>();
        thread::spawn(move || {
            supervisor.take_orders(channel, &policy);
            drop(alive);
        });
        let _ = self.runtime.block_on(supervisor_gone);
        Ok(())
    }
}

type Waiter = oneshot::Sender<Result<Resolved, String>>;

struct Supervisor {
    channel: Mutex<UnixStream>,
    /// Connections to one host share a look-up.
    waiting: Mutex<HashMap<Host, Vec<Waiter>>>,
    roots: Mutex<Vec<Vec<u8>>>,
}

impl Supervisor {
    fn send(&self, notice: &Notice) -> io::Result<()> {
        frame::write(&*lock(&self.channel), notice)
    }

    fn take_orders(&self, channel: UnixStream, live: &Live) {
        let mut reader = BufReader::new(channel);
        while let Ok(order) = frame::read(&mut reader) {
            match order {
                Order::TrustRoots(roots) => *lock(&self.roots) = roots,
                Order::Resolved(host, result) => {
                    let waiters = lock(&self.waiting).remove(&host).unwrap_or_default();
                    waiters.into_iter().for_each(|waiter| drop(waiter.send(result.clone())));
                }
                Order::Policy(policy) => {
                    live.replace(*policy);
                    let _ = self.send(&Notice::Applied);
                }
            }
        }
    }
}

impl Network for Supervisor {
    fn resolve(&self, host: &Host) -> Pending<io::Result<Resolved>> {
        let (waiter, answer) = oneshot::channel();
        let is_first = {
            let mut waiting = lock(&self.waiting);
            let is_first = !waiting.contains_key(host);
            let waiters = waiting.entry(host.clone()).or_default();
            waiters.retain(|waiter| !waiter.is_closed());
            waiters.push(waiter);
            is_first
        };
        let asked = if is_first { self.send(&Notice::Resolve(host.clone())) } else { Ok(()) };
        Box::pin(async move {
            asked?;
            answer.await.map_err(io::Error::other)?.map_err(io::Error::other)
        })
    }

    fn trust_roots(&self) -> Vec<Vec<u8>> {
        lock(&self.roots).clone()
    }

    fn dial(&self, address: SocketAddr) -> Pending<io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as Box<dyn Stream>)
        })
    }
}
