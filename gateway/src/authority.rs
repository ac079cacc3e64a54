//! The sandbox's own certificate authority. Its key is made here and never leaves this process's memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{NamedGroup, ServerConfig};
use time::{Duration, OffsetDateTime};

use crate::{Error, Host};

const MAX_CACHED: usize = 512;
/// Certificates are backdated, so that they hold in a guest whose clock has fallen behind during the host's sleep.
const BACKDATED: Duration = Duration::days(30);
const VALID: Duration = Duration::days(365);
/// Given the choice, rustls takes P-384, which is slow and for which clients must send a second hello. This
/// connection never leaves the host, so it gains nothing by that.
const QUICK_GROUPS: [NamedGroup; 2] = [NamedGroup::X25519, NamedGroup::secp256r1];

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// By the host, and whether its client knows a quick group.
    cache: Mutex<HashMap<(Host, bool), Arc<ServerConfig>>>,
}

impl Authority {
    pub fn new() -> Result<Self, Error> {
        let mut parameters = parameters("vmrun sandbox CA", Vec::new())?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Ok(Self { issuer: CertifiedIssuer::self_signed(parameters, KeyPair::generate()?)?, cache: Mutex::default() })
    }

    pub fn certificate_pem(&self) -> String {
        self.issuer.pem()
    }

    /// What it takes to answer as `host`, to a client that offers these `groups` for the key exchange.
    pub fn server_config(&self, host: &Host, groups: &[NamedGroup]) -> Result<Arc<ServerConfig>, Error> {
        let is_quick = groups.iter().any(|group| QUICK_GROUPS.contains(group));
        let (mut cache, place) = (crate::lock(&self.cache), (host.clone(), is_quick));
        if let Some(config) = cache.get(&place) {
            return Ok(config.clone());
        }
        let mut parameters = parameters("vmrun gateway", vec![host.bare()])?;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later insist on it.
        parameters.use_authority_key_identifier_extension = true;
        // The serial number follows from the key, and Firefox's library rejects one that it has seen on another name.
        let key = KeyPair::generate()?;
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        let mut crypto = Arc::unwrap_or_clone(crate::crypto());
        crypto.kx_groups.retain(|group| !is_quick || QUICK_GROUPS.contains(&group.name()));
        let mut config = ServerConfig::builder_with_provider(Arc::new(crypto))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        Ok(cache.entry(place).or_insert(Arc::new(config)).clone())
    }
}

fn parameters(common_name: &str, names: Vec<String>) -> Result<CertificateParams, Error> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    let now = OffsetDateTime::now_utc();
    (parameters.not_before, parameters.not_after) = (now - BACKDATED, now + VALID);
    Ok(parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn n9_only_so_many_certificates_are_kept() {
        let authority = Authority::new().unwrap();
        let kept = (0..=MAX_CACHED).map(|number| {
            authority.server_config(&format!("h{number}.test").parse().unwrap(), &QUICK_GROUPS).unwrap();
            crate::lock(&authority.cache).len()
        });
        assert_eq!(kept.max(), Some(MAX_CACHED));
    }
}
