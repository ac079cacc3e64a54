//! A host that is not Debian finds the mirror in a container image, served by Debian's `docker-registry` on loopback.
//! The image is made here, from this machine's own apt sources, in the layout of the official one.

use std::assert_matches;
use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use sha2::Digest;
use vmrun_rootfs::debian::{Archive, Mirror, MirrorSettings};
use vmrun_rootfs::{Error, Progress, Size};

struct Silent;

impl Progress for Silent {
    fn step(&self, _: &str, _: Size) {}
    fn advance(&self, _: u64) {}
    fn note(&self, _: &str) {}
}

struct Registry {
    process: Child,
    address: String,
}

impl Registry {
    fn start(folder: &Path) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        let config =
            format!("version: 0.1\nstorage:\n  filesystem:\n    rootdirectory: store\nhttp:\n  addr: {address}\n");
        fs::write(folder.join("config.yml"), config).unwrap();
        let mut command = Command::new("docker-registry");
        command.args(["serve", "config.yml"]).current_dir(folder).stdout(Stdio::null()).stderr(Stdio::null());
        let registry = Self { process: command.spawn().expect("scripts/test installs docker-registry"), address };
        let is_up = (0..600).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(50));
            TcpStream::connect(&registry.address).is_ok()
        });
        assert!(is_up, "the registry did not start");
        registry
    }

    /// Stores a blob, or a manifest under a tag or its digest. Gives its descriptor.
    fn put(&self, media_type: &str, tag: Option<&str>, bytes: Vec<u8>) -> Value {
        let digest = format!("sha256:{}", hex::encode(sha2::Sha256::digest(&bytes)));
        let descriptor = json!({"mediaType": media_type, "digest": digest, "size": bytes.len()});
        let (client, root) = (reqwest::blocking::Client::new(), format!("http://{}/v2/library/debian", self.address));
        let url = if media_type.contains("manifest") || media_type.contains("index") {
            format!("{root}/manifests/{}", tag.unwrap_or(&digest))
        } else {
            let started = client.post(format!("{root}/blobs/uploads/")).send().unwrap();
            format!("{}&digest={digest}", started.headers()["location"].to_str().unwrap())
        };
        client.put(url).header("content-type", media_type).body(bytes).send().unwrap().error_for_status().unwrap();
        descriptor
    }

    /// An index that lists an empty image for another CPU first.
    fn push(&self, tag: &str, files: &[(&str, &[u8])]) {
        let manifests = [("arm64", &[][..]), ("amd64", files)].map(|(architecture, files)| {
            let platform = json!({"architecture": architecture, "os": "linux"});
            let (layer, mut config, mut plain) = (layer(files), platform.clone(), Vec::new());
            std::io::copy(&mut flate2::read::GzDecoder::new(&layer[..]), &mut plain).unwrap();
            config["rootfs"] = json!({"diff_ids": [format!("sha256:{}", hex::encode(sha2::Sha256::digest(plain)))]});
            let config = self.put("application/vnd.oci.image.config.v1+json", None, config.to_string().into());
            let layers = [self.put("application/vnd.oci.image.layer.v1.tar+gzip", None, layer)];
            let media_type = "application/vnd.oci.image.manifest.v1+json";
            let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers});
            let mut descriptor = self.put(media_type, None, manifest.to_string().into());
            descriptor["platform"] = platform;
            descriptor
        });
        let media_type = "application/vnd.oci.image.index.v1+json";
        self.put(
            media_type,
            Some(tag),
            json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests}).to_string().into(),
        );
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn layer(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    let mut link = tar::Header::new_gnu();
    link.set_entry_type(tar::EntryType::Symlink);
    link.set_size(0);
    for (path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path, *contents).unwrap();
    }
    archive
        .append_link(&mut link, "usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring.pgp")
        .unwrap();
    let mut encoder = archive.into_inner().unwrap();
    encoder.flush().and_then(|()| encoder.finish()).unwrap()
}

#[test]
fn ubuntu_fedora_and_arch_reach_the_mirror_through_the_image() {
    #[expect(deprecated, reason = "the product uses this provider too")]
    rustls::crypto::ring::default_provider().install_default().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let own = Mirror::find(&MirrorSettings::default(), Path::new("/"), &Silent).unwrap();
    let sources = own.guest_sources();
    let sources = ("etc/apt/sources.list.d/debian.sources", sources.as_bytes());
    let keyring = fs::read("/usr/share/keyrings/debian-archive-keyring.gpg").unwrap();
    let registry = Registry::start(folder.path());
    let keyring_path = "usr/share/keyrings/debian-archive-keyring.pgp";
    registry.push("good", &[sources, (keyring_path, &keyring)]);
    registry.push("other-key", &[sources, (keyring_path, include_bytes!("../src/debian/testdata/other-key.asc"))]);

    let host = folder.path().join("host");
    fs::create_dir_all(host.join("etc/apt")).unwrap();
    fs::write(host.join("etc/apt/sources.list"), "deb http://not-debian.test/ stable main\n").unwrap();
    let find = |release: &str, tag: &str| {
        fs::write(host.join("etc/os-release"), release).unwrap();
        let image = Some(format!("{}/library/debian:{tag}", registry.address));
        Mirror::find(&MirrorSettings { image, ..MirrorSettings::default() }, &host, &Silent)
    };
    for release in ["ID=ubuntu\nID_LIKE=debian\n", "ID=fedora\n", "ID=arch\n"] {
        let mirror = find(release, "good").unwrap();
        assert_eq!((&mirror.main, &mirror.security, mirror.named_by_user), (&own.main, &own.security, false));
    }

    let open = |tag| Archive::open(&find("ID=arch\n", tag)?, folder.path().join("downloads"), &Silent);
    let archive = open("good").unwrap();
    let packages = archive.closure(&["hello"]).unwrap();
    let hello = archive.fetch("", &packages[packages.len() - 1..]).unwrap();
    assert_eq!(hello[0].entries(|path| path == "usr/bin/hello").unwrap().len(), 1);
    assert_matches!(open("other-key").err(), Some(Error::Untrusted { .. }));
    assert!(open("absent").err().unwrap().to_string().contains("set `debian-mirror`"));
}
