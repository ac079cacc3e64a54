//! What a client has sent on one channel, and the guest has yet to take.
//!
//! The library gives a client more credit as data arrives, and stops the whole connection, output too, while a channel's
//! own queue is full. That slows a fast sender down, as it should. But a guest that waits for its output to be read
//! would wait for ever, so a channel that stands still is read on into memory.

use std::time::Duration;

use russh::{ChannelMsg, ChannelReadHalf};
use tokio::sync::mpsc;

const PATIENCE: Duration = Duration::from_millis(100);
/// A message has 32 KiB at most. Past this many, the channel is closed.
const MAX_HELD: usize = 32_768;

pub fn of(mut channel: ChannelReadHalf) -> mpsc::Receiver<ChannelMsg> {
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let (mut held, mut is_open, mut is_stalled) = (std::collections::VecDeque::new(), true, false);
        while (is_open || !held.is_empty()) && held.len() < MAX_HELD {
            tokio::select! {
                biased;
                room = sender.reserve(), if !held.is_empty() => {
                    let Some((room, message)) = room.ok().zip(held.pop_front()) else { return };
                    room.send(message);
                    is_stalled = false;
                }
                message = channel.wait(), if is_open && (held.is_empty() || is_stalled) => match message {
                    Some(ChannelMsg::WindowAdjusted { .. }) => {}
                    Some(message) => held.push_back(message),
                    None => is_open = false,
                },
                () = tokio::time::sleep(PATIENCE), if !held.is_empty() && !is_stalled => is_stalled = true,
            }
        }
    });
    receiver
}
