//! Watches the folders that the guest knows, and reports what the host changes in them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::event::epoll;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::net::{SendFlags, send};

use super::abi::Name;
use super::nodes::{Nodes, stamp, stat};
use crate::{Doing, Error};

/// Past this, the guest is told to drop all its caches instead.
const MAX_UNSENT_BYTES: usize = 1 << 20;
const MAX_EVENTS_AT_ONCE: usize = 1024;
const TIME_BETWEEN_DROPS: Duration = Duration::from_millis(200);
/// NFS, SMB in two versions, 9p, Ceph, FUSE, AFS in two, Lustre and GPFS.
const REMOTE_FILE_SYSTEMS: [i64; 10] = [
    0x6969,
    0xff53_4d42,
    0xfe53_4d42,
    0x0102_1997,
    0x00c3_6400,
    0x6573_5546,
    0x5346_414f,
    0x6b41_4653,
    0x0bd0_0bd0,
    0x4750_4653,
];

/// Elsewhere inotify does not see what other machines do, and a write may fail only when it is flushed.
pub fn is_local(file: impl std::os::fd::AsFd) -> bool {
    rustix::fs::fstatfs(file).is_ok_and(|found| !REMOTE_FILE_SYSTEMS.contains(&found.f_type))
}

pub struct Watcher {
    /// Ready when there are events, or when the guest can take more reports.
    ready: OwnedFd,
    /// The user's limit on these may be used up.
    inotify: Option<OwnedFd>,
    /// The nodes for each watch. A folder that is in two shares has one in each.
    folders: HashMap<i32, Vec<u64>>,
    /// What the guest itself has removed since events were last read.
    own_removals: HashSet<(usize, Vec<u8>)>,
    reports: UnixStream,
    unsent: Vec<u8>,
    last_drop: Option<Instant>,
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Watcher {
    pub fn new(reports: UnixStream) -> Result<Self, Error> {
        let ready = epoll::create(epoll::CreateFlags::CLOEXEC).doing("watch the shares")?;
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        let watch = |source: BorrowedFd<'_>, flags| {
            epoll::add(&ready, source, epoll::EventData::new_u64(0), flags).doing("watch the shares")
        };
        inotify.iter().try_for_each(|inotify| watch(inotify.as_fd(), epoll::EventFlags::IN))?;
        watch(reports.as_fd(), epoll::EventFlags::OUT | epoll::EventFlags::ET)?;
        Ok(Self {
            ready,
            inotify,
            folders: HashMap::new(),
            own_removals: HashSet::new(),
            reports,
            unsent: Vec::new(),
            last_drop: None,
        })
    }

    pub fn watch(&mut self, folder: &OwnedFd, node: u64) -> Option<i32> {
        is_local(folder).then_some(())?;
        let events = WatchFlags::MODIFY
            | WatchFlags::CLOSE_WRITE
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE;
        let path = format!("/proc/self/fd/{}", folder.as_raw_fd());
        let watch = inotify::add_watch(self.inotify.as_ref()?, path, events | WatchFlags::EXCL_UNLINK).ok()?;
        self.folders.entry(watch).or_default().push(node);
        Some(watch)
    }

    pub fn unwatch(&mut self, watch: i32, node: u64) {
        let nodes = self.folders.entry(watch).or_default();
        nodes.retain(|&other| other != node);
        if let (true, Some(inotify)) = (nodes.is_empty(), &self.inotify) {
            self.folders.remove(&watch);
            let _ = inotify::remove_watch(inotify, watch);
        }
    }

    pub fn note_own_removal(&mut self, share: usize, path: &[u8]) {
        if self.own_removals.len() < MAX_EVENTS_AT_ONCE {
            self.own_removals.insert((share, path.into()));
        }
    }

    /// Makes the guest forget the nodes that it does not use, which frees their descriptors.
    pub fn ask_to_drop_caches(&mut self) {
        if self.last_drop.is_none_or(|last| last.elapsed() > TIME_BETWEEN_DROPS) {
            self.last_drop = Some(Instant::now());
            self.report(b"");
            self.flush();
        }
    }

    fn report(&mut self, record: &[u8]) {
        if self.unsent.len() < MAX_UNSENT_BYTES {
            self.unsent.extend(record.iter().chain(b"\0"));
        } else if !self.unsent.ends_with(b"\0\0") {
            self.unsent.push(0);
        }
    }

    fn flush(&mut self) {
        if !self.unsent.is_empty() {
            let sent = send(&self.reports, &self.unsent, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            self.unsent.drain(..sent.unwrap_or(0));
        }
    }

    /// The folders and names that have had events.
    fn take_events(&mut self) -> BTreeSet<(u64, Vec<u8>)> {
        let mut changed = BTreeSet::new();
        let mut space = [MaybeUninit::uninit(); 2];
        let is_ready =
            epoll::wait(&self.ready, &mut space, Some(&Default::default())).is_ok_and(|(events, _)| !events.is_empty());
        let Some(inotify) = self.inotify.as_ref().filter(|_| is_ready) else { return changed };
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        let mut overflowed = false;
        while let Ok(event) = reader.next() {
            overflowed |= event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            if let (Some(nodes), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) {
                changed.extend(nodes.iter().map(|&node| (node, name.to_bytes().to_vec())));
            }
            if changed.len() >= MAX_EVENTS_AT_ONCE && reader.is_buffer_empty() {
                break;
            }
        }
        if overflowed {
            self.report(b"");
        }
        changed
    }
}

impl Nodes {
    pub fn report_host_changes(&mut self) {
        for (folder, name) in self.watcher.take_events() {
            // The guest does not even learn the names of what is hidden.
            let Some(place) =
                Name::new(&name).and_then(|name| self.place(folder, name)).ok().filter(|place| !place.in_shadow)
            else {
                continue;
            };
            let is_own = match stat(&place.folder, place.name) {
                Ok(found) => self.find(place.share, &found).is_some_and(|id| {
                    let node = &self.table[&id];
                    node.own_change == Some(stamp(&found)) && node.path == place.path
                }),
                Err(_) => self.watcher.own_removals.contains(&(place.share, place.path.clone())),
            };
            if !is_own {
                self.watcher.report(&[format!("{}/", place.share).as_bytes(), &place.path].concat());
            }
        }
        self.watcher.own_removals.clear();
        self.watcher.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f7_reports_that_the_guest_does_not_take_give_way_to_one_about_everything() {
        let mut watcher = Watcher::new(UnixStream::pair().unwrap().0).unwrap();
        (0..2000).for_each(|_| watcher.report(&[b'a'; 1000]));
        assert!(watcher.unsent.len() < MAX_UNSENT_BYTES + 1003 && watcher.unsent.ends_with(b"\0\0"));
    }
}
