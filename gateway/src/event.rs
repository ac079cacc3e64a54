//! The account of one request or tunnel, which is handed in when its last byte has passed.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Frame, SizeHint};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use crate::{Body, BoxError, Host, Refusal, Target, lock};

/// It holds no header, query or body.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub host: Host,
    pub port: u16,
    /// The method and the path, unless it was not inspected.
    pub request: Option<(String, String)>,
    pub outcome: Outcome,
    /// The server's own.
    pub status: Option<u16>,
    /// Of bodies, or of a tunnel.
    pub sent: u64,
    pub received: u64,
    /// The guest brought a credential of its own, which did not go on.
    pub dropped_credential: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// With the rule that allowed it.
    Reached(String),
    Refused(Refusal),
    /// It waits for a person. What becomes of it is an event of its own.
    Held(Refusal),
    /// It was allowed, but the server could not be reached or trusted.
    Failed(Refusal),
}

impl Event {
    pub fn new(host: Host, port: u16, outcome: Outcome) -> Self {
        Self { host, port, request: None, outcome, status: None, sent: 0, received: 0, dropped_credential: false }
    }
}

impl Outcome {
    /// What a failure amounts to: a refusal, or else its deepest cause.
    pub(crate) fn of(error: &(dyn std::error::Error + 'static)) -> Self {
        match (error.downcast_ref::<Refusal>(), error.source()) {
            (Some(refusal), _) => Self::Refused(refusal.clone()),
            (None, Some(source)) => Self::of(source),
            (None, None) => Self::Failed(Refusal::new(error.to_string())),
        }
    }
}

pub type Report = Arc<dyn Fn(Event) + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Way {
    Out,
    In,
}

/// Whatever still moves bytes holds one of these. The event is reported when the last is dropped.
#[derive(Clone)]
pub struct Entry(Arc<Open>);

struct Open {
    event: Mutex<Event>,
    report: Report,
    _place: Option<OwnedSemaphorePermit>,
}

impl Entry {
    pub fn open(target: &Target, report: &Report, place: Option<OwnedSemaphorePermit>) -> Self {
        let outcome = Outcome::Failed(Refusal::new("the connection closed before it was answered"));
        let event = Event::new(target.host.clone(), target.port, outcome).into();
        Self(Arc::new(Open { event, report: report.clone(), _place: place }))
    }

    pub fn note(&self, change: impl FnOnce(&mut Event)) {
        change(&mut lock(&self.0.event));
    }

    pub fn count(&self, way: Way, bytes: usize) {
        self.note(|event| match way {
            Way::Out => event.sent += bytes as u64,
            Way::In => event.received += bytes as u64,
        });
    }

    pub fn counted(&self, way: Way, inner: Body) -> Body {
        Counted { inner, entry: self.clone(), way }.boxed_unsync()
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        (self.report)(lock(&self.event).clone());
    }
}

struct Counted {
    inner: Body,
    entry: Entry,
    way: Way,
}

impl hyper::body::Body for Counted {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(context));
        if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            self.entry.count(self.way, data.len());
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
