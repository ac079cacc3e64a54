//! Reads a package file that has passed its checksum.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::PathBuf;

use flate2::read::MultiGzDecoder;
use lzma_rust2::XzReader;

use crate::{About, Error};

pub struct Deb {
    pub name: String,
    pub path: PathBuf,
}

/// A file, folder or link of a package.
pub struct Entry {
    /// Without a leading `./` or a final `/`.
    pub path: String,
    pub mode: u32,
    pub kind: tar::EntryType,
    /// A file's bytes, or a link's target.
    pub contents: Vec<u8>,
}

impl Deb {
    /// The entries whose paths are `wanted`.
    pub fn entries(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<Entry>, Error> {
        let mut entries = Vec::new();
        self.for_each_member(|name, member| {
            if name != "data.tar" {
                return Ok(());
            }
            for entry in tar::Archive::new(member).entries()? {
                let mut entry = entry?;
                let path = String::from_utf8_lossy(&entry.path_bytes())
                    .trim_start_matches("./")
                    .trim_end_matches('/')
                    .to_owned();
                if !path.is_empty() && wanted(&path) {
                    let mut contents = entry.link_name_bytes().unwrap_or_default().into_owned();
                    entry.read_to_end(&mut contents)?;
                    entries.push(Entry {
                        path,
                        mode: entry.header().mode()?,
                        kind: entry.header().entry_type(),
                        contents,
                    });
                }
            }
            Ok(())
        })?;
        Ok(entries)
    }

    /// The same package without compression. The host undoes xz on all its cores, where `dpkg` would on one.
    pub fn uncompressed(&self) -> Result<Vec<u8>, Error> {
        let mut builder = ar::Builder::new(Vec::new());
        self.for_each_member(|name, member| {
            let mut bytes = Vec::new();
            member.read_to_end(&mut bytes)?;
            builder.append(&ar::Header::new(name.into(), bytes.len() as u64), &bytes[..])
        })?;
        builder.into_inner().reading(&self.name)
    }

    /// Visits each member decompressed, under its name without the compression's suffix.
    fn for_each_member(&self, mut visit: impl FnMut(&str, &mut dyn Read) -> io::Result<()>) -> Result<(), Error> {
        let mut archive = ar::Archive::new(BufReader::new(File::open(&self.path).at(&self.path)?));
        while let Some(member) = archive.next_entry() {
            let mut member = member.reading(&self.name)?;
            let name = String::from_utf8_lossy(member.header().identifier()).into_owned();
            let visited = match name.rsplit_once('.') {
                Some((plain, "xz")) => visit(plain, &mut XzReader::new(BufReader::new(member), true)),
                Some((plain, "gz")) => visit(plain, &mut MultiGzDecoder::new(member)),
                _ => visit(&name, &mut member),
            };
            visited.reading(&self.name)?;
        }
        Ok(())
    }
}
