//! Watches one reply pass, and charges for it when it is dropped, so that no way of ending is free.

mod events;
mod reading;

use std::time::UNIX_EPOCH;

use hyper::{HeaderMap, StatusCode};

use self::events::Events;
use self::reading::{Reading, Reset};
use super::Format;
use super::ledger::Ticket;

/// For estimates. Prose has about four, and code fewer.
const BYTES_PER_TOKEN: u64 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    NotSent,
    Sent,
    /// The provider answered with an error, which it does not bill.
    Declined,
    Answering,
    Ended,
}

pub struct Meter {
    format: Format,
    ticket: Ticket,
    events: Events,
    reading: Reading,
    pub stage: Stage,
}

impl Meter {
    pub fn new(format: Format, ticket: Ticket) -> Self {
        Self { format, ticket, events: Events::default(), reading: Reading::default(), stage: Stage::NotSent }
    }

    pub fn has_budget(&self) -> bool {
        self.ticket.has_budget()
    }

    pub fn head(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.stage = if status.is_success() { Stage::Answering } else { Stage::Declined };
        // A 429 without these only asks for a slower pace.
        let unified = |name: &str| headers.get(format!("anthropic-ratelimit-unified-{name}"))?.to_str().ok();
        if status == StatusCode::TOO_MANY_REQUESTS
            && unified("status") == Some("rejected")
            && let Some(Ok(resets_at)) = unified("reset").map(str::parse)
        {
            self.ticket.usage_limit(resets_at);
        }
    }

    pub fn data(&mut self, chunk: &[u8]) {
        self.events.push(chunk, &mut |event| self.reading.take(self.format, event));
    }

    pub fn end(mut self) {
        if self.stage == Stage::Answering {
            self.stage = Stage::Ended;
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.events.flush(&mut |event| self.reading.take(self.format, event));
        let Reading { mut used, is_final, failed, ref model, output_bytes, ref usage_limit } = self.reading;
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        match *usage_limit {
            Some(Reset::At(time)) => self.ticket.usage_limit(time),
            Some(Reset::After(seconds)) => self.ticket.usage_limit(now.saturating_add(seconds)),
            None => {}
        }
        let failed_at_once = failed && used.prompt() == 0 && output_bytes == 0;
        if matches!(self.stage, Stage::NotSent | Stage::Declined) || failed_at_once {
            return;
        }
        if !is_final {
            let order = &self.ticket.order;
            if used.prompt() == 0 {
                used.input = order.body_bytes.div_ceil(BYTES_PER_TOKEN);
            }
            // A stream that broke shows how far it got. Anything else may have run to its limit unseen.
            let broke_off = failed || order.streamed && self.stage != Stage::Ended;
            let hidden = if self.has_budget() && !broke_off { order.max_output_tokens() } else { 0 };
            used.output = used.output.max(output_bytes.div_ceil(BYTES_PER_TOKEN)).max(hidden);
        }
        self.ticket.charge(model.as_deref(), &used);
    }
}
