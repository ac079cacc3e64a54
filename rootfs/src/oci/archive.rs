//! Reads what `docker save` writes, and OCI image layouts in a tar file. Nothing in one is unpacked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::{Descriptor, Image, Layer, MAX_JSON_BYTES, MAX_LAYER_BYTES, choose, decompressed, parse, read_config};
use crate::{About, Error};

const MAX_ENTRIES: usize = 100_000;
/// The library reads long names into memory, at whatever size they claim.
const MAX_HEADER_BYTES: u64 = 64 << 20;

/// An entry of `docker save`'s `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    layers: Vec<PathBuf>,
}

/// An archive that is compressed as a whole is first copied into `scratch`.
pub fn read_archive(path: &Path, scratch: &Path) -> Result<Image, Error> {
    let (mut path, mut magic) = (path.to_owned(), [0; 2]);
    File::open(&path).and_then(|file| file.read_exact_at(&mut magic, 0)).at(&path)?;
    if matches!(magic, [0x1f, 0x8b] | [0x28, 0xb5]) {
        let (source, copy) = (File::open(&path).and_then(decompressed).at(&path)?, scratch.join("archive"));
        File::create(&copy).and_then(|mut copy| io::copy(&mut source.take(MAX_LAYER_BYTES), &mut copy)).at(&path)?;
        path = copy;
    }
    let file = File::open(&path).at(&path)?;
    let index = index(&file).map_err(|_| Error::Image("it is not a tar archive, or it is cut short".into()))?;
    let find = |name: &Path| {
        index.get(&tidied(name)).copied().ok_or_else(|| Error::Image(format!("the archive lacks {}", name.display())))
    };
    let read = |name: &Path| {
        let (offset, size) = find(name)?;
        let mut bytes = vec![0; size.min(MAX_JSON_BYTES).try_into().at(&path)?];
        file.read_exact_at(&mut bytes, offset).at(&path).map(|()| bytes)
    };
    let place = |blob: &Descriptor| Path::new("blobs").join(blob.digest.replacen(':', "/", 1));
    let (config, names) = if let Ok(listed) = read("manifest.json".as_ref()) {
        let Ok([Saved { config, layers }]) = <[Saved; 1]>::try_from(parse::<Vec<Saved>>(&listed)?) else {
            return Err(Error::Image("the archive must hold exactly one image".into()));
        };
        (read(&config)?, layers)
    } else {
        let (config, layers) = choose(&read("index.json".as_ref())?, |entry| read(&place(entry)))?;
        (config.check(read(&place(&config))?)?, layers.iter().map(place).collect())
    };
    let (config, digests) = read_config(&config, names.len())?;
    let layer = |(name, digest): (&PathBuf, _)| {
        find(name).map(|(offset, size)| Layer { file: path.clone(), offset, size, digest })
    };
    Ok(Image { config, layers: names.iter().zip(digests).map(layer).collect::<Result<_, _>>()? })
}

/// Where each file's contents are. Old versions of Docker store a repeated layer as a link.
fn index(file: &File) -> io::Result<HashMap<PathBuf, (u64, u64)>> {
    let (mut files, mut links) = (HashMap::new(), Vec::new());
    for entry in tar::Archive::new(Headers { file, room: MAX_HEADER_BYTES }).entries_with_seek()?.take(MAX_ENTRIES) {
        let entry = entry?;
        let name = tidied(&entry.path()?);
        match entry.link_name()? {
            Some(target) => links.push((tidied(&name.with_file_name(&*target)), name)),
            None => drop(files.insert(name, (entry.raw_file_position(), entry.size()))),
        }
    }
    for (target, name) in links {
        files.extend(files.get(&target).copied().map(|range| (name, range)));
    }
    Ok(files)
}

/// A file of which only so much may be read. What is skipped does not count.
struct Headers<'a> {
    file: &'a File,
    room: u64,
}

impl Read for Headers<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.room = self.room.checked_sub(length as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok(length)
    }
}

impl Seek for Headers<'_> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}

fn tidied(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut whole, part| {
        match part {
            Component::Normal(name) => whole.push(name),
            Component::ParentDir => _ = whole.pop(),
            _ => {}
        }
        whole
    })
}
