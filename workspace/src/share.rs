//! What a shared work tree hides and protects. The file server on the host enforces it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};
use vmrun_protocol::process::{Command, Runner, View};
use vmrun_protocol::{SHARED_GIT_FOLDER, User};

use crate::git::{Oid, os_string, records};
use crate::{Error, Project, Selection, Workspace, names};

/// Folders that a build fills, each with a file that shows that the project has such a build. The guest keeps its own
/// on its disk: that is faster, and what it builds there would not run on the host, or should not.
const BUILD_FOLDERS: [(&str, &str); 3] =
    [("node_modules", "package.json"), ("target", "Cargo.toml"), (".venv", "pyproject.toml")];

/// The rules for one shared folder. The default hides and protects by name alone.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ShareRules {
    selection: Selection,
    /// Paths from the root that were ignored, or matched `--hide`, at any start so far.
    pub paths: BTreeSet<OsString>,
    /// Those of them that the guest has on its own disk.
    pub build_folders: BTreeSet<OsString>,
    /// Those that it has from a set-up layer.
    #[serde(default)]
    pub prebuilt_folders: BTreeSet<OsString>,
}

impl ShareRules {
    /// Asked for each step of a path, so what is under a hidden folder is never reached.
    pub fn hides(&self, path: &[u8]) -> bool {
        // A slash makes the name of a folder of secrets count by itself.
        let is_secret = names::is_secret(path) || names::is_secret(&[path, b"/"].concat());
        is_secret && !self.selection.includes(path)
            || names::is_git(path)
            || self.selection.hides(path)
            || self.paths.contains(std::ffi::OsStr::from_bytes(path))
    }

    pub fn protects(&self, path: &[u8]) -> bool {
        names::is_git(path) || names::is_protected(path)
    }
}

impl Workspace {
    /// Adds what is ignored now to `rules`. Nothing is ever taken out, because the guest can edit `.gitignore`.
    pub fn update_share_rules(&self, rules: &mut ShareRules) -> Result<(), Error> {
        rules.selection = self.state.selection.clone();
        let project = &self.state.project;
        self.collect_hidden(project, b"", rules)?;
        for inner in &self.state.shared_inner {
            let prefix = inner.root().trim_prefix(project.root()).join("");
            // Only repositories that were there before the guest ran are asked, and their `.git` is protected.
            if Project::is_really_at(inner.root()) {
                self.collect_hidden(inner, prefix.as_os_str().as_bytes(), rules)?;
            }
        }
        for (folder, sign) in BUILD_FOLDERS {
            if project.root().join(sign).exists() && project.root().join(folder).symlink_metadata().is_err() {
                rules.paths.insert(folder.into());
            }
            let has_name = |path: &&OsString| {
                std::path::Path::new(path).ends_with(folder) && project.root().join(path).with_file_name(sign).exists()
            };
            rules.build_folders.extend(rules.paths.iter().filter(has_name).cloned());
        }
        for folder in self.state.outputs.iter().filter_map(|path| path.strip_suffix('/')).map(OsString::from) {
            rules.build_folders.remove(&folder);
            rules.paths.insert(folder.clone());
            rules.prebuilt_folders.insert(folder);
        }
        Ok(())
    }

    fn collect_hidden(&self, project: &Project, prefix: &[u8], rules: &mut ShareRules) -> Result<(), Error> {
        let options = [
            "--porcelain",
            "-z",
            "--no-renames",
            "--ignored=matching",
            "--untracked-files=all",
            "--ignore-submodules=all",
        ];
        for record in records(&project.git(&self.folder)?.call([&["status"], &options[..]].concat()).output()?) {
            let (state, path) = record.split_at(3.min(record.len()));
            let path = [prefix, path.trim_suffix(b"/")].concat();
            if state == b"!! " && !rules.selection.includes(&path) || rules.selection.hides(&path) {
                rules.paths.insert(os_string(&path));
            }
        }
        Ok(())
    }

    /// Gives the guest an index of the tree `staged` that knows the sizes and times of the user's files. With the
    /// clone's, git would read every file over the share.
    pub(crate) fn send_index(&self, staged: &Oid, guest: &dyn Runner) -> Result<(), Error> {
        let Some(Ok(mut users)) = self.state.project.index().map(File::open) else { return Ok(()) };
        let scratch = tempfile::tempdir_in(&self.folder)?;
        let path = scratch.path().join("index");
        // By its time, git knows which entries are too new to be trusted.
        let mut copy = File::create(&path)?;
        io::copy(&mut users, &mut copy).and_then(|_| copy.set_modified(users.metadata()?.modified()?))?;
        let plain = ["core.untrackedCache", "index.sparse", "index.skipHash"].map(|key| (key.into(), b"false".into()));
        let git = self.state.project.git(&self.folder)?.with("GIT_OBJECT_DIRECTORY", self.folder.join("objects"));
        let git = git.with("GIT_INDEX_FILE", &path).with_config(&plain);
        git.call(["read-tree", "--reset", "--no-sparse-checkout", staged.as_str()]).output()?;
        let write = Command::script(r#"cat >"$1/.git/index""#, [self.path_from_tools("")], User::Agent, View::Tools);
        Ok(guest.run(write, &mut File::open(path)?, &mut io::sink())?)
    }

    /// What the guest sees in place of hidden files: a `.git` that points to its own repository, and the committed
    /// version of each tracked file with a secret name.
    pub fn stand_ins(&self, rules: &ShareRules) -> Result<Vec<(OsString, Vec<u8>)>, Error> {
        let mut files = vec![(".git".into(), format!("gitdir: {SHARED_GIT_FOLDER}\n").into())];
        for change in self.changes(&self.empty_tree()?, &self.state.baseline)? {
            if let Some(entry) = change
                .after
                .as_ref()
                .filter(|entry| entry.mode >> 12 == 0o10 && names::is_secret(&change.path) && rules.hides(&change.path))
            {
                files.push((
                    os_string(&change.path),
                    self.private.call(["cat-file", "blob", entry.oid.as_str()]).output()?,
                ));
            }
        }
        Ok(files)
    }
}
