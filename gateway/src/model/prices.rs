//! What tokens cost. `prices.toml` explains the file.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

const BUILT_IN: &str = include_str!("../../prices.toml");
/// The name that every model matches.
const ANY: &str = "*";

/// What one request used. No token is in two counts.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Used {
    pub input: u64,
    pub output: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    /// Writes that last an hour, which cost twice the input's price.
    pub long_cache_write: u64,
    pub searches: u64,
}

impl Used {
    pub fn prompt(&self) -> u64 {
        [self.cache_read, self.cache_write, self.long_cache_write].into_iter().fold(self.input, u64::saturating_add)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
struct Price {
    input: f64,
    output: f64,
    cache_read: Option<f64>,
    cache_write: Option<f64>,
    search: Option<f64>,
    long: Option<Long>,
}

/// Factors for a request whose prompt has more tokens than `over`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Long {
    over: u64,
    input: f64,
    output: f64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Table {
    models: BTreeMap<String, Price>,
    modes: BTreeMap<String, f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Prices {
    /// The user's comes first.
    tables: [Table; 2],
}

impl Default for Prices {
    fn default() -> Self {
        Self::with_overrides("").expect("a test parses the built-in prices")
    }
}

impl Prices {
    /// The built-in prices, under those in the text of the user's own file.
    pub fn with_overrides(text: &str) -> Result<Self, String> {
        Ok(Self { tables: [Table::parse(text)?, Table::parse(BUILT_IN)?] })
    }

    /// Prices by the first of `models` that is listed.
    pub(super) fn dollars(&self, models: &[&str], modes: &[String], used: &Used) -> f64 {
        let listed = self.tables.iter().find_map(|table| models.iter().find_map(|model| table.find(model)));
        let Some(price) = listed.or_else(|| self.tables.iter().find_map(|table| table.models.get(ANY))) else {
            return f64::MAX;
        };
        let long = price.long.filter(|long| used.prompt() > long.over);
        let prompt = used.input as f64 * price.input
            + used.cache_read as f64 * price.cache_read.unwrap_or(price.input)
            + used.cache_write as f64 * price.cache_write.unwrap_or(price.input * 1.25)
            + used.long_cache_write as f64 * price.input * 2.0;
        let output = used.output as f64 * price.output;
        let tokens = long.map_or(prompt + output, |long| prompt * long.input + output * long.output);
        let factor = |mode: &str| self.tables.iter().find_map(|table| table.modes.get(&mode.to_lowercase()).copied());
        let factors: f64 = modes.iter().filter_map(|mode| factor(mode).or_else(|| factor(ANY))).product();
        tokens * factors / 1e6 + used.searches as f64 * price.search.unwrap_or(0.01)
    }
}

impl Table {
    fn parse(text: &str) -> Result<Self, String> {
        let table: Self = toml::from_str(text).map_err(|error| error.to_string())?;
        let of_models = table.models.iter().flat_map(|(name, price)| {
            let long = price.long.into_iter().flat_map(|long| [long.input, long.output]);
            let optional = [price.cache_read, price.cache_write, price.search].into_iter().flatten();
            [price.input, price.output].into_iter().chain(optional).chain(long).map(move |number| (name, number))
        });
        let mut numbers = of_models.chain(table.modes.iter().map(|(name, factor)| (name, *factor)));
        if let Some((name, number)) = numbers.find(|(_, number)| !(0.0..=1e6).contains(number)) {
            return Err(format!("{name:?} has the number {number}, which is not from 0 to 1,000,000"));
        }
        if table.models.get(ANY).is_some_and(|price| price.input == 0.0 || price.output == 0.0) {
            return Err("an unknown model cannot be free; list the free one by its name".into());
        }
        Ok(table)
    }

    /// The exact name, or else the longest pattern that fits.
    fn find(&self, model: &str) -> Option<&Price> {
        let model = plain(model);
        let names = [model.as_str(), without_date(&model)];
        let fitting = self.models.iter().filter(|(pattern, _)| *pattern != ANY).filter(|(pattern, _)| {
            let pattern = WildMatch::new(&plain(pattern));
            names.iter().any(|name| pattern.matches(name))
        });
        fitting.max_by_key(|(pattern, _)| (!pattern.contains('*'), pattern.len())).map(|(_, price)| price)
    }
}

/// Resellers write `claude-opus-4.5` for `claude-opus-4-5`.
fn plain(name: &str) -> String {
    name.to_lowercase().replace('.', "-")
}

fn without_date(name: &str) -> &str {
    let cut = |shape: &str| {
        let (stem, end) = name.split_at_checked(name.len().checked_sub(shape.len())?)?;
        let fits = |(found, wanted): (u8, u8)| found == wanted || wanted == b'#' && found.is_ascii_digit();
        end.bytes().zip(shape.bytes()).all(fits).then_some(stem)
    };
    cut("-20######").or_else(|| cut("-20##-##-##")).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn million_out(prices: &Prices, model: &str) -> f64 {
        prices.dollars(&[model], &[], &Used { output: 1_000_000, ..Used::default() })
    }

    #[test]
    fn a_name_finds_its_own_price_then_its_familys_and_is_never_free() {
        let prices = Prices::default();
        for (model, dollars) in [
            ("claude-haiku-4-5-20251001", 5.0),
            ("claude-opus-4.5", 25.0),
            ("claude-opus-9", 40.0),
            ("gpt-5-2025-08-07", 10.0),
            ("gpt-5-pro", 120.0),
            ("gpt-5-dearer", 180.0),
            ("", 180.0),
            ("ééééé-ééé", 180.0),
        ] {
            assert_eq!(million_out(&prices, model), dollars, "{model}");
        }
    }

    #[test]
    fn long_prompts_and_modes_cost_more() {
        let dollars = |input, mode: &str| {
            Prices::default().dollars(&["gpt-6-sol"], &[mode.into()], &Used { input, ..Used::default() })
        };
        assert_eq!([dollars(250_000, "default"), dollars(500_000, "default")], [0.5, 2.0]);
        assert_eq!([dollars(250_000, "priority"), dollars(250_000, "new")], [1.25, 3.0]);
    }

    #[test]
    fn the_users_file_wins_and_its_mistakes_are_named() {
        let text =
            "\u{feff}# mine\r\n[models]\r\n'claude-*' = { input = 1, output = 2 }\r\nlocal = { input = 0, output = 0 }";
        let prices = Prices::with_overrides(text).unwrap();
        assert_eq!(["claude-opus-5", "local", "gpt-5"].map(|model| million_out(&prices, model)), [2.0, 0.0, 10.0]);
        for (text, words) in [
            ("models.a = { input = -1, output = 1 }", "\"a\" has the number -1"),
            ("models.a = { input = nan, output = 1 }", "NaN"),
            ("models.'*' = { input = 0, output = 0 }", "cannot be free"),
            ("\nmodels.a = { input = 1, outptu = 1 }", "line 2"),
        ] {
            assert!(Prices::with_overrides(text).unwrap_err().contains(words), "{text}");
        }
    }
}
