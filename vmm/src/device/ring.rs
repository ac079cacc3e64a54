//! A virtqueue in use, with the two doorbells that go with it.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT, Reader, Writer};
use vm_memory::GuestAddress;

use super::{GuestFault, Progress};
use crate::GuestRam;

/// An eventfd. Listeners watch its edges and never read it, which saves a system call on each ring.
#[derive(Clone)]
pub struct Doorbell(Arc<OwnedFd>);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into())
    }

    pub fn ring(&self) {
        // This fails only when the counter is full, and then the listener has been woken already.
        let _ = rustix::io::write(&*self.0, &1u64.to_ne_bytes());
    }
}

impl From<OwnedFd> for Doorbell {
    fn from(descriptor: OwnedFd) -> Self {
        Self(Arc::new(descriptor))
    }
}

impl AsRawFd for Doorbell {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Owns its queue, so that nothing the guest writes to the transport can change a queue that was validated.
pub struct Ring {
    queue: Queue,
    memory: Arc<GuestRam>,
    /// Rung by the guest when it has added buffers.
    pub(super) kick: Doorbell,
    interrupt: Doorbell,
    returned_buffers: bool,
}

impl Ring {
    pub fn new(queue: Queue, memory: Arc<GuestRam>, kick: Doorbell, interrupt: Doorbell) -> Result<Self, GuestFault> {
        if !queue.is_valid(&*memory) {
            return Err(virtio_queue::Error::QueueNotReady.into());
        }
        Ok(Self { queue, memory, kick, interrupt, returned_buffers: false })
    }

    /// The index of the next buffer that the device would take.
    pub fn position(&self) -> u16 {
        self.queue.next_avail()
    }

    /// Hands the next buffer to `serve`, which says how many bytes it wrote, and returns the buffer to the guest.
    /// With no buffer it gives `false`, and the guest will kick when it adds one.
    pub fn serve_one(
        &mut self,
        serve: impl FnOnce(Reader<'_>, Writer<'_>) -> Result<usize, GuestFault>,
    ) -> Result<bool, GuestFault> {
        self.serve_chain(|chain, memory| serve(chain.clone().reader(memory)?, chain.writer(memory)?))
    }

    /// As [`Self::serve_one`], for a buffer whose parts only name ranges of memory. They are not checked.
    pub fn serve_ranges(&mut self, mut take: impl FnMut(GuestAddress, usize)) -> Result<bool, GuestFault> {
        self.serve_chain(|chain, _| {
            chain.for_each(|part| take(part.addr(), part.len() as usize));
            Ok(0)
        })
    }

    fn serve_chain(
        &mut self,
        serve: impl for<'a> FnOnce(DescriptorChain<&'a GuestRam>, &'a GuestRam) -> Result<usize, GuestFault>,
    ) -> Result<bool, GuestFault> {
        let memory = &*self.memory;
        let mut next = self.queue.iter(memory)?.next();
        // A buffer added just before kicks were turned on brings no kick, hence the second look.
        if next.is_none() && self.queue.enable_notification(memory)? {
            next = self.queue.iter(memory)?.next();
        }
        let Some(chain) = next else { return Ok(false) };
        let head = chain.head_index();
        let written = serve(chain, memory)?;
        self.queue.add_used(memory, head, u32::try_from(written).unwrap_or(u32::MAX))?;
        self.returned_buffers = true;
        Ok(true)
    }

    /// Serves up to `limit` buffers.
    pub fn serve_batch(
        &mut self,
        limit: usize,
        mut serve: impl FnMut(Reader<'_>, Writer<'_>) -> Result<usize, GuestFault>,
    ) -> Result<Progress, GuestFault> {
        for _ in 0..limit {
            if !self.serve_one(&mut serve)? {
                return Ok(Progress::Idle);
            }
        }
        Ok(Progress::More)
    }

    /// Interrupts the guest, if buffers were returned and it wants to know.
    pub(super) fn notify(&mut self) -> Result<(), GuestFault> {
        if std::mem::take(&mut self.returned_buffers) && self.queue.needs_notification(&*self.memory)? {
            self.interrupt.ring();
        }
        Ok(())
    }
}
