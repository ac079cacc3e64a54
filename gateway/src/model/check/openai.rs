//! OpenAI's two formats: Responses, and Chat Completions.

use super::walk::{Field, Object, Verdict, walk};
use super::{Order, Tools};

/// Tools that run in the guest, group others, or search the request's own list.
const HARMLESS_TOOLS: [&str; 9] = [
    "apply_patch",
    "computer",
    "computer_use_preview",
    "custom",
    "function",
    "local_shell",
    "namespace",
    "shell",
    "tool_search",
];
/// A tool's arguments, and schemas.
const DATA: [&str; 4] = ["arguments", "outputschema", "parameters", "schema"];
const URL_KEYS: [&str; 4] = ["audiourl", "fileurl", "imageurl", "videourl"];

pub fn check_responses(body: &[u8], tools: &Tools, order: &mut Order) -> Verdict {
    walk(body, &DATA, &mut |object| {
        if object.under.is_none() {
            if object.get("background")?.is_some_and(|background| *background != Field::Flag(false)) {
                return Err("it would run in the background, where its cost is not seen".into());
            }
            if object.has("prompt")? {
                tools.allow("stored_prompt", "a stored prompt can bring tools that the request does not show")?;
            }
            order.continues |= object.has("previousresponseid")? || object.has("conversation")?;
            order.read(object)?;
            order.read_limit(object, "max_output_tokens")?;
        }
        order.continues |= object.under == Some("input") && object.text("type")? == Some("item_reference");
        check_anywhere(object, tools)
    })
}

pub fn check_chat(body: &[u8], tools: &Tools, order: &mut Order) -> Verdict {
    let mut asks_for_usage = false;
    walk(body, &DATA, &mut |object| {
        match object.under {
            None => {
                if object.has("websearchoptions")? {
                    allow_live_search(tools)?;
                }
                order.read(object)?;
                order.omits_usage = order.streamed && !asks_for_usage;
                order.read_limit(object, "max_tokens")?;
                order.read_limit(object, "max_completion_tokens")?;
                order.read_answers(object, "n")?;
            }
            Some("streamoptions") => asks_for_usage = object.exactly("include_usage")? == Some(&Field::Flag(true)),
            Some(_) => {}
        }
        check_anywhere(object, tools)
    })
}

/// Tools are also listed inside the conversation, and inside other tools.
fn check_anywhere(object: &Object<'_>, tools: &Tools) -> Verdict {
    let is_inline = |field: &Field| matches!(field, Field::Text(url) if url.starts_with("data:"));
    for key in URL_KEYS {
        if object.get(key)?.is_some_and(|field| *field != Field::Object && !is_inline(field)) {
            tools.allow_url()?;
        }
    }
    // Base64 has no colon.
    if object.has("fileid")?
        || object.text("filedata")?.is_some_and(|data| data.contains(':') && !data.starts_with("data:"))
    {
        tools.allow_url()?;
    }
    match object.under {
        Some(key) if URL_KEYS.contains(&key) && !object.get("url")?.is_some_and(is_inline) => tools.allow_url(),
        Some("environment") if object.text("type")?.is_some_and(|kind| kind != "local") => {
            tools.allow_tool("hosted_shell")
        }
        Some("tools") => match object.text("type")?.unwrap_or("function") {
            kind if HARMLESS_TOOLS.contains(&kind) => Ok(()),
            "web_search" if object.exactly("external_web_access")? == Some(&Field::Flag(false)) => tools.allow_search(),
            kind if kind.starts_with("web_search") => allow_live_search(tools),
            kind => tools.allow_tool(kind),
        },
        _ => Ok(()),
    }
}

fn allow_live_search(tools: &Tools) -> Verdict {
    tools.allow("live_web_search", "this provider's live web search also opens any URL that it is given")
}
