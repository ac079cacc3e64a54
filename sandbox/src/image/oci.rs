//! An OCI image as one layer: from a registry, an archive or a Dockerfile.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vmrun_rootfs::oci::{Config, Image, Reference, Registry, read_archive, users_login};
use vmrun_rootfs::{Digest, Draft, Size, recipe};

use super::builder::Builder;
use super::dockerfile::Dockerfile;
use super::{Base, Images, Tree, file_identity, key, script_identity};
use crate::settings::ImageSource;

/// Raise this when `guest/src/helper` makes something else of an image.
const ADAPTATION: u8 = 1;

#[derive(Serialize, Deserialize)]
pub struct OciLayer {
    pub layer: Digest,
    pub variables: BTreeMap<String, String>,
    pub is_root: bool,
    /// What it was made from, as far as that can change.
    from: String,
}

impl Images<'_> {
    /// A tag is looked up once, as Docker does, and again on request.
    pub(super) fn oci(&self, base: &Base, source: &ImageSource, tree: Option<&Tree<'_>>) -> Result<OciLayer> {
        let build = || {
            let dockerfile = match source {
                ImageSource::Dockerfile(path) => {
                    Some(Dockerfile::read(path, self.settings, tree.context("there is no project")?)?)
                }
                _ => None,
            };
            let from = match (source, &dockerfile) {
                (ImageSource::Archive(path), _) => archive_identity(path)?,
                (_, dockerfile) => dockerfile.as_ref().map(|file| file.identity.clone()).unwrap_or_default(),
            };
            let (name, recipe) = (format!("{source} {:?}", self.settings.user), recipe::finish_image(""));
            let key = key("image", &[name.as_bytes(), &[ADAPTATION], &script_identity([&recipe])]);
            let usable = |built: &OciLayer| built.from == from && !self.rebuild;
            self.store.get_or_build(&key, self.progress, usable, |draft| -> Result<_> {
                draft.about = source.to_string();
                let (builder, config) = match (source, &dockerfile) {
                    (ImageSource::Registry(name), _) => self.unpack(base, self.pull(name, draft)?, draft)?,
                    (_, Some(dockerfile)) => self.build_dockerfile(base, dockerfile, draft)?,
                    (ImageSource::Archive(path) | ImageSource::Dockerfile(path), _) => {
                        self.unpack(base, read_archive(path, draft.folder())?, draft)?
                    }
                };
                let user = choose_user(self.settings.user.as_deref(), &config);
                self.progress.step("Making a layer of the image", Size::Unknown);
                let layer = builder.make_layer(draft, recipe::finish_image(&user), &mut io::empty(), |_| ())?;
                Ok(OciLayer { layer, variables: variables(&config), is_root: is_root(&user), from: from.clone() })
            })
        };
        build().with_context(|| format!("cannot use the image {source}"))
    }

    fn pull(&self, name: &Reference, draft: &Draft<'_>) -> Result<Image> {
        let folder = std::env::var_os("DOCKER_CONFIG").map_or_else(|| self.folders.home.join(".docker"), PathBuf::from);
        let registry = Registry::open(name, users_login(&folder, &name.registry)?, self.address_of(&name.registry)?)?;
        Ok(registry.pull(&draft.downloads(), None, self.progress)?)
    }

    /// Where `--connect-to` sends a registry.
    fn address_of(&self, registry: &str) -> Result<Option<SocketAddr>> {
        let Ok(host) = registry.parse::<vmrun_gateway::Host>() else { return Ok(None) };
        let other = self.settings.connect_to.iter().find_map(|rule| rule.redirect(host.clone(), 443));
        Ok(other
            .map(|(host, port)| (host.bare(), port).to_socket_addrs())
            .transpose()?
            .and_then(|mut found| found.next()))
    }

    fn unpack(&self, base: &Base, image: Image, draft: &Draft<'_>) -> Result<(Builder, Config)> {
        let builder = Builder::for_layer(self, base, draft)?;
        self.progress.step("Unpacking the image", Size::Bytes(image.layers.iter().map(|layer| layer.size).sum()));
        for layer in &image.layers {
            builder.try_run(recipe::unpack_layer(), &mut layer.open()?, |_| ())?;
            self.progress.advance(layer.size);
        }
        Ok((builder, image.config))
    }
}

pub fn archive_identity(path: &Path) -> Result<String> {
    let advice = || crate::Advice::new("cannot read it", "correct the path, or make the file with `docker save`");
    file_identity(path).with_context(advice)
}

fn is_root(user: &str) -> bool {
    matches!(user.split(':').next(), Some("root" | "0"))
}

/// Gives an empty name for whoever is not root.
fn choose_user(setting: Option<&str>, config: &Config) -> String {
    // Images for devcontainers carry a part of that file, or a list of parts of which the last wins.
    let label = config.labels.as_ref().and_then(|labels| labels.get("devcontainer.metadata")?.parse::<Value>().ok());
    let parts = label.map(|label| label.as_array().cloned().unwrap_or(vec![label])).unwrap_or_default();
    let labelled = |key: &str| parts.iter().rev().find_map(|part| part[key].as_str());
    let own =
        labelled("remoteUser").or(labelled("containerUser")).or(config.user.as_deref()).filter(|user| !user.is_empty());
    match setting {
        Some("") => own.unwrap_or("root"),
        Some(user) => user,
        None => own.filter(|user| !is_root(user)).unwrap_or_default(),
    }
    .into()
}

fn variables(config: &Config) -> BTreeMap<String, String> {
    let pairs = config.env.iter().flatten().filter_map(|variable| variable.split_once('='));
    let wanted = pairs
        .filter(|(name, value)| !["", "HOME"].contains(name) && ![name, value].iter().any(|text| text.contains('\0')));
    let mut variables: BTreeMap<String, String> = wanted.map(|(name, value)| (name.into(), value.into())).collect();
    // Agents and the stand-ins for missing tools are on the usual path.
    if let Some(path) = variables.get_mut("PATH") {
        let missing: Vec<_> =
            vmrun_protocol::PATH.split(':').filter(|folder| !path.split(':').any(|own| own == *folder)).collect();
        *path = [&[path.as_str()], &missing[..]].concat().join(":");
    }
    variables
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_is_the_user_only_where_a_devcontainer_says_so() {
        let config = |json: &str| serde_json::from_str::<Config>(json).unwrap();
        let labelled =
            config(r#"{"User": "root", "Labels": {"devcontainer.metadata": "[{\"remoteUser\": \"node\"}, {}]"}}"#);
        let users = |config: &Config| [None, Some(""), Some("app")].map(|setting| choose_user(setting, config));
        assert_eq!(users(&labelled), ["node", "node", "app"]);
        assert_eq!(users(&config(r#"{"User": "0:0", "Env": null}"#)), ["", "0:0", "app"]);
        assert_eq!(users(&config("{}")), ["", "root", "app"]);
    }
}
