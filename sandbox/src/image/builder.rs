//! A machine that builds one thing and is thrown away. No code of a project or an agent ever runs in one.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{SeekFrom, seek};
use vmrun_kernels::Kernel;
use vmrun_protocol::disk;
use vmrun_protocol::process::{Command, Runner};
use vmrun_rootfs::{Digest, Draft};
use vmrun_vmm::{Access, Disk};

use super::{Base, Images};
use crate::machine::{Boot, Hardware, Machine};

/// The size of a sparse file that a layer is written to, and so the most that one can hold.
pub const LAYER_ROOM_BYTES: u64 = 256 << 30;
/// Layers are padded to whole huge pages, so that they can be mapped as persistent memory.
const LAYER_ALIGNMENT: u64 = 2 << 20;
const MAX_LINE_BYTES: usize = 4096;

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
}

pub struct Builder {
    machine: Machine,
    output: PathBuf,
}

impl Builder {
    pub fn start(images: &Images<'_>, kernel: &Kernel, draft: &Draft<'_>, mut needs: Needs) -> Result<Self> {
        let output = draft.folder().join("output");
        if needs.output_bytes > 0 {
            needs.disks.push(scratch_disk(disk::OUTPUT, &output, needs.output_bytes)?);
        }
        let has_base = needs.disks.iter().any(|disk| disk.serial == disk::BASE);
        // A build is shared by later sandboxes, so the size that was chosen for this one does not apply.
        let memory_mib = u32::try_from(((crate::settings::host_memory() >> 20) / 2).min(2048))? & !1;
        let templates = images.hardware.templates.clone().filter(|_| needs.is_common);
        let mut machine = Machine::boot(Boot {
            hardware: &Hardware { memory_mib, templates, ..images.hardware.clone() },
            kernel: images.store.blob(&kernel.image),
            initramfs: needs.initramfs.into_iter().chain([images.store.blob(&kernel.modules)]).collect(),
            disks: needs.disks,
            shares: &[],
            network: needs.network,
            folder: draft.folder(),
        })?;
        machine.start("builder", if has_base { &[disk::BASE] } else { &[] }, needs.files)?;
        Ok(Self { machine, output })
    }

    pub fn on_base(images: &Images<'_>, base: &Base, draft: &Draft<'_>, mut needs: Needs) -> Result<Self> {
        needs.disks.push(Disk {
            serial: disk::BASE.into(),
            path: images.store.blob(&base.layer),
            access: Access::ReadOnly,
        });
        Self::start(images, &base.kernel, draft, needs)
    }

    /// A builder on the base, with a disk to work on and one to write a layer to.
    pub fn for_layer(images: &Images<'_>, base: &Base, draft: &Draft<'_>) -> Result<Self> {
        let path = draft.folder().join("scratch");
        copy_sparse(&images.blank_disk(base)?, &path)?;
        let disks = vec![Disk { serial: disk::WRITABLE.into(), path, access: Access::Scratch }];
        Self::on_base(
            images,
            base,
            draft,
            Needs { output_bytes: LAYER_ROOM_BYTES, disks, is_common: true, ..Needs::default() },
        )
    }

    pub fn run(&mut self, command: Command, input: &mut (dyn Read + Send), on_line: impl FnMut(&str)) -> Result<()> {
        self.try_run(command, input, on_line).map_err(|error| self.machine.explain(error.into()))
    }

    /// As [`Self::run`], for a command whose failure does not end the build.
    pub fn try_run(
        &self,
        command: Command,
        input: &mut (dyn Read + Send),
        on_line: impl FnMut(&str),
    ) -> io::Result<()> {
        self.machine.run(command, input, &mut Lines { line: Vec::new(), on_line })
    }

    /// Ends the machine, and gives its output disk.
    pub fn finish(self) -> PathBuf {
        self.output
    }

    /// Runs a recipe that ends in `write_layer`, and stores the layer.
    pub fn make_layer(
        mut self,
        draft: &mut Draft<'_>,
        recipe: Command,
        input: &mut (dyn Read + Send),
        mut on_line: impl FnMut(&str),
    ) -> Result<Digest> {
        let mut size = None;
        self.run(recipe, input, |line| match line.strip_prefix("size ") {
            Some(bytes) => size = bytes.parse::<u64>().ok().filter(|&bytes| bytes <= LAYER_ROOM_BYTES),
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
