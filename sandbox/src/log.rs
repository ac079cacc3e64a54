//! A log that a guest can fill as fast as it likes. It is two files, and the older goes when the newer is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

pub const OUTPUT: &str = "output.log";
pub const NETWORK: &str = "net.log";
const FILE_BYTES: u64 = 8 << 20;
const POLL_TIME: Duration = Duration::from_millis(150);

pub struct Log {
    path: PathBuf,
    file: Option<File>,
}

fn older(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

impl Log {
    /// The file is made when there is something to put in it.
    pub fn at(path: PathBuf) -> Self {
        Self { path, file: None }
    }

    /// One addition is never split between the files. A full disk costs the log, and not the run.
    pub fn add(&mut self, bytes: &[u8]) {
        let _ = self.try_add(bytes);
    }

    fn try_add(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut file =
            self.file.take().map_or_else(|| File::options().create(true).append(true).open(&self.path), Ok)?;
        file.write_all(bytes)?;
        if file.metadata()?.len() >= FILE_BYTES {
            return fs::rename(&self.path, older(&self.path));
        }
        self.file = Some(file);
        Ok(())
    }
}

/// Copies a log from its start, and then what is added for as long as `more_may_come` says so.
pub fn read(path: &Path, to: &mut dyn Write, more_may_come: impl Fn() -> bool) -> io::Result<()> {
    let mut current = File::open(older(path)).ok();
    loop {
        let is_last_round = !more_may_come();
        let newest = File::open(path).ok();
        current.as_mut().map(|file| io::copy(file, to)).transpose()?;
        let inode = |file: &Option<File>| file.as_ref().and_then(|file| file.metadata().ok()).map(|found| found.ino());
        if newest.is_some() && inode(&newest) != inode(&current) {
            current = newest;
            continue;
        }
        to.flush()?;
        if is_last_round {
            return Ok(());
        }
        thread::sleep(POLL_TIME);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn n9_a_flood_keeps_its_end_in_order_and_within_two_files() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = Log::at(folder.path().join(OUTPUT));
        (0..40).for_each(|number| log.add(&vec![number; 700_000]));
        let mut kept = Vec::new();
        read(&log.path, &mut kept, || false).unwrap();
        assert!((FILE_BYTES..2 * FILE_BYTES).contains(&(kept.len() as u64)));
        assert!(kept.is_sorted() && kept.last() == Some(&39));
    }
}
