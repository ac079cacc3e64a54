//! The balanced preset, read from its data files.

use std::sync::LazyLock;

use crate::Rule;

pub struct Balanced {
    pub downloads: Vec<Rule>,
    /// Those of the downloads whose reply is an anonymous pull token.
    pub token_issuers: Vec<Rule>,
}

pub static BALANCED: LazyLock<Balanced> = LazyLock::new(|| {
    let parse = |line: &str| line.parse::<Rule>().expect("a test parses the preset");
    let mut preset = Balanced { downloads: Vec::new(), token_issuers: Vec::new() };
    for line in lines(include_str!("../presets/balanced.txt")) {
        let issuer = line.strip_prefix("token ");
        preset.token_issuers.extend(issuer.map(parse));
        if line.contains("{go-module}") {
            let modules = lines(include_str!("../presets/go-modules.txt"));
            preset.downloads.extend(modules.map(|module| parse(&line.replace("{go-module}", module))));
        } else {
            preset.downloads.push(parse(issuer.unwrap_or(line)));
        }
    }
    preset
});

fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn n4_the_preset_has_no_wildcard_and_no_resolver() {
        assert!(BALANCED.downloads.len() > 20);
        for rule in &BALANCED.downloads {
            assert!(!rule.subdomains && !rule.host.bare().contains("dns"), "{rule}");
            assert!(rule.methods.is_empty() || rule.path.is_some(), "{rule}");
        }
    }
}
