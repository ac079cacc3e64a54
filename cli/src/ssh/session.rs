//! One SSH session, as a command in the sandbox.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result};
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelWriteHalf};
use tokio::sync::mpsc::Receiver;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use vmrun_protocol::process::{Input, Stream, Streams, WindowSize};
use vmrun_sandbox::Handle;
use vmrun_sandbox::screen::Filter;
use vmrun_sandbox::supervisor::{Connection, InputSender, Report};

use super::queue;
use crate::{OWN_FAILURE, say};

/// `program` comes once the client has said what to run.
pub async fn run(sandbox: Handle, channel: Channel<Msg>, program: oneshot::Receiver<Vec<Vec<u8>>>) {
    let (from_client, to_client) = channel.split();
    let mut from_client = queue::of(from_client);
    let status = match start(sandbox, &mut from_client, program).await {
        Ok((connection, has_terminal)) => {
            tokio::spawn(pass_input(from_client, connection.input.clone()));
            pass_output(connection, has_terminal, &to_client).await
        }
        Err(error) => Err(error),
    };
    if let Err(error) = &status {
        let _ = to_client.extended_data_bytes(1, format!("vmrun: {}\r\n", say::inert(&format!("{error:#}")))).await;
    }
    let _ = to_client.exit_status(status.unwrap_or(OWN_FAILURE).into()).await;
    let _ = (to_client.eof().await, to_client.close().await);
}

async fn start(
    sandbox: Handle,
    client: &mut Receiver<ChannelMsg>,
    program: oneshot::Receiver<Vec<Vec<u8>>>,
) -> Result<(Connection, bool)> {
    let (mut streams, mut words) = (Streams::default(), Vec::<OsString>::new());
    loop {
        match client.recv().await.context("the client left")? {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                streams = Streams::terminal(size(row_height, col_width));
                words = vec!["env".into(), format!("TERM={term}").into()];
            }
            ChannelMsg::RequestShell { .. } | ChannelMsg::Exec { .. } => break,
            ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => break,
            _ => {}
        }
    }
    words.extend(program.await?.into_iter().map(OsString::from_vec));
    let connection =
        spawn_blocking(move || sandbox.exec_in(vmrun_protocol::USER_HOME.into(), words, streams)).await??;
    Ok((connection.context("the sandbox has stopped")?, streams.interactive()))
}

fn size(rows: u32, columns: u32) -> WindowSize {
    let [rows, columns] = [rows, columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    WindowSize { rows, columns }
}

async fn pass_input(mut client: Receiver<ChannelMsg>, sender: InputSender) {
    while let Some(message) = client.recv().await {
        let input = match message {
            ChannelMsg::Data { data } => Input::Data(data.into()),
            ChannelMsg::Eof => Input::End,
            ChannelMsg::WindowChange { col_width, row_height, .. } => Input::Resize(size(row_height, col_width)),
            ChannelMsg::Close => break,
            _ => continue,
        };
        let sender = sender.clone();
        let _ = spawn_blocking(move || sender.send(&input)).await;
    }
    sender.leave();
}

/// Standard output is filtered only on a terminal, since it may be a file's bytes. Errors are always for a person.
async fn pass_output(mut connection: Connection, has_terminal: bool, client: &ChannelWriteHalf<Msg>) -> Result<u8> {
    let (mut screen, mut errors) = (has_terminal.then(Filter::default), Filter::for_replay());
    let (sender, mut reports) = tokio::sync::mpsc::channel(4);
    std::thread::spawn(move || while sender.blocking_send(connection.receive()).is_ok() {});
    loop {
        match reports.recv().await.context("the sandbox has stopped")?? {
            Report::Output(Stream::Stdout, bytes) => match &mut screen {
                Some(filter) => client.data_bytes(filter.pass(&bytes)).await?,
                None => client.data_bytes(bytes).await?,
            },
            Report::Output(Stream::Stderr, bytes) => client.extended_data_bytes(1, errors.pass(&bytes)).await?,
            Report::Finished(summary) => {
                if let Some(filter) = screen {
                    client.data_bytes(filter.reset()).await?;
                }
                return Ok(summary.exit?.status());
            }
            Report::Detached => anyhow::bail!("the command was cut off"),
            _ => {}
        }
    }
}
