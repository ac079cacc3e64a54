//! The cache of templates: machines that were saved at the end of the first stage.
//!
//! A template is named after all that went into it, and after this boot of the host. That covers the host's CPU and
//! kernel, and a crash that left a file half written. Summing its memory would take longer than a start, so a whole
//! template has a fixed modification time instead, which any later write undoes. The VMM checks the rest.

use std::fs::{self, File, FileTimes, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use vmrun_protocol::frame;
use vmrun_rootfs::Digest;
use vmrun_vmm::kvm::WarmPages;
use vmrun_vmm::{Access, Spec};

/// One takes about 80 MiB, and 16 MiB more for each GiB of the guest's memory.
const MOST_KEPT: usize = 8;
/// How long after a new template has failed the next one is made. Each try costs a second boot.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(3600);
/// The extension of the file that lists the pages which a start touches.
const PAGES: &str = "pages";
const SEALED: Duration = Duration::from_secs(1_000_000_000);

pub struct Template {
    pub key: String,
    folder: PathBuf,
    host_boot: String,
    is_new: bool,
}

impl Template {
    /// The template for a machine, whether or not it exists. Gives `None` while there is no point in trying.
    pub fn find(folder: &Path, spec: &Spec, initramfs: &[PathBuf], has_shares: bool) -> io::Result<Option<Self>> {
        // Another host with the same home folder could delete a template that is this one's guests' memory.
        let place = folder.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
        if place.is_some_and(|found| found.f_type == rustix::fs::NFS_SUPER_MAGIC) {
            return Ok(None);
        }
        let mapped = spec.disks.iter().filter(|disk| disk.access == Access::Mapped).map(|disk| &*disk.path);
        let files = [Path::new("/proc/self/exe"), &spec.kernel].into_iter().chain(initramfs.iter().map(|part| &**part));
        // Sandboxes hold hard links to these, so a file is known by its inode and not by its name.
        let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino(), file.len(), file.modified().ok()));
        let files = files.chain(mapped).map(identity).collect::<io::Result<Vec<_>>>()?;
        let disks: Vec<_> = spec.disks.iter().map(|disk| (&disk.serial, disk.access)).collect();
        let inputs = format!("{:?}", (files, disks, spec.cpus, spec.memory_mib, has_shares));

        let host_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        let key = format!("{host_boot}-{:.32}", Digest::of_parts(&[inputs.as_bytes()]).as_str());
        let template = Self { key, folder: folder.into(), host_boot, is_new: false };
        let failed_at = fs::metadata(template.failure_note()).and_then(|note| note.modified());
        let is_paused = failed_at.is_ok_and(|time| time.elapsed().is_ok_and(|age| age < PAUSE_AFTER_FAILURE));
        Ok((!is_paused).then_some(template))
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(&self.key)
    }

    pub fn pages_path(&self) -> PathBuf {
        self.path().with_extension(PAGES)
    }

    pub fn warm_pages(&self) -> Option<WarmPages> {
        frame::read(File::open(self.pages_path()).ok()?).ok()
    }

    fn failure_note(&self) -> PathBuf {
        self.path().with_extension("failed")
    }

    /// Has `make` fill an empty file, unless the template is there and whole. Of several processes, one makes it.
    pub fn ensure(&mut self, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        if self.is_sealed() {
            return Ok(());
        }
        self.is_new = true;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = File::open(&self.folder)?;
        lock.lock()?;
        if self.is_sealed() {
            return Ok(());
        }
        self.make_room()?;
        let _ = fs::remove_file(self.pages_path());
        let draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        make(draft.path())?;
        draft.as_file().set_permissions(Permissions::from_mode(0o400))?;
        draft.as_file().set_modified(SystemTime::UNIX_EPOCH + SEALED)?;
        draft.persist(self.path())?;
        Ok(())
    }

    /// Also notes the use, in the access time.
    fn is_sealed(&self) -> bool {
        let Ok(file) = File::open(self.path()) else { return false };
        let _ = file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
        file.metadata().and_then(|found| found.modified()).is_ok_and(|time| time == SystemTime::UNIX_EPOCH + SEALED)
    }

    /// Removes drafts, templates of earlier boots, and those that were used longest ago. A machine that runs on one
    /// keeps it by its mapping.
    fn make_room(&self) -> io::Result<()> {
        let mut entries = fs::read_dir(&self.folder)?.collect::<io::Result<Vec<_>>>()?;
        entries.retain(|entry| entry.path().extension().is_none_or(|extension| extension != PAGES));
        entries.sort_by_cached_key(|entry| std::cmp::Reverse(entry.metadata().and_then(|found| found.accessed()).ok()));
        let is_current = |entry: &fs::DirEntry| entry.file_name().to_string_lossy().starts_with(&self.host_boot);
        let (current, stale): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_current);
        for path in current.iter().skip(MOST_KEPT - 1).chain(&stale).map(fs::DirEntry::path) {
            let _ = (fs::remove_file(path.with_extension(PAGES)), fs::remove_file(path));
        }
        Ok(())
    }

    /// For when a cold boot has worked where the template did not.
    pub fn give_up(self, reason: &anyhow::Error) {
        let _ = (fs::remove_file(self.path()), fs::remove_file(self.pages_path()));
        if self.is_new {
            let _ = fs::write(self.failure_note(), format!("{reason:#}\n"));
        }
    }
}

#[cfg(test)]
mod tests {
    use vmrun_vmm::Disk;

    use super::*;

    struct Fixture {
        folder: tempfile::TempDir,
        spec: Spec,
    }

    impl Fixture {
        fn new() -> Self {
            let folder = tempfile::tempdir().unwrap();
            let [kernel, base, project] = ["kernel", "base", "project"].map(|name| folder.path().join(name));
            fs::write(&kernel, "1").and_then(|()| fs::write(&base, "1")).unwrap();
            let disks = vec![
                Disk { serial: "base".into(), path: base, access: Access::Mapped },
                Disk { serial: "project".into(), path: project, access: Access::ReadOnly },
            ];
            Self { folder, spec: Spec { kernel, initramfs: PathBuf::new(), cpus: 1, memory_mib: 256, disks } }
        }

        fn find(&self) -> Option<Template> {
            Template::find(&self.folder.path().join("templates"), &self.spec, &[], false).unwrap()
        }

        fn has_to_make(&self) -> bool {
            let mut template = self.find().unwrap();
            template.ensure(|path| Ok(fs::write(path, "saved")?)).unwrap();
            template.is_new
        }
    }

    #[test]
    fn s4_a_template_is_made_again_when_it_was_written_to_or_the_machine_differs() {
        let mut fixture = Fixture::new();
        assert!(fixture.has_to_make());
        fs::write(&fixture.spec.disks[1].path, "another project").unwrap();
        assert!(!fixture.has_to_make());
        let changes: [fn(&mut Fixture); 5] = [
            |fixture| fixture.spec.cpus += 1,
            |fixture| fixture.spec.memory_mib += 2,
            |fixture| fs::write(&fixture.spec.kernel, "22").unwrap(),
            |fixture| fs::write(&fixture.spec.disks[0].path, "22").unwrap(),
            |fixture| {
                let path = fixture.find().unwrap().path();
                fs::set_permissions(&path, Permissions::from_mode(0o600))
                    .and_then(|()| fs::write(path, "SAVED"))
                    .unwrap();
            },
        ];
        for change in changes {
            change(&mut fixture);
            assert_eq!([fixture.has_to_make(), fixture.has_to_make()], [true, false]);
        }
    }

    #[test]
    fn only_a_new_template_that_fails_pauses_the_making_and_few_are_kept() {
        let mut fixture = Fixture::new();
        fixture.has_to_make();
        fixture.find().unwrap().give_up(&anyhow::anyhow!("damaged"));
        let mut template = fixture.find().unwrap();
        let failure = template.ensure(|_| anyhow::bail!("no room")).unwrap_err();
        let folder = template.folder.clone();
        template.give_up(&failure);
        assert!(fixture.find().is_none());

        fs::write(folder.join("of-an-earlier-boot"), "").unwrap();
        for cpus in 2..20 {
            fixture.spec.cpus = cpus;
            assert!(fixture.has_to_make());
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), MOST_KEPT);
        assert!(!folder.join("of-an-earlier-boot").exists());
    }
}
