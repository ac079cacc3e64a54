//! A running virtual machine, seen from the process that started it.

mod link;
mod plan;
mod template;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};
use vmrun_protocol::process::{Command, Runner, View};
use vmrun_protocol::{CHANGES_PORT, Request, Start, User, frame};
use vmrun_vmm::kvm::WarmPages;
use vmrun_vmm::{Disk, handoff};

pub use self::link::Link;
pub(crate) use self::link::silence;
use self::plan::Plan;
pub(crate) use self::plan::{EarlyVmm, wait_until_ready};
use self::template::Template;
use crate::role::Owned;
use crate::shares::Shared;
use crate::tail::Tail;
use crate::{advise, lock, timing};

/// Generous, because under nested emulation everything is a hundred times slower than on hardware.
const ANSWER_TIME: Duration = Duration::from_secs(300);

/// What a machine runs on.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Hardware {
    /// QEMU's folder, on the emulated engine.
    pub emulator: Option<PathBuf>,
    /// The folder of templates. Without it, and on the emulated engine, every boot is cold.
    pub templates: Option<PathBuf>,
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
    /// What a restored machine came from, until its second stage has shown that it works.
    untried: Option<(Plan, Template)>,
    /// The way to ask the VMM which pages it has touched, and the file for the answer, if its template lacks that.
    recorder: Option<(UnixStream, PathBuf)>,
    log: Arc<Mutex<Tail>>,
    log_reader: Option<JoinHandle<()>>,
}

impl Machine {
    /// Gives a machine at the end of its first stage: from a template if that works, and otherwise by booting it.
    pub fn boot(boot: Boot<'_>) -> Result<Self> {
        Self::boot_with(boot, None)
    }

    /// `vmm` is used if there is a template, and otherwise ended.
    pub(crate) fn boot_with(boot: Boot<'_>, vmm: Option<EarlyVmm>) -> Result<Self> {
        let plan = Plan::new(boot)?;
        let Some(mut template) = plan.template() else {
            drop(vmm);
            return plan.boot_cold();
        };
        match plan.restore(&mut template, vmm.map_or_else(EarlyVmm::start, Ok)?) {
            Ok(machine) => Ok(Self { untried: Some((plan, template)), ..machine }),
            Err(failure) => plan.boot_cold().inspect(|_| template.give_up(&failure)),
        }
    }

    fn new(processes: Vec<Owned>, dialer: OwnedFd, changes: Option<UnixStream>, log: io::PipeReader) -> Result<Self> {
        let (link, tail) = (Link::new(dialer, &processes[0].0, changes.is_some())?, Arc::new(Mutex::default()));
        let log_reader = Some(crate::tail::follow(log, tail.clone()));
        Ok(Self { processes, link, changes, untried: None, recorder: None, log: tail, log_reader })
    }

    /// The second stage. A restored guest that fails in it is replaced by a cold one, so take a [`Link`] only afterwards.
    pub fn start(
        &mut self,
        hostname: &str,
        layers: &[&str],
        files: Vec<vmrun_protocol::File>,
        is_resumed: bool,
    ) -> Result<()> {
        let start = Start {
            seed: crate::random()?,
            since_epoch: crate::since_epoch(),
            hostname: hostname.into(),
            layers: layers.iter().map(|&layer| layer.into()).collect(),
            files: files.clone(),
            is_resumed,
        };
        let started =
            self.ask(&Request::Start(start)).map_err(|error| self.explain(error.context("the guest did not start")));
        timing::mark("mount the root in the guest");
        match (started, self.untried.take()) {
            (Err(failure), Some((plan, template))) => {
                *self = plan.boot_cold()?;
                self.start(hostname, layers, files, is_resumed).inspect(|()| template.give_up(&failure))
            }
            (started, _) => started,
        }
    }

    /// For a machine whose commands may be silent for as long as they like.
    pub(crate) fn limit_time(&mut self, limit: Duration) {
        self.link.silence = None;
        self.link.kill_after(limit);
    }

    /// The first start from a template notes which pages it takes to get this far and to run a command, for later ones.
    pub(crate) fn note_warm_pages(&mut self) -> Result<()> {
        let Some((vmm, path)) = self.recorder.take() else { return Ok(()) };
        let idle = Command { arguments: vec!["true".into()], ..Command::script("", [], User::Agent, View::Sandbox) };
        self.run(idle, &mut io::empty(), &mut io::sink())?;
        self.ask(&Request::EndProcesses)?;
        frame::write(&vmm, &())?;
        let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        frame::write(draft.as_file(), &frame::read::<WarmPages>(&vmm)?)?;
        Ok(draft.persist(path).map(drop)?)
    }

    /// Puts the shares that the machine was booted with in place.
    pub(crate) fn mount(&mut self, shares: &[Shared]) -> Result<()> {
        let Some(changes) = self.changes.take() else { return Ok(()) };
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

    /// Ends a machine whose disk is about to be deleted, without waiting for the host to take it apart.
    pub fn abandon(self) {
        let mut processes = self.processes;
        processes.iter_mut().for_each(|process| drop(process.0.kill()));
        let _ = thread::Builder::new().spawn(move || drop(processes));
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
