//! The files that the guest knows, and the rules for reaching them.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, Statx, StatxFlags, mkdirat, openat, statx};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::Result;
use super::abi::{Entry, Name, ROOT};
use super::watch::Watcher;
use crate::Error;
use crate::share::{Identity, Rules, Shares, Treatment};

const MAX_NODES: u64 = 500_000;
const MAX_RENAMED_FOLDERS: usize = 50_000;
const MAX_PATH_BYTES: usize = 4096;
/// Of all nodes together.
const PATH_ROOM_BYTES: usize = 256 << 20;
const HOLD: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// How long the guest may believe what it was told, in seconds and nanoseconds. In a folder that is watched it hears
/// of each change, and this only bounds the rare one that inotify misses.
const WATCHED: (u64, u32) = (60, 0);
const UNWATCHED: (u64, u32) = (0, 500_000_000);

pub struct Node {
    pub file: Arc<OwnedFd>,
    pub kind: FileType,
    pub share: usize,
    /// From the share's root, as last seen. It feeds the rules and reports, and is never opened.
    pub path: Vec<u8>,
    /// The path that it had before the guest renamed it or a folder above it. What was hidden there stays hidden.
    origin: Vec<u8>,
    pub read_only: bool,
    pub in_shadow: bool,
    pub valid: (u64, u32),
    pub watch: Option<i32>,
    /// Its change time and size after the guest last changed it, by which the echo of that change is known.
    pub own_change: Option<(i64, u32, u64)>,
    key: Key,
    lookups: u64,
}

impl Node {
    fn set_path(&mut self, path: &[u8], room: &mut usize) {
        if self.path != path {
            *room = (*room + self.path.len()).saturating_sub(path.len());
            self.path = path.into();
        }
    }
}

type Key = (usize, u32, u32, Identity);

/// A name in a folder, with the rules applied. `folder` is the shadow's if the name is hidden.
pub struct Place<'a> {
    pub folder: Arc<OwnedFd>,
    pub name: &'a [u8],
    pub share: usize,
    pub path: Vec<u8>,
    origin: Vec<u8>,
    pub in_shadow: bool,
    read_only: bool,
    valid: (u64, u32),
}

struct Root {
    node: u64,
    shadow: Option<OwnedFd>,
    rules: Rules,
    hidden: HashSet<Identity>,
}

pub struct Nodes {
    roots: Vec<Root>,
    pub table: HashMap<u64, Node>,
    by_key: HashMap<Key, u64>,
    /// The origins of renamed folders, which outlast their nodes.
    origins: HashMap<Key, Vec<u8>>,
    next: u64,
    /// Each node takes a descriptor, and open files and vsock need theirs.
    pub capacity: usize,
    /// How many more bytes their paths may take.
    pub path_room: usize,
    pub watcher: Watcher,
}

pub fn stat(folder: impl AsFd, name: &[u8]) -> Result<Statx> {
    statx(folder, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::BTIME)
}

pub fn kind(found: &Statx) -> FileType {
    FileType::from_raw_mode(found.stx_mode.into())
}

pub fn stamp(found: &Statx) -> (i64, u32, u64) {
    (found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec, found.stx_size)
}

fn key(share: usize, found: &Statx) -> Key {
    (share, found.stx_dev_major, found.stx_dev_minor, found.into())
}

impl Nodes {
    pub fn new(shares: Shares) -> Result<Self, Error> {
        let capacity = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8 * 5).min(MAX_NODES);
        let (table, by_key, capacity) =
            (HashMap::new(), HashMap::new(), usize::try_from(capacity).unwrap_or(usize::MAX));
        let mut nodes = Self {
            roots: Vec::new(),
            table,
            by_key,
            origins: HashMap::new(),
            next: ROOT + 1,
            capacity,
            path_room: PATH_ROOM_BYTES,
            watcher: Watcher::new(shares.changes)?,
        };
        for (index, share) in shares.list.into_iter().enumerate() {
            let failed = |path: &Path, error: Errno| Error::Open { path: path.into(), source: error.into() };
            let hold = |path: &Path| {
                rustix::fs::open(path, HOLD | OFlags::DIRECTORY, Mode::empty()).map_err(|error| failed(path, error))
            };
            let (file, shadow) = (Arc::new(hold(&share.folder)?), share.shadow.as_deref().map(hold).transpose()?);
            let found = stat(&file, b"").map_err(|error| failed(&share.folder, error))?;
            if Identity::from(&found) != share.identity {
                return Err(Error::Unsupported(format!(
                    "{} is no longer the folder that was shared",
                    share.folder.display()
                )));
            }
            let (read_only, folder) = (shadow.is_none(), file.clone());
            let place = Place {
                folder,
                name: b"",
                share: index,
                path: Vec::new(),
                origin: Vec::new(),
                in_shadow: false,
                read_only,
                valid: UNWATCHED,
            };
            let node = nodes.add(file, &found, &place);
            nodes.roots.push(Root { node, shadow, rules: share.rules, hidden: share.hidden });
        }
        Ok(nodes)
    }

    pub fn get(&self, id: u64) -> Result<&Node> {
        self.table.get(&id).ok_or(Errno::STALE)
    }

    pub fn writable(&self, id: u64) -> Result<&Node> {
        let node = self.get(id)?;
        if node.read_only { Err(self.refusal(node.share)) } else { Ok(node) }
    }

    fn refusal(&self, share: usize) -> Errno {
        if self.roots[share].shadow.is_none() { Errno::ROFS } else { Errno::PERM }
    }

    /// Where `name` is for reading.
    pub fn place<'a>(&self, parent: u64, name: Name<'a>) -> Result<Place<'a>> {
        self.locate(parent, name, false)
    }

    /// Where `name` is for creating, removing or renaming, if the rules allow that.
    pub fn place_to_change<'a>(&self, parent: u64, name: Name<'a>) -> Result<Place<'a>> {
        self.locate(parent, name, true)
    }

    fn locate<'a>(&self, parent: u64, name: Name<'a>, to_change: bool) -> Result<Place<'a>> {
        let (parent, name) = (self.get(parent)?, name.bytes());
        if parent.kind != FileType::Directory {
            return Err(Errno::NOTDIR);
        }
        let path = joined(&parent.path, name);
        if path.len().max(parent.origin.len()) > MAX_PATH_BYTES {
            return Err(Errno::NAMETOOLONG);
        }
        let (root, origin) = (&self.roots[parent.share], joined(&parent.origin, name));
        let treatment = if parent.in_shadow {
            // This is the guest's own, but a link can lead a tool of the host's here. So it gets no name that is both
            // hidden and protected, such as `.git`.
            let by_name = (root.rules)(name);
            Treatment { hidden: false, protected: by_name.hidden && by_name.protected }
        } else {
            let now = (root.rules)(&path);
            Treatment { hidden: now.hidden || origin != path && (root.rules)(&origin).hidden, ..now }
        };
        let read_only = parent.read_only || treatment.protected;
        if to_change && read_only {
            return Err(self.refusal(parent.share));
        }
        let is_listed = || {
            !root.hidden.is_empty()
                && stat(&parent.file, name).is_ok_and(|found| root.hidden.contains(&(&found).into()))
        };
        let hidden = treatment.hidden || !parent.in_shadow && is_listed();
        let folder = if hidden { Arc::new(self.shadow_of(parent, to_change)?) } else { parent.file.clone() };
        let in_shadow = hidden || parent.in_shadow;
        let valid = if in_shadow || parent.watch.is_some() { WATCHED } else { UNWATCHED };
        Ok(Place { folder, name, share: parent.share, path, origin, in_shadow, read_only, valid })
    }

    pub fn shadow_of(&self, folder: &Node, create: bool) -> Result<OwnedFd> {
        let shadow = self.roots[folder.share].shadow.as_ref().ok_or(Errno::NOENT)?;
        let name = folder.key.3.shadow_name();
        if create {
            let _ = mkdirat(shadow, &name, Mode::RWXU);
        }
        openat(shadow, name, HOLD, Mode::empty())
    }

    /// Tells the guest of what is at `place`, which counts as one look-up.
    pub fn enter(&mut self, place: &Place<'_>) -> Result<Entry> {
        let mut found = stat(&place.folder, place.name)?;
        let known = self.find(place.share, &found);
        if known.is_none_or(|id| self.table[&id].path != place.path) {
            if self.table.len() >= self.capacity / 4 * 3 || self.path_room < PATH_ROOM_BYTES / 4 {
                self.watcher.ask_to_drop_caches();
            }
            if self.path_room < 3 * MAX_PATH_BYTES {
                return Err(Errno::NFILE);
            }
        }
        let id = match known {
            Some(id) => id,
            None => {
                if self.table.len() >= self.capacity {
                    return Err(Errno::NFILE);
                }
                // The name may have changed hands since, so it is the descriptor that is described.
                let file = Arc::new(openat(&place.folder, place.name, HOLD, Mode::empty())?);
                found = stat(&file, b"")?;
                self.find(place.share, &found).unwrap_or_else(|| self.add(file, &found, place))
            }
        };
        let node = self.table.get_mut(&id).ok_or(Errno::STALE)?;
        node.lookups = node.lookups.saturating_add(1);
        node.set_path(&place.path, &mut self.path_room);
        // A file with several names is protected if any of them is.
        node.read_only |= place.read_only;
        let (seconds, nanoseconds) = place.valid;
        Ok(Entry {
            node: id,
            generation: 0,
            valid_seconds: [seconds; 2],
            valid_nanoseconds: [nanoseconds; 2],
            attributes: (&found).into(),
        })
    }

    pub fn enter_share(&self, name: Name<'_>) -> Result<Entry> {
        let index = str::from_utf8(name.bytes()).ok().and_then(|text| text.parse::<usize>().ok());
        let node = index.and_then(|index| self.roots.get(index)).ok_or(Errno::NOENT)?.node;
        Ok(Entry {
            node,
            valid_seconds: [WATCHED.0, 0],
            attributes: (&stat(&self.get(node)?.file, b"")?).into(),
            ..Entry::default()
        })
    }

    pub fn find(&self, share: usize, found: &Statx) -> Option<u64> {
        self.by_key.get(&key(share, found)).copied()
    }

    fn add(&mut self, file: Arc<OwnedFd>, found: &Statx, place: &Place<'_>) -> u64 {
        let (id, kind, key) = (self.next, kind(found), key(place.share, found));
        self.next += 1;
        let watch = (kind == FileType::Directory && !place.in_shadow).then(|| self.watcher.watch(&file, id)).flatten();
        let valid = if kind == FileType::Directory && watch.is_none() { UNWATCHED } else { place.valid };
        let origin = self.origins.get(&key).unwrap_or(&place.origin).clone();
        let Place { share, read_only, in_shadow, .. } = *place;
        let node = Node {
            file,
            kind,
            share,
            path: place.path.clone(),
            origin,
            read_only,
            in_shadow,
            valid,
            watch,
            own_change: None,
            key,
            lookups: 0,
        };
        self.path_room = self.path_room.saturating_sub(node.path.len() + node.origin.len());
        self.by_key.insert(key, id);
        self.table.insert(id, node);
        id
    }

    /// Notes that the guest itself made a node what it is now.
    pub fn note_own_change(&mut self, id: u64) {
        if let Some(node) = self.table.get_mut(&id) {
            node.own_change = stat(&node.file, b"").ok().as_ref().map(stamp);
        }
    }

    /// Checks that what is at `from` may move to `to`, and remembers where a folder came from.
    pub fn prepare_move(&mut self, from: &Place<'_>, to: &Place<'_>) -> Result {
        let found = stat(&from.folder, from.name)?;
        let is_folder = kind(&found) == FileType::Directory;
        // The rules are looser in the shadow, so a folder must not carry its contents in or out of it unchecked.
        // With this error, `mv` copies file by file.
        if from.share != to.share
            || is_folder && (from.in_shadow != to.in_shadow || self.origins.len() >= MAX_RENAMED_FOLDERS)
        {
            return Err(Errno::XDEV);
        }
        let growth = to.path.len().saturating_sub(from.path.len());
        if !is_folder {
            return if growth > self.path_room { Err(Errno::NFILE) } else { Ok(()) };
        }
        let mut below = self.table.values().filter_map(|node| node.path.strip_prefix(&from.path[..]));
        if below.clone().count() * growth > self.path_room {
            return Err(Errno::NFILE);
        }
        if below.any(|rest| to.path.len() + rest.len() > MAX_PATH_BYTES) {
            return Err(Errno::NAMETOOLONG);
        }
        if !from.in_shadow {
            self.origins.entry(key(from.share, &found)).or_insert_with(|| from.origin.clone());
        }
        Ok(())
    }

    /// Gives the node at `to`, and all below it, their paths after a rename.
    pub fn note_move(&mut self, from: &[u8], to: &Place<'_>) {
        let Some(id) = stat(&to.folder, to.name).ok().and_then(|found| self.find(to.share, &found)) else { return };
        self.note_own_change(id);
        if self.table[&id].kind == FileType::Directory {
            for node in self.table.values_mut().filter(|node| node.share == to.share) {
                if let Some(rest @ [b'/', ..]) = node.path.strip_prefix(from) {
                    node.set_path(&[&to.path, rest].concat(), &mut self.path_room);
                }
            }
        }
        self.table.entry(id).and_modify(|node| node.set_path(&to.path, &mut self.path_room));
    }

    pub fn forget(&mut self, id: u64, count: u64) {
        let Some(node) = self.table.get_mut(&id).filter(|_| self.roots.iter().all(|root| root.node != id)) else {
            return;
        };
        node.lookups = node.lookups.saturating_sub(count);
        if node.lookups == 0
            && let Some(node) = self.table.remove(&id)
        {
            self.path_room += node.path.len() + node.origin.len();
            self.by_key.remove(&node.key);
            node.watch.into_iter().for_each(|watch| self.watcher.unwatch(watch, id));
        }
    }

    pub fn forget_all(&mut self) {
        let all: Vec<_> = self.table.keys().copied().collect();
        all.into_iter().for_each(|id| self.forget(id, u64::MAX));
    }
}

fn joined(folder: &[u8], name: &[u8]) -> Vec<u8> {
    if folder.is_empty() { name.into() } else { [folder, b"/", name].concat() }
}
