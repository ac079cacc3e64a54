//! vmrun's own words. They go to standard error, and whatever they quote is made inert first.

use std::io::Write;

use anstyle::{AnsiColor, Style};
use vmrun_sandbox::Advice;
pub use vmrun_sandbox::quoted;

pub const ERROR: Style = AnsiColor::Red.on_default().bold();
pub const WARNING: Style = AnsiColor::Yellow.on_default().bold();
pub const GOOD: Style = AnsiColor::Green.on_default().bold();
const LABEL: Style = AnsiColor::Cyan.on_default().bold();

/// Control characters, and those that turn text around.
pub fn is_active(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out the characters that are active.
pub fn inert(text: &str) -> String {
    text.chars()
        .map(
            |character| if is_active(character) { character.escape_default().collect() } else { character.to_string() },
        )
        .collect()
}

/// The same for a line of a file, whose tabs stay.
pub fn inert_line(line: &str) -> String {
    line.split('\t').map(inert).collect::<Vec<_>>().join("\t")
}

pub fn note(text: &str) {
    print(LABEL, "vmrun:", &inert(text));
}

pub fn end_line() {
    let _ = writeln!(std::io::stderr());
}

/// A line that belongs to the note before it.
pub fn detail(text: &str) {
    print(Style::new(), " ", &inert(text));
}

/// Later lines of a message are quoted from a log, and are marked so that none can pass for ours.
pub fn labelled(style: Style, label: &str, text: &str) {
    print(style, label, &text.lines().map(inert).collect::<Vec<_>>().join("\n  | "));
}

pub fn hint(text: &str) {
    labelled(LABEL, "hint:", text);
}

pub fn error(Advice { message, hint: next_step }: &Advice) {
    labelled(ERROR, "error:", message);
    if !next_step.is_empty() {
        hint(next_step);
    }
}

fn print(style: Style, label: &str, text: &str) {
    // With standard error closed there is nobody to tell.
    let _ = writeln!(anstream::stderr(), "{style}{label}{style:#} {text}");
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn t4_quoted_text_cannot_act_on_the_terminal_or_start_a_line() {
        assert_eq!(inert("café \u{1b}[2J\r\n\u{9b}\u{202e}"), r"café \u{1b}[2J\r\n\u{9b}\u{202e}");
        assert_eq!((quoted("/a/b"), quoted("it's $x")), ("/a/b".into(), r"'it'\''s $x'".into()));
    }
}
