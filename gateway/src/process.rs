//! The gateway as a process. All that it knows comes over one channel from the supervisor: first a [`Config`], then
//! an [`Answer`] to each look-up. It sends [`Notice`]s back.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use vmrun_protocol::frame;

use crate::upstream::{Network, Pending, Stream};
use crate::{Config, Error, Event, Gateway, Host, Resolved};

#[derive(Debug, Serialize, Deserialize)]
pub enum Notice {
    /// The first one, with the certificate that the guest must trust.
    Ready {
        authority_pem: String,
    },
    /// Only for a host that the policy has allowed.
    Resolve(Host),
    Event(Event),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Answer {
    pub host: Host,
    pub result: Result<Resolved, String>,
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
        let supervisor = Arc::new(Supervisor { channel: Mutex::new(channel.try_clone()?), waiting: Mutex::default() });
        let reporter = supervisor.clone();
        let gateway =
            Gateway::new(config, supervisor.clone(), move |event| drop(reporter.send(&Notice::Event(event))))?;
        supervisor.send(&Notice::Ready { authority_pem: gateway.authority.certificate_pem() })?;

        let runtime = self.runtime.handle().clone();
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
            supervisor.take_answers(channel);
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
}

impl Supervisor {
    fn send(&self, notice: &Notice) -> io::Result<()> {
        frame::write(&*lock(&self.channel), notice)
    }

    fn take_answers(&self, channel: UnixStream) {
        let mut reader = BufReader::new(channel);
        while let Ok(Answer { host, result }) = frame::read(&mut reader) {
            for waiter in lock(&self.waiting).remove(&host).unwrap_or_default() {
                let _ = waiter.send(result.clone());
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

    fn dial(&self, address: SocketAddr) -> Pending<io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as Box<dyn Stream>)
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
