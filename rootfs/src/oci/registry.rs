//! Pulls from a registry, by the OCI distribution specification and Docker's token scheme.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;

use rayon::prelude::*;
use reqwest::StatusCode;
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderValue, WWW_AUTHENTICATE};
use serde::Deserialize;
use url::Url;

use super::reference::DOCKER_HUB;
use super::{Descriptor, Image, Layer, Login, MAX_JSON_BYTES, MAX_LAYER_BYTES, Reference, choose, parse, read_config};
use crate::download::{Downloader, Wanted};
use crate::{About, Error, Progress, Size};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Registry {
    name: Reference,
    login: Option<Login>,
    downloader: Downloader,
    /// Where the repository's manifests and blobs are.
    root: Url,
    /// How the registry wants to be shown a login, if it does.
    challenge: Option<String>,
}

impl Registry {
    /// With `address`, that is dialled in place of the registry's own.
    pub fn open(name: &Reference, login: Option<Login>, address: Option<SocketAddr>) -> Result<Self, Error> {
        let host = if name.registry == DOCKER_HUB { "registry-1.docker.io" } else { &name.registry };
        let mut root: Url = format!("https://{host}/v2/{}/", name.repository).parse().reading("the image's name")?;
        let downloader = Downloader::dialling(root.host_str().zip(address))?;
        // Some registries ask for a login only for the repositories that need one.
        let greet = |root: &Url| {
            let url = root.join(&format!("manifests/{}", name.version)).reading("the image's name")?;
            send(downloader.client.head(url.clone()).header(ACCEPT, MANIFEST_TYPES), &url)
        };
        let mut greeting = greet(&root);
        // As Docker does, a registry on this machine may do without TLS.
        if greeting.is_err() && is_local(&root) && root.set_scheme("http").is_ok() {
            greeting = greet(&root);
        }
        let challenge = greeting?.headers().get(WWW_AUTHENTICATE).and_then(|value| Some(value.to_str().ok()?.into()));
        Ok(Self { name: name.clone(), login, downloader, root, challenge })
    }

    /// Layers are kept in `downloads`. Together they may have `limit` bytes.
    pub fn pull(&self, downloads: &Path, limit: Option<u64>, progress: &dyn Progress) -> Result<Image, Error> {
        let (authorization, version) = (self.authorization()?, &self.name.version);
        let get = |kind: &str, name: &str| self.small(&format!("{kind}/{name}"), authorization.as_ref());
        let mut top = get("manifests", version)?;
        if version.contains(':') {
            top = Descriptor { digest: version.clone(), size: 0, platform: None }.check(top)?;
        }
        let (config, blobs) = choose(&top, |entry| entry.checksum().and_then(|_| get("manifests", &entry.digest)))?;
        let bytes = config.checksum().and_then(|_| config.check(get("blobs", &config.digest)?))?;
        let (config, digests) = read_config(&bytes, blobs.len())?;

        let distinct: BTreeMap<_, _> = blobs.iter().map(|blob| (&blob.digest, blob)).collect();
        let total = distinct.values().fold(0, |sum: u64, blob| sum.saturating_add(blob.size));
        let limit = limit.unwrap_or(MAX_LAYER_BYTES);
        if total > limit {
            return Err(Error::Image(format!("it is larger than {} MiB", limit >> 20)));
        }
        progress.step(&format!("Downloading {}", self.name), Size::Bytes(total));
        let download = |(digest, blob): (&String, &Descriptor)| {
            let (checksum, size) = (blob.checksum()?.as_str().into(), blob.size);
            let wanted =
                Wanted { url: self.root.join(&format!("blobs/{digest}")).reading("a digest")?, size, checksum };
            // A token lasts only a few minutes.
            let downloader = Downloader { authorization: self.authorization()?, ..self.downloader.clone() };
            Ok((digest.clone(), downloader.file(&wanted, downloads, progress)?))
        };
        let files = distinct.into_par_iter().map(download).collect::<Result<BTreeMap<_, _>, Error>>()?;
        let layer = |(blob, digest): (&Descriptor, _)| Layer {
            file: files[&blob.digest].clone(),
            offset: 0,
            size: blob.size,
            digest,
        };
        Ok(Image { config, layers: blobs.iter().zip(digests).map(layer).collect() })
    }

    fn small(&self, path: &str, authorization: Option<&HeaderValue>) -> Result<Vec<u8>, Error> {
        let url = self.root.join(path).reading("the image's name")?;
        let request = self.downloader.client.get(url.clone()).header(ACCEPT, MANIFEST_TYPES);
        self.body(authorization.into_iter().fold(request, |request, value| request.header(AUTHORIZATION, value)), &url)
    }

    fn body(&self, request: RequestBuilder, url: &Url) -> Result<Vec<u8>, Error> {
        let (response, registry, mut bytes) = (send(request, url)?, &self.name.registry, Vec::new());
        match response.status() {
            StatusCode::OK => response.take(MAX_JSON_BYTES).read_to_end(&mut bytes).reading("the registry's reply")?,
            StatusCode::NOT_FOUND => {
                return Err(Error::Image(format!("{registry} does not have it; check its name and tag")));
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                return Err(Error::Image(format!(
                    "{registry} refuses it; check its name, or `docker login {registry}`"
                )));
            }
            status => return Err(Error::Image(format!("{registry} answers with {status}; try again later"))),
        };
        Ok(bytes)
    }

    fn authorization(&self) -> Result<Option<HeaderValue>, Error> {
        let Some(challenge) = &self.challenge else { return Ok(None) };
        let mut probe = self.downloader.client.get(self.root.clone());
        if let Some(realm) = parameter(challenge, "realm").filter(|_| challenge.to_lowercase().starts_with("bearer")) {
            probe = probe.bearer_auth(self.token(realm.parse().reading("the registry's challenge")?, challenge)?);
        } else if let Some(login) = &self.login {
            probe = probe.basic_auth(&login.username, Some(&login.secret));
        }
        Ok(probe.build().reading("the registry's token")?.headers().get(AUTHORIZATION).cloned())
    }

    fn token(&self, mut realm: Url, challenge: &str) -> Result<String, Error> {
        #[derive(Deserialize)]
        struct Reply {
            token: Option<String>,
            access_token: Option<String>,
        }
        if realm.scheme() != "https" && !(is_local(&realm) && is_local(&self.root)) {
            return Err(Error::Image("its registry asks for a login without TLS".into()));
        }
        let mut form = url::form_urlencoded::Serializer::new(String::new());
        form.append_pair("scope", &format!("repository:{}:pull", self.name.repository));
        form.extend_pairs(parameter(challenge, "service").map(|service| ("service", service)));
        let client = &self.downloader.client;
        let request = if let Some(login) = self.login.as_ref().filter(|login| login.is_refresh_token()) {
            form.extend_pairs([
                ("grant_type", "refresh_token"),
                ("client_id", "vmrun"),
                ("refresh_token", &login.secret),
            ]);
            client.post(realm.clone()).header("content-type", "application/x-www-form-urlencoded").body(form.finish())
        } else {
            realm.set_query(Some(&realm.query().into_iter().chain([&*form.finish()]).collect::<Vec<_>>().join("&")));
            let with_login =
                |request: RequestBuilder, login: &Login| request.basic_auth(&login.username, Some(&login.secret));
            self.login.iter().fold(client.get(realm.clone()), with_login)
        };
        let reply: Reply = parse(&self.body(request, &realm)?)?;
        reply.token.or(reply.access_token).ok_or_else(|| Error::Image("its registry gave no token".into()))
    }
}

fn send(request: RequestBuilder, url: &Url) -> Result<Response, Error> {
    request.send().map_err(|error| Error::Download { url: url.to_string(), source: error.without_url().into() })
}

fn is_local(url: &Url) -> bool {
    matches!(url.host_str(), Some("localhost" | "127.0.0.1"))
}

fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    challenge.split_once(&format!("{name}=\""))?.1.split('"').next()
}
