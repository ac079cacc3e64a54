//! What the end-to-end tests share: a user with an empty home, mock servers, and a terminal.
//!
//! `scripts/test` runs the tests, and sets these variables:
//!
//! | Variable | |
//! |---|---|
//! | `VMRUN_TEST_PROGRAM` | the `vmrun` to test |
//! | `VMRUN_TEST_ENGINE` | `kvm` or `emulated` |
//! | `VMRUN_TEST_CACHE` | a cache folder that all tests share, since the base takes minutes to build |

pub mod desktop;
pub mod forge;
pub mod mock;
pub mod model;
pub mod processes;
pub mod registry;
pub mod terminal;
pub mod user;

use std::time::{Duration, Instant};

/// Long enough to build the base under emulation on a slow machine. It only keeps a test from hanging.
pub const PATIENCE: Duration = Duration::from_mins(30);

/// Waits until `check` gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
