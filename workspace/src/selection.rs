//! What the user adds to the clone, or keeps out of it, on purpose.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::git::{Call, Git, Oid, os_string, records, revisions};
use crate::{Error, names};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    /// Paths from the project's root that go in even if they are ignored or have secret names.
    pub include: Vec<OsString>,
    /// Globs, in which `*` matches anything. One without a slash matches at any depth. Hiding wins.
    pub hide: Vec<String>,
    /// The same, but only for what is not committed.
    #[serde(default)]
    pub withhold: Vec<String>,
}

impl Selection {
    pub(crate) fn includes(&self, path: &[u8]) -> bool {
        self.include.iter().any(|included| names::is_within(path, included.as_bytes()))
    }

    pub(crate) fn hides(&self, path: &[u8]) -> bool {
        let path = String::from_utf8_lossy(path);
        self.hide
            .iter()
            .chain(&self.withhold)
            .flat_map(|glob| spellings(glob))
            .any(|glob| WildMatch::new(&glob).matches(&path))
    }

    /// The same selection, as a repository at `folder` in the project sees it.
    pub(crate) fn inside(&self, folder: &[u8]) -> Self {
        let prefix = [folder, b"/"].concat();
        let include =
            self.include.iter().filter_map(|path| Some(os_string(path.as_bytes().strip_prefix(&prefix[..])?)));
        // A glob with a slash may match below the folder in many ways. Its last part alone hides at least as much.
        let reaches_inside = |glob: &&String| {
            let fixed = glob.trim_start_matches('/').split(['*', '?']).next().unwrap_or_default().as_bytes();
            !glob.trim_end_matches('/').contains('/') || fixed.starts_with(&prefix) || prefix.starts_with(fixed)
        };
        let last_part = |glob: &String| glob.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_owned();
        let [hide, withhold] =
            [&self.hide, &self.withhold].map(|globs| globs.iter().filter(reaches_inside).map(last_part).collect());
        Self { include: include.collect(), hide, withhold }
    }

    /// Refuses to hide what the guest could read in the history that it gets.
    pub(crate) fn check_history(&self, private: &Git, tips: &[Oid]) -> Result<(), Error> {
        for glob in self.hide.iter().filter(|_| !tips.is_empty()) {
            let log = ["log", "--stdin", "--full-history", "-1", "--format=%h", "--"];
            let commit = with_pathspecs(private, &log, glob).feed(&revisions(tips, []))?;
            if !commit.is_empty() {
                return Err(Error::Unusable(format!(
                    "cannot hide {glob}: commit {} has a path that matches, so the history would reveal it; \
                     only what was never committed can be hidden",
                    String::from_utf8_lossy(&commit).trim()
                )));
            }
        }
        Ok(())
    }

    /// The files of `tree` that are to be withheld, and go in because they are committed.
    pub(crate) fn committed_anyway(&self, private: &Git, tree: &Oid) -> Result<Vec<OsString>, Error> {
        if self.withhold.is_empty() {
            return Ok(Vec::new());
        }
        let listed = private.call(["ls-tree", "-r", "-z", "--name-only", tree.as_str()]).output()?;
        Ok(records(&listed).filter(|path| self.hides(path)).map(os_string).collect())
    }
}

fn with_pathspecs(git: &Git, arguments: &[&str], glob: &str) -> Call {
    let escaped =
        spellings(glob).into_iter().map(|glob| format!(":(top){}", glob.replace('\\', r"\\").replace('[', r"\[")));
    escaped.fold(git.with("GIT_LITERAL_PATHSPECS", "0").call(arguments), Call::arg)
}

/// The glob as patterns for a whole path, which git's pathspecs and ours read alike.
fn spellings(glob: &str) -> Vec<String> {
    let glob = glob.trim_start_matches("./").trim_end_matches('/');
    let anywhere = glob.strip_prefix("**/").or((!glob.contains('/')).then_some(glob));
    let roots =
        [Some(anywhere.unwrap_or(glob).trim_start_matches('/').to_owned()), anywhere.map(|glob| format!("*/{glob}"))];
    // `a/**/b` also matches `a/b`.
    let roots = roots.into_iter().flatten().flat_map(|root| [root.replace("/**/", "/"), root]);
    roots.flat_map(|root| [format!("{root}/*"), root]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_hides_files_and_whole_folders() {
        let hide = ["*.csv", "data/", "/top", "sub/**/notes"].map(String::from).into();
        let selection = Selection { hide, ..Selection::default() };
        for path in ["a.csv", "x/a.csv", "x/data/a", "top/a", "sub/notes", "sub/a/b/notes"] {
            assert!(selection.hides(path.as_bytes()), "{path}");
        }
        for path in ["a.csvx", "database/a", "x/top", "other/notes"] {
            assert!(!selection.hides(path.as_bytes()), "{path}");
        }
        assert_eq!(selection.inside(b"sub").hide, ["*.csv", "data", "notes"]);
    }
}
