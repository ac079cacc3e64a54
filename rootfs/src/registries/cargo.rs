//! Cargo's sparse registries. The token of the default one is only for publishing, and is never read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::{Login, Mirrors, Proof, Sources, as_folder, ini, web_url};

/// Where the common servers keep the crates, beside the index.
const CRATE_FOLDERS: [&str; 3] = ["../crates/", "../v1/crates/", "../api/v1/crates/"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    source: BTreeMap<String, Entry>,
    registries: BTreeMap<String, Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Entry {
    replace_with: Option<String>,
    #[serde(alias = "registry")]
    index: Option<String>,
    token: Option<String>,
}

pub fn read(sources: &Sources<'_>, mirrors: &mut Mirrors, logins: &mut Vec<Login>) {
    let home = (sources.variable)("CARGO_HOME").map_or_else(|| sources.home.join(".cargo"), PathBuf::from);
    let [config, credentials] = ["config.toml", "credentials.toml"]
        .map(|name| toml::from_str::<Config>(&ini::text(&home.join(name))).unwrap_or_default());
    let index = |entry: &Entry| Some(as_folder(&web_url(entry.index.as_ref()?.strip_prefix("sparse+")?)?));
    let replacement = config.source.get("crates-io").and_then(|source| source.replace_with.as_ref());
    mirrors.cargo = replacement.and_then(|name| index(config.source.get(name).or(config.registries.get(name))?));
    for (name, entry) in &config.registries {
        let Some(url) = index(entry) else { continue };
        let variable = format!("CARGO_REGISTRIES_{}_TOKEN", name.to_uppercase().replace('-', "_"));
        let token =
            (sources.variable)(&variable).or_else(|| credentials.registries.get(name).unwrap_or(entry).token.clone());
        mirrors.cargo_others.insert(name.clone(), (url.clone(), token.is_some()));
        logins.extend(token.map(|token| {
            Login {
                client: "cargo",
                places: [url.clone()]
                    .into_iter()
                    .chain(CRATE_FOLDERS.iter().filter_map(|folder| url.join(folder).ok()))
                    .collect(),
                except: Vec::new(),
                proof: Proof::Raw(token),
            }
        }));
    }
}

pub fn guest_files(mirrors: &Mirrors) -> Vec<(&'static str, String)> {
    let mut text = String::new();
    if let Some(url) = &mirrors.cargo {
        let known = mirrors.cargo_others.iter().find(|(_, (other, _))| other == url);
        text += &match known {
            Some((name, _)) => format!("[source.crates-io]\nreplace-with = {name:?}\n"),
            None => {
                format!("[source.crates-io]\nreplace-with = \"mirror\"\n[source.mirror]\nregistry = \"sparse+{url}\"\n")
            }
        };
    }
    for (name, (url, has_token)) in &mirrors.cargo_others {
        text += &format!("[registries.{name:?}]\nindex = \"sparse+{url}\"\n");
        // Cargo does not ask a registry that wants a token unless it has one.
        text += if *has_token {
            "credential-provider = \"cargo:token\"\ntoken = \"the-token-is-outside-vmrun\"\n"
        } else {
            ""
        };
    }
    // Cargo looks in every folder above the project.
    vec![("/.cargo/config.toml", text)]
}
