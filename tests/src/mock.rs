//! An HTTPS server on loopback that records what reaches it. It takes one request on each connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

static AUTHORITY: LazyLock<CertifiedIssuer<'static, KeyPair>> = LazyLock::new(|| {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "mock authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
});

pub fn authority_pem() -> String {
    AUTHORITY.pem()
}

pub fn certify(host: &str) -> (rcgen::Certificate, KeyPair) {
    let key = KeyPair::generate().unwrap();
    (CertificateParams::new([host.to_owned()]).unwrap().signed_by(&key, &AUTHORITY).unwrap(), key)
}

#[derive(Debug, Clone)]
pub struct Request {
    /// The method and the target.
    pub line: String,
    /// Each as `name: value`, with the name in lower case.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|header| header.strip_prefix(name)?.strip_prefix(": "))
    }
}

pub struct Mock {
    pub port: u16,
    connections: Arc<AtomicUsize>,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// `answer` writes the whole reply. Closing the connection ends its body.
    pub fn start(
        host: &str,
        answer: impl Fn(&Request, &mut dyn Write) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (certificate, key) = certify(host);
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        #[expect(deprecated, reason = "the product uses this provider too")]
        let builder = ServerConfig::builder();
        let config =
            Arc::new(builder.with_no_client_auth().with_single_cert(vec![certificate.into()], key.into()).unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { port: listener.local_addr().unwrap().port(), connections: Arc::default(), requests: Arc::default() };
        let (connections, requests, answer) = (mock.connections.clone(), mock.requests.clone(), Arc::new(answer));
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::SeqCst);
                let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), socket);
                let (requests, answer) = (requests.clone(), answer.clone());
                thread::spawn(move || -> io::Result<()> {
                    let request = read_request(&mut stream)?;
                    requests.lock().unwrap().push(request.clone());
                    answer(&request, &mut stream)?;
                    stream.conn.send_close_notify();
                    stream.flush()
                });
            }
        });
        mock
    }

    /// Answers every request with `text`.
    pub fn saying(host: &str, text: &'static str) -> Self {
        Self::start(host, move |_, reply| write!(reply, "{}{text}", head("text/plain")))
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

pub fn head(content_type: &str) -> String {
    format!("HTTP/1.1 200 OK\r\ncontent-type: {content_type}\r\nconnection: close\r\n\r\n")
}

fn read_request(stream: &mut StreamOwned<ServerConnection, TcpStream>) -> io::Result<Request> {
    let mut reader = BufReader::new(stream);
    let line = read_line(&mut reader)?.trim_end_matches(" HTTP/1.1").to_owned();
    let mut request = Request { line, headers: Vec::new(), body: Vec::new() };
    while let Some((name, value)) = read_line(&mut reader)?.split_once(':') {
        request.headers.push(format!("{}:{value}", name.to_lowercase()));
    }
    if request.header("transfer-encoding").is_some() {
        while let Ok(length @ 1..) = u64::from_str_radix(&read_line(&mut reader)?, 16) {
            (&mut reader).take(length).read_to_end(&mut request.body)?;
            read_line(&mut reader)?;
        }
        read_line(&mut reader)?;
    }
    let length = request.header("content-length").map_or(0, |length| length.parse().unwrap());
    reader.take(length).read_to_end(&mut request.body)?;
    Ok(request)
}

fn read_line(reader: &mut impl BufRead) -> io::Result<String> {
    reader.lines().next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
}
