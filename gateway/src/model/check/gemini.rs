//! Google's Gemini API.

use super::walk::{Verdict, fold, walk};
use super::{Order, Tools};

/// A tool's arguments and result, and schemas.
const DATA: [&str; 5] = ["args", "functiondeclarations", "response", "responsejsonschema", "responseschema"];

pub fn check(path: &str, body: &[u8], tools: &Tools, order: &mut Order) -> Verdict {
    walk(body, &DATA, &mut |object| {
        if object.has("filedata")? {
            tools.allow_url()?;
        }
        if object.has("cachedcontent")? {
            tools.allow("stored_prompt", "cached content can bring tools that the request does not show")?;
            order.continues = true;
        }
        match object.under {
            None => order.read(object),
            // A tool is named by its key.
            Some("tools") => object.keys().try_for_each(|key| match fold(key).as_str() {
                "functiondeclarations" | "computeruse" => Ok(()),
                "googlesearch" | "googlesearchretrieval" => tools.allow_search(),
                "mcpservers" => tools.allow_tool("mcp"),
                _ => tools.allow_tool(key),
            }),
            Some("generationconfig") => order.read_answers(object, "candidatecount"),
            Some(_) => Ok(()),
        }
    })?;
    let last_segment = path.rsplit('/').next().unwrap_or_default();
    let (model, action) = last_segment.rsplit_once(':').unwrap_or_default();
    order.model = model.chars().take(100).collect();
    order.streamed = action.starts_with("stream");
    Ok(())
}
