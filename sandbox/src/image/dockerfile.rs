//! Builds a Dockerfile, with Docker, in a builder that has the project and its network policy.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use anyhow::{Context, Result};
use vmrun_protocol::{File, User, disk};
use vmrun_rootfs::oci::Config;
use vmrun_rootfs::{Digest, Draft, Size, recipe};

use super::builder::Builder;
use super::{Base, Images, Stack, Tree};
use crate::exchange::tidied;
use crate::settings::{Settings, read_small};

const IN_BUILDER: &str = "/run/vmrun/Dockerfile";

pub struct Dockerfile<'a> {
    text: Vec<u8>,
    /// Its own `.dockerignore`, if it has one.
    ignores: Option<Vec<u8>>,
    /// For `docker build`.
    arguments: Vec<OsString>,
    tree: &'a Tree<'a>,
    /// It differs whenever the file, its options or what it copies does.
    pub identity: String,
}

impl<'a> Dockerfile<'a> {
    /// The context is always in the project, so that it holds only what a sandbox would.
    pub fn read(path: &Path, settings: &Settings, tree: &'a Tree<'a>) -> Result<Self> {
        let (state, build) = (&tree.workspace.state, settings.build.clone().unwrap_or_default());
        let inside_path = path.trim_prefix(state.project.root());
        let text = match path.strip_prefix(state.project.root()) {
            Ok(inside) => tree.workspace.read(tree.snapshot, inside).ok(),
            Err(_) => read_small(path)?,
        };
        let text = text.context("there is no such file, or git ignores it")?;
        let context = tidied(&path.with_file_name(build.context.unwrap_or(".".into())));
        let inside = context.strip_prefix(state.project.root()).unwrap_or("".as_ref());
        let values = build.args.iter().map(|(name, value)| format!("--build-arg={name}={value}"));
        let options: Vec<_> = values.chain(build.target.map(|target| format!("--target={target}"))).collect();

        let sources = sources(&String::from_utf8_lossy(&text));
        let sources: Vec<_> =
            sources.iter().map(|source| tidied(&inside.join(source)).to_string_lossy().into_owned()).collect();
        let found = tree.workspace.matching(tree.snapshot, &sources)?;
        let ignores = tree.workspace.read(tree.snapshot, &inside_path.with_added_extension("dockerignore")).ok();
        let inputs = format!("{:?}", (&options, inside, found, &ignores, &state.selection, state.project.root()));
        let identity = Digest::of_parts(&[&text, inputs.as_bytes()]).as_str().into();
        let rest = [format!("--file={IN_BUILDER}").into(), state.in_guest(&context).into()];
        Ok(Self { arguments: options.into_iter().map(Into::into).chain(rest).collect(), text, ignores, tree, identity })
    }
}

/// The paths that a Dockerfile may read from its context. A variable or a set of characters becomes a wildcard.
fn sources(text: &str) -> Vec<String> {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
    let is_bind = |mount: &str| {
        mount.split(' ').next().is_some_and(|mount| !mount.contains("type=") || mount.contains("type=bind"))
    };
    let mut sources = vec![".dockerignore".to_owned()];
    for line in lines.join("\n").replace("\\\n", " ").lines().filter(|line| !line.contains("--from=")) {
        let words = line.split([' ', '\t', ',', '"']).filter(|word| !matches!(*word, "" | "[" | "]"));
        let words: Vec<_> = words.filter(|word| !word.starts_with("--")).collect();
        match &words[..] {
            [verb, paths @ .., _] if ["COPY", "ADD"].contains(&&*verb.to_uppercase()) => {
                let glob =
                    |path: &&str| path.find(['$', '[']).map_or(path.to_string(), |end| format!("{}*", &path[..end]));
                sources.extend(paths.iter().map(|path| glob(path).trim_start_matches('/').to_owned()));
            }
            _ if line.split("--mount=").skip(1).any(is_bind) => sources.push(String::new()),
            _ => {}
        }
    }
    sources
}

impl Images<'_> {
    /// Leaves the image unpacked in the builder.
    pub(super) fn build_dockerfile(
        &self,
        base: &Base,
        file: &Dockerfile<'_>,
        draft: &Draft<'_>,
    ) -> Result<(Builder, Config)> {
        let mut stack = Stack::of(base);
        stack.tools.push((disk::DOCKER, self.docker(base)?));
        let ignores =
            file.ignores.as_deref().map(|text| File::new(format!("{IN_BUILDER}.dockerignore"), text, User::Root));
        let files = ignores.into_iter().chain([File::new(IN_BUILDER, &*file.text, User::Root)]);
        let workshop = self.workshop(base, stack, file.tree, draft, files)?;
        self.progress.step("Building the Dockerfile", Size::Unknown);
        let mut config = None;
        let on_line = |line: &str| config = line.strip_prefix("config ").map(serde_json::from_str).or(config.take());
        workshop.run("the build", recipe::dockerfile(file.arguments.clone()), &mut io::empty(), on_line)?;
        Ok((workshop.builder, config.context("the build did not describe its image")??))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_is_copied_from_the_context_is_an_input() {
        let text = "FROM a\r\ncopy --chown=1 a.txt \\\r\n  # why\r\n  /src/*.c /app/\nCOPY --from=a /b /c\nADD [\"d\", \"/e\"]\nRUN x y";
        assert_eq!(super::sources(text), [".dockerignore", "a.txt", "src/*.c", "d"]);
    }
}
