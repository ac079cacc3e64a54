//! Starts processes and reaps them, orphans included.

use std::collections::HashMap;
use std::io;
use std::process::Command;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitOptions, wait, waitid};
use vmrun_protocol::process::Exit;

/// How long processes get between `SIGTERM` and `SIGKILL`, and then to disappear.
const GRACE: Duration = Duration::from_secs(2);

type OnExit = Box<dyn FnOnce(Exit) + Send>;

#[derive(Default)]
pub struct Children {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    any_alive: bool,
    watched: HashMap<Pid, OnExit>,
}

impl Children {
    pub fn watch() -> Arc<Self> {
        let children = Arc::new(Self::default());
        let reaper = children.clone();
        thread::spawn(move || reaper.reap());
        children
    }

    pub fn spawn(&self, command: &mut Command, on_exit: OnExit) -> io::Result<Pid> {
        // The lock keeps the reaper from a child whose `exec` failed, which the standard library waits for itself.
        let mut state = self.lock();
        let pid = Pid::from_child(&command.spawn()?);
        state.watched.insert(pid, on_exit);
        state.any_alive = true;
        self.changed.notify_all();
        Ok(pid)
    }

    pub fn end_all(&self) {
        for signal in [Signal::TERM, Signal::KILL] {
            let state = self.lock();
            if !state.any_alive {
                return;
            }
            signal_all(signal);
            drop(self.changed.wait_timeout_while(state, GRACE, |state| state.any_alive));
        }
    }

    fn reap(&self) {
        loop {
            drop(self.changed.wait_while(self.lock(), |state| !state.any_alive));
            let _ = waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOWAIT);
            let mut state = self.lock();
            state.any_alive = loop {
                match wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) => {
                        let byte = |number: i32| number.to_le_bytes()[0];
                        let exit = match status.terminating_signal() {
                            Some(signal) => Exit::Signal(byte(signal)),
                            None => Exit::Code(status.exit_status().map_or(0, byte)),
                        };
                        if let Some(on_exit) = state.watched.remove(&pid) {
                            on_exit(exit);
                        }
                    }
                    Ok(None) => break true,
                    Err(_) => break false,
                }
            };
            self.changed.notify_all();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The group of process 1 is `kill(-1, …)`, which means every process but this one.
fn signal_all(signal: Signal) {
    let _ = rustix::process::kill_process_group(Pid::INIT, signal);
}
