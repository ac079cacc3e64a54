//! Carries a reply past its meter, in a task of its own.
//!
//! Usage comes at a reply's end. So under a budget the task reads to the end even when the guest has gone or stopped
//! reading. Without one it hangs up too, which stops the model and saves the user money.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use hyper::{Request, Response};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::meter::{Meter, Stage};
use crate::{Body, BoxError};

/// How long in all, under a budget, a guest may keep one reply waiting. A provider would give up on us in the end,
/// before it had sent the usage.
const GUEST_PATIENCE: Duration = Duration::from_secs(30);
/// A reply that is silent for this long is dead, and must not keep its share of the budget.
const MAX_SILENCE: Duration = Duration::from_secs(3600);

pub async fn metered<Sending>(
    mut meter: Meter,
    request: Request<Body>,
    send: impl FnOnce(Request<Body>) -> Sending,
) -> Result<Response<Body>, BoxError>
where
    Sending: Future<Output = Result<Response<Body>, BoxError>> + Send + 'static,
{
    let taken = Arc::new(AtomicBool::new(false));
    let sending = send(request.map(|inner| Watched { inner, taken: taken.clone() }.boxed_unsync()));
    let (mut to_guest, reply) = oneshot::channel();
    tokio::spawn(async move {
        let sent = tokio::select! {
            sent = timeout(MAX_SILENCE, sending) => sent.unwrap_or_else(|silence| Err(silence.into())),
            () = to_guest.closed(), if !meter.has_budget() => Err("the guest hung up".into()),
        };
        match sent {
            Ok(reply) => {
                meter.head(reply.status(), reply.headers());
                let (head, body) = reply.into_parts();
                let (pieces, receiver) = mpsc::channel(4);
                let _ = to_guest.send(Ok(Response::from_parts(head, Relayed(receiver).boxed_unsync())));
                pump(meter, body, pieces).await;
            }
            Err(error) => {
                meter.stage = if taken.load(Ordering::Relaxed) { Stage::Sent } else { Stage::NotSent };
                drop(meter);
                let _ = to_guest.send(Err(error));
            }
        }
    });
    reply.await?
}

/// `None` is the reply's proper end.
type Piece = Option<Result<Frame<Bytes>, BoxError>>;

async fn pump(mut meter: Meter, mut body: Body, guest: mpsc::Sender<Piece>) {
    let reads_on = meter.has_budget();
    let mut guest = Some(guest);
    let mut patience = if reads_on { GUEST_PATIENCE } else { Duration::MAX };
    let last = loop {
        let piece = tokio::select! {
            piece = timeout(MAX_SILENCE, body.frame()) => piece.unwrap_or_else(|silence| Some(Err(silence.into()))),
            () = gone(guest.as_ref()), if !reads_on => return,
        };
        let Some(Ok(frame)) = piece else { break piece };
        frame.data_ref().into_iter().for_each(|chunk| meter.data(chunk));
        if let Some(listening) = &guest {
            let began = Instant::now();
            if !matches!(timeout(patience, listening.send(Some(Ok(frame)))).await, Ok(Ok(()))) {
                guest = None;
            }
            patience = patience.saturating_sub(began.elapsed());
        }
    };
    // The books are settled before the guest learns that the reply is over.
    if last.is_none() {
        meter.end()
    } else {
        drop(meter)
    }
    if let Some(guest) = guest {
        let _ = guest.send(last).await;
    }
}

async fn gone(guest: Option<&mpsc::Sender<Piece>>) {
    if let Some(guest) = guest {
        guest.closed().await;
    }
}

struct Relayed(mpsc::Receiver<Piece>);

impl hyper::body::Body for Relayed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Piece> {
        self.0
            .poll_recv(context)
            .map(|piece| piece.unwrap_or_else(|| Some(Err("the reply was read too slowly".into()))))
    }
}

/// A request's body, which notes that a connection took it. One that never left costs nothing.
struct Watched {
    inner: Body,
    taken: Arc<AtomicBool>,
}

impl hyper::body::Body for Watched {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Piece> {
        self.taken.store(true, Ordering::Relaxed);
        Pin::new(&mut self.inner).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
