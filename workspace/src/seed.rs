//! The way in: a cached layer with a commit checked out, and a pack of what has changed since. The guest's `.git`
//! is made from objects and fresh settings, so nothing else in the user's can travel along.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};
use vmrun_protocol::process::{Command, Runner, View};
use vmrun_protocol::{File, SANDBOX_FROM_TOOLS, User};

use crate::git::{Oid, os_string, quote, records, revisions};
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
            project.root().into(),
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
    /// What to pack. `None` when the layer is up to date, and the guest has no git to run.
    revisions: Option<Vec<u8>>,
}

impl Workspace {
    /// The layer to build for `snapshot`. There is none without a commit.
    pub fn layer(&self, snapshot: &Snapshot) -> Result<Option<Layer>, Error> {
        let shallow = self.state.project.shared_file("shallow")?;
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
        call.stream(&mut revisions, |pack| Ok(consume(pack)?))
    }

    pub fn seed(&self, snapshot: &Snapshot, layer: Option<&Layer>) -> Result<Seed, Error> {
        let tips = snapshot.tips();
        let is_current = layer
            .is_some_and(|layer| layer.tips == tips && layer.tree == snapshot.work && layer.tree == snapshot.staged);
        let wanted = tips.iter().chain([&snapshot.staged, &snapshot.work]);
        let known = layer.iter().flat_map(|layer| layer.tips.iter().chain([&layer.tree]));
        Ok(Seed { files: self.git_files(snapshot)?, revisions: (!is_current).then(|| revisions(wanted, known)) })
    }

    /// Brings a new guest's project up to date, before any of the project's own code runs.
    pub fn enter(&self, seed: &Seed, guest: &dyn Runner) -> Result<(), Error> {
        let Some(revisions) = &seed.revisions else { return Ok(()) };
        let arguments =
            [self.path_from_tools(""), self.state.baseline.as_str().into(), self.state.staged.as_str().into()];
        let command = Command::script(ENTER_SCRIPT, arguments, User::Agent, View::Tools);
        self.with_pack(revisions, |pack| guest.run(command, pack, &mut io::sink()))
    }

    /// The project's path under the guest's folder `prefix`, as vmrun's own tools see it.
    pub(crate) fn path_from_tools(&self, prefix: &str) -> OsString {
        os_string(
            &[SANDBOX_FROM_TOOLS.as_bytes(), prefix.as_bytes(), self.state.project.root().as_os_str().as_bytes()]
                .concat(),
        )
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
            // The user's own patterns, so that git ignores inside what it ignores outside.
            (
                b"info/exclude".to_vec(),
                [settings.global_ignores(), b"\n".into(), project.shared_file("info/exclude")?].concat(),
            ),
            (b"shallow".to_vec(), project.shared_file("shallow")?),
        ];
        files.extend(branch.zip(snapshot.head.as_ref().map(direct)));
        files.extend(snapshot.remote_heads.iter().map(|(name, target)| (name.clone(), symbolic(target))));
        files.retain(|(_, contents)| !contents.is_empty());
        let folder = project.root().join(".git");
        Ok(files
            .into_iter()
            .map(|(name, contents)| File::new(folder.join(os_string(&name)), contents, User::Agent))
            .collect())
    }
}

/// The user's git configuration, of which the guest gets a short list of keys.
pub(crate) struct Settings(Vec<(Vec<u8>, Vec<u8>)>);

impl Settings {
    pub fn of_user(workspace: &Workspace) -> Result<Self, Error> {
        let listed = workspace.state.project.git(&workspace.folder)?.call(["config", "--list", "-z"]).output()?;
        let entries = records(&listed).map(|record| {
            let mut parts = record.splitn(2, |&byte| byte == b'\n').map(<[u8]>::to_vec);
            (parts.next().unwrap_or_default(), parts.next().unwrap_or_else(|| b"true".into()))
        });
        Ok(Self(entries.collect()))
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.0.iter().rev().find(|(name, _)| name == key.as_bytes()).map(|(_, value)| &value[..])
    }

    /// Someone must be named, or the agent's first commit would fail.
    pub fn identity(&self) -> (&[u8], &[u8]) {
        let get = |key| self.get(key).filter(|value| !value.is_empty());
        (get("user.name").unwrap_or(b"vmrun"), get("user.email").unwrap_or(b"vmrun@localhost"))
    }

    fn global_ignores(&self) -> Vec<u8> {
        let home = std::env::home_dir().unwrap_or_default();
        let path = match self.get("core.excludesfile") {
            Some(path) => {
                path.strip_prefix(b"~/").map_or_else(|| os_string(path).into(), |rest| home.join(os_string(rest)))
            }
            None => {
                std::env::var_os("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), Into::into).join("git/ignore")
            }
        };
        std::fs::read(path).unwrap_or_default()
    }

    fn for_guest(&self, format: &str, branch: Option<&[u8]>) -> Vec<u8> {
        let (name, email) = self.identity();
        let mut text = [
            format.as_bytes(),
            INDEX_SETTINGS.as_bytes(),
            b"[user]\n\tname = ",
            &quote(name),
            b"\n\temail = ",
            &quote(email),
            b"\n",
        ]
        .concat();
        for (key, value) in &self.0 {
            let dot = |byte: &u8| *byte == b'.';
            let (Some(first), Some(last)) = (key.iter().position(dot), key.iter().rposition(dot)) else { continue };
            let (section, subject, field) =
                (&key[..first], key.get(first + 1..last).unwrap_or_default(), &key[last + 1..]);
            let value = match (section, field) {
                (b"remote", b"url") if !subject.contains(&b':') => without_credentials(value),
                (b"remote", b"fetch") if !subject.contains(&b':') => value.clone(),
                (b"branch", b"remote" | b"merge") if Some(subject) == branch => without_credentials(value),
                _ => continue,
            };
            text.extend(
                [b"[", section, b" ", &quote(subject), b"]\n\t", field, b" = ", &quote(&value), b"\n"].concat(),
            );
        }
        text
    }
}

/// A token can be the password, the user name or part of the query. Only SSH's user name is no secret.
fn without_credentials(url: &[u8]) -> Vec<u8> {
    let url = String::from_utf8_lossy(url);
    let Some((scheme, rest)) = url.split_once("://") else { return url.as_bytes().into() };
    let (login, place) = rest.rsplit_once('@').unwrap_or(("", rest));
    let user = login.split(':').next().filter(|user| scheme.ends_with("ssh") && !user.is_empty());
    let place = place.split(['?', '#']).next().unwrap_or_default();
    format!("{scheme}://{}{place}", user.map(|user| format!("{user}@")).unwrap_or_default()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn g2_a_remote_keeps_its_place_and_loses_its_token() {
        for (url, expected) in [
            ("https://me:c@n/ary@forge.test/a.git?token=canary", "https://forge.test/a.git"),
            ("https://canary@forge.test/a.git", "https://forge.test/a.git"),
            ("ssh://git:canary@forge.test:22/a", "ssh://git@forge.test:22/a"),
            ("git@forge.test:a/b.git", "git@forge.test:a/b.git"),
        ] {
            assert_eq!(without_credentials(url.as_bytes()), expected.as_bytes());
        }
    }
}
