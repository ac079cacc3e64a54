//! What happened in a sandbox's latest run. The closing summary and `vmrun report` are both made from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use vmrun_gateway::model::Notice;
use vmrun_workspace::Returned;

use crate::network::Place;
use crate::stored::Stored;

pub(crate) const FILE: &str = "run.json";
const MAX_MODELS: usize = 32;
const MAX_SAMPLES: usize = 512;

/// Times are in seconds since 1970. Text in it may be the guest's.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    pub command: Vec<String>,
    pub started: u64,
    /// `None` while it runs, and for good if its supervisor was killed.
    pub ending: Option<(Ending, u64)>,
    /// The command's, as a shell gives it.
    pub status: Option<u8>,
    pub error: Option<String>,
    /// The end of what a headless command wrote.
    pub last_message: String,
    pub places: Vec<Place>,
    pub spend: Spend,
    /// Stalls, and waits for a usage limit.
    pub incidents: Vec<(u64, String)>,
    pub returned: Returned,
    /// Why the latest work is still only on the sandbox's disk, if it is.
    pub stuck: Option<String>,
    /// Files with secret names that the guest made on a share. They did not reach the user's folder.
    pub shadowed: Vec<String>,
}

impl Stored for Account {
    const FORMAT: u32 = 1;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    Finished,
    Stopped,
    HungUp,
    Timeout,
    Budget,
    GatewayDied,
    Failed,
}

impl Ending {
    /// One word, for scripts.
    pub fn event(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::Stopped | Self::HungUp => "stopped",
            Self::Timeout => "timeout",
            Self::Budget => "budget",
            Self::GatewayDied | Self::Failed => "failed",
        }
    }
}

impl Account {
    /// How it ended, as a phrase. `None` if it has not.
    pub fn outcome(&self) -> Option<String> {
        Some(match (self.ending?.0, self.status) {
            (Ending::Finished, Some(status @ 1..)) => format!("ended with status {status}"),
            (Ending::Finished, _) => "finished".into(),
            (Ending::Stopped, _) => "was stopped".into(),
            (Ending::HungUp, _) => "ended when its caller went away".into(),
            (Ending::Timeout, _) => "was ended by its time limit".into(),
            (Ending::Budget, _) => "was ended because its budget is spent".into(),
            (Ending::GatewayDied, _) => "was ended because its gateway died, which left it without a network".into(),
            (Ending::Failed, _) => "failed".into(),
        })
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Spend {
    pub total: Used,
    pub by_model: BTreeMap<String, Used>,
    /// The total at moments along the way.
    pub over_time: Vec<(u64, Used)>,
    pub budget: Option<f64>,
    /// A subscription paid, so the dollars are what the API's list prices would have come to.
    pub at_list_prices: bool,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Used {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub dollars: f64,
}

impl Used {
    pub fn tokens(&self) -> u64 {
        [self.output_tokens, self.cache_read_tokens, self.cache_write_tokens]
            .into_iter()
            .fold(self.input_tokens, u64::saturating_add)
    }

    fn add(&mut self, more: Self) {
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.cache_read_tokens = self.cache_read_tokens.saturating_add(more.cache_read_tokens);
        self.cache_write_tokens = self.cache_write_tokens.saturating_add(more.cache_write_tokens);
        // JSON has no infinity.
        self.dollars = (self.dollars + more.dollars.max(0.0)).min(1e15);
    }
}

impl Spend {
    pub(crate) fn add(&mut self, notice: &Notice, now: u64) {
        let &Notice::Usage { ref model, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, dollars } =
            notice
        else {
            return;
        };
        let used = Used { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, dollars };
        self.total.add(used);
        let model = format!("{model:.80}");
        let has_room = self.by_model.len() < MAX_MODELS || self.by_model.contains_key(&model);
        self.by_model.entry(if has_room { model } else { "others".into() }).or_default().add(used);
        self.over_time.push((now, self.total));
        if self.over_time.len() > MAX_SAMPLES {
            // The point that is nearest to its neighbours says least.
            let gap = |index: &usize| self.over_time[index + 1].0.abs_diff(self.over_time[index - 1].0);
            (1..MAX_SAMPLES).min_by_key(gap).map(|index| self.over_time.remove(index));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_keeps_its_totals_and_the_whole_of_its_curve_in_bounded_room() {
        let mut spend = Spend::default();
        for second in 0..5000 {
            let model = second.to_string();
            let usage = Notice::Usage {
                model,
                input_tokens: 2,
                output_tokens: 1,
                cache_read_tokens: 0,
                cache_write_tokens: 0,
                dollars: 0.5,
            };
            spend.add(&usage, second);
        }
        assert_eq!((spend.total.tokens(), spend.total.dollars), (15_000, 2500.0));
        assert_eq!((spend.by_model.len(), spend.over_time.len()), (MAX_MODELS + 1, MAX_SAMPLES));
        assert!(spend.over_time.windows(2).all(|pair| pair[1].0 - pair[0].0 < 40));
    }
}
