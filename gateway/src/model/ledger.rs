//! The money: what has been spent, and the most that the requests under way could add.
//!
//! A request starts only while those two together are under the budget. So however many the guest sends at once, the
//! budget is passed by no more than the last one costs.

use std::sync::Arc;

use tokio::sync::watch;

use super::check::Order;
use super::prices::Used;
use super::{Notice, Prices};
use crate::Refusal;

/// Each holds up to one event of its reply in memory. More wait their turn.
const MAX_UNDER_WAY: usize = 32;
/// The largest context of any model.
const MAX_PROMPT_TOKENS: u64 = 1 << 20;

pub struct Ledger {
    budget: Option<f64>,
    prices: Prices,
    notify: Box<dyn Fn(Notice) + Send + Sync>,
    books: watch::Sender<Books>,
}

#[derive(Default)]
struct Books {
    spent: f64,
    /// One amount for each request under way.
    set_aside: Vec<f64>,
    told_spent: bool,
}

/// A request's place among those under way, until it is dropped.
pub struct Ticket {
    ledger: Arc<Ledger>,
    pub order: Order,
    set_aside: f64,
}

impl Ledger {
    pub fn new(budget: Option<f64>, prices: Prices, notify: Box<dyn Fn(Notice) + Send + Sync>) -> Self {
        Self { budget, prices, notify, books: watch::Sender::default() }
    }

    pub fn has_budget(&self) -> bool {
        self.budget.is_some()
    }

    pub async fn admit(self: &Arc<Self>, order: Order) -> Result<Ticket, Refusal> {
        if order.omits_usage && self.has_budget() {
            return Err(Refusal::new("under a budget, a stream must set `stream_options.include_usage`"));
        }
        // A token is at least a byte, and no token of a prompt costs more than a long write to the cache.
        let prompt = if order.continues { MAX_PROMPT_TOKENS } else { order.body_bytes.min(MAX_PROMPT_TOKENS) };
        let most = Used { long_cache_write: prompt, output: order.max_output_tokens(), ..Used::default() };
        let set_aside = self.prices.dollars(&[&order.model], &order.modes, &most);
        let mut changes = self.books.subscribe();
        loop {
            if self.is_spent() {
                return Err(Refusal::new(
                    "the sandbox's budget is spent; the user can resume it with a higher --budget",
                ));
            }
            let admitted = self.books.send_if_modified(|books| {
                let promised = books.spent + books.set_aside.iter().sum::<f64>();
                let fits = books.set_aside.len() < MAX_UNDER_WAY && self.budget.is_none_or(|budget| promised < budget);
                books.set_aside.extend(fits.then_some(set_aside));
                fits
            });
            if admitted {
                return Ok(Ticket { ledger: self.clone(), order, set_aside });
            }
            // The sender is ours, so this ends only with a change.
            let _ = changes.changed().await;
        }
    }

    /// Also says so, the first time.
    fn is_spent(&self) -> bool {
        let has_room = self.budget.is_none_or(|budget| self.books.borrow().spent < budget);
        if !has_room && self.books.send_if_modified(|books| !std::mem::replace(&mut books.told_spent, true)) {
            (self.notify)(Notice::BudgetSpent);
        }
        !has_room
    }
}

impl Ticket {
    pub fn has_budget(&self) -> bool {
        self.ledger.has_budget()
    }

    pub fn usage_limit(&self, resets_at: u64) {
        (self.ledger.notify)(Notice::UsageLimit { resets_at });
    }

    /// `served_by` is the model that the reply names, which an alias in the request does not show.
    pub fn charge(&self, served_by: Option<&str>, used: &Used) {
        let Self { ledger, order, .. } = self;
        let model = served_by.unwrap_or(&order.model);
        let dollars = ledger.prices.dollars(&[model, &order.model], &order.modes, used);
        ledger.books.send_modify(|books| books.spent += dollars);
        (ledger.notify)(Notice::Usage {
            model: model.into(),
            input_tokens: used.input,
            output_tokens: used.output,
            cache_read_tokens: used.cache_read,
            cache_write_tokens: used.cache_write.saturating_add(used.long_cache_write),
            dollars,
        });
        ledger.is_spent();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.ledger.books.send_modify(|books| {
            if let Some(index) = books.set_aside.iter().position(|amount| amount.total_cmp(&self.set_aside).is_eq()) {
                books.set_aside.swap_remove(index);
            }
        });
    }
}
