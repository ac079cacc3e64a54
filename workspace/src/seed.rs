//! The way in: a cached layer with a commit checked out, and a pack of what has changed since. The guest's `.git`
//! is made from objects and fresh settings, so nothing else in the user's can travel along.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};
use vmrun_protocol::process::{Command, Runner, View};
use vmrun_protocol::{File, SANDBOX_FROM_TOOLS, User};

use crate::git::{Oid, os_string, revisions};
use crate::project::read_if_there;
use crate::settings::Settings;
use crate::{Error, Snapshot, Workspace};

/// Builds a [`Layer`]. It takes [`Layer::script_arguments`] and reads [`Workspace::with_layer_pack`].
pub const LAYER_SCRIPT: &str = include_str!("../guest/layer.sh");
const ENTER_SCRIPT: &str = include_str!("../guest/enter.sh");

/// With more objects than this to add at each start, a new layer pays for itself.
const MAX_NEW_OBJECTS: usize = 2000;

/// The index was written in another mount, where only sizes and times are the same.
pub(crate) const INDEX_SETTINGS: &str = "[core]\n\tcheckStat = minimal\n\ttrustctime = false\n";

/// What a project's layer holds.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    /// The tree that is checked out.
    tree: Oid,
    tips: Vec<Oid>,
    shallow: Vec<u8>,
}

impl Layer {
    pub fn script_arguments(&self, workspace: &Workspace) -> [OsString; 3] {
        let project = &workspace.state.project;
        [
            workspace.state.place().into(),
            self.tree.as_str().into(),
            format!("{}{INDEX_SETTINGS}", project.format_config()).into(),
        ]
    }
}

/// What makes a layer the project as it is now.
#[derive(Debug, Serialize, Deserialize)]
pub struct Seed {
    /// For the guest's second stage to write.
    pub files: Vec<File>,
    /// What to pack. `None` when the layer and `files` are all that it takes, and the guest has no git to run.
    revisions: Option<Vec<u8>>,
    /// The tree that the layer has, if there is one.
    checked_out: Option<Oid>,
    /// The trees of the work tree, the index, and any ignored files that were asked for.
    trees: Vec<Oid>,
    inner: Vec<Seed>,
}

impl Workspace {
    /// The layer to build for `snapshot`. There is none without a commit, or where a whole checkout is not wanted or
    /// not to be had.
    pub fn layer(&self, snapshot: &Snapshot) -> Result<Option<Layer>, Error> {
        let settings = Settings::of_user(self)?;
        if settings.is_sparse() || settings.is_partial() {
            return Ok(None);
        }
        let shallow = self.shallow()?;
        Ok(snapshot.head_tree.clone().map(|tree| Layer { tree, tips: snapshot.tips(), shallow }))
    }

    /// Whether `old` can stand in for `wanted`. It must hold nothing that the guest is not meant to see, such as
    /// another branch, and must not be far behind.
    pub fn can_reuse(&self, old: &Layer, wanted: &Layer) -> bool {
        let count = |from: &Layer, less: &Layer| {
            let listed = self
                .private
                .call(["rev-list", "--objects", "--no-object-names", "--stdin"])
                .feed(&revisions(&from.tips, &less.tips));
            listed.map_or(usize::MAX, |lines| lines.iter().filter(|&&byte| byte == b'\n').count())
        };
        old == wanted
            || old.shallow == wanted.shallow && count(old, wanted) == 0 && count(wanted, old) <= MAX_NEW_OBJECTS
    }

    pub fn with_layer_pack<T>(
        &self,
        layer: &Layer,
        consume: impl FnOnce(&mut (dyn Read + Send)) -> io::Result<T>,
    ) -> Result<T, Error> {
        self.with_pack(&revisions(&layer.tips, []), consume)
    }

    pub(crate) fn with_pack<T>(
        &self,
        mut revisions: &[u8],
        consume: impl FnOnce(&mut (dyn Read + Send)) -> io::Result<T>,
    ) -> Result<T, Error> {
        let call = self.private.call([
            "pack-objects",
            "--revs",
            "--stdout",
            "--quiet",
            "--delta-base-offset",
            "--window-memory=256m",
        ]);
        // What a partial clone lacks is left out. Where that is a fault, the guest's checkout fails and says so.
        call.arg("--missing=allow-any").stream(&mut revisions, |pack| Ok(consume(pack)?))
    }

    pub fn seed(&self, snapshot: &Snapshot, layer: Option<&Layer>) -> Result<Seed, Error> {
        let tips = snapshot.tips();
        let trees: Vec<_> = [&snapshot.work, &snapshot.staged].into_iter().chain(&snapshot.ignored).cloned().collect();
        let only_edits = layer.is_some_and(|layer| layer.tips == tips && layer.tree == snapshot.staged);
        let edits = if only_edits && snapshot.ignored.is_none() { self.plain_edits(snapshot)? } else { None };
        let known = layer.iter().flat_map(|layer| layer.tips.iter().chain([&layer.tree]));
        let revisions = edits.is_none().then(|| revisions(tips.iter().chain(&trees), known));
        let checked_out = layer.map(|layer| layer.tree.clone());
        let mut seed = Seed { files: self.git_files(snapshot)?, revisions, checked_out, trees, inner: Vec::new() };
        seed.files.extend(edits.into_iter().flatten());
        for (index, snapshot) in snapshot.inner.iter().enumerate() {
            let mut inner = self.inner(index)?.seed(snapshot, None)?;
            seed.files.append(&mut inner.files);
            seed.inner.push(inner);
        }
        Ok(seed)
    }

    /// Brings a new guest's project up to date, before any of the project's own code runs.
    pub fn enter(&self, seed: &Seed, guest: &dyn Runner) -> Result<(), Error> {
        self.send_changes(seed, guest)?;
        if self.state.shared {
            self.send_index(&seed.trees[1], guest)?;
        }
        if let Some(fingerprint) = guest.fingerprint(self.state.place())? {
            let _ = self.untouched.set(fingerprint);
        }
        Ok(())
    }

    fn send_changes(&self, seed: &Seed, guest: &dyn Runner) -> Result<(), Error> {
        if let Some(revisions) = &seed.revisions {
            let checked_out = seed.checked_out.as_ref().map_or("", Oid::as_str);
            let arguments = [self.path_from_tools(""), checked_out.into()]
                .into_iter()
                .chain(seed.trees.iter().map(|tree| tree.as_str().into()));
            let command = Command::script(ENTER_SCRIPT, arguments, User::Agent, View::Tools);
            self.with_pack(revisions, |pack| guest.run(command, pack, &mut io::sink()))?;
        }
        seed.inner.iter().enumerate().try_for_each(|(index, seed)| self.inner(index)?.send_changes(seed, guest))
    }

    /// The project's path under the guest's folder `prefix`, as vmrun's own tools see it.
    pub(crate) fn path_from_tools(&self, prefix: &str) -> OsString {
        os_string(
            &[SANDBOX_FROM_TOOLS.as_bytes(), prefix.as_bytes(), self.state.place().as_os_str().as_bytes()].concat(),
        )
    }

    fn shallow(&self) -> io::Result<Vec<u8>> {
        read_if_there(Some(&self.folder), "shallow")
    }

    /// The user's own, so that git ignores inside what it ignores outside, and one for each thing that set-up made.
    fn ignore_patterns(&self, settings: &Settings) -> io::Result<Vec<u8>> {
        if self.state.review.is_some() {
            return Ok(Vec::new());
        }
        let escaped = |next: char| "*?[\\ ".contains(next).then_some('\\').into_iter().chain([next]);
        let pattern = |path: &String| format!("\n/{}\n", path.chars().flat_map(escaped).collect::<String>());
        let outputs: String = self.state.outputs.iter().map(pattern).collect();
        Ok([settings.global_ignores(), b"\n".into(), self.state.project.shared_file("info/exclude")?, outputs.into()]
            .concat())
    }

    fn git_files(&self, snapshot: &Snapshot) -> Result<Vec<File>, Error> {
        let project = &self.state.project;
        let branch = snapshot.branch.as_ref().map(|name| [b"refs/heads/", &name[..]].concat());
        let symbolic = |target: &[u8]| [b"ref: ", target, b"\n"].concat();
        let direct = |oid: &Oid| format!("{oid}\n").into_bytes();
        let packed = snapshot.refs.iter().flat_map(|(name, oid)| [oid.as_str().as_bytes(), b" ", name, b"\n"].concat());
        let settings = Settings::of_user(self)?;

        let mut files = vec![
            (
                b"HEAD".to_vec(),
                branch.as_deref().map(symbolic).or(snapshot.head.as_ref().map(direct)).unwrap_or_default(),
            ),
            (b"config".to_vec(), settings.for_guest(project.format_config(), snapshot.branch.as_deref())),
            (b"packed-refs".to_vec(), packed.collect()),
            (b"info/exclude".to_vec(), self.ignore_patterns(settings)?),
            (b"shallow".to_vec(), self.shallow()?),
        ];
        if settings.is_sparse() {
            files.push((b"info/sparse-checkout".into(), project.own_file("info/sparse-checkout")?));
        }
        files.extend(branch.zip(snapshot.head.as_ref().map(direct)));
        files.extend(snapshot.remote_heads.iter().map(|(name, target)| (name.clone(), symbolic(target))));
        files.retain(|(_, contents)| !contents.is_empty());
        let folder = self.state.place().join(".git");
        Ok(files
            .into_iter()
            .map(|(name, contents)| File::new(folder.join(os_string(&name)), contents, User::Agent))
            .collect())
    }
}
