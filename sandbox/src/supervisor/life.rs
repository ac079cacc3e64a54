//! One run of a sandbox, from boot to the decision to keep or remove it.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use vmrun_gateway::Outcome;
use vmrun_gateway::model::Notice;
use vmrun_protocol::process::Command;
use vmrun_protocol::{CLOCK_INTERVAL, Request, disk, frame};
use vmrun_vmm::{Access, Disk};
use vmrun_workspace::Workspace;

use super::console::{self, Console};
use super::finish::finish;
use super::run::{Closed, Happening, Progress, Run};
use super::watch::{self, Watch};
use super::{Launch, Report, Summary, control, git, ports};
use crate::account::{Account, Ending, Spend};
use crate::desktop::Notifier;
use crate::log::{self, Log};
use crate::machine::{Boot, EarlyVmm, Machine};
use crate::network::{Heard, Network, Starting};
use crate::settings::Settings;
use crate::state::Sandbox;
use crate::{Advice, guest_files, lock, since_epoch, timing};

/// The processes that are started before there are orders for them.
pub struct Early {
    gateway: Starting,
    /// The channel on which the gateway takes connections.
    channel: OwnedFd,
    vmm: EarlyVmm,
}

impl Early {
    pub fn start() -> Result<Self> {
        let (vmm, (gateway, channel)) = (EarlyVmm::start()?, Starting::new()?);
        Ok(Self { gateway, channel, vmm })
    }
}

struct Booted {
    machine: Machine,
    network: Network,
    workspace: Workspace,
    ports: ports::Ports,
}

pub fn live(sandbox: Sandbox, mut launch: Launch, early: Result<Early>, terminal: UnixStream) -> Result<()> {
    let (sender, happenings) = mpsc::sync_channel(256);
    let (progress, slot) = (Arc::new(Mutex::new(first_progress(&launch))), Arc::new(OnceLock::new()));
    let listening = control::listen(&sandbox.lock, slot.clone()).context("cannot listen for orders");
    let booted = listening.and_then(|()| boot(&sandbox, &mut launch, early?, hear(progress.clone(), sender.clone())));
    let Booted { mut machine, network, workspace, ports } = match booted {
        Ok(booted) => booted,
        Err(error) => {
            let _ = if launch.seed.is_some() { sandbox.remove() } else { Ok(()) };
            sandbox.release();
            return Ok(frame::write(terminal, &Report::Finished(Summary::new(&sandbox.name, Err(error)).into()))?);
        }
    };

    let Launch {
        folders, record, settings, remotes, command, before, results, after_limit, last_message, manner, ..
    } = launch;
    let mirror = (!remotes.list.is_empty()).then(|| workspace.mirror(remotes));
    let agent = record.agent.clone();
    let run = Arc::new(Run {
        console: Console::new(manner, command.streams, Log::at(sandbox.path(log::OUTPUT))),
        guest: machine.clone(),
        workspace: Some(workspace).into(),
        record: Some(record).into(),
        happenings: sender,
        last_message,
        manner,
        folders,
        sandbox,
        network,
        ports,
        command,
        progress,
    });
    let synced = manner.sync_first.then(|| run.with_workspace(|workspace| Ok(workspace.sync(&run.guest)?)));
    let notifier = Notifier { name: run.sandbox.name.clone(), command: settings.notify.clone() };
    let after_limit = after_limit.map(|arguments| Command { arguments, ..run.command.clone() });
    let mut watch = Watch::new(&run, &happenings, &settings, &notifier, after_limit);
    let (ending, exit) = match begin(&run, &settings, before, mirror, terminal.try_clone()?) {
        Ok(()) => {
            let _ = slot.set(run.clone());
            watch.until_end()
        }
        Err(error) => (Ending::Failed, Err(error)),
    };

    drop(watch);

    // A terminal that is slow to read must not keep the work from coming back.
    let for_telling = run.clone();
    let telling = thread::spawn(move || for_telling.console.tell(&Report::Ended));
    let exit = exit.map_err(|error| machine.explain(error));
    let mut summary = finish(&run, machine, &results, ending, exit)?;
    (summary.agent, summary.synced) = (agent, synced.map(|result| result.map_err(|error| Advice::of(&error))));
    // The lock goes before the terminal hears, so that the next command finds the sandbox stopped.
    run.sandbox.release();
    // What is left is waiting for the terminal to read, which a signal may cut short.
    signal_hook::flag::register_conditional_default(libc::SIGTERM, Arc::new(true.into()))?;
    let is_news = matches!(ending, Ending::Timeout | Ending::Budget)
        || run.console.was_detached() && !run.console.is_attached() && ending != Ending::Stopped;
    let sending = is_news.then(|| notifier.tell(ending.event(), news(&summary)));
    let _ = telling.join();
    match slot.get() {
        Some(_) => run.console.tell(&Report::Finished(summary.into())),
        None => frame::write(terminal, &Report::Finished(summary.into()))?,
    }
    sending.into_iter().for_each(|sending| sending.wait());
    Ok(())
}

fn first_progress(launch: &Launch) -> Progress {
    let account = Account {
        command: launch
            .command
            .arguments
            .iter()
            .map(|word| format!("{:.2000}", word.to_string_lossy()))
            .take(100)
            .collect(),
        started: since_epoch().as_secs(),
        spend: Spend { budget: launch.gateway.budget, at_list_prices: launch.manner.subscription, ..Spend::default() },
        ..Account::default()
    };
    Progress { account, active_at: Instant::now(), heard_at: Instant::now(), limited_until: None }
}

/// What is done with the gateway's reports. It never waits, since the watch may be waiting for the gateway.
fn hear(progress: Arc<Mutex<Progress>>, happenings: SyncSender<Happening>) -> impl Fn(Heard) + Send + 'static {
    move |heard| {
        let mut progress = lock(&progress);
        progress.active_at = Instant::now();
        let happening = match heard {
            Heard::Event(event) if matches!(event.outcome, Outcome::Held(_)) => Happening::Question(event.into()),
            Heard::Event(_) => return,
            Heard::Model(Notice::BudgetSpent) => Happening::End(Ending::Budget),
            Heard::Model(Notice::UsageLimit { resets_at }) => return progress.limited_until = Some(resets_at),
            Heard::Model(usage) => {
                progress.limited_until = None;
                return progress.account.spend.add(&usage, since_epoch().as_secs());
            }
            Heard::End => Happening::End(Ending::GatewayDied),
        };
        let _ = happenings.try_send(happening);
    }
}

fn boot(sandbox: &Sandbox, launch: &mut Launch, early: Early, hear: impl Fn(Heard) + Send + 'static) -> Result<Booted> {
    let publish = launch.settings.publish.iter().filter(|_| !launch.manner.is_errand);
    let bound = publish.copied().map(ports::bind).collect::<Result<Vec<_>>>()?;
    let log = Log::at(sandbox.path(log::NETWORK));
    timing::mark("start the supervisor");
    let (Early { gateway, channel, vmm }, config) = (early, std::mem::take(&mut launch.gateway));
    let network = thread::spawn(move || gateway.configure(config, Some(log), hear));
    let layers: Vec<_> = launch.record.layers.iter().map(String::as_str).collect();
    let all = launch.record.layers.iter().chain(&launch.record.tools);
    let read_only =
        all.map(|layer| Disk { serial: layer.clone(), path: sandbox.path(layer), access: Access::ReadOnly });
    let writable = Disk { serial: disk::WRITABLE.into(), path: sandbox.path("disk"), access: Access::Durable };
    let boot = Boot {
        hardware: &launch.hardware,
        kernel: sandbox.path("kernel"),
        initramfs: vec![sandbox.path("modules")],
        disks: read_only.chain([writable]).collect(),
        shares: &launch.record.shares,
        network: Some(channel),
        folder: sandbox.folder(),
    };
    let mut machine = Machine::boot_with(boot, Some(vmm))?;

    let network = network.join().expect("the thread does not panic")?;
    timing::mark("wait for the gateway");

    let mut files = [guest_files::for_network(&network.trust, &launch.mirrors), launch.remotes.guest_files()].concat();
    // A new sandbox has no earlier version of a file to wipe.
    files.retain(|file| !file.contents.is_empty() || launch.seed.is_none());
    files.extend(launch.seed.iter().flat_map(|seed| &seed.files).chain(&launch.files).cloned());
    machine.start(&sandbox.name.to_string(), &layers, files, launch.seed.is_none())?;
    if launch.seed.is_some() && launch.record.workspace.review.is_none() {
        // Later starts are only slower without it.
        let _ = machine.note_warm_pages();
    }
    let workspace = sandbox.workspace(&launch.record)?;
    if let Some(seed) = &launch.seed {
        workspace.enter(seed, &*machine).context("cannot bring the project up to date in the sandbox")?;
    }
    machine.mount(&launch.record.shares)?;
    if !launch.settings.host_port.is_empty() {
        machine.ask(&Request::Forward(launch.settings.host_port.iter().map(|port| port.get()).collect()))?;
    }
    let ports = ports::Ports::default();
    bound.into_iter().try_for_each(|bound| ports.serve(bound, &machine))?;
    // From here on the disk may hold work, whatever becomes of this process.
    (launch.record.unreturned, launch.record.all_saved) = (launch.record.workspace.review.is_none(), false);
    launch.record.last_started = since_epoch().as_secs();
    sandbox.write(&launch.record)?;
    timing::mark("bring the project up to date");
    Ok(Booted { machine, network, workspace, ports })
}

/// Starts the command, and the threads that serve it. Each of them ends with this process, if not before.
fn begin(
    run: &Arc<Run>,
    settings: &Settings,
    before: Option<String>,
    mirror: Option<vmrun_workspace::Mirror>,
    terminal: UnixStream,
) -> Result<()> {
    let spawn = |job: Box<dyn FnOnce(&Run) + Send>| {
        let run = run.clone();
        thread::Builder::new().spawn(move || job(&run)).map(drop)
    };
    // This is how `vmrun stop` asks, and how the host does when it shuts down.
    let mut signals = signal_hook::iterator::Signals::new([libc::SIGTERM])?;
    spawn(Box::new(move |run| {
        for _ in signals.forever() {
            // The watch is over if the command has ended, but the guest may still be dragging its last save out.
            run.guest.kill_after(watch::MACHINE_GRACE);
            let _ = run.happenings.send(Happening::End(Ending::Stopped));
        }
    }))?;
    let now = Instant::now();
    lock(&run.progress).heard_at = now;
    if let Some(mirror) = mirror {
        let (first, may_push) = (run.guest.send(&Request::AcceptGit)?, settings.allow_push == Some(true));
        spawn(Box::new(move |run| git::Service { run, mirror, may_push }.serve(first)))?;
    }
    let manner = run.manner;
    if manner.is_main && manner.keep {
        run.write_account(&run.account());
    }
    let streams = run.command.streams;
    let mut command = run.command.clone();
    if let Some(script) = before {
        let root = lock(&run.record).as_ref().ok_or(Closed)?.workspace.place().into();
        let wrapper = format!("(cd \"$1\" || exit\n{script}\n) </dev/null >&2 || exit\nshift; exec \"$@\"");
        command.arguments.splice(..0, ["bash".into(), "-c".into(), wrapper.into(), "vmrun".into(), root]);
    }
    let connection = run.console.start(&run.guest, command, !manner.detached || streams.interactive())?;
    match manner.detached {
        true => drop(frame::write(terminal, &Report::Started { streams, published: run.ports.list() })),
        false => console::attach(run, terminal, None)?,
    }
    run.follow(connection)?;
    let interval = settings.save_interval();
    spawn(Box::new(move |run| keep_saving(run, interval)))?;
    Ok(spawn(Box::new(|run| drop(tell_time(run))))?)
}

fn keep_saving(run: &Run, interval: Duration) {
    loop {
        thread::sleep(interval);
        // A save can fail because the agent is in the middle of something. The one at the end is reported.
        if run.save().is_err_and(|error| error.is::<Closed>()) {
            return;
        }
    }
}

fn tell_time(run: &Run) -> std::io::Result<()> {
    // The clock has just been set, and most commands are over by now.
    thread::sleep(CLOCK_INTERVAL / 5);
    let guest = run.guest.send(&Request::FollowClock)?;
    loop {
        frame::read::<()>(&guest)?;
        frame::write(&guest, &since_epoch())?;
        lock(&run.progress).heard_at = Instant::now();
        thread::sleep(CLOCK_INTERVAL / 5);
    }
}

/// It holds no text of the guest's.
fn news(Summary { name, account, .. }: &Summary) -> String {
    let work = match &account.returned.changes {
        _ if account.stuck.is_some() => "not all of its work came back",
        Some(changes) if !changes.diffstat.is_empty() => &changes.diffstat,
        _ => "no file changed",
    };
    format!("{}: {work}. See: vmrun report {name}", account.outcome().unwrap_or_default())
}
