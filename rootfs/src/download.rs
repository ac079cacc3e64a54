//! Downloads that resume and are checked before they get their name.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use reqwest::StatusCode;
use reqwest::blocking::{Client, Response};
use reqwest::header::{AUTHORIZATION, CONTENT_RANGE, HeaderValue, RANGE};
use sha2::{Sha256, Sha512};
use url::Url;

use crate::store::hash;
use crate::{About, Cause, Error, Progress};

/// Tries in a row that bring no new byte.
const MAX_FRUITLESS_TRIES: u32 = 4;
const MAX_SILENCE: Duration = Duration::from_secs(120);

/// A file whose size and checksum are known from a trusted source.
pub(crate) struct Wanted {
    pub url: Url,
    pub size: u64,
    /// SHA-256 or SHA-512, in hexadecimal.
    pub checksum: String,
}

#[derive(Clone)]
pub struct Downloader {
    pub(crate) client: Client,
    /// It is not passed on when a server redirects to another.
    pub(crate) authorization: Option<HeaderValue>,
}

impl Downloader {
    /// Trusts the system's roots and follows the proxy variables.
    pub fn new() -> Result<Self, Error> {
        Self::dialling(None)
    }

    /// With `instead`, one host is reached at that address.
    pub(crate) fn dialling(instead: Option<(&str, SocketAddr)>) -> Result<Self, Error> {
        crate::choose_tls_provider();
        let builder = Client::builder().user_agent(concat!("vmrun/", env!("CARGO_PKG_VERSION"))).timeout(MAX_SILENCE);
        let builder = instead.into_iter().fold(builder, |builder, (host, address)| builder.resolve(host, address));
        Ok(Self { client: builder.build().reading("the system's TLS certificates")?, authorization: None })
    }

    /// A small file that has no checksum yet.
    pub(crate) fn bytes(&self, url: &Url, limit: u64) -> Result<Vec<u8>, Error> {
        retry(url, || {
            let mut bytes = Vec::new();
            self.request(url, 0)?.take(limit).read_to_end(&mut bytes)?;
            Ok(bytes)
        })
    }

    pub(crate) fn size(&self, url: &Url) -> Result<u64, Error> {
        retry(url, || Ok(self.request(url, 0)?.content_length().ok_or("the server does not say how large it is")?))
    }

    /// Downloads into `folder`, going on from whatever an earlier try left there.
    pub(crate) fn file(&self, wanted: &Wanted, folder: &Path, progress: &dyn Progress) -> Result<PathBuf, Error> {
        fs::create_dir_all(folder).at(folder)?;
        let path = folder.join(&wanted.checksum);
        let mut file = File::options().read(true).append(true).create(true).open(&path).at(&path)?;
        let resumed_at = file.metadata().at(&path)?.len();
        progress.advance(resumed_at);
        for is_last_try in [resumed_at == 0, true] {
            while file.metadata().at(&path)?.len() < wanted.size {
                retry(&wanted.url, || self.append(wanted, &mut file, progress))?;
            }
            file.rewind().at(&path)?;
            let found = if wanted.checksum.len() == 128 { hash::<Sha512>(&file) } else { hash::<Sha256>(&file) };
            if found.at(&path)? == wanted.checksum {
                return Ok(path);
            }
            // What an earlier run left may have been damaged, so that earns one fresh start.
            file.set_len(0).at(&path)?;
            if is_last_try {
                break;
            }
        }
        Err(Error::Checksum { url: shown(&wanted.url) })
    }

    /// Succeeds if it adds at least one byte.
    fn append(&self, wanted: &Wanted, file: &mut File, progress: &dyn Progress) -> Result<(), Cause> {
        let start = file.metadata()?.len();
        let mut response = self.request(&wanted.url, start)?;
        let range = response.headers().get(CONTENT_RANGE);
        if !range.is_some_and(|range| range.as_bytes().starts_with(format!("bytes {start}-").as_bytes())) {
            // The server ignored the range, and is sending the file from its beginning.
            std::io::copy(&mut (&mut response).take(start), &mut std::io::sink())?;
        }
        let mut response = response.take(wanted.size - start);
        let mut buffer = vec![0; 128 << 10];
        let mut added = false;
        loop {
            match response.read(&mut buffer) {
                Ok(0) | Err(_) if added => return Ok(()),
                Ok(0) => return Err("the file is shorter than its index says".into()),
                Err(error) => return Err(error.into()),
                Ok(length) => {
                    file.write_all(&buffer[..length])?;
                    progress.advance(length as u64);
                    added = true;
                }
            }
        }
    }

    fn request(&self, url: &Url, start: u64) -> Result<Response, Cause> {
        let request = self.client.get(url.clone());
        let request = self.authorization.iter().fold(request, |request, value| request.header(AUTHORIZATION, value));
        let request = if start > 0 { request.header(RANGE, format!("bytes={start}-")) } else { request };
        Ok(request.send().and_then(Response::error_for_status).map_err(reqwest::Error::without_url)?)
    }
}

fn retry<T>(url: &Url, mut attempt: impl FnMut() -> Result<T, Cause>) -> Result<T, Error> {
    let mut tries = 0;
    loop {
        let source = match attempt() {
            Ok(value) => return Ok(value),
            Err(source) => source,
        };
        tries += 1;
        let status = source.downcast_ref::<reqwest::Error>().and_then(reqwest::Error::status);
        let is_final = status.is_some_and(|status| status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS);
        if is_final || tries == MAX_FRUITLESS_TRIES {
            return Err(Error::Download { url: shown(url), source });
        }
        std::thread::sleep(Duration::from_millis(100 << (2 * tries)));
    }
}

/// The URL without any name and password in it.
pub(crate) fn shown(url: &Url) -> String {
    let mut url = url.clone();
    let _ = (url.set_username(""), url.set_password(None));
    url.into()
}

#[cfg(test)]
mod tests {
    use std::assert_matches;
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    use super::*;
    use crate::Silent;

    const CONTENTS: &[u8] = b"0123456789";

    /// Serves one request for each reply, and gives the offsets that were asked for.
    fn serve(replies: Vec<&'static str>) -> (Wanted, std::thread::JoinHandle<Vec<String>>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/file", listener.local_addr().unwrap()).parse().unwrap();
        let server = std::thread::spawn(move || {
            let answer = |reply: &str| {
                let (mut stream, _) = listener.accept().unwrap();
                let lines: Vec<_> =
                    BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                stream.write_all(reply.as_bytes()).unwrap();
                lines.iter().find_map(|line| line.strip_prefix("range: bytes=")).unwrap_or("all").to_owned()
            };
            replies.into_iter().map(answer).collect()
        });
        (Wanted { url, size: 10, checksum: hash::<Sha256>(CONTENTS).unwrap() }, server)
    }

    fn download(replies: Vec<&'static str>, left_behind: &[u8]) -> (Result<Vec<u8>, Error>, Vec<String>) {
        let folder = tempfile::tempdir().unwrap();
        let (wanted, server) = serve(replies);
        fs::write(folder.path().join(&wanted.checksum), left_behind).unwrap();
        let result = Downloader::new().unwrap().file(&wanted, folder.path(), &Silent);
        (result.map(|path| fs::read(path).unwrap()), server.join().unwrap())
    }

    const WHOLE: &str = "HTTP/1.0 200 OK\r\ncontent-length: 10\r\n\r\n0123456789";
    const FROM_FOUR: &str = "HTTP/1.0 206 Partial\r\ncontent-range: bytes 4-9/10\r\n\r\n456789";

    #[test]
    fn a_download_goes_on_after_a_cut_and_after_a_restart() {
        let (result, asked) = download(vec!["HTTP/1.0 200 OK\r\ncontent-length: 10\r\n\r\n0123", FROM_FOUR], b"");
        assert_eq!((result.unwrap(), asked), (CONTENTS.into(), vec!["all".into(), "4-".into()]));
        assert_eq!(download(vec![FROM_FOUR], b"0123").0.unwrap(), CONTENTS);
        assert_eq!(download(vec![WHOLE], b"0123").0.unwrap(), CONTENTS);
    }

    #[test]
    fn damage_on_disk_is_mended_and_wrong_contents_are_refused() {
        assert_eq!(download(vec![FROM_FOUR, WHOLE], b"XXXX").0.unwrap(), CONTENTS);
        assert_matches!(download(vec!["HTTP/1.0 200 OK\r\n\r\n9876543210"], b"").0, Err(Error::Checksum { .. }));
    }
}
