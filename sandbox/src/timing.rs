//! Where a start's time went. Each process notes when a step ends, on the clock that all processes share.

use std::sync::Mutex;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::lock;

static MARKS: Mutex<Vec<Mark>> = Mutex::new(Vec::new());

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Mark {
    at: Duration,
    step: String,
}

/// Notes that `step` has just ended. It is taken to have begun at the mark before it.
pub fn mark(step: impl Into<String>) {
    let at = clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default();
    lock(&MARKS).push(Mark { at, step: step.into() });
}

/// This process's marks so far.
pub fn take() -> Vec<Mark> {
    std::mem::take(&mut lock(&MARKS))
}

/// A line for each step, and one for the total. The earliest mark only starts the clock.
pub fn table(mut marks: Vec<Mark>) -> Vec<String> {
    marks.sort_by_key(|mark| mark.at);
    let line = |from: &Mark, to: &Mark, step: &str| format!("{:9.1} ms  {step}", (to.at - from.at).as_secs_f64() * 1e3);
    let total = marks.first().zip(marks.last()).map(|(first, last)| line(first, last, "in all"));
    marks.windows(2).map(|pair| line(&pair[0], &pair[1], &pair[1].step)).chain(total).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_of_two_processes_make_one_table() {
        let marks = [(10, "begin"), (45, "end"), (12, "boot")];
        let marks = marks.map(|(at, step)| Mark { at: Duration::from_millis(at), step: step.into() });
        assert_eq!(table(marks.into()), ["      2.0 ms  boot", "     33.0 ms  end", "     35.0 ms  in all"]);
    }
}
