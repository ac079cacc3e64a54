//! Waits for whatever ends a run, and on the way keeps its limits and tells the user what they should know.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use vmrun_gateway::policy::Policy;
use vmrun_gateway::{Event, Outcome, Refusal, Remedy};
use vmrun_protocol::process::{Command, Exit, Input};

use super::run::{Happening, Run};
use crate::account::Ending;
use crate::choices::RuleChange;
use crate::desktop::{self, Notifier};
use crate::lock;
use crate::settings::{Settings, Span};

const TICK: Duration = Duration::from_secs(1);
const ACCOUNT_INTERVAL: Duration = Duration::from_secs(30);
/// How long a command has to end by itself once it has been told to.
const COMMAND_GRACE: Duration = Duration::from_secs(5);
/// How long the guest has for all of its ending, its last save included, before its machine is killed.
pub const MACHINE_GRACE: Duration = Duration::from_secs(60);
/// Providers' clocks and ours differ a little.
const AFTER_RESET_SECONDS: u64 = 5;

pub struct Watch<'a> {
    run: &'a Arc<Run>,
    happenings: &'a Receiver<Happening>,
    settings: &'a Settings,
    notifier: &'a Notifier,
    after_limit: Option<Command>,
    /// No command runs, until this time in seconds since 1970.
    resumes_at: Option<u64>,
    stalled_since: Option<Instant>,
    account_written_at: Instant,
    /// Its result is the lock on the host's sleep.
    awake: Option<JoinHandle<Result<OwnedFd>>>,
}

impl<'a> Watch<'a> {
    pub fn new(
        run: &'a Arc<Run>,
        happenings: &'a Receiver<Happening>,
        settings: &'a Settings,
        notifier: &'a Notifier,
        after_limit: Option<Command>,
    ) -> Self {
        let (resumes_at, stalled_since, account_written_at) = (None, None, Instant::now());
        Self {
            run,
            happenings,
            settings,
            notifier,
            after_limit,
            resumes_at,
            stalled_since,
            account_written_at,
            awake: None,
        }
    }

    /// The exit is an error only if the machine failed by itself.
    pub fn until_end(&mut self) -> (Ending, Result<Exit>) {
        let limit = self.settings.timeout.filter(|_| self.run.manner.has_time_limit).map(|span| span.0);
        // This holds even if the command ends in time and the guest then drags its last save out.
        limit.inspect(|&limit| self.run.guest.kill_after(limit + MACHINE_GRACE));
        let started = Instant::now();
        loop {
            self.look_around();
            let left = limit.map_or(TICK, |limit| limit.saturating_sub(started.elapsed()));
            if left.is_zero() {
                return self.end(Ending::Timeout);
            }
            match self.happenings.recv_timeout(left.min(TICK)) {
                Ok(Happening::Exited(Ok(exit))) if exit != Exit::Code(0) && self.wait_for_reset() => {}
                Ok(Happening::Exited(exit)) => {
                    return (if exit.is_ok() { Ending::Finished } else { Ending::Failed }, exit);
                }
                Ok(Happening::End(ending)) => return self.end(ending),
                Ok(Happening::Attendance) => {
                    let asking = self.run.console.has_person() && self.settings.ask != Some(false);
                    if self.run.network.policy().asking != asking {
                        let _ = self.run.network.change(|policy| policy.asking = asking);
                    }
                }
                Ok(Happening::Question(event)) => self.ask(&event),
                Err(_) => {}
            }
            if self.resumes_at.take_if(|time| *time <= crate::since_epoch().as_secs()).is_some()
                && let Err(error) = self.resume()
            {
                return (Ending::Failed, Err(error));
            }
        }
    }

    fn look_around(&mut self) {
        let run = self.run;
        let active_at = run.console.active_at().max(lock(&run.progress).active_at);
        let is_unattended = self.run.manner.outlives_caller && (self.run.manner.headless || !run.console.has_person());
        let is_stalled =
            is_unattended && self.resumes_at.is_none() && active_at.elapsed() >= self.settings.stall_time();
        if is_stalled && self.stalled_since != Some(active_at) {
            self.stalled_since = Some(active_at);
            self.incident("stall", format!("no output and no request for {}", Span(self.settings.stall_time())));
        }
        // A screen that has long been still is waiting for its user, and no reason to stay awake.
        if !is_unattended || is_stalled && !self.run.manner.headless && run.command.streams.interactive() {
            self.awake = None;
        } else if self.awake.is_none() {
            let name = run.sandbox.name.clone();
            self.awake = thread::Builder::new().spawn(move || desktop::stay_awake(&name)).ok();
        }
        if self.run.manner.is_main
            && active_at > self.account_written_at
            && self.account_written_at.elapsed() > ACCOUNT_INTERVAL
        {
            self.account_written_at = Instant::now();
            run.write_account(&run.account());
        }
    }

    fn incident(&self, event: &'static str, message: String) {
        let incidents = &mut lock(&self.run.progress).account.incidents;
        incidents.extend((incidents.len() < 100).then(|| (crate::since_epoch().as_secs(), message.clone())));
        self.notifier.tell(event, message);
    }

    /// Gives whether the command failed for a usage limit, and will be taken up again.
    fn wait_for_reset(&mut self) -> bool {
        let Some(reset) = lock(&self.run.progress).limited_until.filter(|_| self.after_limit.is_some()) else {
            return false;
        };
        let Some(time) = UNIX_EPOCH.checked_add(Duration::from_secs(reset)).filter(|_| reset < 1 << 37) else {
            return false;
        };
        self.resumes_at = Some(reset.max(crate::since_epoch().as_secs()) + AFTER_RESET_SECONDS);
        let run = self.run.clone();
        thread::spawn(move || run.save());
        self.incident(
            "usage-limit",
            format!("reached the provider's usage limit, and waits until {}", humantime::format_rfc3339_seconds(time)),
        );
        true
    }

    fn resume(&self) -> Result<()> {
        {
            let mut progress = lock(&self.run.progress);
            (progress.limited_until, progress.active_at) = (None, Instant::now());
        }
        let command = self.after_limit.clone().expect("only such a run waits");
        self.run.follow(self.run.console.start(&self.run.guest, command, false)?)
    }

    fn ask(&self, event: &Event) {
        let Outcome::Held(Refusal { remedy: Some(Remedy::Allow(rule)), .. }) = &event.outcome else { return };
        let (run, rule, host) =
            (self.run.clone(), rule.clone(), vmrun_gateway::Rule::for_host(event.host.clone(), event.port));
        let message = format!("wants {rule}; to allow it: vmrun net allow {} {}", run.sandbox.name, rule.for_shell());
        self.notifier.ask("question", message, &["Allow", "Deny"], move |choice| {
            let _ = match choice {
                "Allow" => run.change_rule(&RuleChange::Allow(rule)),
                "Deny" => run.change_rule(&RuleChange::Deny(host)),
                _ => Ok(()),
            };
        });
    }

    /// Nothing here waits on the guest for long, or needs its help.
    fn end(&self, ending: Ending) -> (Ending, Result<Exit>) {
        let run = self.run.clone();
        run.guest.kill_after(if run.guest.is_suspended() { Duration::ZERO } else { MACHINE_GRACE });
        if let Ending::Timeout | Ending::Budget = ending {
            let _ = run.network.change(|policy| *policy = Policy::default());
        }
        // Shells on a terminal ignore `SIGTERM`.
        let hangs_up = ending == Ending::HungUp || run.command.streams.interactive();
        let signal = if hangs_up { libc::SIGHUP } else { libc::SIGTERM };
        if self.resumes_at.is_none() {
            thread::spawn(move || run.console.send(&Input::Signal(signal)));
            let deadline = Instant::now() + COMMAND_GRACE;
            while let Ok(happening) = self.happenings.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                if let Happening::Exited(Ok(exit)) = happening {
                    return (ending, Ok(exit));
                } else if let Happening::Exited(_) = happening {
                    break;
                }
            }
        }
        (ending, Ok(Exit::Signal(signal.to_le_bytes()[0])))
    }
}
