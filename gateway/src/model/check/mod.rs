//! Finds what in a request would make the provider contact a host of the guest's choosing, and what the request can
//! cost. Tools are judged by lists of the harmless ones, so a new one is refused until it is known.

mod anthropic;
mod gemini;
mod openai;
#[cfg(test)]
mod tests;
mod walk;

use hyper::Method;
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};

use self::walk::{Field, Object, Verdict, fold, walk};
use super::Format;
use crate::Refusal;

/// What a request that sets no limit is taken to allow.
const DEFAULT_OUTPUT_TOKENS: u64 = 128_000;

/// Kiro's host takes every operation at one path.
const KIRO_OPERATIONS: [&str; 4] = ["GenerateAssistantResponse", "GetProfile", "GetUsageLimits", "ListAvailableModels"];

/// What may run at the provider.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Tools {
    pub web_search: bool,
    /// From the setting `provider-tools`, such as `web_fetch`.
    pub named: Vec<String>,
}

/// What a request asks a model for, as far as its price goes.
#[derive(Debug, Default)]
pub struct Order {
    pub model: String,
    /// The speed, service tier and region that it names.
    pub modes: Vec<String>,
    pub body_bytes: u64,
    /// It goes on from a conversation that the provider has stored, so its size says nothing.
    pub continues: bool,
    pub streamed: bool,
    /// Its reply will not say what it used.
    pub omits_usage: bool,
    output_limit: Option<u64>,
    answers: u64,
}

impl Order {
    pub fn max_output_tokens(&self) -> u64 {
        self.output_limit.unwrap_or(DEFAULT_OUTPUT_TOKENS).saturating_mul(self.answers.max(1))
    }

    /// Reads the top-level fields that the formats share.
    fn read(&mut self, top: &Object<'_>) -> Verdict {
        self.model = top.text("model")?.unwrap_or_default().into();
        self.streamed = top.get("stream")?.is_some_and(|stream| *stream != Field::Flag(false));
        for name in ["speed", "servicetier", "inferencegeo"] {
            self.modes.extend(top.text(name)?.map(Into::into));
        }
        Ok(())
    }

    fn read_limit(&mut self, object: &Object<'_>, key: &str) -> Verdict {
        if let Some(Field::Count(limit @ 1..)) = object.exactly(key)? {
            self.output_limit = self.output_limit.max(Some(*limit));
        }
        Ok(())
    }

    fn read_answers(&mut self, object: &Object<'_>, name: &str) -> Verdict {
        match object.get(name)? {
            Some(Field::Count(answers)) => self.answers = self.answers.max(*answers),
            Some(_) => return Err(format!("its body has a {name:?} that is not a count")),
            None => {}
        }
        Ok(())
    }
}

/// Gives nothing for a request that is not metered.
pub fn request(format: Format, head: &Parts, body: &[u8], tools: &Tools) -> Result<Option<Order>, Refusal> {
    judge(format, head, body, tools).map_err(Refusal::new)
}

fn judge(format: Format, head: &Parts, body: &[u8], tools: &Tools) -> Verdict<Option<Order>> {
    let path = head.uri.path();
    if format == Format::Kiro {
        kiro_operation(head)?;
    }
    if head.method == Method::GET && body.is_empty() {
        return Ok(None);
    }
    let mut order = Order { body_bytes: body.len() as u64, ..Order::default() };
    match format {
        Format::Anthropic => anthropic::check(body, tools, &mut order)?,
        Format::OpenaiResponses => openai::check_responses(body, tools, &mut order)?,
        Format::OpenaiChat => openai::check_chat(body, tools, &mut order)?,
        Format::Gemini => gemini::check(path, body, tools, &mut order)?,
        Format::Kiro | Format::Account | Format::Other => return walk(body, &[], &mut |_| Ok(())).map(|()| None),
    }
    let only_counts = path.ends_with("/count_tokens") || path.ends_with(":countTokens");
    Ok((!only_counts).then_some(order))
}

fn kiro_operation(head: &Parts) -> Verdict {
    let targets: Vec<_> = head.headers.get_all("x-amz-target").iter().map(|value| value.to_str().ok()).collect();
    match targets[..] {
        [] if head.uri.path() != "/" => Ok(()),
        [Some(target)] if target.split_once('.').is_some_and(|(_, name)| KIRO_OPERATIONS.contains(&name)) => Ok(()),
        _ => Err(format!("its operation is none of {}", KIRO_OPERATIONS.join(", "))),
    }
}

impl Tools {
    /// `name` may end in a date, which the setting may leave out.
    fn allow(&self, name: &str, danger: &str) -> Verdict {
        let undated = name.trim_end_matches(|last: char| last.is_ascii_digit() || last == '_');
        if self.named.iter().any(|allowed| [fold(name), fold(undated)].contains(&fold(allowed))) {
            return Ok(());
        }
        Err(format!("{danger}; `provider-tools = [{undated:?}]` in the user's config.toml allows that"))
    }

    fn allow_tool(&self, name: &str) -> Verdict {
        let short: String = name.chars().take(60).collect();
        self.allow(&short, &format!("the tool {short:?} would run at the provider, outside the network rules"))
    }

    fn allow_url(&self) -> Verdict {
        self.allow("file_url", "the provider would fetch an image or a document that the request only names")
    }

    fn allow_search(&self) -> Verdict {
        if self.web_search { Ok(()) } else { self.allow("web_search", "web search is off under `--net locked`") }
    }
}
