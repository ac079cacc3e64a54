//! Tells whether anything in a folder of the root has changed, at a cost that does not depend on what the layers hold.
//!
//! Every change lands in the overlay's upper folder, and there gives some file or folder a new change time.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use vmrun_protocol::DISK_FOLDER;

/// With more than this in the upper folder, git has the better tools.
const MAX_ENTRIES: usize = 2000;

/// A number that differs after any change in `folder`, if one can be had.
pub fn of(folder: &Path) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    // A mount changes what the folder holds without touching it.
    fs::read("/proc/self/mounts").ok()?.hash(&mut hasher);
    hash_tree(&Path::new(DISK_FOLDER).join("upper").join(folder.strip_prefix("/").ok()?), &mut hasher).ok()?;
    Some(hasher.finish())
}

fn hash_tree(root: &Path, hasher: &mut impl Hasher) -> io::Result<()> {
    let (mut pending, mut count, mut newest) = (vec![root.to_owned()], 1, (0, 0));
    while let Some(path) = pending.pop() {
        let found = path.symlink_metadata()?;
        let changed = (found.ctime(), found.ctime_nsec());
        (&path, found.ino(), found.len(), changed).hash(hasher);
        newest = newest.max(changed);
        for entry in found.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten() {
            count += 1;
            if count > MAX_ENTRIES {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            pending.push(entry?.path());
        }
    }
    // Files are stamped by a clock that ticks every few milliseconds, so a change within this tick would not show.
    let now = || clock_gettime(ClockId::RealtimeCoarse);
    while (now().tv_sec, now().tv_nsec) == newest {
        std::thread::sleep(Duration::from_micros(500));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn each_kind_of_change_shows_at_once_and_reading_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let (inner, file) = (folder.path().join("inner"), folder.path().join("inner/file"));
        let fingerprint = || {
            let mut hasher = DefaultHasher::new();
            hash_tree(folder.path(), &mut hasher).map(|()| hasher.finish()).ok()
        };
        let changes: [&dyn Fn() -> io::Result<()>; 6] = [
            &|| fs::create_dir(&inner),
            &|| fs::write(&file, "a"),
            &|| fs::write(&file, "b"),
            &|| fs::set_permissions(&file, fs::Permissions::from_mode(0o755)),
            &|| fs::rename(&file, inner.join("other")),
            &|| fs::remove_file(inner.join("other")),
        ];
        for change in changes {
            let before = fingerprint();
            let _ = fs::read(&file);
            assert!(before.is_some() && fingerprint() == before);
            change().unwrap();
            assert_ne!(fingerprint(), before);
        }
        (0..MAX_ENTRIES).for_each(|name| fs::write(inner.join(name.to_string()), "").unwrap());
        assert_eq!(fingerprint(), None);
    }
}
