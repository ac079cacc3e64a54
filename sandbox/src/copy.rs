//! `vmrun cp`. Files travel as a tar archive through a command in the guest, and are moved into place once whole.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use vmrun_protocol::process::{CHUNK_BYTES, Command, Exit, Input, Runner, Stream, View};
use vmrun_protocol::{USER_HOME, User};
use vmrun_workspace::State;

use crate::exchange::require_no_live_writer;
use crate::machine::Link;
use crate::supervisor::{Connection, InputSender, Report};
use crate::tail::Tail;
use crate::{Folders, Handle, Results, advise, unpack};

const SEND: &str = include_str!("../guest/copy-out.sh");
const RECEIVE: &str = include_str!("../guest/copy-in.sh");
/// An archive is padded to a whole record, and no further.
const MAX_PADDING_BYTES: u64 = 1 << 20;

/// Runs a command in the sandbox, which it starts if need be.
pub type Exec<'a> = &'a dyn Fn(Vec<OsString>) -> Result<Connection>;

impl Handle {
    /// Gives where the copy is, and what was left out of it.
    pub fn copy_out(&self, from: &Path, to: &Path, force: bool, exec: Exec<'_>) -> Result<(PathBuf, Vec<PathBuf>)> {
        let from = self.in_guest(from)?;
        let name = from.file_name().context("name a file or a folder in the sandbox")?;
        let to = if to.symlink_metadata().is_ok_and(|found| found.is_dir()) { to.join(name) } else { to.into() };
        let folder = self.without_planted_links(&to)?;
        if to.symlink_metadata().is_ok_and(|found| !force || found.is_dir()) {
            return Err(advise(
                format!("{} exists", to.display()),
                "give another name; --force replaces a file, and never a folder",
            ));
        }
        let staging = Staging::new_in(&folder)?;
        let is_unwanted =
            if self.record()?.workspace.review.is_some() { vmrun_workspace::acts_unasked } else { |_: &[u8]| false };
        let mut output = Output::of(exec(script(SEND, [from.as_os_str()]))?);
        let left_out = unpack::unpack(&mut output, &staging.item(), is_unwanted)
            .with_context(|| format!("cannot copy {}", from.display()))?;
        output.finish()?;
        staging.put_in_place(&from, &to, force)?;
        Ok((to, left_out))
    }

    /// A link is copied as a link.
    pub fn copy_in(&self, from: &Path, to: &Path, force: bool, exec: Exec<'_>) -> Result<()> {
        let from = crate::exchange::tidied(&std::path::absolute(from)?);
        self.without_planted_links(&from)?;
        let found = from.symlink_metadata().with_context(|| format!("cannot read {}", from.display()))?;
        let name = from.file_name().context("name a file or a folder")?;
        let to = self.in_guest(to)?;
        let output = Output::of(exec(script(RECEIVE, [to.as_os_str(), name, force.to_string().as_ref()]))?);
        let input = output.connection.input.clone();
        thread::scope(|scope| {
            let packer = scope.spawn(|| -> io::Result<()> {
                let mut archive = tar::Builder::new(io::BufWriter::with_capacity(CHUNK_BYTES, Feed(&input)));
                archive.follow_symlinks(false);
                let packed = if found.is_dir() {
                    archive.append_dir_all("item", &from)
                } else {
                    archive.append_path_with_name(&from, "item")
                };
                // Leaving keeps the guest from taking half an archive for a whole one.
                packed.inspect_err(|_| input.leave())?;
                archive.into_inner()?.flush().and_then(|()| input.send(&Input::End))
            });
            let finished = output.finish();
            input.leave();
            match packer.join().expect("the thread does not panic") {
                Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                    Err(error).with_context(|| format!("cannot read {}", from.display()))
                }
                _ => finished,
            }
        })
    }

    /// A relative path starts at the project's root.
    fn in_guest(&self, path: &Path) -> Result<PathBuf> {
        let path = path.strip_prefix("~").map_or_else(|_| path.into(), |rest| Path::new(USER_HOME).join(rest));
        Ok(crate::exchange::tidied(&self.record()?.workspace.place().join(path)))
    }

    fn without_planted_links(&self, path: &Path) -> Result<PathBuf> {
        let record = self.record()?;
        let shares = record.shares.iter().filter_map(|share| share.writable_folder());
        without_planted_links(path, &shares.chain([record.workspace.project.root()]).collect::<Vec<_>>(), &self.folders)
    }
}

/// Gives the folder that `path` is in. An agent's work can put a link under any of `roots`.
fn without_planted_links(path: &Path, roots: &[&Path], folders: &Folders) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let is_planted = |link: &&Path| {
        let folder = link.parent().and_then(|folder| folder.canonicalize().ok());
        link.is_symlink() && folder.is_some_and(|folder| roots.iter().any(|root| folder.starts_with(root)))
    };
    if let Some(link) = path.ancestors().skip(1).find(is_planted) {
        let message = format!("{} is a link, in a folder where a sandbox can put one", link.display());
        return Err(advise(message, "if you trust it, give the path that it leads to"));
    }
    let folder = path.parent().unwrap_or(&path);
    let folder = folder.canonicalize().with_context(|| format!("cannot find {}", folder.display()))?;
    require_no_live_writer(folders, &folder.join(path.file_name().unwrap_or_default()))?;
    Ok(folder)
}

/// Fails before a run for results that could not be put in place after it.
pub fn check_destination(Results { outside, .. }: &Results, project: &Path, folders: &Folders) -> Result<()> {
    without_planted_links(outside, &[project], folders)?;
    if outside.symlink_metadata().is_ok() {
        return Err(advise(
            format!("{} exists", outside.display()),
            "remove it, or give another place as --out PATH:DESTINATION",
        ));
    }
    Ok(())
}

/// Copies what a stranger's code has made. Gives where it is, and what was left out of it.
pub fn bring_results(
    guest: &Link,
    state: &State,
    folders: &Folders,
    results: &Results,
) -> Result<(String, Vec<String>)> {
    let Results { inside, outside } = results;
    let copy = || -> Result<_> {
        let staging = Staging::new_in(outside.parent().unwrap_or(outside))?;
        let (mut archive, mut to_archive) = io::pipe()?;
        let from = crate::exchange::tidied(&state.place().join(inside));
        let command = Command::script(SEND, [from.into()], User::Root, View::Sandbox);
        let left_out = thread::scope(|scope| {
            let sending = scope.spawn(move || guest.run(command, &mut io::empty(), &mut to_archive));
            let unpacked = unpack::unpack(&mut archive, &staging.item(), vmrun_workspace::acts_unasked);
            let _ = io::copy(&mut archive.take(if unpacked.is_ok() { MAX_PADDING_BYTES } else { 0 }), &mut io::sink());
            let sent = sending.join().expect("the thread does not panic");
            unpacked.and_then(|left_out| Ok(sent.map(|()| left_out)?))
        })?;
        check_destination(results, state.project.root(), folders)?;
        staging.put_in_place(inside, outside, false)?;
        Ok((outside.display().to_string(), left_out.iter().map(|path| path.display().to_string()).collect()))
    };
    copy().with_context(|| format!("cannot bring back {}", inside.display()))
}

/// Holds a copy beside its destination until it is whole.
struct Staging(tempfile::TempDir);

impl Staging {
    fn new_in(folder: &Path) -> Result<Self> {
        tempfile::tempdir_in(folder).map(Self).with_context(|| format!("cannot write in {}", folder.display()))
    }

    fn item(&self) -> PathBuf {
        self.0.path().join("item")
    }

    /// `from` is what it is a copy of.
    fn put_in_place(self, from: &Path, to: &Path, replace: bool) -> Result<()> {
        if self.item().symlink_metadata().is_err() {
            return Err(advise(format!("{} is a link or a device", from.display()), "name the file that it leads to"));
        }
        let flags = if replace { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
        renameat_with(CWD, self.item(), CWD, to, flags).with_context(|| format!("cannot write {}", to.display()))
    }
}

fn script<const N: usize>(text: &str, arguments: [&OsStr; N]) -> Vec<OsString> {
    ["bash", "-c", text, "vmrun"].map(OsStr::new).into_iter().chain(arguments).map(Into::into).collect()
}

struct Feed<'a>(&'a InputSender);

impl Write for Feed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.send(&Input::Data(piece.into())).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A command's standard output.
struct Output {
    connection: Connection,
    pending: io::Cursor<Vec<u8>>,
    errors: Tail,
    exit: Option<Result<Exit>>,
}

impl Output {
    fn of(connection: Connection) -> Self {
        Self { connection, pending: Default::default(), errors: Tail::default(), exit: None }
    }

    fn finish(mut self) -> Result<()> {
        io::copy(&mut (&mut self).take(MAX_PADDING_BYTES), &mut io::sink())?;
        match self.exit.context("the sandbox sent more than was asked for")?? {
            Exit::Code(0) => Ok(()),
            _ => Err(anyhow!("the copy failed in the sandbox:\n{}", self.errors.text())),
        }
    }
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.pending.read(buffer)?;
            if read > 0 || buffer.is_empty() || self.exit.is_some() {
                return Ok(read);
            }
            match self.connection.receive() {
                Ok(Report::Output(Stream::Stdout, bytes)) => self.pending = io::Cursor::new(bytes),
                Ok(Report::Output(Stream::Stderr, bytes)) => self.errors.write_all(&bytes)?,
                Ok(Report::Finished(summary)) => self.exit = Some(summary.exit.map_err(Into::into)),
                Ok(Report::Detached) => self.exit = Some(Err(anyhow!("the copy was cut short"))),
                Ok(_) => {}
                Err(error) => self.exit = Some(Err(error)),
            }
        }
    }
}
