//! Looks at the processes that a test started, and into their memory and files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::process::{Pid, Signal};

#[derive(Debug, Clone)]
pub struct Process {
    pub id: u32,
    /// The last of its arguments that says what it is, such as `gateway`. For QEMU it is `emulator`.
    pub role: String,
}

/// The processes or threads that a folder of `/proc` lists.
fn ids_in(folder: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    fs::read_dir(folder).unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

pub fn descendants(parent: u32) -> Vec<Process> {
    let children = ids_in("/proc").filter(|&id| status(id, "PPid") == Some(parent.to_string()));
    let with_theirs = children.flat_map(|id| {
        let arguments = fs::read_to_string(format!("/proc/{id}/cmdline")).unwrap_or_default();
        let role =
            arguments.strip_prefix("vmrun\0--role\0").map_or("emulator", |role| role.trim_end_matches('\0')).into();
        std::iter::once(Process { id, role }).chain(descendants(id))
    });
    with_theirs.collect()
}

/// The process that runs the guest of the `vmrun` with this id.
pub fn machine_of(vmrun: u32) -> Process {
    descendants(vmrun).into_iter().find(Process::runs_the_guest).expect("its guest is running")
}

fn status(id: u32, field: &str) -> Option<String> {
    let text = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into()))
}

pub fn signal(id: u32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(id.cast_signed()).unwrap(), signal).unwrap();
}

/// Waits for every thread, because each runs on for a moment after the signal is sent.
pub fn stop(id: u32) {
    signal(id, Signal::STOP);
    crate::eventually("its threads to stop", || {
        let mut threads = ids_in(format!("/proc/{id}/task"));
        threads.all(|thread| status(thread, "State").is_none_or(|state| state.starts_with('T'))).then_some(())
    });
}

impl Process {
    pub fn runs_the_guest(&self) -> bool {
        matches!(&*self.role, "vmm" | "emulator")
    }

    pub fn status(&self, field: &str) -> Option<String> {
        status(self.id, field)
    }

    /// What its descriptors lead to. It is empty for a process that lets nobody look.
    pub fn descriptors(&self) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.id)).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some(fs::read_link(entry.path()).ok()?.display().to_string())).collect()
    }

    pub fn is_gone(&self) -> bool {
        self.status("State").is_none_or(|state| state.starts_with('Z'))
    }

    /// Which of `needles` are anywhere in the process's writable memory, its environment included.
    pub fn memory_holds<const N: usize>(&self, needles: [&str; N]) -> [bool; N] {
        let memory = File::open(format!("/proc/{}/mem", self.id)).unwrap();
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.id)).unwrap();
        let ranges = maps.lines().filter(|line| line.contains(" rw-")).map(|line| {
            let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
            [start, end].map(|address| u64::from_str_radix(address, 16).unwrap())
        });
        search(&memory, ranges, needles)
    }
}

/// Which of `needles` are in a file that may be mostly holes.
pub fn file_holds<const N: usize>(path: &Path, needles: [&str; N]) -> [bool; N] {
    let file = File::open(path).unwrap();
    let mut end = 0;
    let ranges = std::iter::from_fn(|| {
        let start = seek(&file, SeekFrom::Data(end)).ok()?;
        end = seek(&file, SeekFrom::Hole(start)).unwrap();
        Some([start, end])
    });
    search(&file, ranges, needles)
}

fn search<const N: usize>(file: &File, ranges: impl Iterator<Item = [u64; 2]>, needles: [&str; N]) -> [bool; N] {
    const STEP: usize = 1 << 20;
    let mut found = [false; N];
    // Pieces overlap, so that no needle falls between two.
    let mut buffer = vec![0; STEP + 256];
    for offset in ranges.flat_map(|[start, end]| (start..end).step_by(STEP)) {
        let length = file.read_at(&mut buffer, offset).unwrap_or(0);
        for (found, needle) in found.iter_mut().zip(needles) {
            *found = *found || memchr::memmem::find(&buffer[..length], needle.as_bytes()).is_some();
        }
    }
    found
}
