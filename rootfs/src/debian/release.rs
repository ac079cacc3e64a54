//! Checks a suite's `InRelease` file: its signature, its name and its date.

use deb822_fast::Paragraph;
use jiff::Timestamp;
use pgp::composed::{CleartextSignedMessage, Deserializable, SignedPublicKey};
use pgp::crypto::hash::HashAlgorithm;
use pgp::packet::{Signature, SignatureType};
use pgp::types::{KeyDetails, VerifyingKey};

use crate::{About, Error};

pub struct Release(Paragraph);

impl Release {
    /// The SHA-256 and the size of one of the suite's files.
    pub fn file(&self, path: &str) -> Result<(String, u64), Error> {
        let found = self.0.get("SHA256").unwrap_or_default().lines().find_map(|line| {
            let [checksum, size, name] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
            (name == path).then(|| Some((checksum.to_owned(), size.parse().ok()?)))?
        });
        found.ok_or(format!("it does not list {path}")).reading("the release file")
    }
}

pub fn verify(signed: &[u8], keyring: &[u8], suite: &str, now: Timestamp) -> Result<Release, Error> {
    let untrusted = |reason: String| Error::Untrusted { suite: suite.into(), reason };
    let (message, _) = CleartextSignedMessage::from_armor(signed).map_err(|_| untrusted("it is not signed".into()))?;
    let (keys, _) = SignedPublicKey::from_reader_many(keyring).reading("Debian's keyring")?;
    if !keys.flatten().any(|key| is_signed_by(&message, &key, now)) {
        return Err(untrusted(
            "no current key of the keyring signed it; update the package debian-archive-keyring".into(),
        ));
    }
    // Only what the signature covers is read.
    let release: Paragraph = message.signed_text().replace("\r\n", "\n").parse().reading("the release file")?;
    if release.get("Codename") != Some(suite) {
        return Err(untrusted(format!("it is for {:?}", release.get("Codename").unwrap_or_default())));
    }
    if let Some(date) = release.get("Valid-Until") {
        let valid_until = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date.replace(" UTC", " +0000"));
        if valid_until.reading("the release file's date")? < now {
            return Err(untrusted(format!(
                "it expired on {date}; the mirror is stale, or this machine's clock is wrong"
            )));
        }
    }
    Ok(Release(release))
}

/// The archive's automatic keys sign with a subkey, and its release keys with the primary one.
fn is_signed_by(message: &CleartextSignedMessage, key: &SignedPublicKey, now: Timestamp) -> bool {
    let own_signatures =
        key.details.users.iter().flat_map(|user| &user.signatures).chain(&key.details.direct_signatures);
    if !key.details.revocation_signatures.is_empty() || has_expired(&key.primary_key, own_signatures, now) {
        return false;
    }
    let mut subkeys = key.public_subkeys.iter().filter(|subkey| {
        let is_revoked =
            subkey.signatures.iter().any(|signature| signature.typ() == Some(SignatureType::SubkeyRevocation));
        !is_revoked && !has_expired(&subkey.key, subkey.signatures.iter(), now)
    });
    verifies(message, &key.primary_key) || subkeys.any(|subkey| verifies(message, &subkey.key))
}

fn verifies(message: &CleartextSignedMessage, key: &impl VerifyingKey) -> bool {
    use HashAlgorithm::{Sha256, Sha384, Sha512};
    message.verify(key).is_ok_and(|signature| matches!(signature.hash_alg(), Some(Sha256 | Sha384 | Sha512)))
}

/// The newest signature that states a lifetime decides.
fn has_expired<'a>(key: &impl KeyDetails, signatures: impl Iterator<Item = &'a Signature>, now: Timestamp) -> bool {
    let newest = signatures
        .filter(|signature| signature.key_expiration_time().is_some())
        .max_by_key(|signature| signature.created());
    let lifetime = newest.and_then(|signature| signature.key_expiration_time()?.as_secs());
    lifetime.is_some_and(|seconds| i64::from(key.created_at().as_secs()) + i64::from(seconds) < now.as_second())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGNED: &str = include_str!("testdata/InRelease");
    const KEY: &[u8] = include_bytes!("testdata/key.asc");

    fn reason(signed: &str, keyring: &[u8], suite: &str, now: &str) -> String {
        verify(signed.as_bytes(), keyring, suite, now.parse().unwrap()).err().unwrap().to_string()
    }

    #[test]
    fn a_release_is_trusted_only_when_signed_current_and_for_its_suite() {
        let now = "2027-01-03T00:00:00Z";
        let release = verify(SIGNED.as_bytes(), KEY, "trixie", now.parse().unwrap()).unwrap();
        assert_eq!(release.file("main/Packages.xz").unwrap(), ("abc".into(), 12));

        assert!(reason(&SIGNED.replace("abc", "abd"), KEY, "trixie", now).contains("no current key"));
        assert!(reason(SIGNED, include_bytes!("testdata/other-key.asc"), "trixie", now).contains("no current key"));
        assert!(reason("Codename: trixie\n", KEY, "trixie", now).contains("not signed"));
        assert!(reason(SIGNED, KEY, "trixie-security", now).contains("it is for \"trixie\""));
        assert!(reason(SIGNED, KEY, "trixie", "2027-02-01T00:00:00Z").contains("it expired on"));
        assert!(reason(SIGNED, KEY, "trixie", "2030-01-01T00:00:00Z").contains("no current key"));
    }
}
