//! A device's life cycle, the same on both engines.
//!
//! ```text
//!            start(rings)
//!   stopped ─────────────▶ running, on a thread of its own
//!     ▲  │  ◀─────────────
//!     └──┘   stop() → rings
//!    reset()
//! ```
//!
//! `stop` returns only when the request in flight is complete, and keeps the device's state: starting again with
//! the same rings resumes it. `reset` stops the device and then clears that state.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::thread::{self, JoinHandle};

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};

use super::{Description, Device, Doorbell, GuestFault, Progress, Ring};
use crate::{Doing, Error};

/// A device and, while it runs, its thread.
pub struct Slot {
    pub description: Description,
    device: Arc<Mutex<dyn Device>>,
    running: Option<(Doorbell, JoinHandle<Vec<Ring>>)>,
    report: Arc<Once>,
}

impl Slot {
    pub fn new(device: impl Device + 'static) -> Self {
        Self {
            description: device.describe(),
            device: Arc::new(Mutex::new(device)),
            running: None,
            report: Arc::new(Once::new()),
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    /// Whether the device has stopped by itself, because the driver broke the protocol.
    pub fn has_failed(&self) -> bool {
        self.running.as_ref().is_some_and(|(_, thread)| thread.is_finished())
    }

    pub fn start(&mut self, mut rings: Vec<Ring>) -> Result<(), Error> {
        self.stop();
        let stop = Doorbell::new().doing("create an eventfd")?;
        let (device, stop_request, report) = (self.device.clone(), stop.clone(), self.report.clone());
        let thread = thread::Builder::new().name(format!("virtio-{}", self.description.kind)).spawn(move || {
            let mut device = device.lock().unwrap_or_else(PoisonError::into_inner);
            if let Err(error) = serve(&mut *device, &mut rings, &stop_request) {
                // Once, since a guest can reset the device and break it again for ever.
                report.call_once(|| {
                    drop(writeln!(io::stderr(), "virtio device {} stopped: {error}", device.describe().kind))
                });
            }
            rings
        });
        self.running = Some((stop, thread.doing("start a device's thread")?));
        Ok(())
    }

    pub fn stop(&mut self) -> Vec<Ring> {
        let Some((stop, thread)) = self.running.take() else { return Vec::new() };
        stop.ring();
        thread.join().unwrap_or_default()
    }

    pub fn reset(&mut self) {
        self.stop();
        self.device.lock().unwrap_or_else(PoisonError::into_inner).reset();
    }
}

fn serve(device: &mut dyn Device, rings: &mut [Ring], stop: &Doorbell) -> Result<(), Box<dyn std::error::Error>> {
    let mut events = EventManager::new()?;
    let id = events.add_subscriber(StopWatcher { stop: stop.clone(), stopped: false });
    let mut watched = events.event_ops(id)?;
    for doorbell in rings.iter().map(|ring| &ring.kick).chain([stop]) {
        watched.add(Events::new(doorbell, EventSet::IN | EventSet::EDGE_TRIGGERED))?;
    }
    if let Some(host) = device.host_events() {
        watched.add(Events::new(&host, EventSet::IN))?;
    }
    while !events.subscriber_mut(id)?.stopped {
        let wait_forever = work(device, rings)? == Progress::Idle;
        events.run_with_timeout(if wait_forever { -1 } else { 0 })?;
    }
    Ok(())
}

fn work(device: &mut dyn Device, rings: &mut [Ring]) -> Result<Progress, GuestFault> {
    let progress = device.work(rings);
    rings.iter_mut().try_for_each(Ring::notify)?;
    progress
}

/// Any other event needs no handling of its own: it wakes the loop, and the device looks at all its rings.
struct StopWatcher {
    stop: Doorbell,
    stopped: bool,
}

impl MutEventSubscriber for StopWatcher {
    fn init(&mut self, _: &mut EventOps) {}

    fn process(&mut self, event: Events, _: &mut EventOps) {
        self.stopped |= event.fd() == self.stop.as_raw_fd();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::rng::Rng;
    use crate::device::testing::Driver;

    #[test]
    fn a_stopped_device_takes_nothing_and_resumes_where_it_was() {
        let (mut driver, ring) = Driver::new();
        let mut slot = Slot::new(Rng);
        slot.start(vec![ring]).unwrap();
        driver.offer(&[], &[16]);
        assert_eq!(driver.wait_for_used().len(), 16);

        let rings = slot.stop();
        driver.offer(&[], &[8]);
        assert_eq!((driver.take_used(), rings[0].position()), (None, 1));

        slot.start(rings).unwrap();
        assert_eq!(driver.wait_for_used().len(), 8);
        slot.reset();
        assert!(!slot.is_running());
    }
}
