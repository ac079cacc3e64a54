//! The three ways to start a machine's processes: cold, from a template, and in order to make one.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use vmrun_protocol::{Ready, VERSION, disk, frame};
use vmrun_vmm::{Access, Spec, handoff};

use super::template::Template;
use super::{ANSWER_TIME, Boot, Hardware, Machine, silence};
use crate::role::{Owned, Restore, Role, Waiting};
use crate::shares::Shared;
use crate::timing;

static INIT: &[u8] = include_bytes!(env!("VMRUN_INIT"));

/// All that it takes to start a machine, and to start it again.
pub struct Plan {
    hardware: Hardware,
    spec: Spec,
    initramfs_parts: Vec<PathBuf>,
    shares: Vec<Shared>,
    network: OwnedFd,
}

/// A VMM's process, started so early that it has loaded by the time that there is a plan for it.
pub(crate) struct EarlyVmm {
    process: Waiting,
    log: io::PipeReader,
}

impl EarlyVmm {
    pub fn start() -> Result<Self> {
        let (log, log_input) = io::pipe()?;
        Ok(Self { process: Role::Vmm.start_early(&log_input)?, log })
    }
}

impl Plan {
    pub fn new(boot: Boot<'_>) -> io::Result<Self> {
        let Boot { hardware, kernel, mut disks, .. } = boot;
        for layer in disks.iter_mut().filter(|layer| [disk::BASE, disk::AGENT].contains(&&*layer.serial)) {
            layer.access = Access::Mapped;
        }
        let initramfs = boot.folder.join("initramfs");
        Ok(Self {
            hardware: hardware.clone(),
            spec: Spec { kernel, initramfs, cpus: hardware.cpus, memory_mib: hardware.memory_mib, disks },
            initramfs_parts: boot.initramfs,
            shares: boot.shares.into(),
            network: boot.network.map_or_else(|| handoff::channel().map(|(end, _)| end), Ok)?,
        })
    }

    /// A file that cannot be read here fails the cold boot too, with a better message.
    pub fn template(&self) -> Option<Template> {
        let folder = self.hardware.templates.as_ref().filter(|_| self.hardware.emulator.is_none())?;
        Template::find(folder, &self.spec, &self.initramfs_parts, !self.shares.is_empty()).ok()?
    }

    pub fn boot_cold(&self) -> Result<Machine> {
        let _initramfs = self.write_initramfs()?;
        let (ready, their_ready) = handoff::channel()?;
        let (log, log_input) = io::pipe()?;
        let mut machine = self.launch(their_ready, log, move |channels| match &self.hardware.emulator {
            Some(folder) => self.start_emulator(folder, channels, &log_input),
            None => Ok(vec![start(Role::Vmm, channels, &log_input, &(&self.spec, &self.shares, None::<()>))?.0]),
        })?;
        let booted = set_socket_timeout(&ready, Timeout::Recv, Some(ANSWER_TIME))
            .map_err(Into::into)
            .and_then(|()| wait_until_ready(&ready, Some(ANSWER_TIME)));
        booted.map_err(|error| machine.explain(error.context("the guest did not boot")))?;
        timing::mark("boot cold");
        Ok(machine)
    }

    pub fn restore(&self, template: &mut Template, EarlyVmm { process, log }: EarlyVmm) -> Result<Machine> {
        let key = template.key.clone();
        template.ensure(|output| self.make_template(output, &key))?;
        let (mut replies, warm) = (None, template.warm_pages());
        let is_recording = warm.is_none();
        let mut machine = self.launch(handoff::channel()?.0, log, |channels| {
            let (vmm, socket) = process.give(channels)?;
            frame::write(&socket, &(&self.spec, &self.shares, Some(Restore { path: template.path(), key, warm })))?;
            replies = Some(socket);
            Ok(vec![vmm])
        })?;
        let restored = replies.iter().try_for_each(wait_until_done);
        restored.map_err(|error| machine.explain(error.context("the template was not restored")))?;
        machine.recorder = replies.filter(|_| is_recording).map(|socket| (socket, template.pages_path()));
        timing::mark("restore the template");
        Ok(machine)
    }

    /// The process gets none of the machine's channels, so nothing can ever be asked of its guest.
    fn make_template(&self, output: &Path, key: &str) -> Result<()> {
        let _initramfs = self.write_initramfs()?;
        let (log, log_input) = io::pipe()?;
        let orders = (&self.spec, !self.shares.is_empty(), output, key);
        let (templater, replies) = start(Role::Templater, &[], &log_input, &orders)?;
        drop(log_input);
        let mut machine = Machine::new(vec![templater], handoff::channel()?.0, None, log)?;
        wait_until_done(&replies).map_err(|error| machine.explain(error.context("no template was made")))?;
        drop(machine);
        timing::mark("boot and save a template, for this and later starts");
        Ok(())
    }

    /// `start` gets vsock's three channels and the one for the file server's reports.
    fn launch(
        &self,
        ready: OwnedFd,
        log: io::PipeReader,
        start: impl FnOnce(&[BorrowedFd<'_>]) -> Result<Vec<Owned>>,
    ) -> Result<Machine> {
        let ((dialer, their_dialer), (changes, reports)) = (handoff::channel()?, UnixStream::pair()?);
        let processes = start(&[their_dialer.as_fd(), ready.as_fd(), self.network.as_fd(), reports.as_fd()])?;
        Machine::new(processes, dialer, (!self.shares.is_empty()).then_some(changes), log)
    }

    fn start_emulator(&self, folder: &Path, channels: &[BorrowedFd<'_>], log: &io::PipeWriter) -> Result<Vec<Owned>> {
        let count = 1 + usize::from(!self.shares.is_empty());
        let pairs = (0..count).map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>()?;
        let (fronts, backs): (Vec<_>, Vec<_>) = pairs.iter().map(|(front, back)| (front.as_fd(), back.as_fd())).unzip();
        let (devices, _) = start(Role::Devices, &[channels, &backs].concat(), log, &self.shares)?;
        let (qemu, _) = start(Role::Emulator, &fronts, log, &(folder, &self.spec, count))?;
        Ok(vec![qemu, devices])
    }

    /// The file is removed when the result is dropped.
    fn write_initramfs(&self) -> Result<tempfile::TempPath> {
        let path = &self.spec.initramfs;
        let write = || -> io::Result<_> {
            let (mut file, guard) = (File::create(path)?, tempfile::TempPath::try_from_path(path)?);
            self.initramfs_parts.iter().try_for_each(|part| io::copy(&mut File::open(part)?, &mut file).map(drop))?;
            file.write_all(&vmrun_kernels::initramfs::of_init(INIT)?).map(|()| guard)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

fn start(
    role: Role,
    descriptors: &[BorrowedFd<'_>],
    log: &io::PipeWriter,
    orders: &impl serde::Serialize,
) -> Result<(Owned, UnixStream)> {
    let (process, socket) = role.start(descriptors, Some(log)).map(|(child, socket)| (Owned(child), socket))?;
    frame::write(&socket, orders)?;
    Ok((process, socket))
}

fn wait_until_done(replies: &UnixStream) -> Result<()> {
    replies.set_read_timeout(Some(ANSWER_TIME))?;
    Ok(frame::read(replies).map_err(silence)?)
}

/// Waits for the end of the first stage.
pub(crate) fn wait_until_ready(listener: &OwnedFd, patience: Option<std::time::Duration>) -> Result<()> {
    let (connection, _) = handoff::accept(listener).map_err(silence)?;
    if patience.is_some() {
        connection.set_read_timeout(patience)?;
    }
    let Ready { version } = frame::read(connection).map_err(silence)?;
    if version != VERSION {
        bail!("its init speaks version {version} of the protocol, and not {VERSION}");
    }
    Ok(())
}
