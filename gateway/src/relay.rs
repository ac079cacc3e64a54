//! Bytes that are passed on without being read as HTTP: a tunnel, or a connection after an upgrade.

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::event::{Entry, Way};
use crate::mask::Masker;
use crate::upstream::Stream;
use crate::{BoxError, Host, Refusal};

/// A stream starts with a small buffer, because most are idle, and earns the large one by filling it.
const SMALL_BYTES: usize = 4 << 10;
const LARGE_BYTES: usize = 128 << 10;
const MAX_HELLO_BYTES: usize = 64 << 10;
pub const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Default)]
pub struct Checks {
    /// If the guest speaks TLS, the name that it must ask for.
    pub server_name: Option<Host>,
    /// What must not reach the guest.
    pub masks: Vec<Masker>,
}

/// The end of each direction is passed on by itself, as TCP does.
pub async fn both_ways(guest: impl Stream, server: impl Stream, entry: &Entry, checks: Checks) -> Result<(), BoxError> {
    let ((mut from_guest, to_guest), (from_server, to_server)) = (tokio::io::split(guest), tokio::io::split(server));
    let outward = async {
        let start = match &checks.server_name {
            Some(host) => checked_start(&mut from_guest, host).await?,
            None => Vec::new(),
        };
        // A server that stops reading may still have something to say.
        let _ = pump(AsyncReadExt::chain(&start[..], from_guest), to_server, entry, Way::Out, Vec::new()).await;
        Ok::<_, BoxError>(())
    };
    let inward = async { Ok(pump(from_server, to_guest, entry, Way::In, checks.masks).await?) };
    tokio::try_join!(outward, inward).map(drop)
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    entry: &Entry,
    way: Way,
    mut masks: Vec<Masker>,
) -> std::io::Result<()> {
    let mut buffer = Vec::with_capacity(SMALL_BYTES);
    loop {
        buffer.clear();
        let length = from.read_buf(&mut buffer).await?;
        entry.count(way, length);
        let was_full = length == buffer.capacity();
        for mask in &mut masks {
            buffer = mask.push(&buffer);
            buffer.extend(if length == 0 { mask.finish() } else { Vec::new() });
        }
        to.write_all(&buffer).await?;
        if length == 0 {
            return to.shutdown().await;
        }
        to.flush().await?;
        buffer.clear();
        buffer.reserve_exact(if was_full { LARGE_BYTES } else { SMALL_BYTES });
    }
}

/// The guest's first bytes. One address often serves many sites, and the handshake's name chooses among them.
async fn checked_start(guest: &mut (impl AsyncRead + Unpin), host: &Host) -> Result<Vec<u8>, BoxError> {
    let (mut start, mut acceptor, mut parsed) = (Vec::with_capacity(SMALL_BYTES), Acceptor::default(), 0);
    while guest.read_buf(&mut start).await? > 0 && start.len() <= MAX_HELLO_BYTES {
        if start[0] != TLS_HANDSHAKE {
            return Ok(start);
        }
        while parsed < start.len() {
            parsed += acceptor.read_tls(&mut &start[parsed..])?;
            match acceptor.accept().map_err(|_| Refusal::new("its TLS handshake cannot be read"))? {
                Some(hello) => return Ok(check_name(hello.client_hello().server_name(), host).map(|()| start)?),
                None => continue,
            }
        }
    }
    if start.is_empty() { Ok(start) } else { Err(Refusal::new("its TLS handshake cannot be read").into()) }
}

/// Clients send no name when they dial an address.
pub fn check_name(name: Option<&str>, host: &Host) -> Result<(), Refusal> {
    let agrees = name.map_or(host.address().is_some(), |name| name.parse().as_ref() == Ok(host));
    if agrees {
        Ok(())
    } else {
        Err(Refusal::new("the TLS handshake names another host than the one that was dialled"))
    }
}
