//! The INI files of npm and pip.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A file that cannot be read names nothing.
pub fn text(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).trim_start_matches('\u{feff}').into()
}

/// The words of each key's value, in whichever section. Earlier files win, and within one, later lines do.
pub fn settings(files: &[PathBuf], separators: &[char]) -> BTreeMap<String, Vec<String>> {
    let mut settings = BTreeMap::<String, Vec<String>>::new();
    for text in files.iter().rev().map(|path| text(path)) {
        let mut key = String::new();
        for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
            let value = match line.split_once(separators) {
                // An indented URL goes on with the value above it.
                _ if line.starts_with([' ', '\t']) && line.trim_start().starts_with("http") => line,
                Some((name, value)) => {
                    key = name.trim().into();
                    settings.remove(&key);
                    value
                }
                None => continue,
            };
            let words = value.split_whitespace().take_while(|word| !word.starts_with(['#', ';']));
            settings.entry(key.clone()).or_default().extend(words.map(|word| word.trim_matches(['"', '\'']).into()));
        }
    }
    settings
}
