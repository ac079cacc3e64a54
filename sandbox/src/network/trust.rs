//! Certificates: those that the gateway checks servers against, and those that a guest must trust.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha1::{Digest, Sha1};

/// The first two replace the system's roots. The others are how companies add their own for single tools.
const CA_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

/// Those that are set, for a process that runs in another folder.
pub fn ca_variables() -> impl Iterator<Item = (&'static str, OsString)> {
    CA_VARIABLES.into_iter().filter_map(|name| {
        let value = env::var_os(name)?;
        Some((name, env::join_paths(env::split_paths(&value).flat_map(std::path::absolute)).ok()?))
    })
}

/// Reading them takes longer than any other step of a start, so it waits until they are needed.
pub fn host_roots() -> Vec<Vec<u8>> {
    let files = CA_VARIABLES[2..].iter().filter_map(env::var_os).map(PathBuf::from);
    let added = files.flat_map(|file| rustls_native_certs::load_certs_from_paths(Some(&file), None).certs);
    let mut roots: Vec<_> =
        rustls_native_certs::load_native_certs().certs.into_iter().chain(added).map(|root| root.to_vec()).collect();
    roots.sort();
    roots.dedup();
    roots
}

pub struct Trust {
    /// In PEM.
    pub authority: String,
    /// The authority, and also the host's roots if some connections are not inspected.
    pub bundle: String,
    /// The same, as Java reads it.
    pub keystore: Vec<u8>,
}

impl Trust {
    pub fn new(authority: String, roots: &[Vec<u8>]) -> Result<Self> {
        let encoded: String = authority.lines().filter(|line| !line.starts_with('-')).collect();
        let der = BASE64_STANDARD.decode(encoded).context("the gateway's certificate cannot be read")?;
        let all = [&[der], roots].concat();
        Ok(Self { bundle: all.iter().map(|der| pem(der)).collect(), keystore: keystore(&all)?, authority })
    }
}

fn pem(der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// A JKS file of trusted certificates, as OpenJDK's `JavaKeyStore` lays it out, with the customary password.
fn keystore(certificates: &[Vec<u8>]) -> Result<Vec<u8>> {
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text =
        |text: &str| Ok::<_, anyhow::Error>([&u16::try_from(text.len())?.to_be_bytes(), text.as_bytes()].concat());
    let mut bytes = [0xfeed_feed, 2, u32::try_from(certificates.len())?].map(u32::to_be_bytes).concat();
    for (index, der) in certificates.iter().enumerate() {
        let (alias, date, length) = (text(&format!("vmrun-{index}"))?, [0; 8], u32::try_from(der.len())?.to_be_bytes());
        bytes.extend([&TRUSTED_CERTIFICATE.to_be_bytes()[..], &alias, &date, &text("X.509")?, &length, der].concat());
    }
    let password: Vec<_> = "changeit".encode_utf16().flat_map(u16::to_be_bytes).collect();
    let digest = Sha1::new().chain_update(password).chain_update("Mighty Aphrodite").chain_update(&bytes).finalize();
    Ok([&bytes[..], &digest].concat())
}
