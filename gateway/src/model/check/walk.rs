//! Shows each object of a JSON body to a judge. No tree is built, so a body's shape cannot multiply its size in memory.

use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

const MAX_KEYS: usize = 1000;
const MAX_KEY_BYTES: usize = 256;
/// Enough for a name, or for the scheme of a URL.
const KEPT_CHARACTERS: usize = 100;

/// Why a body is refused.
pub type Verdict<T = ()> = Result<T, String>;

#[derive(Debug, PartialEq)]
pub enum Field {
    Null,
    Flag(bool),
    Count(u64),
    /// Its beginning.
    Text(String),
    Object,
    Other,
}

/// An object without what is nested in it.
pub struct Object<'a> {
    /// The folded key that it stands under, directly or in an array. The body itself has none.
    pub under: Option<&'a str>,
    /// Each with its folded key, and the key as it was written.
    fields: Vec<(String, String, Field)>,
}

/// Some servers ignore case in keys, and Google's take both `file_data` and `fileData`.
pub fn fold(key: &str) -> String {
    key.replace('_', "").to_uppercase().to_lowercase()
}

impl Object<'_> {
    /// The field with this folded key, unless it is null.
    pub fn get(&self, name: &str) -> Verdict<Option<&Field>> {
        let mut found = self.fields.iter().filter(|(folded, ..)| folded == name);
        match (found.next(), found.next()) {
            (_, Some((_, key, _))) => Err(format!("its body spells the key {key:?} in two ways")),
            (first, None) => Ok(first.map(|(.., field)| field).filter(|field| **field != Field::Null)),
        }
    }

    pub fn has(&self, name: &str) -> Verdict<bool> {
        Ok(self.get(name)?.is_some())
    }

    pub fn text(&self, name: &str) -> Verdict<Option<&str>> {
        match self.get(name)? {
            Some(Field::Text(text)) => Ok(Some(text)),
            Some(_) => Err(format!("its body has a {name:?} that is not text")),
            None => Ok(None),
        }
    }

    /// For a field that makes a request safer, which counts only in the spelling that every server knows.
    pub fn exactly(&self, key: &str) -> Verdict<Option<&Field>> {
        Ok(self.get(&fold(key))?.filter(|_| self.keys().any(|written| written == key)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(_, key, _)| key.as_str())
    }
}

/// `data` names, in folded form, the keys of nested objects whose values the provider does not act on.
pub fn walk(body: &[u8], data: &[&str], judge: &mut dyn FnMut(&Object<'_>) -> Verdict) -> Verdict {
    let mut parser = serde_json::Deserializer::from_slice(body);
    let walked = Walk { under: None, data, judge }.deserialize(&mut parser).and_then(|top| parser.end().map(|()| top));
    match walked {
        Ok(Field::Object) => Ok(()),
        Ok(_) => Err("its body is not a JSON object".into()),
        Err(error) => {
            let text = error.to_string();
            // Our own findings come back as the parser's "data" errors, with a position appended.
            Err(match text.rsplit_once(" at line ") {
                Some((finding, _)) if error.is_data() => finding.into(),
                _ => format!("its body is not JSON ({text})"),
            })
        }
    }
}

struct Walk<'a> {
    under: Option<&'a str>,
    data: &'a [&'a str],
    judge: &'a mut dyn FnMut(&Object<'_>) -> Verdict,
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = Field;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Field, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = Field;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Field, E> {
        Ok(Field::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Field, E> {
        Ok(Field::Flag(flag))
    }

    fn visit_u64<E>(self, count: u64) -> Result<Field, E> {
        Ok(Field::Count(count))
    }

    fn visit_i64<E>(self, _: i64) -> Result<Field, E> {
        Ok(Field::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Field, E> {
        Ok(Field::Other)
    }

    fn visit_str<E>(self, text: &str) -> Result<Field, E> {
        Ok(Field::Text(text.chars().take(KEPT_CHARACTERS).collect()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Field, A::Error> {
        while items.next_element_seed(Walk { under: self.under, data: self.data, judge: self.judge })?.is_some() {}
        Ok(Field::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Field, A::Error> {
        let (mut seen, mut fields) = (HashSet::new(), Vec::new());
        while let Some(key) = entries.next_key::<String>()? {
            if key.len() > MAX_KEY_BYTES || !seen.insert(key.clone()) || seen.len() > MAX_KEYS {
                return Err(de::Error::custom("its body has a repeated key, a very long one, or too many"));
            }
            let folded = fold(&key);
            let field = if self.under.is_some() && self.data.contains(&folded.as_str()) {
                entries.next_value::<IgnoredAny>().map(|_| Field::Other)?
            } else {
                entries.next_value_seed(Walk { under: Some(&folded), data: self.data, judge: self.judge })?
            };
            fields.push((folded, key, field));
        }
        (self.judge)(&Object { under: self.under, fields }).map_err(de::Error::custom)?;
        Ok(Field::Object)
    }
}
