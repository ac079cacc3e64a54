//! Shows long work: as a bar on a terminal, and as one line for each step elsewhere.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use vmrun_sandbox::{Progress, Size};

use crate::say;

const TICK: Duration = Duration::from_millis(100);
/// A wait that is over within this time shows nothing.
const UNNOTICED: Duration = Duration::from_millis(700);

pub struct Bars(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    bar: Option<ProgressBar>,
    /// A wait that gets a spinner if it lasts.
    waiting: Option<(&'static str, Instant)>,
}

/// Shows a spinner if `action` lasts. It must print nothing itself.
pub fn during<T>(title: &'static str, action: impl FnOnce() -> T) -> T {
    let progress = Bars::new();
    progress.wait(title);
    action()
}

fn can_draw() -> bool {
    !ProgressDrawTarget::stderr().is_hidden()
}

impl Bars {
    pub fn new() -> Self {
        let bars = Self(Arc::default());
        if can_draw() {
            let state = Arc::downgrade(&bars.0);
            thread::spawn(move || {
                while let Some(()) = state.upgrade().map(|state| lock(&state).tick()) {
                    thread::sleep(TICK);
                }
            });
        }
        bars
    }

    /// For what happens at every start, and so is never logged.
    pub fn wait(&self, title: &'static str) {
        self.clear();
        lock(&self.0).waiting = Some((title, Instant::now()));
    }

    pub fn clear(&self) {
        if let Some(bar) = std::mem::take(&mut *lock(&self.0)).bar {
            bar.finish_and_clear();
        }
    }
}

impl State {
    fn tick(&mut self) {
        if let Some((title, _)) = self.waiting.take_if(|(_, since)| since.elapsed() > UNNOTICED) {
            self.bar = Some(bar(title, Size::Unknown));
        }
        self.bar.iter().for_each(ProgressBar::tick);
    }
}

impl Progress for Bars {
    fn step(&self, title: &str, size: Size) {
        self.clear();
        if can_draw() { lock(&self.0).bar = Some(bar(title, size)) } else { say::note(title) }
    }

    fn advance(&self, amount: u64) {
        lock(&self.0).bar.iter().for_each(|bar| bar.inc(amount));
    }

    fn note(&self, text: &str) {
        match &lock(&self.0).bar {
            Some(bar) => bar.suspend(|| say::note(text)),
            None => say::note(text),
        }
    }
}

impl Drop for Bars {
    fn drop(&mut self) {
        self.clear();
    }
}

fn bar(title: &str, size: Size) -> ProgressBar {
    let (length, template) = match size {
        Size::Unknown => (0, "{spinner} {wide_msg} {elapsed}"),
        Size::Bytes(bytes) => (bytes, "{spinner} {wide_msg} {bar:12} {bytes}/{total_bytes}"),
        Size::Items(count) => (count, "{spinner} {wide_msg} {bar:12} {percent}% {elapsed}"),
    };
    let style = ProgressStyle::with_template(template).expect("the templates are fixed");
    ProgressBar::new(length).with_style(style).with_message(say::inert(title))
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
