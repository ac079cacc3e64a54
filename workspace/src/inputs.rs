//! The files that go in, for whoever builds something from them and must know when they have changed.

use std::path::Path;

use wildmatch::WildMatch;

use crate::{Error, Snapshot, Workspace};

/// What a snapshot has at a path. Each holds an object's name.
#[derive(Debug, Clone, PartialEq)]
pub enum Found {
    File(String),
    Folder(String),
    Nothing,
}

impl Workspace {
    /// Paths start at the project's root, which is itself the empty one.
    pub fn find(&self, snapshot: &Snapshot, paths: &[&str]) -> Result<Vec<Found>, Error> {
        // Git takes a line for each, and gives a meaning to a leading dot.
        let line =
            |path: &&str| match path.contains(['\n', '\0']) || path.split('/').any(|part| matches!(part, "." | "..")) {
                true => "none\n".into(),
                false => format!("{}:{path}\n", snapshot.work),
            };
        let questions: String = paths.iter().map(line).collect();
        let answers =
            self.private.call(["cat-file", "--batch-check=%(objecttype) %(objectname)"]).feed(questions.as_bytes())?;
        let read = |answer: &str| match answer.split_once(' ') {
            Some(("blob", name)) => Found::File(name.into()),
            Some(("tree", name)) => Found::Folder(name.into()),
            _ => Found::Nothing,
        };
        Ok(String::from_utf8_lossy(&answers).lines().map(read).collect())
    }

    /// A text that differs whenever something that matches one of these globs does, or is under a match.
    pub fn matching(&self, snapshot: &Snapshot, globs: &[String]) -> Result<String, Error> {
        let patterns = globs.iter().flat_map(|glob| [glob.clone(), format!("{glob}/*").trim_start_matches('/').into()]);
        let patterns: Vec<_> = patterns.map(|glob| WildMatch::new(&glob)).collect();
        let listed = self.private.call(["ls-tree", "-r", "-z", snapshot.work.as_str()]).output()?;
        let is_input = |entry: &&str| {
            let path = entry.split_once('\t').map_or("", |(_, path)| path);
            // A glob may reach into a submodule.
            entry.starts_with("160000") || patterns.iter().any(|pattern| pattern.matches(path))
        };
        Ok(String::from_utf8_lossy(&listed).split('\0').filter(is_input).collect())
    }

    pub fn read(&self, snapshot: &Snapshot, path: &Path) -> Result<Vec<u8>, Error> {
        self.private.call(["cat-file", "blob", &format!("{}:{}", snapshot.work, path.display())]).output()
    }

    /// Whether a layer with these paths would hide something of the project's.
    pub fn is_covered_by(&self, snapshot: &Snapshot, outputs: &[String]) -> Result<bool, Error> {
        let paths: Vec<_> = outputs.iter().map(|path| path.trim_end_matches('/')).collect();
        let folders = paths.iter().flat_map(|path| path.match_indices('/').map(|(end, _)| &path[..end]));
        let all: Vec<_> = paths.iter().copied().chain(folders).collect();
        let found = if all.is_empty() { Vec::new() } else { self.find(snapshot, &all)? };
        Ok(found.iter().enumerate().any(|(index, found)| match found {
            Found::File(_) => true,
            Found::Folder(_) => index < paths.len(),
            Found::Nothing => false,
        }))
    }
}
