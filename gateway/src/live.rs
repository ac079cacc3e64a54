//! The policy of the moment. It is swapped whole, and those who wait on it hear.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::policy::{Handling, Policy};
use crate::{Target, lock};

/// Most clients give up after 30 seconds.
const HOLD_TIME: Duration = Duration::from_secs(25);
/// A guest must not be able to bury the user in questions.
const MAX_OPEN_QUESTIONS: usize = 4;
const MAX_QUESTIONS: usize = 200;

pub struct Live {
    policy: watch::Sender<Arc<Policy>>,
    /// When each question ends or ended. No place is asked about twice.
    questions: Mutex<HashMap<Target, Instant>>,
}

impl Live {
    pub fn new(policy: Policy) -> Self {
        Self { policy: watch::Sender::new(policy.into()), questions: Mutex::default() }
    }

    pub fn now(&self) -> Arc<Policy> {
        self.policy.borrow().clone()
    }

    pub fn replace(&self, policy: Policy) {
        self.policy.send_replace(policy.into());
    }

    /// Waits, if a person is there, for a rule about an unknown target. `ask` runs if nobody is waiting for it yet.
    pub async fn hold(&self, target: &Target, ask: impl FnOnce()) {
        // The rule for any other port would name it, and so open private addresses too. That is not for a button.
        let is_open = |policy: &Policy| policy.asking && policy.is_unknown(target) && matches!(target.port, 80 | 443);
        if !is_open(&self.now()) {
            return;
        }
        let deadline = {
            let (mut questions, now, policy) = (lock(&self.questions), Instant::now(), self.now());
            let open = questions.iter().filter(|(target, end)| **end > now && policy.is_unknown(target)).count();
            if !questions.contains_key(target) && (open >= MAX_OPEN_QUESTIONS || questions.len() >= MAX_QUESTIONS) {
                return;
            }
            *questions.entry(target.clone()).or_insert_with(|| {
                ask();
                now + HOLD_TIME
            })
        };
        let _ = timeout_at(deadline, self.policy.subscribe().wait_for(|policy| !is_open(policy))).await;
    }

    /// Ends when a new policy takes away anything that the one before it allowed for the target.
    pub fn withdrawn(&self, target: Target) -> impl Future<Output = ()> + use<> {
        let mut changes = self.policy.subscribe();
        let mut before = changes.borrow_and_update().clone();
        async move {
            while changes.changed().await.is_ok() {
                let now = changes.borrow_and_update().clone();
                let denies_more = now.denials(&target).any(|rule| !before.deny.contains(rule));
                if before.handling(&target) != Handling::Refuse
                    && (denies_more || now.handling(&target) == Handling::Refuse)
                {
                    return;
                }
                before = now;
            }
        }
    }
}
