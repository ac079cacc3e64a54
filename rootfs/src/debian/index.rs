//! The list of packages, and what each needs.
//!
//! Versions in dependencies are not compared. A stable suite is consistent with its newest packages, and `dpkg`
//! checks them all again in the builder.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::BufRead;

use deb822_fast::{Deb822, Paragraph};
use debversion::Version;
use url::Url;

use crate::download::Wanted;
use crate::{About, Error};

pub struct Package {
    pub name: String,
    version: String,
    essential: bool,
    depends: String,
    provides: String,
    pub(crate) file: Wanted,
}

#[derive(Default)]
pub struct Index {
    packages: BTreeMap<String, Package>,
}

impl Index {
    /// Adds one suite's list. Of two versions of a package, the newer stays.
    pub fn add(&mut self, root: &Url, list: impl BufRead) -> Result<(), Error> {
        for paragraph in Deb822::iter_paragraphs_from_reader(list) {
            let package = parse(root, &paragraph.reading("a package list")?)
                .ok_or("an entry is incomplete")
                .reading("a package list")?;
            let version = |package: &Package| package.version.parse::<Version>().ok();
            if self.packages.get(&package.name).is_none_or(|known| version(known) < version(&package)) {
                self.packages.insert(package.name.clone(), package);
            }
        }
        Ok(())
    }

    pub fn essential(&self) -> Vec<&str> {
        self.packages.values().filter(|package| package.essential).map(|package| package.name.as_str()).collect()
    }

    pub fn closure(&self, names: &[&str]) -> Result<Vec<&Package>, Error> {
        let mut providers = HashMap::<_, Vec<_>>::new();
        for package in self.packages.values() {
            relations(&package.provides).flatten().for_each(|name| providers.entry(name).or_default().push(package));
        }
        let mut walk = Walk {
            index: self,
            providers,
            asked: names.iter().copied().collect(),
            seen: HashSet::new(),
            ordered: Vec::new(),
        };
        names.iter().try_for_each(|name| walk.satisfy(&[name]))?;
        Ok(walk.ordered)
    }
}

struct Walk<'a, 'b> {
    index: &'a Index,
    providers: HashMap<&'a str, Vec<&'a Package>>,
    asked: HashSet<&'b str>,
    seen: HashSet<&'a str>,
    ordered: Vec<&'a Package>,
}

impl Walk<'_, '_> {
    /// Takes an alternative that comes anyway, or else the first.
    fn satisfy(&mut self, alternatives: &[&str]) -> Result<(), Error> {
        let candidates = || {
            alternatives.iter().flat_map(|&name| {
                self.index.packages.get(name).into_iter().chain(self.providers.get(name).into_iter().flatten().copied())
            })
        };
        let comes_anyway =
            |package: &&Package| self.seen.contains(&*package.name) || self.asked.contains(&*package.name);
        let package = candidates().find(comes_anyway).or_else(|| candidates().next());
        let package = package.ok_or_else(|| Error::NoPackage(alternatives.join(" or ")))?;
        if self.seen.insert(&package.name) {
            relations(&package.depends).try_for_each(|alternatives| self.satisfy(&alternatives))?;
            self.ordered.push(package);
        }
        Ok(())
    }
}

fn parse(root: &Url, entry: &Paragraph) -> Option<Package> {
    let optional = |field| entry.get(field).unwrap_or_default();
    Some(Package {
        name: entry.get("Package")?.into(),
        version: entry.get("Version")?.into(),
        essential: optional("Essential") == "yes",
        depends: format!("{},{}", optional("Pre-Depends"), optional("Depends")),
        provides: optional("Provides").into(),
        file: Wanted {
            url: root.join(entry.get("Filename")?).ok()?,
            size: entry.get("Size")?.parse().ok()?,
            checksum: crate::Digest::try_from(entry.get("SHA256")?.to_owned()).ok()?.as_str().into(),
        },
    })
}

/// `a (>= 1) | b:any, c` gives `[a, b]` and `[c]`.
fn relations(field: &str) -> impl Iterator<Item = Vec<&str>> {
    let groups = field.split(',').filter(|group| !group.trim().is_empty());
    groups.map(|group| group.split('|').filter_map(|relation| relation.trim().split([' ', ':', '(']).next()).collect())
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use proptest::prelude::*;

    use super::*;

    fn index(entries: &[(&str, &str, &str)]) -> Index {
        let entry = |(name, version, fields): &(&str, &str, &str)| {
            format!(
                "Package: {name}\nVersion: {version}\nFilename: {name}_{version}\nSize: 1\nSHA256: {:064}\n{fields}\n\n",
                0
            )
        };
        let mut index = Index::default();
        index
            .add(&"http://mirror.test/".parse().unwrap(), entries.iter().map(entry).collect::<String>().as_bytes())
            .unwrap();
        index
    }

    fn files(index: &Index, names: &[&str]) -> Vec<String> {
        index.closure(names).unwrap().iter().map(|package| package.file.url.path()[1..].to_owned()).collect()
    }

    #[test]
    fn the_newest_version_and_a_provider_that_comes_anyway_are_chosen() {
        let index = index(&[
            ("tool", "1", "Pre-Depends: lib:any (>= 1)\nDepends: gone | awk"),
            ("lib", "1.0+u1", ""),
            ("lib", "1.0~rc1", ""),
            ("gawk", "1", "Provides: awk"),
            ("mawk", "1", "Provides: awk (= 1)"),
            ("broken", "1", "Depends: gone"),
        ]);
        assert_eq!(files(&index, &["tool", "mawk"]), ["lib_1.0+u1", "mawk_1", "tool_1"]);
        assert_matches!(index.closure(&["broken"]).err(), Some(Error::NoPackage(name)) if name == "gone");
    }

    proptest! {
        #[test]
        fn a_closure_holds_each_dependency_once_even_with_cycles(needs in prop::collection::vec((0..6usize, 0..6usize), 6)) {
            let names = ["a", "b", "c", "d", "e", "f"];
            let fields: Vec<_> = needs.iter().map(|&(x, y)| format!("Depends: {}, {}", names[x], names[y])).collect();
            let found = files(&index(&names.iter().zip(&fields).map(|(name, field)| (*name, "1", &**field)).collect::<Vec<_>>()), &["a"]);
            let count = |number: usize| found.iter().filter(|file| file.starts_with(names[number])).count();
            prop_assert_eq!(count(0), 1);
            for (_, &(x, y)) in needs.iter().enumerate().filter(|&(number, _)| count(number) > 0) {
                prop_assert_eq!((count(x), count(y)), (1, 1));
            }
        }
    }
}
