//! Checks a pack from the guest in a scratch object store. Nothing moves on until every check has passed.

use std::fs;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use crate::git::{Git, Oid, borrow_objects, revisions};
use crate::{Error, Saved, Workspace, tree};

/// What one save may hold.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub pack_bytes: u64,
    /// All saves of one sandbox together.
    pub stored_bytes: u64,
    pub objects: u32,
    pub unpacked_bytes: u64,
    /// Paths in a tree, and their depth. A small pack can describe a tree that repeats itself without end.
    pub paths: u64,
    pub depth: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            pack_bytes: 1 << 30,
            stored_bytes: 8 << 30,
            objects: 2_000_000,
            unpacked_bytes: 8 << 30,
            paths: 5_000_000,
            depth: 512,
        }
    }
}

/// All paths of one tree together, since later steps hold them in memory.
const MAX_LISTING_BYTES: u64 = 256 << 20;
/// New and changed files, for the same reason.
const MAX_WRITTEN_FILES: usize = 1_000_000;

/// Findings that git only mentions by default, and that no honest commit has.
const STRICT: &str = "--strict=badFilemode=error,gitmodulesParse=error";

impl Workspace {
    pub(crate) fn admit(&self, pack: &mut (impl Read + Send), saved: &Saved) -> Result<(), Error> {
        let mut header = [0; 12];
        pack.read_exact(&mut header).map_err(|_| Error::Refused("its pack is cut short".into()))?;
        let [.., a, b, c, d] = header;
        let objects = u32::from_be_bytes([a, b, c, d]);
        if objects > self.limits.objects {
            return Err(Error::Refused(format!("it has {objects} objects, and the limit is {}", self.limits.objects)));
        }
        let unchanged =
            saved.tree == self.state.baseline && saved.commits().all(|commit| self.state.given.contains(commit));
        if objects == 0 && unchanged && saved.head == self.state.head {
            return Ok(());
        }

        let scratch = tempfile::Builder::new().prefix("incoming-").tempdir_in(&self.folder)?;
        fs::create_dir(scratch.path().join("pack"))?;
        borrow_objects(scratch.path(), &self.folder.join("objects"))?;
        let git = self.private.with("GIT_OBJECT_DIRECTORY", scratch.path());
        let checked = self.check(&git, scratch.path(), &mut (&header[..]).chain(pack), saved);
        checked.map_err(|error| match error {
            Error::Git { message, .. } => Error::Refused(message),
            other => other,
        })?;

        // The index goes last, since it is what makes a pack visible.
        let mut files = fs::read_dir(scratch.path().join("pack"))?.collect::<io::Result<Vec<_>>>()?;
        files.sort_by_key(|file| file.path().extension().is_some_and(|extension| extension == "idx"));
        fs::create_dir_all(self.folder.join("objects/pack"))?;
        for file in files {
            fs::rename(file.path(), self.folder.join("objects/pack").join(file.file_name()))?;
        }
        Ok(())
    }

    fn check(&self, git: &Git, scratch: &Path, pack: &mut (dyn Read + Send), saved: &Saved) -> Result<(), Error> {
        let discard = |output: &mut (dyn Read + Send)| Ok(io::copy(output, &mut io::sink())?);
        git.call(["index-pack", "--stdin", "--threads=1", STRICT]).limited().stream(pack, discard)?;

        // Without its alternates, the scratch store lists only what is new.
        fs::rename(scratch.join("info"), scratch.join("info-aside"))?;
        let sizes = git
            .call(["cat-file", "--batch-all-objects", "--unordered", "--batch-check=%(objectsize)"])
            .limited()
            .output()?;
        fs::rename(scratch.join("info-aside"), scratch.join("info"))?;
        self.check_sizes(&sizes)?;

        let kinds =
            git.call(["cat-file", "--batch-check=%(objecttype)"]).limited().feed(&revisions(saved.objects(), []))?;
        if kinds != format!("{}tree\n", "commit\n".repeat(saved.commits().count())).as_bytes() {
            return Err(Error::Refused("it names an object that is missing, or of the wrong kind".into()));
        }
        // Strict indexing has checked each link out of the pack. It does not see what the trees expand to.
        let new_head = saved.head.as_ref().filter(|&head| Some(head) != self.state.head.as_ref());
        let committed = new_head.map(|head| tree::of(git, head)).transpose()?.filter(|tree| *tree != saved.tree);
        for tree in committed.iter().chain([&saved.tree]) {
            self.check_paths(git, tree)?;
            // One blob can stand at any number of paths.
            let mut written = Vec::new();
            tree::each_change(git, &self.state.baseline, tree, |change| {
                written.extend(change.after.map(|entry| entry.oid));
                match written.len() > MAX_WRITTEN_FILES {
                    true => Err(Error::Refused(format!("it has more than {MAX_WRITTEN_FILES} new or changed files"))),
                    false => Ok(()),
                }
            })?;
            let files = revisions(&written, []);
            self.check_sizes(&git.call(["cat-file", "--batch-check=%(objectsize)"]).limited().feed(&files)?)?;
        }
        Ok(())
    }

    /// Takes a line for each object. A submodule's commit is missing, and so is what a partial clone has not fetched.
    fn check_sizes(&self, sizes: &[u8]) -> Result<(), Error> {
        let sizes = String::from_utf8_lossy(sizes);
        let present = sizes.lines().filter(|line| !line.ends_with(" missing"));
        if present.fold(0u64, |sum, size| sum.saturating_add(size.parse().unwrap_or(u64::MAX)))
            > self.limits.unpacked_bytes
        {
            return Err(Error::Refused(format!("it unpacks to more than {} MiB", self.limits.unpacked_bytes >> 20)));
        }
        Ok(())
    }

    pub(crate) fn check_paths(&self, git: &Git, tree: &Oid) -> Result<(), Error> {
        let Limits { paths, depth, .. } = self.limits;
        git.call(["ls-tree", "-r", "-t", "-z", "--name-only", tree.as_str()]).limited().read(|output| {
            let mut output = BufReader::new(output.take(MAX_LISTING_BYTES));
            let mut path = Vec::new();
            for _ in 0..=paths {
                path.clear();
                if (&mut output).take(1 << 16).read_until(0, &mut path)? == 0 {
                    return if output.get_ref().limit() > 0 {
                        Ok(())
                    } else {
                        Err(Error::Refused("its paths are too long in all".into()))
                    };
                }
                if !path.ends_with(b"\0") || path.iter().filter(|&&byte| byte == b'/').count() >= depth {
                    return Err(Error::Refused(format!(
                        "it has a path that is too long, or deeper than {depth} folders"
                    )));
                }
            }
            Err(Error::Refused(format!("it has more than {paths} paths")))
        })
    }
}
