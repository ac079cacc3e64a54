//! What each provider's replies say of their own usage.

use serde_json::Value;

use crate::model::Format;
use crate::model::prices::Used;

/// Keys under which a model's output arrives.
const OUTPUT_KEYS: [&str; 6] = ["arguments", "content", "delta", "partial_json", "text", "thinking"];

#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    pub used: Used,
    /// The provider has given its last figures.
    pub is_final: bool,
    pub failed: bool,
    pub model: Option<String>,
    pub output_bytes: u64,
    pub usage_limit: Option<Reset>,
}

#[derive(Debug, PartialEq)]
pub enum Reset {
    At(u64),
    After(u64),
}

impl Reading {
    pub fn take(&mut self, format: Format, event: &Value) {
        // A stream's events wrap the object that a plain reply is.
        let reply = ["message", "response"].iter().map(|key| &event[key]).find(|inner| inner.is_object());
        let reply = reply.unwrap_or(event);
        if let Some(model) = reply["model"].as_str().or(reply["modelVersion"].as_str()).filter(|name| !name.is_empty())
        {
            self.model = Some(model.chars().take(100).collect());
        }
        let error = &reply["error"];
        self.failed |= error.is_object() || event["type"] == "error";
        if error["type"] == "usage_limit_reached" {
            let after = error["resets_in_seconds"].as_u64().map(Reset::After);
            self.usage_limit = error["resets_at"].as_u64().map(Reset::At).or(after);
        }
        // Responses repeats its output in whole items, and the request in its first event.
        if format != Format::OpenaiResponses || event["delta"].is_string() {
            self.output_bytes += output_bytes(event);
        }
        match format {
            Format::Anthropic => self.anthropic(event, &reply["usage"]),
            Format::OpenaiResponses => self.responses(event, reply),
            Format::OpenaiChat => self.openai(&reply["usage"], "prompt_tokens", "completion_tokens"),
            Format::Gemini => self.gemini(reply),
            Format::Kiro | Format::Account | Format::Other => {}
        }
    }

    /// Later figures are running totals, and may leave out what has not changed.
    fn anthropic(&mut self, event: &Value, usage: &Value) {
        // The totals leave out steps such as compacting the conversation, which `iterations` lists with the rest.
        let total = |pointer: &str| {
            let steps = items(&usage["iterations"]).map(|step| count(step, pointer));
            count(usage, pointer).max(steps.fold(0, u64::saturating_add))
        };
        let used = &mut self.used;
        let writes = total("/cache_creation_input_tokens").max(used.cache_write.saturating_add(used.long_cache_write));
        used.long_cache_write = used.long_cache_write.max(total("/cache_creation/ephemeral_1h_input_tokens"));
        used.cache_write = writes.saturating_sub(used.long_cache_write);
        used.input = used.input.max(total("/input_tokens"));
        used.output = used.output.max(total("/output_tokens"));
        used.cache_read = used.cache_read.max(total("/cache_read_input_tokens"));
        used.searches = used.searches.max(total("/server_tool_use/web_search_requests"));
        self.is_final |= usage["output_tokens"].is_u64() && event["type"] != "message_start";
    }

    fn responses(&mut self, event: &Value, reply: &Value) {
        let is_search = |item: &&Value| item["type"] == "web_search_call";
        self.used.searches += u64::from(event["type"] == "response.output_item.done" && is_search(&&event["item"]));
        self.used.searches = self.used.searches.max(items(&reply["output"]).filter(is_search).count() as u64);
        self.openai(&reply["usage"], "input_tokens", "output_tokens");
    }

    /// The input's count includes what was cached.
    fn openai(&mut self, usage: &Value, input: &str, output: &str) {
        let (Some(prompt), Some(output)) = (usage[input].as_u64(), usage[output].as_u64()) else { return };
        let details = &usage[format!("{input}_details")];
        let (cache_read, cache_write) = (count(details, "/cached_tokens"), count(details, "/cache_write_tokens"));
        let input = prompt.saturating_sub(cache_read).saturating_sub(cache_write);
        // Some servers count reasoning only in the total.
        let output = output.max(count(usage, "/total_tokens").saturating_sub(prompt));
        self.used = Used { input, output, cache_read, cache_write, ..self.used };
        self.is_final = prompt > 0;
    }

    /// The prompt's count includes what was cached. Thoughts and tools' prompts come on top.
    fn gemini(&mut self, reply: &Value) {
        let queries = |candidate: &Value| items(&candidate["groundingMetadata"]["webSearchQueries"]).count() as u64;
        self.used.searches = self.used.searches.max(items(&reply["candidates"]).map(queries).sum());
        let usage = &reply["usageMetadata"];
        let Some(prompt) = usage["promptTokenCount"].as_u64() else { return };
        let cache_read = count(usage, "/cachedContentTokenCount");
        let input = prompt.saturating_sub(cache_read).saturating_add(count(usage, "/toolUsePromptTokenCount"));
        let output = count(usage, "/candidatesTokenCount").saturating_add(count(usage, "/thoughtsTokenCount"));
        self.used = Used { input, output, cache_read, ..self.used };
        self.is_final |= items(&reply["candidates"]).any(|candidate| candidate["finishReason"].is_string())
            || reply["promptFeedback"]["blockReason"].is_string();
    }
}

fn count(value: &Value, pointer: &str) -> u64 {
    value.pointer(pointer).and_then(Value::as_u64).unwrap_or(0)
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn output_bytes(value: &Value) -> u64 {
    let of_field = |(key, value): (&String, &Value)| match value {
        Value::String(text) if OUTPUT_KEYS.contains(&key.as_str()) => text.len() as u64,
        _ => output_bytes(value),
    };
    value.as_object().map_or_else(|| items(value).map(output_bytes).sum(), |fields| fields.iter().map(of_field).sum())
}
