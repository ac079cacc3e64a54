//! Picks modules out of the kernel's package, which has no `modules.dep`.

use std::io::Read;

use lzma_rust2::XzReader;
use vmrun_rootfs::debian::Entry;

use crate::Error;

/// The named modules and all that they need, uncompressed, each after its dependencies.
pub fn in_load_order(entries: &[Entry], names: &[&str]) -> Result<Vec<(String, Vec<u8>)>, Error> {
    let mut ordered = Vec::new();
    names.iter().try_for_each(|name| add(entries, name, &mut ordered))?;
    Ok(ordered)
}

fn add(entries: &[Entry], name: &str, ordered: &mut Vec<(String, Vec<u8>)>) -> Result<(), Error> {
    // The kernel takes `-` and `_` in a module's name to be the same.
    let name = name.replace('-', "_");
    if ordered.iter().any(|(known, _)| *known == name) {
        return Ok(());
    }
    let suffix = format!("/{name}.ko.xz");
    let entry = entries.iter().find(|entry| entry.path.replace('-', "_").ends_with(&suffix));
    let mut module = Vec::new();
    XzReader::new(&entry.ok_or(Error::Missing(format!("module {name}")))?.contents[..], false)
        .read_to_end(&mut module)?;
    // The `.modinfo` section is a run of `key=value` strings.
    let depends = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends=")).unwrap_or_default();
    for dependency in String::from_utf8_lossy(depends).split_terminator(',') {
        add(entries, dependency, ordered)?;
    }
    ordered.push((name, module));
    Ok(())
}
