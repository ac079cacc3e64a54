//! A running virtual machine, seen from the process that started it.

mod link;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use vmrun_protocol::{CHANGES_PORT, Ready, Request, Start, VERSION, frame};
use vmrun_vmm::{Disk, Spec, handoff};

pub use self::link::Link;
pub(crate) use self::link::silence;
use crate::role::{Owned, Role};
use crate::shares::Shared;
use crate::tail::Tail;
use crate::{advise, lock};

static INIT: &[u8] = include_bytes!(env!("VMRUN_INIT"));

/// Generous, because under nested emulation everything is a hundred times slower than on hardware.
const ANSWER_TIME: Duration = Duration::from_secs(300);

/// What a machine runs on.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Hardware {
    /// QEMU's folder, on the emulated engine.
    pub emulator: Option<PathBuf>,
    pub cpus: u8,
    pub memory_mib: u32,
}

pub struct Boot<'a> {
    pub hardware: &'a Hardware,
    pub kernel: PathBuf,
    /// Parts of the initramfs, to which init is added.
    pub initramfs: Vec<PathBuf>,
    pub disks: Vec<Disk>,
    pub shares: &'a [Shared],
    /// The channel on which the gateway takes connections. Without it, the guest's are reset.
    pub network: Option<OwnedFd>,
    /// A folder for the machine's own files.
    pub folder: &'a Path,
}

pub struct Machine {
    /// The first is the one that runs the guest.
    processes: Vec<Owned>,
    link: Link,
    /// The file server's reports, until the guest is ready for them.
    changes: Option<UnixStream>,
    log: Arc<Mutex<Tail>>,
    log_reader: Option<JoinHandle<()>>,
}

impl Machine {
    /// Starts the machine and waits for the end of its first stage.
    pub fn boot(boot: Boot<'_>) -> Result<Self> {
        let initramfs = boot.folder.join("initramfs");
        write_initramfs(&initramfs, &boot.initramfs)
            .with_context(|| format!("cannot write {}", initramfs.display()))?;
        let Hardware { emulator, cpus, memory_mib } = boot.hardware.clone();
        let spec = Spec { kernel: boot.kernel, initramfs: initramfs.clone(), cpus, memory_mib, disks: boot.disks };

        let ((dialer, their_dialer), (ready, their_ready)) = (handoff::channel()?, handoff::channel()?);
        let network = boot.network.map_or_else(|| handoff::channel().map(|(end, _)| end), Ok)?;
        let (log_output, log_input) = io::pipe()?;
        let (changes, reports) = UnixStream::pair()?;
        let processes = start_processes(
            emulator,
            &spec,
            boot.shares,
            [their_dialer, their_ready, network, reports.into()],
            log_input,
        )?;
        let log = Arc::new(Mutex::default());
        let log_reader = Some(keep_tail(log_output, log.clone()));
        let link = Link::new(dialer, &processes[0].0)?;
        let mut machine = Self { processes, link, changes: Some(changes), log, log_reader };

        let booted = wait_until_ready(&ready);
        let _ = std::fs::remove_file(initramfs);
        booted.map_err(|error| machine.explain(error.context("the guest did not boot")))?;
        Ok(machine)
    }

    /// The second stage.
    pub fn start(&mut self, hostname: &str, layers: &[&str], files: Vec<vmrun_protocol::File>) -> Result<()> {
        let layers = layers.iter().map(|&layer| layer.into()).collect();
        let start = Start {
            seed: crate::random()?,
            since_epoch: crate::since_epoch(),
            hostname: hostname.into(),
            layers,
            files,
        };
        self.ask(&Request::Start(start)).map_err(|error| self.explain(error.context("the guest did not start")))
    }

    /// Puts the shares that the machine was booted with in place.
    pub(crate) fn mount(&mut self, shares: &[Shared]) -> Result<()> {
        let Some(changes) = self.changes.take().filter(|_| !shares.is_empty()) else { return Ok(()) };
        self.ask(&Request::Mount(crate::shares::guest_mounts(shares))).map_err(|error| self.explain(error))?;
        Ok(handoff::send(&*self.link.dialer, changes, CHANGES_PORT)?)
    }

    /// Lets the guest flush its disk and stop by itself. A guest that does not is ended all the same.
    pub fn power_off(mut self) -> Result<()> {
        let _connection = self.send(&Request::PowerOff)?;
        poll(&mut [PollFd::new(&self.link.process, PollFlags::IN)], Some(&ANSWER_TIME.try_into()?))?;
        match self.processes[0].0.try_wait()? {
            Some(status) if status.success() => Ok(()),
            _ => Err(self.explain(anyhow!("the guest did not power off"))),
        }
    }

    /// Ends the machine, and adds to `error` what its log says.
    pub fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        // A process that is on its way out gets a moment to say why.
        thread::sleep(Duration::from_millis(200));
        let statuses: Vec<_> = self.processes.iter_mut().filter_map(|process| process.0.try_wait().ok()?).collect();
        self.processes.iter_mut().for_each(|process| drop(process.end()));
        self.log_reader.take().map(JoinHandle::join);
        let killed = statuses.iter().find(|status| status.code().is_none());
        let cause = killed.map(|status| format!(" (the machine's process ended by {status})")).unwrap_or_default();
        let log = lock(&self.log).text();
        let log = if log.is_empty() { log } else { format!("\nThe end of its boot log:\n{log}") };
        advise(
            format!("{error:#}{cause}{log}"),
            "`vmrun doctor` checks this machine; a guest may also need more `--memory`",
        )
    }
}

impl std::ops::Deref for Machine {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

fn write_initramfs(path: &Path, parts: &[PathBuf]) -> io::Result<()> {
    let mut file = File::create(path)?;
    parts.iter().try_for_each(|part| io::copy(&mut File::open(part)?, &mut file).map(drop))?;
    file.write_all(&vmrun_kernels::initramfs::of_init(INIT)?)
}

/// `channels` are vsock's three, and the one for the file server's reports.
fn start_processes(
    emulator: Option<PathBuf>,
    spec: &Spec,
    shares: &[Shared],
    channels: [OwnedFd; 4],
    log: io::PipeWriter,
) -> Result<Vec<Owned>> {
    let channels = channels.each_ref().map(AsFd::as_fd);
    let start = |role: Role, descriptors: &[_]| {
        role.start(descriptors, Some(&log)).map(|(child, orders)| (Owned(child), orders))
    };
    let Some(folder) = emulator else {
        let (vmm, orders) = start(Role::Vmm, &channels)?;
        frame::write(orders, &(spec, shares))?;
        return Ok(vec![vmm]);
    };
    let pairs = (0..=usize::from(!shares.is_empty())).map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>()?;
    let (fronts, backs): (Vec<_>, Vec<_>) = pairs.iter().map(|(front, back)| (front.as_fd(), back.as_fd())).unzip();
    let (devices, orders) = start(Role::Devices, &[&channels[..], &backs].concat())?;
    frame::write(orders, &shares)?;
    let (qemu, orders) = start(Role::Emulator, &fronts)?;
    frame::write(orders, &(folder, spec, fronts.len()))?;
    Ok(vec![qemu, devices])
}

fn keep_tail(mut source: io::PipeReader, log: Arc<Mutex<Tail>>) -> JoinHandle<()> {
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            let _ = lock(&log).write(&buffer[..length]);
        }
    })
}

fn wait_until_ready(listener: &OwnedFd) -> Result<()> {
    set_socket_timeout(listener, Timeout::Recv, Some(ANSWER_TIME))?;
    let (connection, _) = handoff::accept(listener).map_err(silence)?;
    connection.set_read_timeout(Some(ANSWER_TIME))?;
    let Ready { version } = frame::read(connection).map_err(silence)?;
    if version != VERSION {
        bail!("its init speaks version {version} of the protocol, and not {VERSION}");
    }
    Ok(())
}
