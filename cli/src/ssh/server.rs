//! An SSH server on this process's standard streams. It runs on the host and the guest never speaks SSH, so whatever
//! the client offers, the guest can reach no agent, display or port of the user's.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::server::{Auth, ChannelOpenHandle, Config, Handler, Msg, Session};
use russh::{Channel, ChannelId, ChannelMsg, ChannelOpenFailure, MethodKind, Pty};
use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use vmrun_protocol::HELPER;
use vmrun_sandbox::Handle;

use super::{queue, session};

const LOOPBACK: [&str; 4] = ["localhost", "127.0.0.1", "::1", "0.0.0.0"];

struct Server {
    sandbox: Handle,
    /// For each session that has yet to start, the way to give it its program.
    waiting: HashMap<ChannelId, oneshot::Sender<Vec<Vec<u8>>>>,
}

pub fn run(sandbox: Handle) -> Result<()> {
    let mut config = Config::default();
    config.keys = vec![Ed25519Keypair::from_seed(&vmrun_sandbox::random()?).into()];
    config.methods = [MethodKind::None][..].into();
    (config.auth_rejection_time, config.inactivity_timeout) = (Duration::ZERO, None);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let streams = tokio::io::join(tokio::io::stdin(), tokio::io::stdout());
        let session = russh::server::run_stream(Arc::new(config), streams, Server { sandbox, waiting: HashMap::new() });
        // A client may leave at any moment, without a word.
        session.await.map(|session| async { drop(session.await) })?.await;
        Ok(())
    });
    runtime.shutdown_background();
    served
}

async fn forward(channel: Channel<Msg>, socket: tokio::net::UnixStream) {
    let ((from_client, to_client), (from_guest, mut to_guest)) = (channel.split(), socket.into_split());
    let mut from_client = queue::of(from_client);
    let upward = async {
        while let Some(ChannelMsg::Data { data }) = from_client.recv().await
            && to_guest.write_all(&data).await.is_ok()
        {}
        let _ = to_guest.shutdown().await;
    };
    let downward = async { drop((to_client.data(from_guest).await, to_client.eof().await)) };
    tokio::join!(upward, downward);
    let _ = to_client.close().await;
}

impl Server {
    fn start(&mut self, id: ChannelId, words: &[&[u8]], session: &mut Session) -> Result<()> {
        let is_new = self
            .waiting
            .remove(&id)
            .is_some_and(|start| start.send(words.iter().map(|word| word.to_vec()).collect()).is_ok());
        Ok(if is_new { session.channel_success(id) } else { session.channel_failure(id) }?)
    }
}

impl Handler for Server {
    type Error = anyhow::Error;

    /// Whoever can run this program can use `vmrun exec` too.
    async fn auth_none(&mut self, _: &str) -> Result<Auth> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<()> {
        let (start, program) = oneshot::channel();
        self.waiting.insert(channel.id(), start);
        tokio::spawn(session::run(self.sandbox.clone(), channel, program));
        reply.accept().await;
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<()> {
        let (sandbox, Some(port)) =
            (self.sandbox.clone(), u16::try_from(port).ok().filter(|_| LOOPBACK.contains(&host)))
        else {
            reply.reject(ChannelOpenFailure::AdministrativelyProhibited).await;
            return Ok(());
        };
        tokio::spawn(async move {
            let connect = spawn_blocking(move || sandbox.connect(port));
            let socket = connect.await.ok().and_then(Result::ok).filter(|socket| socket.set_nonblocking(true).is_ok());
            let Some(socket) = socket.and_then(|socket| tokio::net::UnixStream::from_std(socket).ok()) else {
                return reply.reject(ChannelOpenFailure::ConnectFailed).await;
            };
            reply.accept().await;
            forward(channel, socket).await;
        });
        Ok(())
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<()> {
        Ok(session.channel_success(id)?)
    }

    async fn x11_request(
        &mut self,
        id: ChannelId,
        _: bool,
        _: &str,
        _: &str,
        _: u32,
        session: &mut Session,
    ) -> Result<()> {
        Ok(session.channel_failure(id)?)
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Result<()> {
        self.start(id, &[b"bash"], session)
    }

    async fn exec_request(&mut self, id: ChannelId, line: &[u8], session: &mut Session) -> Result<()> {
        self.start(id, &[b"bash", b"-c", line], session)
    }

    async fn subsystem_request(&mut self, id: ChannelId, name: &str, session: &mut Session) -> Result<()> {
        if name == "sftp" {
            self.start(id, &[HELPER.as_bytes(), b"sftp-server"], session)
        } else {
            Ok(session.channel_failure(id)?)
        }
    }
}
