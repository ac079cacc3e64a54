//! The file system device (virtio 1.2, section 5.11): a FUSE server for the host's shared folders.
//!
//! `nodes` is the only place that turns a name into something on the host, and applies the rules as it does. Nodes
//! are held descriptors, so no link is ever followed and no path is resolved twice.

mod abi;
mod entries;
mod files;
mod listing;
mod nodes;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::{HashMap, VecDeque};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use virtio_queue::{Reader, Writer};
use zerocopy::{Immutable, IntoBytes};

use self::abi::{Arguments, InitReply, MAX_TRANSFER_BYTES, ReplyHeader, RequestHeader, op};
use self::files::Handle;
use self::listing::Listing;
use self::nodes::Nodes;
use super::{Description, Device, GuestFault, Progress, Ring};
use crate::share::{Shares, TAG};
use crate::{Doing, Error};

/// The largest write, and room for its headers.
const MAX_REQUEST_BYTES: u64 = MAX_TRANSFER_BYTES as u64 + 4096;

type Result<T = (), E = Errno> = std::result::Result<T, E>;

pub struct FileServer {
    nodes: Nodes,
    handles: HashMap<u64, Handle>,
    next_handle: u64,
    /// The latest first.
    listings: VecDeque<Listing>,
    /// `/proc/self/fd`, through which a held node is opened for use.
    descriptors: OwnedFd,
    request: Vec<u8>,
    reply: Vec<u8>,
}

impl FileServer {
    pub fn new(shares: Shares) -> Result<Self, Error> {
        // The guest has applied its own mask to each mode that it sends.
        rustix::process::umask(Mode::empty());
        let descriptors =
            rustix::fs::open("/proc/self/fd", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).doing("open /proc")?;
        let (request, reply) = (Vec::new(), Vec::new());
        Ok(Self {
            nodes: Nodes::new(shares)?,
            handles: HashMap::new(),
            next_handle: 1,
            listings: VecDeque::new(),
            descriptors,
            request,
            reply,
        })
    }

    fn serve(&mut self, request: Reader<'_>, mut reply: Writer<'_>) -> Result<usize, GuestFault> {
        let mut bytes = std::mem::take(&mut self.request);
        bytes.clear();
        request.take(MAX_REQUEST_BYTES).read_to_end(&mut bytes)?;
        let header = self.answer(&bytes);
        self.request = bytes;
        // A forget has no room for a reply.
        if reply.available_bytes() > 0 {
            reply.write_all(header.ok_or(GuestFault::ShortBuffer)?.as_bytes())?;
            reply.write_all(&self.reply)?;
        }
        Ok(reply.bytes_written())
    }

    /// Leaves the reply's body in `self.reply`.
    fn answer(&mut self, request: &[u8]) -> Option<ReplyHeader> {
        let mut arguments = Arguments(request);
        let header: RequestHeader = arguments.take().ok()?;
        self.reply.clear();
        let result = self.dispatch(header.op, header.node, &mut arguments);
        if result.is_err() {
            self.reply.clear();
        }
        let length = u32::try_from(size_of::<ReplyHeader>() + self.reply.len()).ok()?;
        Some(ReplyHeader {
            length,
            error: result.map_or_else(|error| -error.raw_os_error(), |()| 0),
            unique: header.unique,
        })
    }

    fn dispatch(&mut self, op: u32, node: u64, arguments: &mut Arguments<'_>) -> Result {
        match op {
            op::INIT => self.init(arguments.take()?),
            op::DESTROY => {
                self.reset();
                Ok(())
            }
            op::FORGET => arguments.take().map(|count| self.nodes.forget(node, count)),
            op::BATCH_FORGET => {
                let [count, _]: [u32; 2] = arguments.take()?;
                (0..count)
                    .try_for_each(|_| arguments.take().map(|[node, count]: [u64; 2]| self.nodes.forget(node, count)))
            }
            op::LOOKUP => self.look_up(node, arguments.name()?),
            op::GETATTR => self.get_attributes(node),
            op::SETATTR => self.set_attributes(node, &arguments.take()?),
            op::READLINK => self.read_link(node),
            op::STATFS => self.space(node),
            op::SYMLINK => self.make_link(node, arguments.name()?, arguments.string()?),
            op::MKNOD => self.make_node(node, arguments.take::<[u32; 4]>()?[0], arguments.name()?),
            op::MKDIR => self.make_folder(node, arguments.take::<[u32; 2]>()?[0], arguments.name()?),
            op::UNLINK | op::RMDIR => self.remove(node, arguments.name()?, op == op::RMDIR),
            op::RENAME | op::RENAME2 => {
                let target = arguments.take()?;
                let [flags, _]: [u32; 2] = if op == op::RENAME2 { arguments.take()? } else { [0; 2] };
                self.rename((node, arguments.name()?), (target, arguments.name()?), flags)
            }
            op::LINK => self.make_hard_link(arguments.take()?, node, arguments.name()?),
            op::CREATE => self.create(node, arguments.take()?, arguments.name()?),
            op::OPEN => self.open(node, arguments.take()?),
            op::READ => self.read(&arguments.take()?),
            op::WRITE => self.write(&arguments.take()?, arguments.0),
            op::FALLOCATE => self.allocate(&arguments.take()?),
            op::FSYNC | op::FLUSH => self.sync_file(arguments.take()?),
            op::READDIRPLUS => self.list(node, &arguments.take()?),
            op::FSYNCDIR => self.sync_folder(node),
            op::RELEASE => arguments.take().map(|handle: u64| drop(self.handles.remove(&handle))),
            // The guest then does without extended attributes, ioctls and opening folders, and keeps locks to itself.
            _ => Err(Errno::NOSYS),
        }
    }

    fn init(&mut self, [major, _, max_readahead, offered]: [u32; 4]) -> Result {
        if major != abi::MAJOR {
            return Err(Errno::PROTO);
        }
        self.reset();
        self.put(&InitReply {
            major,
            minor: abi::MINOR,
            max_readahead,
            flags: offered & abi::WANTED_FLAGS,
            max_background: 64,
            congestion: 48,
            max_write: MAX_TRANSFER_BYTES,
            time_granularity: 1,
            max_pages: 256,
            ..InitReply::default()
        })
    }

    fn put(&mut self, message: &(impl IntoBytes + Immutable + ?Sized)) -> Result {
        self.reply.extend(message.as_bytes());
        Ok(())
    }
}

impl Device for FileServer {
    /// One ring for forgets and one for requests. The configuration is the tag, and the number of the latter.
    fn describe(&self) -> Description {
        let mut config = TAG.as_bytes().to_vec();
        config.resize(36, 0);
        config.extend(1u32.to_le_bytes());
        Description::new(VIRTIO_ID_FS, 0, 2, config)
    }

    fn host_events(&self) -> Option<BorrowedFd<'_>> {
        Some(self.nodes.watcher.as_fd())
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<Progress, GuestFault> {
        self.nodes.report_host_changes();
        let mut progress = Progress::Idle;
        for ring in rings {
            if ring.serve_batch(16, |request, reply| self.serve(request, reply))? == Progress::More {
                progress = Progress::More;
            }
        }
        Ok(progress)
    }

    fn reset(&mut self) {
        self.handles.clear();
        self.listings.clear();
        self.nodes.forget_all();
    }
}
