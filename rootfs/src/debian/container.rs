//! Reads apt's sources and Debian's keyring out of a container image, in memory.

use std::io::Read;

use flate2::read::MultiGzDecoder;
use oci_client::client::{ClientConfig, ClientProtocol, linux_amd64_resolver};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference};

use super::mirror::System;
use crate::Cause;

/// The official image is one layer of about 30 MB.
const MAX_IMAGE_BYTES: i64 = 256 << 20;
const MAX_FILE_BYTES: u64 = 4 << 20;

pub fn read(image: &str) -> Result<System, Cause> {
    crate::choose_tls_provider();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut system = System::default();
    for layer in runtime.block_on(pull(image.parse()?))? {
        for entry in tar::Archive::new(MultiGzDecoder::new(&layer[..])).entries()? {
            let entry = entry?;
            let path = entry.path()?.to_string_lossy().trim_start_matches("./").to_owned();
            // Debian 13 keeps the keyring as `.pgp`, and `.gpg` is a link to it.
            let is_keyring = path.starts_with("usr/share/keyrings/debian-archive-keyring.");
            if entry.header().entry_type().is_file() && (is_keyring || path.starts_with("etc/apt/sources.list")) {
                let mut bytes = Vec::new();
                entry.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
                if is_keyring {
                    system.keyring = Some(bytes)
                } else {
                    system.source_lists.push(String::from_utf8(bytes)?)
                }
            }
        }
    }
    Ok(system)
}

/// The image's layers, each checked against its digest.
async fn pull(image: Reference) -> Result<Vec<Vec<u8>>, Cause> {
    // As Docker does, a registry on this machine is spoken to without TLS.
    let is_local = matches!(image.registry().split(':').next(), Some("localhost" | "127.0.0.1"));
    let client = Client::try_from(ClientConfig {
        protocol: if is_local { ClientProtocol::Http } else { ClientProtocol::Https },
        platform_resolver: Some(Box::new(linux_amd64_resolver)),
        read_timeout: Some(std::time::Duration::from_secs(120)),
        ..ClientConfig::default()
    })?;
    let (manifest, _) = client.pull_image_manifest(&image, &RegistryAuth::Anonymous).await?;
    if manifest.layers.iter().fold(0, |sum: i64, layer| sum.saturating_add(layer.size)) > MAX_IMAGE_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_IMAGE_BYTES >> 20).into());
    }
    let mut layers = Vec::new();
    for descriptor in &manifest.layers {
        let mut bytes = Vec::new();
        client.pull_blob(&image, descriptor, &mut bytes).await?;
        layers.push(bytes);
    }
    Ok(layers)
}
