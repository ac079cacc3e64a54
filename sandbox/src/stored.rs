//! JSON files in the data folder. Each has a numbered format, so that a later vmrun can migrate it and an earlier
//! one leaves it alone.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::advise;

/// So far each format only adds to the one before, and what it adds has a default.
pub trait Stored: Serialize + DeserializeOwned {
    const FORMAT: u32;
}

#[derive(Serialize, Deserialize)]
struct Numbered<T> {
    format: u32,
    #[serde(flatten)]
    contents: T,
}

/// Gives `None` if there is no such file.
pub fn read<T: Stored>(path: &Path) -> Result<Option<T>> {
    let unreadable = || format!("cannot read {}", path.display());
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.with_context(unreadable)?,
    };
    let Numbered { format, contents } =
        serde_json::from_slice::<Numbered<serde_json::Value>>(&bytes).with_context(unreadable)?;
    if format > T::FORMAT {
        return Err(advise(format!("{} has format {format}, from a newer vmrun", path.display()), "upgrade vmrun"));
    }
    serde_json::from_value(contents).map(Some).with_context(unreadable)
}

/// Replaces the file whole or not at all. Only the user can read it.
pub fn write<T: Stored>(path: &Path, contents: &T) -> Result<()> {
    let write = || -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it is in no folder")?)?;
        file.write_all(&serde_json::to_vec(&Numbered { format: T::FORMAT, contents })?)?;
        file.as_file().sync_all()?;
        Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Changes a file that several commands may change at once. It and its folder are made if they are missing.
pub fn update<T: Stored + Default, R>(path: &Path, change: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
    let folder = path.parent().context("a file is in no folder")?;
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).and_then(|()| fs::File::open(folder));
    let lock = made.with_context(|| format!("cannot create {}", folder.display()))?;
    lock.lock()?;
    let mut contents = read(path)?.unwrap_or_default();
    let result = change(&mut contents)?;
    write(path, &contents).map(|()| result)
}

/// What a release has stored must open in every later one. Never edit a sample: add one for each new format.
#[cfg(test)]
pub fn assert_opens_whole<T: Stored>(sample: &str) {
    fn holds(all: &serde_json::Value, part: &serde_json::Value) -> bool {
        match (all, part) {
            (serde_json::Value::Object(all), serde_json::Value::Object(part)) => {
                part.iter().all(|(key, value)| key == "format" || all.get(key).is_some_and(|own| holds(own, value)))
            }
            (serde_json::Value::Array(all), serde_json::Value::Array(part)) => {
                all.len() == part.len() && all.iter().zip(part).all(|(own, value)| holds(own, value))
            }
            _ => all == part,
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sample.json");
    fs::write(&path, sample).unwrap();
    write(&path, &read::<T>(&path).unwrap().unwrap()).unwrap();
    let again = fs::read_to_string(path).unwrap();
    assert!(holds(&again.parse().unwrap(), &sample.parse().unwrap()), "{again}");
}
