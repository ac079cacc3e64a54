//! The cache of built things.
//!
//! | Folder | Holds |
//! |---|---|
//! | `blobs/` | read-only files, named by their SHA-256 |
//! | `records/` | for each thing that was built, JSON that names its blobs |
//! | `folders/` | links to blobs under the names that a program needs |
//! | `locks/` | one file for each record, locked while it is built |
//! | `drafts/` | a folder for each build in progress |
//! | `downloads/` | packages, whole or partial, until what they are for is built |
//!
//! A blob is synced before it gets its name, and a record is written last. So a build that is cut short at any
//! point leaves nothing that a later run would use.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::{About, Error, Progress, Size};

/// How many are kept of something that changes with a project's branch.
const VERSIONS: usize = 3;

/// A SHA-256, in hexadecimal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    /// The digest of several values, where it matters which bytes belong to which.
    pub fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = <Sha256 as sha2::Digest>::new();
        for part in parts {
            sha2::Digest::update(&mut hasher, part.len().to_le_bytes());
            sha2::Digest::update(&mut hasher, part);
        }
        Self(hex::encode(sha2::Digest::finalize(hasher)))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Digest {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            Ok(Self(text))
        } else {
            Err("not a SHA-256")
        }
    }
}

pub(crate) fn hash<H: sha2::Digest>(mut reader: impl Read) -> io::Result<String> {
    let mut hasher = H::new();
    let mut buffer = vec![0; 256 << 10];
    while let length @ 1.. = reader.read(&mut buffer)? {
        hasher.update(&buffer[..length]);
    }
    Ok(hex::encode(hasher.finalize()))
}

#[derive(Serialize, Deserialize)]
struct Record<T> {
    /// Each blob with its size, so that one that was deleted or cut short is noticed.
    blobs: Vec<(Digest, u64)>,
    /// What it was made for, in words.
    #[serde(default)]
    about: String,
    value: T,
}

/// One thing that was built.
pub struct Listed {
    pub key: String,
    pub about: String,
    pub blobs: Vec<PathBuf>,
    pub used_at: SystemTime,
}

pub struct Store {
    root: PathBuf,
}

/// One build in progress. Its folder is removed when it ends.
pub struct Draft<'a> {
    store: &'a Store,
    folder: PathBuf,
    blobs: Vec<(Digest, u64)>,
    /// What listings say it is for.
    pub about: String,
}

impl Store {
    pub fn open(root: PathBuf) -> Result<Self, Error> {
        for folder in ["blobs", "records", "folders", "locks", "drafts", "downloads"] {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(root.join(folder)).at(&root)?;
        }
        Ok(Self { root })
    }

    pub fn blob(&self, digest: &Digest) -> PathBuf {
        self.root.join("blobs").join(&digest.0)
    }

    /// A folder that has these blobs under these names.
    pub fn folder_of(&self, files: &[(String, Digest)]) -> Result<PathBuf, Error> {
        let parts: Vec<_> = files.iter().flat_map(|(name, digest)| [name.as_bytes(), digest.0.as_bytes()]).collect();
        let folder = self.root.join("folders").join(Digest::of_parts(&parts).0);
        if !folder.exists() {
            let draft = tempfile::tempdir_in(self.root.join("drafts")).at(&folder)?;
            for (name, digest) in files {
                fs::hard_link(self.blob(digest), draft.path().join(name)).at(&folder)?;
            }
            // Another process may get there first, with the same contents.
            fs::rename(&draft, &folder)
                .or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })
                .at(&folder)?;
        }
        Ok(folder)
    }

    /// What was built under `key`, if all of it is still here.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        let record = self.record::<T>(key)?;
        let is_whole =
            |(digest, size): &(Digest, u64)| fs::metadata(self.blob(digest)).is_ok_and(|found| found.len() == *size);
        record.blobs.iter().all(is_whole).then_some(record.value)
    }

    /// Gives what is stored under `key` if it is `usable`, and otherwise builds it. Of several processes that want
    /// the same thing, one builds and the others wait.
    pub fn get_or_build<T: Serialize + DeserializeOwned, E: From<Error>>(
        &self,
        key: &str,
        progress: &dyn Progress,
        usable: impl Fn(&T) -> bool,
        build: impl FnOnce(&mut Draft<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        if let Some(value) = self.get(key).filter(&usable) {
            self.note_use(key);
            return Ok(value);
        }
        let _no_sweeping = self.whole().and_then(|whole| whole.lock_shared().map(|()| whole)).at(&self.root)?;
        let _lock = self.lock(key, progress)?;
        if let Some(value) = self.get(key).filter(&usable) {
            return Ok(value);
        }
        let folder = self.root.join("drafts").join(key);
        let mut draft = Draft { store: self, folder, blobs: Vec::new(), about: String::new() };
        // Whatever is there is from a build that was killed, since we hold the lock.
        let _ = fs::remove_dir_all(&draft.folder);
        fs::create_dir(&draft.folder).at(&draft.folder)?;
        let value = build(&mut draft)?;
        let replaced = self.record::<serde::de::IgnoredAny>(key);
        let record = Record { blobs: std::mem::take(&mut draft.blobs), about: draft.about.clone(), value };
        let path = self.record_path(key);
        let mut file = tempfile::NamedTempFile::new_in(&draft.folder).at(&path)?;
        file.write_all(&serde_json::to_vec(&record).at(&path)?).and_then(|()| file.as_file().sync_all()).at(&path)?;
        file.persist(&path).at(&path)?;

        let _ = fs::remove_dir_all(self.downloads(key));
        // Sandboxes hold their own links to the blobs that they use.
        self.remove_unlisted(replaced.into_iter().flat_map(|old| old.blobs).map(|(digest, _)| self.blob(&digest)));
        Ok(record.value)
    }

    /// As [`Self::get_or_build`], where several versions are kept. A new one takes the place of the least used.
    pub fn get_or_build_among<T: Serialize + DeserializeOwned, E: From<Error>>(
        &self,
        prefix: &str,
        progress: &dyn Progress,
        usable: impl Fn(&T) -> bool,
        build: impl FnOnce(&mut Draft<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut versions = self.versions(prefix);
        match versions.iter().find_map(|key| Some((key, self.get(key).filter(&usable)?))) {
            Some((key, value)) => {
                self.note_use(key);
                Ok(value)
            }
            None => self.get_or_build(&versions.pop().unwrap_or_default(), progress, usable, build),
        }
    }

    /// The keys that [`Self::get_or_build_among`] uses, the one that was used last first.
    pub fn versions(&self, prefix: &str) -> Vec<String> {
        let mut keys: Vec<_> = (0..VERSIONS).map(|slot| format!("{prefix}-{slot}")).collect();
        keys.sort_by_cached_key(|key| std::cmp::Reverse(self.used_at(key)));
        keys
    }

    pub fn list(&self) -> Vec<Listed> {
        let files = fs::read_dir(self.root.join("records")).into_iter().flatten().flatten();
        let describe = |file: fs::DirEntry| {
            let key = file.file_name().to_str()?.strip_suffix(".json")?.to_owned();
            let Record { blobs, about, .. } = self.record::<serde::de::IgnoredAny>(&key)?;
            let blobs = blobs.iter().map(|(digest, _)| self.blob(digest)).collect();
            Some(Listed { used_at: self.used_at(&key)?, key, about, blobs })
        };
        files.filter_map(describe).collect()
    }

    /// Removes these records, and whatever is then left of no use. It waits for builds that are under way.
    pub fn remove(&self, keys: &[String], progress: &dyn Progress) -> Result<(), Error> {
        let whole = self.whole().at(&self.root)?;
        if whole.try_lock().is_err() {
            progress.step("Waiting for another vmrun's build", Size::Unknown);
            whole.lock().at(&self.root)?;
        }
        keys.iter().map(|key| self.record_path(key)).try_for_each(|path| fs::remove_file(&path).at(&path))?;
        let entries =
            |folder| fs::read_dir(self.root.join(folder)).into_iter().flatten().flatten().map(|entry| entry.path());
        self.remove_unlisted(entries("blobs"));
        let is_orphan = |folder: &PathBuf| {
            fs::read_dir(folder)
                .into_iter()
                .flatten()
                .flatten()
                .any(|file| file.metadata().is_ok_and(|file| file.nlink() == 1))
        };
        let leftovers = entries("drafts").chain(entries("downloads")).chain(entries("folders").filter(is_orphan));
        leftovers.for_each(|folder| drop(fs::remove_dir_all(folder)));
        Ok(())
    }

    /// Two records can name one blob.
    fn remove_unlisted(&self, blobs: impl Iterator<Item = PathBuf>) {
        let listed: Vec<_> = self.list().into_iter().flat_map(|listed| listed.blobs).collect();
        blobs.filter(|blob| !listed.contains(blob)).for_each(|blob| drop(fs::remove_file(blob)));
    }

    /// Builds share a lock on this, and a removal takes it for itself.
    fn whole(&self) -> io::Result<File> {
        File::open(self.root.join("locks"))
    }

    fn note_use(&self, key: &str) {
        let _ = File::open(self.record_path(key)).and_then(|record| record.set_modified(SystemTime::now()));
    }

    fn used_at(&self, key: &str) -> Option<SystemTime> {
        fs::metadata(self.record_path(key)).and_then(|record| record.modified()).ok()
    }

    fn record<T: DeserializeOwned>(&self, key: &str) -> Option<Record<T>> {
        serde_json::from_slice(&fs::read(self.record_path(key)).ok()?).ok()
    }

    fn record_path(&self, key: &str) -> PathBuf {
        self.root.join("records").join(format!("{key}.json"))
    }

    fn downloads(&self, key: impl AsRef<Path>) -> PathBuf {
        self.root.join("downloads").join(key)
    }

    fn lock(&self, key: &str, progress: &dyn Progress) -> Result<File, Error> {
        let path = self.root.join("locks").join(key);
        let file = File::create(&path).at(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                progress.step("Waiting for another vmrun that is building the same thing", Size::Unknown);
                file.lock().at(&path)?;
            }
            other => other.at(&path)?,
        }
        Ok(file)
    }
}

impl Draft<'_> {
    /// A folder for the build's own files, on the store's file system.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// A folder that outlasts a failed build, so that the next one need not download again.
    pub fn downloads(&self) -> PathBuf {
        self.store.downloads(self.folder.file_name().unwrap_or_default())
    }

    /// Moves a file from the draft's folder into the store.
    pub fn keep(&mut self, path: &Path) -> Result<Digest, Error> {
        let file = File::open(path).at(path)?;
        let digest = Digest(hash::<Sha256>(&file).at(path)?);
        self.keep_as(path, digest)
    }

    /// As [`Self::keep`], for a file that is too sparse to be worth reading: `digest` is of its recipe instead.
    pub fn keep_as(&mut self, path: &Path, digest: Digest) -> Result<Digest, Error> {
        let file = File::open(path).at(path)?;
        file.set_permissions(fs::Permissions::from_mode(0o500)).and_then(|()| file.sync_all()).at(path)?;
        self.blobs.push((digest.clone(), file.metadata().at(path)?.len()));
        fs::rename(path, self.store.blob(&digest)).at(path)?;
        Ok(digest)
    }

    pub fn keep_bytes(&mut self, bytes: &[u8]) -> Result<Digest, Error> {
        let path = self.folder.join("blob");
        fs::write(&path, bytes).at(&path)?;
        self.keep(&path)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::Silent;

    fn build(store: &Store, count: &AtomicUsize) -> Digest {
        let made = store.get_or_build(
            "thing",
            &Silent,
            |_| true,
            |draft| {
                count.fetch_add(1, Ordering::SeqCst);
                std::thread::sleep(std::time::Duration::from_millis(30));
                draft.keep_bytes(b"contents")
            },
        );
        made.unwrap()
    }

    #[test]
    fn builders_that_race_build_once_and_a_damaged_blob_is_built_again() {
        let folder = tempfile::tempdir().unwrap();
        let (store, count) = (Store::open(folder.path().into()).unwrap(), AtomicUsize::new(0));
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| build(&store, &count)))));
        let blob = store.blob(&build(&store, &count));
        assert_eq!(count.load(Ordering::SeqCst), 1);

        fs::remove_file(&blob).and_then(|()| fs::write(&blob, b"cut")).unwrap();
        build(&store, &count);
        assert_eq!((count.load(Ordering::SeqCst), fs::read(blob).unwrap()), (2, b"contents".to_vec()));
    }

    #[test]
    fn a_failed_build_leaves_only_its_downloads() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path().into()).unwrap();
        let failed = store.get_or_build::<Digest, _>(
            "thing",
            &Silent,
            |_| true,
            |draft| {
                fs::write(draft.folder().join("half"), b"x").and_then(|()| fs::create_dir(draft.downloads())).unwrap();
                Err(Error::NoPackage("x".into()))
            },
        );
        assert!(failed.is_err() && store.get::<Digest>("thing").is_none());
        let count = |name| fs::read_dir(folder.path().join(name)).unwrap().count();
        assert_eq!((count("drafts"), count("downloads")), (0, 1));
        build(&store, &AtomicUsize::new(0));
        assert_eq!((count("drafts"), count("downloads")), (0, 0));
    }
}
