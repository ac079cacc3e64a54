//! Lets a guest draw on the user's terminal, and nothing more.
//!
//! Output is parsed and written out anew from a list of known sequences, so the terminal never sees the guest's own
//! bytes. What is not listed is dropped: the clipboard, titles, file transfers, passthrough to an outer terminal, and
//! every query whose answer could hold text of the guest's choosing.

use std::collections::{BTreeMap, BTreeSet};

use vte::{Params, Parser, Perform};

const MAX_LINK_BYTES: usize = 2048;
const UNDO_KEYS: &str = "\x1b[<99u\x1b[=0u";

/// Private modes that are off by default: cursor keys, reverse video, origin, blinking, the alternate screen, mouse
/// and focus reports, bracketed paste, synchronised output, and reports of the colour scheme.
const MODES: [u16; 19] =
    [1, 5, 6, 12, 47, 66, 1000, 1002, 1003, 1004, 1006, 1007, 1015, 1016, 1047, 1049, 2004, 2026, 2031];
/// Those that are on by default: wrapping and the cursor.
const DEFAULT_MODES: [u16; 2] = [7, 25];

#[derive(Default)]
pub struct Filter {
    parser: Parser<{ MAX_LINK_BYTES + 64 }>,
    screen: Screen,
    /// The start of a character whose end has yet to come.
    partial: Vec<u8>,
}

#[derive(Default)]
struct Screen {
    output: String,
    /// Modes that differ from their default.
    changed_modes: BTreeSet<u16>,
    /// For each other lasting change, what undoes it and what made it.
    changes: BTreeMap<&'static str, String>,
    /// The change that the sequence at hand makes.
    changing: Option<&'static str>,
    /// The output is a record of the past, so it neither asks the terminal anything nor rings.
    is_replay: bool,
}

impl Filter {
    pub fn for_replay() -> Self {
        Self { screen: Screen { is_replay: true, ..Screen::default() }, ..Self::default() }
    }

    pub fn pass(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = [&std::mem::take(&mut self.partial), bytes].concat();
        let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) {
            self.partial = bytes.split_off(bytes.len() - last.len());
        }
        self.parser.advance(&mut self.screen, String::from_utf8_lossy(&bytes).as_bytes());
        std::mem::take(&mut self.screen.output).into()
    }

    /// What puts the terminal back as it was. It is empty if the guest wrote only text.
    pub fn reset(&self) -> String {
        let modes = self.screen.changed_modes.iter().rev().map(|&mode| set_mode(mode, DEFAULT_MODES.contains(&mode)));
        self.screen.changes.keys().map(|&undo| undo.to_owned()).chain(modes).collect()
    }

    /// What brings a fresh terminal into the modes that the guest has set.
    pub fn restore(&self) -> String {
        let modes = self.screen.changed_modes.iter().map(|&mode| set_mode(mode, !DEFAULT_MODES.contains(&mode)));
        modes.chain(self.screen.changes.values().cloned()).collect()
    }
}

fn set_mode(mode: u16, on: bool) -> String {
    format!("\x1b[?{mode}{}", if on { 'h' } else { 'l' })
}

impl Screen {
    fn note(&mut self, undo: &'static str, needed: bool) {
        self.changes.remove(undo);
        self.changing = needed.then_some(undo);
    }

    fn emit(&mut self, sequence: String) {
        self.output.push_str(&sequence);
        self.changes.extend(self.changing.take().map(|undo| (undo, sequence)));
    }

    fn set_modes(&mut self, modes: &Params, action: char) {
        for &mode in
            modes.iter().filter_map(<[u16]>::first).filter(|mode| MODES.contains(mode) || DEFAULT_MODES.contains(mode))
        {
            if (action == 'h') == DEFAULT_MODES.contains(&mode) {
                self.changed_modes.remove(&mode)
            } else {
                self.changed_modes.insert(mode)
            };
            self.emit(set_mode(mode, action == 'h'));
        }
    }
}

impl Perform for Screen {
    fn print(&mut self, character: char) {
        if !character.is_control() {
            self.output.push(character);
        }
    }

    fn execute(&mut self, byte: u8) {
        if matches!(byte, 8..=13) || byte == 7 && !self.is_replay {
            self.output.push(byte.into());
        }
    }

    fn esc_dispatch(&mut self, intermediates: &[u8], ignore: bool, byte: u8) {
        match (intermediates, byte) {
            _ if ignore => return,
            // Save and restore the cursor, index, next line, set a tab, and reverse index.
            ([], b'7' | b'8' | b'D' | b'E' | b'H' | b'M') => {}
            ([], b'=' | b'>') => self.note("\x1b>", byte == b'='),
            // Line drawing characters.
            ([b'('], b'0' | b'B') => self.note("\x1b(B", byte == b'0'),
            _ => return,
        }
        self.emit([0x1b].iter().chain(intermediates).chain([&byte]).map(|&byte| char::from(byte)).collect());
    }

    fn csi_dispatch(&mut self, parameters: &Params, intermediates: &[u8], ignore: bool, action: char) {
        let numbers: Vec<_> = parameters.iter().filter_map(<[u16]>::first).copied().collect();
        match (intermediates, action, &numbers[..]) {
            _ if ignore => return,
            // Movement, erasing, inserting, scrolling and tabs.
            (
                [],
                '@' | 'A'..='M' | 'P' | 'S' | 'T' | 'X' | 'Z' | '`' | 'a' | 'b' | 'd'..='g' | 's' | 'u',
                [_] | [_, _],
            ) => {}
            ([], 'm', _) => self.note("\x1b[0m", numbers != [0]),
            ([], 'r', _) => self.note("\x1b7\x1b[r\x1b8", numbers != [0]),
            ([], 'h' | 'l', [4]) => self.note("\x1b[4l", action == 'h'),
            ([b' '], 'q', [shape]) => self.note("\x1b[0 q", *shape != 0),
            ([b'?'], 'h' | 'l', _) => return self.set_modes(parameters, action),
            // The two protocols for keys such as Shift+Enter.
            ([b'>' | b'='], 'u', _) => self.note(UNDO_KEYS, true),
            ([b'<'], 'u', _) => self.changes.get_mut(UNDO_KEYS).into_iter().for_each(String::clear),
            ([b'>'], 'm', [4, rest @ ..]) => self.note("\x1b[>4m", rest.iter().any(|&level| level > 0)),
            _ if self.is_replay => return,
            // Queries with fixed answers: the device, its version, the cursor's place, sizes, modes and keys.
            ([] | [b'>'], 'c', [0]) | ([b'>'], 'q', [0]) | ([], 'n', [5 | 6]) | ([b'?'], 'n', [6 | 996]) => {}
            ([], 't', [14 | 16 | 18]) | ([b'?'], 'u', [0]) => {}
            ([b'?', b'$'], 'p', [mode]) if MODES.contains(mode) => {}
            _ => return,
        }
        let (prefix, suffix) =
            intermediates.split_at(intermediates.iter().take_while(|byte| matches!(byte, b'<'..=b'?')).count());
        let spelled = |group: &[u16]| group.iter().map(u16::to_string).collect::<Vec<_>>().join(":");
        // The parser reads a missing number as 0, and some terminals know these sequences only without one.
        let joined = parameters.iter().map(spelled).collect::<Vec<_>>().join(";");
        let joined = if joined == "0" && suffix.is_empty() { "" } else { &joined };
        self.emit(format!("\x1b[{}{joined}{}{action}", prefix.escape_ascii(), suffix.escape_ascii()));
    }

    fn osc_dispatch(&mut self, parameters: &[&[u8]], _: bool) {
        match parameters {
            // The foreground and background colours, by which programs choose a theme.
            [number @ (b"10" | b"11"), b"?"] if !self.is_replay => {
                self.emit(format!("\x1b]{};?\x1b\\", number.escape_ascii()))
            }
            [b"8", _, target @ ..] => {
                let target = target.join(&b';');
                let is_web = target.starts_with(b"https://") || target.starts_with(b"http://");
                let is_plain = is_web && target.len() <= MAX_LINK_BYTES && target.iter().all(u8::is_ascii_graphic);
                self.note("\x1b]8;;\x1b\\", is_plain);
                self.emit(format!("\x1b]8;;{}\x1b\\", String::from_utf8_lossy(if is_plain { &target } else { b"" })));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn filtered(text: &str) -> String {
        String::from_utf8(Filter::default().pass(text.as_bytes())).unwrap()
    }

    #[test]
    fn t1_drawing_passes_unchanged() {
        let screen = "é\r\n\x1b[1;38;2;0;9;0m\x1b[4:3m\x1b[m\x1b[2;3H\x1b[K\x1b[?2004h\x1b[>1u\x1b[6n\x1b[?2026$p\x1b[2 q\x1b(0\
                      \x1b]8;;https://a.test/?a;b\x1b\\link\x1b]8;;\x1b\\";
        assert_eq!(filtered(screen), screen);
    }

    #[test]
    fn t1_t2_strings_and_queries_that_echo_text_are_dropped() {
        for start in [
            "\x1b]52;c;eA==",
            "\x1b]0;title",
            "\x1b]1337;File=x",
            "\x1b]50;?",
            "\x1bPtmux;x",
            "\x1bP$qm",
            "\x1b_Gx",
            "\x1b^x",
            "\x1bXx",
        ] {
            assert_eq!(filtered(&format!("a{start}\x1b\\b")), "ab", "{start:?}");
        }
        assert_eq!(filtered("a\x1b]52;c;?\x07\x1b[21t\x1b[5i\x05\x1bc\x1b[?1048;9999h\u{9b}\u{9d}b"), "ab");
        assert_eq!(filtered("\x1b]8;;file:///etc/passwd\x07text"), "\x1b]8;;\x1b\\text");
    }

    #[test]
    fn t2_only_what_is_still_changed_is_reset() {
        let mut filter = Filter::default();
        filter.pass(b"\x1b[31mred\x1b[0m\x1b[?1049h\x1b[?1049l");
        assert_eq!(filter.reset(), "");
        filter.pass(b"\x1b[?25l\x1b[?1000;1049h\x1b[1m\x1b]52;cut short");
        assert_eq!(filter.reset(), "\x1b[0m\x1b[?1049l\x1b[?1000l\x1b[?25h");
    }

    fn hostile_bytes() -> impl Strategy<Value = Vec<u8>> {
        let pieces = [
            "\x1b", "[", "]", "P", "\\", "\x07", "?", ">", ";", ":", "0", "8", "52", "25", "m", "h", "u", " ", "q",
            "é", "\u{9b}", "http://a",
        ];
        let piece = prop_oneof![9 => prop::sample::select(pieces.to_vec()).prop_map(Vec::from), 1 => any::<u8>().prop_map(|byte| vec![byte])];
        prop::collection::vec(piece, 0..40).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #[test]
        fn t3_output_is_the_same_however_input_is_cut_and_a_second_pass_changes_nothing(bytes in hostile_bytes(), size in 1..6usize) {
            let whole = Filter::default().pass(&bytes);
            let mut filter = Filter::default();
            prop_assert_eq!(&bytes.chunks(size).flat_map(|chunk| filter.pass(chunk)).collect::<Vec<_>>(), &whole);
            prop_assert_eq!(&Filter::default().pass(&whole), &whole);
            let text = String::from_utf8(whole).unwrap();
            prop_assert!(!text.contains("\x1b]52") && !text.contains("\x1bP") && !text.contains('\u{9b}'), "{text:?}");
        }
    }

    #[test]
    fn t3_fuzz_terminal_filter() {
        let seed = b"\xc3\xa9\x1b[1;38;2;0;9;0m\x1b[?2004h\x1b[>1u\x1b]8;;https://a.test/\x1b\\a\x1b]52;c;eA==\x07\x1bPq\x1b\\\x1b[21t\xc2\x9b";
        vmrun_fuzz::bytes("terminal_filter", &[seed], |bytes| {
            let (whole, mut filter) = (Filter::default().pass(bytes), Filter::default());
            assert_eq!(
                bytes.chunks(1 + bytes.len() % 5).flat_map(|chunk| filter.pass(chunk)).collect::<Vec<_>>(),
                whole
            );
            assert_eq!(Filter::default().pass(&whole), whole);
            let text = String::from_utf8(whole).unwrap();
            assert!(!text.contains(|next| ('\u{80}'..='\u{9f}').contains(&next)), "{text:?}");
            for sequence in text.split('\x1b').skip(1) {
                assert!(!sequence.starts_with(['P', 'X', '^', '_']) && (!sequence.starts_with("]52")), "{text:?}");
            }
        });
    }

    #[test]
    fn a_link_that_is_too_long_leaves_its_text() {
        assert_eq!(filtered(&format!("\x1b]8;;https://{}\x07x", "a".repeat(5000))), "\x1b]8;;\x1b\\x");
    }
}
