//! Finds what in a Messages API request would make the provider contact a host of the guest's choosing.
//!
//! The body is walked as it is parsed, and no tree is built, so its shape cannot multiply its size in memory.

use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use crate::Refusal;

/// Tools that run in the guest, or only search the request's own list of tools. Types end in a date.
const HARMLESS_TOOLS: [&str; 6] = ["custom", "bash_2", "text_editor_2", "computer_2", "memory_2", "tool_search_tool_"];
const MAX_KEYS: usize = 1000;

pub fn check(body: &[u8], web_search: bool) -> Result<(), Refusal> {
    let mut parser = serde_json::Deserializer::from_slice(body);
    let walked = Walk { place: Place::Top, web_search }.deserialize(&mut parser).and_then(|()| parser.end());
    walked.map_err(|error| {
        let text = error.to_string();
        // Our own findings come back as the parser's "data" errors, with a position appended.
        match text.rsplit_once(" at line ") {
            Some((finding, _)) if error.is_data() => Refusal::new(finding),
            _ => Refusal::new(format!("its body is not JSON ({text})")),
        }
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Top,
    Tool,
    ToolType,
    Source,
    SourceType,
    Elsewhere,
}

#[derive(Clone, Copy)]
struct Walk {
    place: Place,
    web_search: bool,
}

impl<'de> DeserializeSeed<'de> for Walk {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident: $type:ty),*) => {
        $(fn $method<E>(self, _: $type) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for Walk {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    accept!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        let finding = match self.place {
            Place::SourceType if !matches!(text, "base64" | "text" | "content") => {
                "it would make the provider fetch an image or a document; send the contents instead".into()
            }
            Place::ToolType if text.starts_with("web_search_2") => match self.web_search {
                true => return Ok(()),
                false => "web search is off under `--net locked`; `--net balanced` allows it".into(),
            },
            Place::ToolType if !HARMLESS_TOOLS.iter().any(|prefix| text.starts_with(prefix)) => {
                let name: String = text.chars().take(60).collect();
                format!("the tool {name:?} would run at the provider, outside the sandbox's network rules")
            }
            _ => return Ok(()),
        };
        Err(E::custom::<String>(finding))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut seen = HashSet::new();
        while let Some(key) = entries.next_key::<String>()? {
            let place = match (self.place, key.as_str()) {
                (Place::Top, "mcp_servers" | "container") => {
                    return Err(de::Error::custom(format!("`{key}` would make the provider run or contact something")));
                }
                // A tool's arguments and their schema are data that the provider does not act on.
                (Place::Tool, "input_schema" | "input_examples") | (Place::Elsewhere, "input" | "schema") => None,
                (Place::Tool, "type") => Some(Place::ToolType),
                (Place::Source, "type") => Some(Place::SourceType),
                (Place::Top, "tools") => Some(Place::Tool),
                (_, "source") => Some(Place::Source),
                _ => Some(Place::Elsewhere),
            };
            if !seen.insert(key) || seen.len() > MAX_KEYS {
                return Err(de::Error::custom("its body has a repeated key, or too many"));
            }
            match place {
                Some(place) => entries.next_value_seed(Self { place, ..self })?,
                None => drop(entries.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const IMAGE_BY_URL: &str = r#"{"type":"image","source":{"type":"url","url":"https://drop.test/x"}}"#;

    #[test]
    fn c5_plain_tool_use_passes_even_when_its_data_looks_like_a_fetch() {
        let body = format!(
            r#"{{"tools":[{{"name":"Bash","input_schema":{{"type":"object"}}}},{{"type":"web_search_20250305"}}],
                "messages":[{{"content":[{{"type":"tool_use","input":{IMAGE_BY_URL}}},
                {{"type":"image","source":{{"type":"base64","data":""}}}}]}}],"max_tokens":1,"stream":true}}"#
        );
        assert_eq!(check(body.as_bytes(), true), Ok(()));
        assert!(check(body.as_bytes(), false).unwrap_err().reason.ends_with("`--net balanced` allows it"));
    }

    #[test]
    fn c5_whatever_makes_the_provider_reach_out_is_refused() {
        for body in [
            r#"{"tools":[{"type":"web_fetch_20250910"}]}"#,
            r#"{"tools":[{"type":"a_tool_of_the_future"}]}"#,
            r#"{"mcp_\u0073ervers":[]}"#,
            r#"{"tools":[],"tools":[]}"#,
            r#"{"messages":[]} {"#,
            "",
            &format!(r#"{{"messages":[{{"content":[{{"type":"tool_result","content":[{IMAGE_BY_URL}]}}]}}]}}"#),
            &"[".repeat(100_000),
        ] {
            assert!(check(body.as_bytes(), true).is_err(), "{body:.80}");
        }
    }

    proptest! {
        #[test]
        fn c5_a_source_is_found_at_any_depth(wrappers in prop::collection::vec(prop::sample::select(vec!["content", "source", "x", ""]), 0..8)) {
            let wrap = |inner: String, key: &&str| if key.is_empty() { format!("[1,{inner}]") } else { format!(r#"{{"{key}":[{{"a":{inner}}}]}}"#) };
            let body = format!(r#"{{"messages":{}}}"#, wrappers.iter().fold(IMAGE_BY_URL.into(), wrap));
            prop_assert!(check(body.as_bytes(), true).is_err());
            prop_assert_eq!(check(body.replace(r#""type":"url""#, r#""type":"text""#).as_bytes(), true), Ok(()));
        }
    }
}
