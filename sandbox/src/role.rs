//! This program started again as one of a sandbox's processes.
//!
//! A new process gets no terminal, no environment and no descriptor but its standard ones. Its standard input is a
//! [`handoff`] channel, over which come a socket for its orders and then the descriptors that its role needs.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, Signal};
use vmrun_protocol::{NETWORK_PORT, READY_PORT, frame};
use vmrun_vmm::share::Shares;
use vmrun_vmm::{Spec, Stop, VsockChannels, emulated, handoff, kvm};

use crate::confine::{self, Profile};
use crate::machine::wait_until_ready;
use crate::shares::Shared;
use crate::{Advice, doctor, supervisor};

/// The first argument of such a process. The second is its role.
const MARKER: &str = "--role";

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Supervisor,
    /// The whole machine, on KVM.
    Vmm,
    /// Boots a machine on KVM only to save it as a template.
    Templater,
    /// Our devices, for the emulator.
    Devices,
    Emulator,
    Gateway,
    /// Tries a confinement profile, for `vmrun doctor`.
    Probe,
}

impl Role {
    const ALL: [Self; 7] =
        [Self::Supervisor, Self::Vmm, Self::Templater, Self::Devices, Self::Emulator, Self::Gateway, Self::Probe];

    fn name(self) -> &'static str {
        match self {
            Self::Supervisor => "supervisor",
            Self::Vmm => "vmm",
            Self::Templater => "templater",
            Self::Devices => "devices",
            Self::Emulator => "emulator",
            Self::Gateway => "gateway",
            Self::Probe => "probe",
        }
    }

    /// Starts the process, and gives the socket for its orders. All but the supervisor die with the calling thread.
    pub fn start(self, descriptors: &[BorrowedFd<'_>], log: Option<&io::PipeWriter>) -> Result<(Child, UnixStream)> {
        let (ours, theirs) = handoff::channel()?;
        let orders = hand_over(&ours, descriptors)?;
        Ok((self.spawn(theirs, log)?, orders))
    }

    /// As [`Self::start`], so that the process can load while its descriptors are still to be made.
    pub fn start_early(self, log: &io::PipeWriter) -> Result<Waiting> {
        let (channel, theirs) = handoff::channel()?;
        Ok(Waiting { process: Owned(self.spawn(theirs, Some(log))?), channel })
    }

    fn spawn(self, channel: OwnedFd, log: Option<&io::PipeWriter>) -> Result<Child> {
        let output = || log.map_or(Ok(Stdio::null()), |log| log.try_clone().map(Stdio::from));
        // This path is still the running program after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("vmrun").args([MARKER, self.name()]).current_dir("/").env_clear();
        command.stdin(channel).stdout(output()?).stderr(output()?);
        if let Self::Supervisor = self {
            command.envs(std::env::vars_os().filter(|(name, _)| supervisor::inherits(name)));
            command.envs(crate::network::ca_variables());
        }
        command.spawn().with_context(|| format!("cannot start the {}", self.name()))
    }
}

/// Gives the socket for the orders.
fn hand_over(channel: &OwnedFd, descriptors: &[BorrowedFd<'_>]) -> io::Result<UnixStream> {
    let orders = handoff::connect(channel, 0)?;
    descriptors.iter().try_for_each(|descriptor| handoff::send(channel, descriptor, 0)).map(|()| orders)
}

/// A process that has been given nothing yet.
pub(crate) struct Waiting {
    process: Owned,
    channel: OwnedFd,
}

impl Waiting {
    /// Gives the socket for its orders.
    pub fn give(self, descriptors: &[BorrowedFd<'_>]) -> Result<(Owned, UnixStream)> {
        Ok((self.process, hand_over(&self.channel, descriptors).context("a new process has ended at once")?))
    }
}

/// A process that is killed when this is dropped.
pub(crate) struct Owned(pub Child);

impl Owned {
    pub fn end(&mut self) -> io::Result<ExitStatus> {
        self.0.kill()?;
        self.0.wait()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// If this process was started for a role, plays it and gives the exit code. Call it first in `main`.
pub fn play() -> Option<ExitCode> {
    use_one_heap();
    let mut arguments = std::env::args_os().skip(1);
    let name = arguments.next().filter(|first| first == MARKER).and(arguments.next())?;
    let role = Role::ALL.into_iter().find(|role| name == role.name())?;
    Some(match run(role) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let Advice { message, hint } = Advice::of(&error);
            eprintln!("{}: {message}\n{hint}", role.name());
            ExitCode::FAILURE
        }
    })
}

fn run(role: Role) -> Result<()> {
    close_inherited_descriptors().context("cannot close inherited descriptors")?;
    process::setsid()?;
    rustix::thread::set_name(&std::ffi::CString::new(format!("vmrun-{}", role.name()))?)?;
    // Every connection of the guest's takes descriptors.
    let most = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    if let Role::Supervisor | Role::Gateway = role {
        // These hold secrets, which must reach neither a core file nor a debugger.
        process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    if !matches!(role, Role::Supervisor) {
        let parent = process::getppid();
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let starter = rustix::net::sockopt::socket_peercred(io::stdin())?.pid;
        if parent != Some(starter) || process::getppid() != parent {
            bail!("the process that started this one is gone");
        }
    }
    let orders: UnixStream = receive()?.into();
    match role {
        Role::Supervisor => supervisor::run(orders, receive()?.into()),
        Role::Vmm => vmm(frame::read(&orders)?, orders),
        Role::Templater => templater(frame::read(&orders)?, orders),
        Role::Devices => devices(frame::read(orders)?),
        Role::Emulator => emulator(frame::read(orders)?),
        Role::Gateway => gateway(orders),
        Role::Probe => doctor::probe(&orders),
    }
}

fn receive() -> Result<OwnedFd> {
    Ok(handoff::accept(io::stdin().as_fd()).context("this is not meant to be run by hand")?.0.into())
}

fn vsock_channels() -> Result<VsockChannels> {
    Ok(VsockChannels { dialer: receive()?, listeners: vec![(READY_PORT, receive()?), (NETWORK_PORT, receive()?)] })
}

/// The file server's configuration, if there is anything to share, and the profile that lets it work.
fn shares(shared: Vec<Shared>) -> Result<(Option<Shares>, Profile)> {
    let profile = Profile::Vmm { shared: shared.iter().flat_map(Shared::access).collect() };
    let (list, changes): (Vec<_>, _) = (shared.into_iter().map(Shared::for_server).collect(), receive()?.into());
    Ok(((!list.is_empty()).then_some(Shares { list, changes }), profile))
}

fn devices(shared: Vec<Shared>) -> Result<()> {
    let (vsock, (shares, profile)) = (vsock_channels()?, shares(shared)?);
    let sockets = (0..=usize::from(shares.is_some())).map(|_| Ok(receive()?.into())).collect::<Result<_>>()?;
    let devices = emulated::Devices::new(vsock, shares)?;
    confine::apply(&profile)?;
    Ok(devices.serve(sockets)?)
}

/// What the VMM is told of a template.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Restore {
    pub path: PathBuf,
    pub key: String,
    /// Without these, it records them when it is asked.
    pub warm: Option<kvm::WarmPages>,
}

/// Once it has restored a template, it says so on `replies`.
fn vmm((spec, shared, template): (Spec, Vec<Shared>, Option<Restore>), replies: UnixStream) -> Result<()> {
    let (vsock, (shares, profile)) = (vsock_channels()?, shares(shared)?);
    let console = Box::new(io::stdout());
    let machine = if let Some(Restore { path, key, warm }) = template {
        let restorer = kvm::Restorer::new(&spec, vsock, shares, console, &path)?;
        let recorder = warm.is_none().then(|| restorer.recorder()).transpose()?;
        let machine = confine::apply_and_restore(&profile, || Ok(restorer.restore(&key, &warm.unwrap_or_default())?))?;
        frame::write(&replies, &())?;
        if let Some(recorder) = recorder {
            std::thread::spawn(move || {
                frame::read(&replies).and_then(|()| frame::write(&replies, &recorder.record()?))
            });
        }
        machine
    } else {
        let machine = kvm::Machine::new(&spec, vsock, shares, console)?;
        confine::apply(&profile)?;
        machine
    };
    match machine.run()? {
        Stop::PowerOff => Ok(()),
        Stop::Reset => bail!("the guest's kernel panicked or rebooted"),
    }
}

fn templater((spec, has_shares, output, key): (Spec, bool, PathBuf, String), replies: UnixStream) -> Result<()> {
    /// For what the guest's kernel still has to do after booting, which each copy would otherwise repeat.
    const SETTLING: Duration = Duration::from_millis(100);
    let (ready, their_ready) = handoff::channel()?;
    let vsock = VsockChannels { dialer: handoff::channel()?.0, listeners: vec![(READY_PORT, their_ready)] };
    let templater = kvm::Templater::new(&spec, vsock, has_shares, Box::new(io::stdout()), &output)?;
    confine::apply(&Profile::Templater)?;
    templater.run(key, move || wait_until_ready(&ready, None).map(|()| std::thread::sleep(SETTLING)).is_ok())?;
    Ok(frame::write(replies, &())?)
}

fn emulator((program_folder, spec, socket_count): (PathBuf, Spec, usize)) -> Result<()> {
    let sockets = (0..socket_count).map(|_| receive()).collect::<Result<Vec<_>>>()?;
    sockets.iter().try_for_each(|socket| rustix::io::fcntl_setfd(socket, rustix::io::FdFlags::empty()))?;
    let mut command =
        emulated::command(&program_folder, &spec, &sockets.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>());
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    let paths = |writable| {
        spec.disks.iter().filter(move |disk| disk.access.is_writable() == writable).map(|disk| disk.path.clone())
    };
    let readable = paths(false).chain([spec.kernel.clone(), spec.initramfs.clone(), "/dev/urandom".into()]).collect();
    confine::apply(&Profile::Emulator { program_folder, readable, writable: paths(true).collect() })?;
    Err(command.exec()).context("cannot run QEMU")
}

fn gateway(orders: UnixStream) -> Result<()> {
    let (gateway, connections) = (vmrun_gateway::process::Process::new()?, receive()?);
    confine::apply(&Profile::Gateway)?;
    let accept = move || loop {
        match handoff::accept(&connections) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
            other => return other.map(|(stream, _)| stream),
        }
    };
    Ok(gateway.run(orders, accept)?)
}

/// The user's shell may have left descriptors open, and each would be a way out of confinement.
#[allow(unsafe_code)]
fn close_inherited_descriptors() -> io::Result<()> {
    // SAFETY: this runs before the process has opened anything, so nothing owns a descriptor above 2.
    let failed = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } != 0;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// With a heap for each thread, glibc reads files under `/proc` and `/sys` as they come and go, which a confined
/// process may not do. Each would also cost pages of its own.
#[allow(unsafe_code)]
fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number, and the process has one thread.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}
