//! An agent's command line.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::Agent;

const PROMPT: &str = "{prompt}";

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Commands {
    /// With one of these among the user's arguments, `bypass` is left out.
    #[serde(default)]
    permission_flags: Vec<String>,
    /// With one of these, `resume` is.
    #[serde(default)]
    resume_flags: Vec<String>,
    interactive: Mode,
    headless: Mode,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Mode {
    line: Vec<String>,
    #[serde(default)]
    bypass: Vec<String>,
    #[serde(default)]
    resume: Vec<String>,
}

impl Commands {
    pub fn check(&self) -> Result<()> {
        for mode in [&self.interactive, &self.headless] {
            ensure!(mode.line.first().is_some_and(|word| !word.contains('{')), "a `line` must begin with a program");
            let lists =
                [("{arguments}", true), ("{bypass}", !mode.bypass.is_empty()), ("{resume}", !mode.resume.is_empty())];
            for (word, needed) in lists {
                ensure!(!needed || mode.line.iter().any(|found| found == word), "a `line` lacks {word:?}");
            }
        }
        ensure!(self.headless.line.iter().any(|word| word.ends_with(PROMPT)), "the headless `line` lacks {PROMPT:?}");
        Ok(())
    }

    fn mode(&self, headless: bool) -> &Mode {
        if headless { &self.headless } else { &self.interactive }
    }
}

impl Agent {
    /// With a prompt, the agent runs headless. `extra` is the user's own arguments for it.
    pub fn command_line(&self, prompt: Option<&OsString>, extra: &[OsString], resume: bool) -> Vec<OsString> {
        let mode = self.command.mode(prompt.is_some());
        let words = |wanted: bool, words: &[String]| words.iter().filter(|_| wanted).map(Into::into).collect();
        let expand = |word: &String| -> Vec<OsString> {
            match (word.as_str(), word.strip_suffix(PROMPT).zip(prompt)) {
                ("{arguments}", _) => extra.to_vec(),
                ("{bypass}", _) => words(!has_flag(extra, &self.command.permission_flags), &mode.bypass),
                ("{resume}", _) => words(resume && !has_flag(extra, &self.command.resume_flags), &mode.resume),
                (_, Some((flag, prompt))) => vec![[OsStr::new(flag), prompt].into_iter().collect()],
                _ => vec![word.into()],
            }
        };
        mode.line.iter().flat_map(expand).collect()
    }

    /// Whether `resume` brings the conversation back. If not, the agent starts a new one.
    pub fn can_resume(&self, headless: bool) -> bool {
        !self.command.mode(headless).resume.is_empty()
    }
}

fn has_flag(arguments: &[OsString], flags: &[String]) -> bool {
    let mut options = arguments.iter().map(|word| word.to_string_lossy()).take_while(|word| word != "--");
    options.any(|word| flags.iter().any(|flag| word.split('=').next() == Some(flag)))
}
