//! Keeps the clock with the host's. It stands still while the host sleeps.

use std::io;
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use rustix::time::{ClockId, clock_settime};
use socket2::Socket;
use vmrun_protocol::{CLOCK_INTERVAL, frame};

const TOLERANCE: Duration = Duration::from_millis(500);

pub fn follow(host: &Socket) -> io::Result<()> {
    loop {
        thread::sleep(CLOCK_INTERVAL);
        let asked = Instant::now();
        frame::write(host, &())?;
        let theirs: Duration = frame::read(host)?;
        // The answer is as old as its journey, so a slow one proves less.
        if UNIX_EPOCH.elapsed().unwrap_or_default().abs_diff(theirs) > asked.elapsed() + TOLERANCE {
            clock_settime(ClockId::Realtime, theirs.try_into().map_err(io::Error::other)?)?;
        }
    }
}
