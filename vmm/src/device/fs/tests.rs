//! Raw FUSE messages, most of which no real kernel would send.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use zerocopy::FromBytes;

use super::abi::{Entry, Listed, Opened, ROOT, SetAttributes, Transfer, set};
use super::*;
use crate::share::{Identity, Share, Treatment};

struct Fixture {
    folder: tempfile::TempDir,
    server: FileServer,
    reports: UnixStream,
    /// The roots of a writable share and of a read-only one.
    root: u64,
    read_only: u64,
}

impl Fixture {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        ["rw/app", "rw/.vscode", "ro/sub", "shadow", "outside"]
            .iter()
            .for_each(|name| fs::create_dir_all(path(name)).unwrap());
        for name in ["rw/.env", "rw/app/ignored", "outside/canary"] {
            fs::write(path(name), "canary").unwrap();
        }
        for name in ["rw/file", "rw/.vscode/tasks", "ro/file"] {
            fs::write(path(name), "plain").unwrap();
        }
        let share = |name: &str, shadow: Option<PathBuf>| Share {
            folder: path(name),
            identity: Identity::of(&path(name)).unwrap(),
            shadow,
            rules: Box::new(|path| Treatment {
                hidden: path.ends_with(b".env") || path == b"app/by-path",
                protected: path.split(|&byte| byte == b'/').any(|part| part == b".vscode"),
            }),
            hidden: [Identity::of(&path("rw/app/ignored")).unwrap()].into(),
        };
        let (reports, changes) = UnixStream::pair().unwrap();
        reports.set_nonblocking(true).unwrap();
        let server =
            FileServer::new(Shares { list: vec![share("rw", Some(path("shadow"))), share("ro", None)], changes })
                .unwrap();
        let mut fixture = Self { folder, server, reports, root: 0, read_only: 0 };
        (fixture.root, fixture.read_only) = (fixture.find(ROOT, "0").unwrap(), fixture.find(ROOT, "1").unwrap());
        fixture
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn ask(&mut self, op: u32, node: u64, fixed: &[u8], names: &[&str]) -> Result<Vec<u8>> {
        let names: Vec<u8> = names.iter().flat_map(|name| name.bytes().chain([0])).collect();
        let request = [RequestHeader { op, node, ..Default::default() }.as_bytes(), fixed, &names].concat();
        match self.server.answer(&request).unwrap().error {
            0 => Ok(self.server.reply.clone()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    fn find(&mut self, mut node: u64, path: &str) -> Result<u64> {
        for name in path.split('/') {
            node = Entry::read_from_bytes(&self.ask(op::LOOKUP, node, &[], &[name])?).unwrap().node;
            (node != 0).then_some(()).ok_or(Errno::NOENT)?;
        }
        Ok(node)
    }

    fn open(&mut self, node: u64, flags: OFlags) -> Result<u64> {
        Ok(Opened::read_from_bytes(&self.ask(op::OPEN, node, [flags.bits(), 0].as_bytes(), &[])?).unwrap().handle)
    }

    fn read(&mut self, path: &str) -> Result<String> {
        let handle = self.find(self.root, path).and_then(|node| self.open(node, OFlags::RDONLY))?;
        Ok(String::from_utf8(self.ask(
            op::READ,
            0,
            Transfer { handle, size: u32::MAX, ..Default::default() }.as_bytes(),
            &[],
        )?)
        .unwrap())
    }

    fn create(&mut self, parent: u64, name: &str, mode: u32) -> Result {
        let reply = self.ask(op::CREATE, parent, [OFlags::RDWR.bits(), mode, 0, 0].as_bytes(), &[name])?;
        let handle = Opened::read_from_suffix(&reply).unwrap().1.handle;
        self.ask(op::WRITE, 0, &[Transfer { handle, size: 5, ..Default::default() }.as_bytes(), b"guest"].concat(), &[])
            .map(drop)
    }

    fn rename(&mut self, from: u64, name: &str, to: u64, new_name: &str) -> Result {
        self.ask(op::RENAME, from, to.as_bytes(), &[name, new_name]).map(drop)
    }

    fn set(&mut self, node: u64, valid: u32) -> Result {
        self.ask(op::SETATTR, node, SetAttributes { valid, mode: 0o6777, ..Default::default() }.as_bytes(), &[])
            .map(drop)
    }

    /// Each name, with the offset from which to go on after it.
    fn list_from(&mut self, node: u64, offset: u64) -> Vec<(String, u64)> {
        let request = Transfer { offset, size: 4096, ..Default::default() };
        let reply = self.ask(op::READDIRPLUS, node, request.as_bytes(), &[]).unwrap();
        let (mut rest, mut names) = (&reply[..], Vec::new());
        while let Some(Ok((listed, tail))) = rest.get(size_of::<Entry>()..).map(Listed::read_from_prefix) {
            names.push((String::from_utf8_lossy(&tail[..listed.name_length as usize]).into(), listed.next_offset));
            rest = &tail[(listed.name_length as usize).next_multiple_of(8)..];
        }
        names
    }

    fn list(&mut self, node: u64) -> Vec<String> {
        let mut names: Vec<_> = self.list_from(node, 0).into_iter().skip(2).map(|(name, _)| name).collect();
        names.sort();
        names
    }

    /// Tries every way to create or remove `name`, and gives how many worked.
    fn change_every_way(&mut self, parent: u64, name: &str) -> usize {
        let (root, file) = (self.root, self.find(self.root, "file").unwrap());
        let results = [
            self.ask(op::MKDIR, parent, [0o755u32, 0].as_bytes(), &[name]).map(drop),
            self.ask(op::RMDIR, parent, &[], &[name]).map(drop),
            self.ask(op::SYMLINK, parent, &[], &[name, "x"]).map(drop),
            self.ask(op::UNLINK, parent, &[], &[name]).map(drop),
            self.ask(op::MKNOD, parent, [0o1_0644u32, 0, 0, 0].as_bytes(), &[name]).map(drop),
            self.rename(parent, name, root, "moved"),
            self.ask(op::LINK, parent, file.as_bytes(), &[name]).map(drop),
            self.ask(op::UNLINK, parent, &[], &[name]).map(drop),
            self.create(parent, name, 0o644),
            self.create(root, "source", 0o644).and_then(|()| self.rename(root, "source", parent, name)),
        ];
        let _ = (fs::remove_file(self.path("rw/source")), fs::remove_file(self.path("rw/moved")));
        results.iter().flatten().count()
    }

    fn reported(&mut self) -> String {
        self.server.nodes.report_host_changes();
        let mut text = String::new();
        let _ = self.reports.read_to_string(&mut text);
        text
    }
}

/// Every name, mode, time and byte under a folder.
fn fingerprint(path: &Path) -> String {
    let found = fs::symlink_metadata(path).unwrap();
    let mut inside: Vec<_> =
        fs::read_dir(path).into_iter().flatten().map(|entry| fingerprint(&entry.unwrap().path())).collect();
    inside.sort();
    format!("{path:?} {:?} {:?} {:?} {inside:?}", found.permissions(), found.modified(), fs::read(path).ok())
}

#[test]
fn f1_a_name_is_never_a_path() {
    let mut guest = Fixture::new();
    let before = fingerprint(&guest.path("outside"));
    assert_eq!(guest.change_every_way(guest.root, "fine"), 10);
    for name in ["", ".", "..", "../outside/canary", "../outside/new", "app/x", "/tmp", &"x".repeat(256)] {
        assert_eq!(guest.change_every_way(guest.root, name), 0, "{name}");
        assert!(guest.ask(op::LOOKUP, guest.root, &[], &[name]).is_err());
    }
    assert_eq!(fingerprint(&guest.path("outside")), before);
}

#[test]
fn a_reader_keeps_its_place_while_names_go_and_another_starts_over() {
    let mut guest = Fixture::new();
    let made: Vec<_> = (100..300).map(|number| number.to_string()).collect();
    made.iter().for_each(|name| fs::write(guest.path("ro/sub").join(name), "").unwrap());
    let (folder, mut offset, mut seen) = (guest.find(guest.read_only, "sub").unwrap(), 2, Vec::new());
    while let Some((name, next)) = guest.list_from(folder, offset).into_iter().next() {
        fs::remove_file(guest.path("ro/sub").join(&name)).unwrap();
        guest.list_from(folder, 0);
        seen.push(name);
        offset = next;
    }
    seen.sort();
    assert_eq!(seen, made);
}

#[test]
fn f2_a_link_is_never_followed() {
    let mut guest = Fixture::new();
    symlink(guest.path("outside"), guest.path("rw/to-folder")).unwrap();
    symlink(guest.path("outside/canary"), guest.path("rw/to-file")).unwrap();
    let before = fingerprint(&guest.path("outside"));
    let [to_folder, to_file, app] = ["to-folder", "to-file", "app"].map(|name| guest.find(guest.root, name).unwrap());
    assert_eq!((guest.find(to_folder, "canary"), guest.change_every_way(to_folder, "new")), (Err(Errno::NOTDIR), 0));
    assert!(guest.open(to_file, OFlags::RDONLY).is_err() && guest.create(guest.root, "to-file", 0o644).is_err());
    assert!(guest.set(to_file, set::SIZE).is_err() && guest.set(to_file, set::MODE).is_err());
    guest.set(to_file, set::MODIFIED).unwrap();
    guest.ask(op::LINK, guest.root, to_file.as_bytes(), &["twin"]).unwrap();
    assert!(fs::symlink_metadata(guest.path("rw/twin")).unwrap().is_symlink());

    fs::rename(guest.path("rw/app"), guest.path("rw/old"))
        .and_then(|()| symlink(guest.path("outside"), guest.path("rw/app")))
        .unwrap();
    guest.create(app, "new", 0o644).unwrap();
    assert!(guest.path("rw/old/new").exists());
    assert_eq!(fingerprint(&guest.path("outside")), before);
}

#[test]
fn f3_no_device_relay_or_privileged_bit_crosses_over() {
    let mut guest = Fixture::new();
    assert_eq!(guest.ask(op::MKNOD, guest.root, [0o2_0666u32, 0x0103, 0, 0].as_bytes(), &["null"]), Err(Errno::PERM));
    guest.ask(op::MKNOD, guest.root, [0o1_0666u32, 0, 0, 0].as_bytes(), &["pipe"]).unwrap();
    assert_eq!(guest.read("pipe"), Err(Errno::OPNOTSUPP));
    const SETXATTR: u32 = 21;
    assert_eq!(guest.ask(SETXATTR, guest.root, &[0; 16], &["security.capability"]), Err(Errno::NOSYS));
    guest.create(guest.root, "program", 0o6755).unwrap();
    guest.find(guest.root, "file").and_then(|file| guest.set(file, set::MODE)).unwrap();
    assert_eq!(
        ["rw/program", "rw/file"].map(|name| fs::metadata(guest.path(name)).unwrap().permissions().mode() & 0o7777),
        [0o755, 0o775]
    );
}

#[test]
fn f4_f5_read_only_shares_and_protected_names_take_no_change() {
    let mut guest = Fixture::new();
    let fingerprints = |guest: &Fixture| [fingerprint(&guest.path("ro")), fingerprint(&guest.path("rw/.vscode"))];
    let before = fingerprints(&guest);
    let [settings, app] = [".vscode", "app"].map(|name| guest.find(guest.root, name).unwrap());
    let (root, read_only) = (guest.root, guest.read_only);
    for (parent, name) in [
        (read_only, "file"),
        (read_only, "new"),
        (read_only, ".env"),
        (root, ".vscode"),
        (app, ".vscode"),
        (settings, "tasks"),
    ] {
        assert_eq!(guest.change_every_way(parent, name), 0, "{name}");
    }
    for node in [guest.find(read_only, "file").unwrap(), guest.find(settings, "tasks").unwrap()] {
        assert!([OFlags::WRONLY, OFlags::RDWR, OFlags::TRUNC].iter().all(|&flags| guest.open(node, flags).is_err()));
        assert!([set::SIZE, set::MODE, set::MODIFIED].iter().all(|&field| guest.set(node, field).is_err()));
        assert!(guest.ask(op::LINK, root, node.as_bytes(), &["alias"]).is_err());
        let handle = guest.open(node, OFlags::RDONLY).unwrap();
        let plain = guest.find(root, "file").unwrap();
        let truncate = SetAttributes { valid: set::SIZE | set::HANDLE, handle, ..Default::default() };
        assert!(guest.ask(op::SETATTR, plain, truncate.as_bytes(), &[]).is_err());
    }
    assert_eq!((guest.read(".vscode/tasks").unwrap(), fingerprints(&guest)), ("plain".into(), before));
}

#[test]
fn r2_what_is_hidden_stays_so_and_the_guest_can_have_its_own() {
    let mut guest = Fixture::new();
    let root = guest.root;
    fs::hard_link(guest.path("rw/app/ignored"), guest.path("rw/alias")).unwrap();
    fs::write(guest.path("rw/next"), "canary")
        .and_then(|()| fs::rename(guest.path("rw/next"), guest.path("rw/.env")))
        .unwrap();
    fs::write(guest.path("rw/app/by-path"), "canary").unwrap();
    guest.rename(root, "app", root, "moved").unwrap();
    for path in [".env", "moved/by-path", "moved/ignored", "alias"] {
        assert_eq!(guest.read(path), Err(Errno::NOENT), "{path}");
    }
    assert_eq!(guest.rename(root, ".env", root, "shown"), Err(Errno::NOENT));
    assert_eq!(guest.rename(root, "moved", root, "x.env"), Err(Errno::XDEV));
    assert_eq!(guest.list(root), [".vscode", "file", "moved"]);

    guest.create(root, ".env", 0o644).unwrap();
    assert_eq!((guest.read(".env").unwrap(), guest.list(root).len()), ("guest".into(), 4));
    assert_eq!(fs::read_to_string(guest.path("rw/.env")).unwrap(), "canary");
}

#[test]
fn f6_a_folder_that_was_swapped_is_not_served() {
    let folder = tempfile::tempdir().unwrap();
    let identity = Identity::of(Path::new("/")).unwrap();
    let share = Share {
        folder: folder.path().into(),
        identity,
        shadow: None,
        rules: Box::new(|_| Treatment::default()),
        hidden: [].into(),
    };
    let error = FileServer::new(Shares { list: vec![share], changes: UnixStream::pair().unwrap().0 }).err().unwrap();
    assert!(error.to_string().ends_with("is no longer the folder that was shared"));
}

#[test]
fn f7_nodes_and_handles_are_capped_and_come_back() {
    let mut guest = Fixture::new();
    guest.server.nodes.capacity = 5;
    let [file, app, _] = ["file", "app", ".vscode"].map(|name| guest.find(guest.root, name).unwrap());
    assert_eq!((guest.find(guest.root, ".vscode/tasks"), guest.reported()), (Err(Errno::NFILE), "\0".into()));
    guest.ask(op::FORGET, app, 1u64.as_bytes(), &[]).unwrap();
    guest.find(guest.root, ".vscode/tasks").unwrap();
    let handle = guest.open(file, OFlags::RDONLY).unwrap();
    assert_eq!(guest.open(file, OFlags::RDONLY), Err(Errno::NFILE));
    guest.ask(op::RELEASE, file, handle.as_bytes(), &[]).unwrap();
    guest.open(file, OFlags::RDONLY).unwrap();
}

#[test]
fn the_paths_of_all_nodes_are_capped_and_come_back() {
    let mut guest = Fixture::new();
    let (root, long) = (guest.root, "n".repeat(255));
    let [app, file] = ["app", "file"].map(|name| guest.find(root, name).unwrap());
    let room = guest.server.nodes.path_room;
    guest.rename(root, "app", root, &long).unwrap();
    assert_eq!(guest.server.nodes.path_room, room - 252);
    guest.ask(op::FORGET, app, 1u64.as_bytes(), &[]).unwrap();
    assert_eq!(guest.server.nodes.path_room, room + 6);
    guest.server.nodes.path_room = 100;
    assert_eq!((guest.find(root, &long), guest.find(root, "file")), (Err(Errno::NFILE), Ok(file)));
    assert_eq!(guest.rename(root, "file", root, &"f".repeat(255)), Err(Errno::NFILE));
}

#[test]
fn r10_only_the_hosts_changes_to_visible_names_are_reported() {
    let mut guest = Fixture::new();
    let root = guest.root;
    guest.create(root, "own", 0o644).and_then(|()| guest.rename(root, "own", root, "renamed")).unwrap();
    fs::write(guest.path("rw/.env"), "changed").unwrap();
    assert_eq!(guest.reported(), "");
    fs::write(guest.path("rw/renamed"), "by the host").and_then(|()| fs::remove_file(guest.path("ro/file"))).unwrap();
    assert_eq!(guest.reported(), "0/renamed\x001/file\0");
}

#[test]
fn f7_fuzz_fuse() {
    const NAMES: [&str; 12] =
        ["file", "app", ".env", ".vscode", "tasks", "ignored", "..", "sub", "new", "../outside", "x", ""];
    const WORDS: [u32; 12] = [0, 0, 1, 2, 3, 4, 5, 8, 0o1002, 0o100_644, 0o20_644, u32::MAX];
    vmrun_fuzz::values("fuse", |requests: Vec<(u8, u8, [u8; 2], Vec<u8>)>| {
        let mut guest = Fixture::new();
        let fingerprints =
            |guest: &Fixture| ["outside", "ro", "rw/.vscode", "rw/.env"].map(|name| fingerprint(&guest.path(name)));
        let before = fingerprints(&guest);
        for (op, node, names, words) in requests.into_iter().map(|(op, a, b, c)| (u32::from(op % 48), a, b, c)) {
            let words = words.iter().map(|&word| WORDS.get(usize::from(word / 16)).copied().unwrap_or(word.into()));
            let length = match op {
                op::LOOKUP | op::UNLINK | op::RMDIR | op::SYMLINK => 0,
                op::MKDIR | op::RENAME | op::LINK => 2,
                op::CREATE | op::MKNOD | op::RENAME2 => 4,
                // It would fill the disk that the test runs on.
                op::FALLOCATE => continue,
                _ => 24,
            };
            let words: Vec<_> = words.chain([0; 24]).take(length).collect();
            let names = names.map(|name| NAMES[usize::from(name) % NAMES.len()]);
            let reply = guest.ask(op, (node % 16).into(), words.as_bytes(), &names).unwrap_or_default();
            assert!(!reply.windows(6).any(|window| window == b"canary"));
        }
        fs::set_permissions(guest.path("rw"), fs::Permissions::from_mode(0o755)).unwrap();
        assert_eq!(fingerprints(&guest), before);
    });
}

#[test]
fn f7_listings_and_paths_have_limits() {
    let mut guest = Fixture::new();
    for number in 0..40 {
        fs::create_dir(guest.path(&format!("rw/d{number}"))).unwrap();
        let node = guest.find(guest.root, &format!("d{number}")).unwrap();
        guest.list(node);
    }
    assert_eq!(guest.server.listings.len(), 32);
    let app = guest.find(guest.root, "app").unwrap();
    assert_eq!(guest.find(app, "x"), Err(Errno::NOENT));
    guest.server.nodes.table.get_mut(&app).unwrap().path = vec![b'a'; 4096];
    assert_eq!(guest.find(app, "x"), Err(Errno::NAMETOOLONG));
}
