//! A machine that builds one thing and is thrown away.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{SeekFrom, seek};
use vmrun_protocol::process::{Command, Runner, View};
use vmrun_protocol::{Request, disk};
use vmrun_rootfs::{Digest, Draft, recipe};
use vmrun_vmm::{Access, Disk};

use super::{Base, Images, Stack};
use crate::guest_files;
use crate::machine::{Boot, Hardware, Link, Machine};
use crate::network::Network;

/// The size of a sparse file that a layer is written to, and so the most that one can hold.
pub const LAYER_ROOM_BYTES: u64 = 256 << 30;
/// Layers are padded to whole huge pages, so that they can be mapped as persistent memory.
const LAYER_ALIGNMENT: u64 = 2 << 20;
const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Needs {
    /// The size of the output disk. With 0 there is none.
    pub output_bytes: u64,
    pub disks: Vec<Disk>,
    pub initramfs: Option<PathBuf>,
    pub network: Option<OwnedFd>,
    pub files: Vec<vmrun_protocol::File>,
    /// Whether such a builder is started often enough to be worth a template.
    pub is_common: bool,
    pub cpus: Option<u8>,
    pub memory_mib: Option<u32>,
}

impl Needs {
    pub fn with_network(self, images: &Images<'_>, network: &Network, channel: OwnedFd) -> Self {
        Self {
            network: Some(channel),
            files: guest_files::for_network(&network.trust, &images.mirrors),
            is_common: false,
            ..self
        }
    }
}

impl Images<'_> {
    /// A disk to work on, and one to write a layer to.
    pub(super) fn needs_for_layer(&self, base: &Base, draft: &Draft<'_>) -> Result<Needs> {
        let path = draft.folder().join("scratch");
        copy_sparse(&self.blank_disk(base)?, &path)?;
        let disks = vec![Disk { serial: disk::WRITABLE.into(), path, access: Access::Scratch }];
        Ok(Needs { output_bytes: LAYER_ROOM_BYTES, disks, is_common: true, ..Needs::default() })
    }
}

pub struct Builder {
    machine: Machine,
    output: PathBuf,
    output_bytes: u64,
    variables: Vec<(OsString, OsString)>,
    /// What the start has written, which belongs in no layer.
    own_files: Vec<OsString>,
}

impl Builder {
    pub fn start(images: &Images<'_>, stack: &Stack, draft: &Draft<'_>, mut needs: Needs) -> Result<Self> {
        let (output, output_bytes) = (draft.folder().join("output"), needs.output_bytes);
        if output_bytes > 0 {
            needs.disks.push(scratch_disk(disk::OUTPUT, &output, output_bytes)?);
        }
        let layer = |(serial, digest): &(&str, _)| Disk {
            serial: (*serial).into(),
            path: images.store.blob(digest),
            access: Access::ReadOnly,
        };
        needs.disks.extend(stack.all().map(layer));
        // Our own builds are shared by later sandboxes, so the size that was chosen for this one does not apply.
        let usual_mib = u32::try_from(((crate::settings::host_memory() >> 20) / 2).min(2048))? & !1;
        let templates = images.hardware.templates.clone().filter(|_| needs.is_common);
        let variables = stack
            .variables
            .clone()
            .into_iter()
            .chain(guest_files::network_variables().filter(|_| needs.network.is_some()));
        let variables = variables.map(|(name, value)| (name.into(), value.into())).collect();
        let mut machine = Machine::boot(Boot {
            hardware: &Hardware {
                cpus: needs.cpus.unwrap_or(images.hardware.cpus),
                memory_mib: needs.memory_mib.unwrap_or(usual_mib),
                templates,
                ..images.hardware.clone()
            },
            kernel: images.store.blob(&stack.kernel.image),
            initramfs: needs.initramfs.into_iter().chain([images.store.blob(&stack.kernel.modules)]).collect(),
            disks: needs.disks,
            shares: &[],
            network: needs.network,
            folder: draft.folder(),
        })?;
        let written = needs.files.iter().map(|file| file.path.clone());
        let own_files = written.chain(["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"].map(Into::into)).collect();
        let layers: Vec<_> = stack.layers.iter().map(|(serial, _)| *serial).collect();
        machine.start("builder", &layers, needs.files, false)?;
        Ok(Self { machine, output, output_bytes, variables, own_files })
    }

    pub fn for_layer(images: &Images<'_>, base: &Base, draft: &Draft<'_>) -> Result<Self> {
        Self::start(images, &Stack::of(base), draft, images.needs_for_layer(base, draft)?)
    }

    pub fn limit_time(&mut self, limit: std::time::Duration) {
        self.machine.limit_time(limit);
    }

    pub fn link(&self) -> &Link {
        &self.machine
    }

    pub fn run(&mut self, command: Command, input: &mut (dyn Read + Send), on_line: impl FnMut(&str)) -> Result<()> {
        self.try_run(command, input, on_line).map_err(|error| self.machine.explain(error.into()))
    }

    /// As [`Self::run`], for a command whose failure does not end the build.
    pub fn try_run(
        &self,
        mut command: Command,
        input: &mut (dyn Read + Send),
        on_line: impl FnMut(&str),
    ) -> io::Result<()> {
        if command.view == View::Sandbox {
            command.environment.clone_from(&self.variables);
        }
        self.machine.run(command, input, &mut Lines { line: Vec::new(), on_line })
    }

    /// Ends the machine, and gives its output disk.
    pub fn finish(self) -> PathBuf {
        self.output
    }

    /// Makes a layer of all that was written. Of a project at `place`, that is only what git ignores.
    pub fn capture(
        self,
        draft: &mut Draft<'_>,
        place: Option<&Path>,
        left_out: impl IntoIterator<Item = OsString>,
        on_line: impl FnMut(&str),
    ) -> Result<Digest> {
        self.machine.ask(&Request::EndProcesses)?;
        let own = self.own_files.iter().filter(|path| place.is_none_or(|place| !Path::new(path).starts_with(place)));
        let recipe = recipe::capture(place, own.cloned().chain(left_out));
        self.make_layer(draft, recipe, &mut io::empty(), on_line)
    }

    /// Runs a recipe that ends in `write_layer`, and stores the layer.
    pub fn make_layer(
        mut self,
        draft: &mut Draft<'_>,
        recipe: Command,
        input: &mut (dyn Read + Send),
        mut on_line: impl FnMut(&str),
    ) -> Result<Digest> {
        let (mut size, room) = (None, self.output_bytes);
        self.run(recipe, input, |line| match line.strip_prefix("size ") {
            Some(bytes) => size = bytes.parse::<u64>().ok().filter(|&bytes| bytes <= room),
            None => on_line(line),
        })?;
        let output = self.finish();
        let size = size.context("the builder did not say how large its layer is")?;
        File::options().write(true).open(&output)?.set_len(size.next_multiple_of(LAYER_ALIGNMENT))?;
        Ok(draft.keep(&output)?)
    }
}

pub fn scratch_disk(serial: &str, path: &Path, bytes: u64) -> Result<Disk> {
    File::create_new(path)
        .and_then(|file| file.set_len(bytes))
        .with_context(|| format!("cannot create {}", path.display()))?;
    Ok(Disk { serial: serial.into(), path: path.into(), access: Access::Scratch })
}

/// Copies only the parts of a file that hold data.
pub fn copy_sparse(from: &Path, to: &Path) -> Result<()> {
    let copy = || -> io::Result<()> {
        let (source, target) = (File::open(from)?, File::create_new(to)?);
        target.set_len(source.metadata()?.len())?;
        let mut buffer = vec![0; 256 << 10];
        let mut offset = 0;
        loop {
            offset = match seek(&source, SeekFrom::Data(offset)) {
                Err(rustix::io::Errno::NXIO) => return Ok(()),
                found => found?,
            };
            let left = seek(&source, SeekFrom::Hole(offset))? - offset;
            let length = usize::try_from(left).unwrap_or(usize::MAX).min(buffer.len());
            source.read_exact_at(&mut buffer[..length], offset)?;
            target.write_all_at(&buffer[..length], offset)?;
            offset += length as u64;
        }
    };
    copy().with_context(|| format!("cannot create {}", to.display()))
}

/// Calls a function with each line that is written to it.
struct Lines<F> {
    line: Vec<u8>,
    on_line: F,
}

impl<F: FnMut(&str)> Write for Lines<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            if byte == b'\n' {
                (self.on_line)(&String::from_utf8_lossy(&std::mem::take(&mut self.line)));
            } else if self.line.len() < MAX_LINE_BYTES {
                self.line.push(byte);
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_cut_at_the_limit() {
        let (mut lengths, text) = (Vec::new(), "a".repeat(1 << 20) + "\nshort\n");
        Lines { line: Vec::new(), on_line: |line: &str| lengths.push(line.len()) }.write_all(text.as_bytes()).unwrap();
        assert_eq!(lengths, [MAX_LINE_BYTES, 5]);
    }
}
