//! Anthropic's Messages API.

use super::walk::{Verdict, walk};
use super::{Order, Tools};

/// Tools that run in the guest, or only search the request's own list of tools. Types end in a date.
const HARMLESS_TOOLS: [&str; 6] = ["custom", "bash_2", "text_editor_2", "computer_2", "memory_2", "tool_search_tool_"];
/// A tool's arguments, and schemas.
const DATA: [&str; 4] = ["input", "inputexamples", "inputschema", "schema"];

pub fn check(body: &[u8], tools: &Tools, order: &mut Order) -> Verdict {
    walk(body, &DATA, &mut |object| match object.under {
        None => {
            for (key, name) in [("mcpservers", "mcp"), ("container", "code_execution")] {
                if object.has(key)? {
                    tools.allow_tool(name)?;
                }
            }
            order.read(object)?;
            order.read_limit(object, "max_tokens")
        }
        Some("tools" | "definition") => match object.text("type")?.unwrap_or("custom") {
            kind if HARMLESS_TOOLS.iter().any(|prefix| kind.starts_with(prefix)) => Ok(()),
            kind if kind.starts_with("web_search_2") => tools.allow_search(),
            "mcp_toolset" => tools.allow_tool("mcp"),
            kind => tools.allow_tool(kind),
        },
        Some("source") => match object.text("type")? {
            None | Some("base64" | "text" | "content") if !object.has("url")? => Ok(()),
            _ => tools.allow_url(),
        },
        Some(_) => Ok(()),
    })
}
