//! Files that a profile writes into the guest. They are given as tables, and a name that ends in `.toml` is written
//! as TOML, any other as JSON.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use vmrun_protocol::{File, USER_HOME, User};

/// By their paths, which are absolute or start from the agent's home.
pub type Files = BTreeMap<String, Value>;

/// Replaces each key or text that is one of the words, as a whole.
pub fn fill(template: &Value, words: &[(&str, &str)]) -> Value {
    let text = |text: &str| words.iter().find(|(word, _)| *word == text).map_or(text, |(_, value)| value).to_owned();
    match template {
        Value::String(word) => text(word).into(),
        Value::Array(items) => items.iter().map(|item| fill(item, words)).collect(),
        Value::Object(fields) => fields.iter().map(|(key, value)| (text(key), fill(value, words))).collect(),
        other => other.clone(),
    }
}

pub fn is_toml(path: &str) -> bool {
    path.ends_with(".toml")
}

pub fn render(path: &str, contents: &Value) -> Result<File> {
    let text = if is_toml(path) { toml::to_string(contents)? } else { serde_json::to_string_pretty(contents)? };
    Ok(guest_file(path, text))
}

pub fn render_all(files: &Files, words: &[(&str, &str)]) -> Result<Vec<File>> {
    let one = |(path, contents): (&String, _)| {
        render(path, &fill(contents, words)).with_context(|| format!("cannot make {path}"))
    };
    files.iter().map(one).collect()
}

pub fn guest_path(path: impl AsRef<Path>) -> PathBuf {
    Path::new(USER_HOME).join(path)
}

pub fn guest_file(path: impl AsRef<Path>, contents: impl Into<Vec<u8>>) -> File {
    let path = guest_path(path);
    let owner = if path.starts_with(USER_HOME) { User::Agent } else { User::Root };
    File::new(path, contents, owner)
}
