//! What a new sandbox's agent finds at its first start: the user's own set-up, answers to its dialogs, and a briefing.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;
use vmrun_protocol::File;

use super::personal::Gathered;
use super::{Agent, LookUp, read_if_present, template, write_whole};
use crate::Folders;

const MAX_NAMED: usize = 12;

/// The sandbox that a home is for.
pub struct Setting<'a> {
    pub project: &'a Path,
    /// Where the guest has the project.
    pub place: &'a Path,
    /// What the agent is told of where it is.
    pub briefing: &'a str,
    /// Whether the user's own set-up goes in.
    pub personal: bool,
    /// The user hides some of the project, so nothing is taken from there.
    pub hides_files: bool,
}

pub struct Home {
    /// For the sandbox's first start only. After that they are the agent's.
    pub files: Vec<File>,
    /// What of the user's set-up stayed outside, unless they have been told just that before.
    pub note: Option<String>,
}

impl Agent {
    pub fn home(&self, setting: &Setting<'_>, folders: &Folders, look_up: LookUp<'_>) -> Result<Home> {
        let Gathered { mut files, mut settings, left_out, .. } =
            if setting.personal { self.personal.gather(setting, folders, look_up) } else { Gathered::default() };
        let project = setting.place.to_string_lossy();
        for (path, contents) in &self.files {
            merge(settings.entry(path.clone()).or_default(), template::fill(contents, &[("{project}", &project)]));
        }
        for (path, contents) in &settings {
            files.push(template::render(path, contents)?);
        }
        if let Some(path) = &self.briefing {
            // Most agents read only one such file, which the briefing then shares with the user's instructions.
            match files.iter_mut().find(|file| file.path == template::guest_path(path)) {
                Some(file) => file.contents.extend(format!("\n\n{}", setting.briefing).bytes()),
                None => files.push(template::guest_file(path, setting.briefing)),
            }
        }
        Ok(Home { files, note: self.note_once(left_out, folders)? })
    }

    fn note_once(&self, mut left_out: Vec<String>, folders: &Folders) -> Result<Option<String>> {
        let (path, all) = (folders.data.join(format!("agents/{}.left-out", self.name)), left_out.join("\n"));
        if left_out.is_empty() || read_if_present(&path)?.as_ref() == Some(&all) {
            return Ok(None);
        }
        write_whole(&path, all.as_bytes())?;
        if left_out.len() > MAX_NAMED {
            let more = left_out.split_off(MAX_NAMED).len();
            left_out.push(format!("and {more} more, listed in {}", path.display()));
        }
        Ok(Some(format!("of your set-up for {}, these stay outside: {}", self.title, left_out.join("; "))))
    }
}

pub fn merge(under: &mut Value, over: Value) {
    match (under, over) {
        (Value::Object(under), Value::Object(over)) => {
            over.into_iter().for_each(|(key, value)| merge(under.entry(key).or_insert(Value::Null), value));
        }
        (under, over) => *under = over,
    }
}
