//! Finds Ctrl+] and then `d` in what is typed, however the terminal has been told to encode keys. A paste is never
//! taken for keys, and all else passes unchanged.

const PASTE_MARKS: [&[u8]; 2] = [b"\x1b[200~", b"\x1b[201~"];
const CONTROL: u32 = 4;
/// Caps Lock and Num Lock.
const LOCKS: u32 = 64 | 128;
/// The kitty protocol's codes for Shift, Ctrl and their like.
const MODIFIER_KEYS: std::ops::RangeInclusive<u32> = 57441..=57454;

#[derive(Default)]
pub struct DetachKeys {
    /// Ctrl+], and whatever has come since that is no key press.
    held: Vec<u8>,
    is_pasting: bool,
    /// How much of the next paste mark has been seen. A mark can be split between two reads.
    matched: usize,
}

#[derive(PartialEq)]
enum Key {
    Prefix,
    D,
    /// A release, or a modifier by itself.
    Silent,
    Other,
}

impl DetachKeys {
    /// Gives what to pass on, and whether to detach after that.
    pub fn feed(&mut self, mut input: &[u8]) -> (Vec<u8>, bool) {
        let mut passed = Vec::new();
        while !input.is_empty() {
            let (key, length) = if self.is_pasting { (Key::Other, 1) } else { first_key(input) };
            let bytes;
            (bytes, input) = input.split_at(length);
            bytes.iter().for_each(|&byte| self.track_paste(byte));
            match key {
                Key::D if self.is_holding() => return (passed, true),
                Key::Silent if self.is_holding() => self.held.extend(bytes),
                Key::Prefix if !self.is_holding() => self.held.extend(bytes),
                _ => passed.extend(self.held.drain(..).chain(bytes.iter().copied())),
            }
        }
        (passed, false)
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// For when no second key comes.
    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    fn track_paste(&mut self, byte: u8) {
        let mark = PASTE_MARKS[usize::from(self.is_pasting)];
        self.matched = if byte == mark[self.matched] { self.matched + 1 } else { usize::from(byte == mark[0]) };
        if self.matched == mark.len() {
            (self.is_pasting, self.matched) = (!self.is_pasting, 0);
        }
    }
}

/// With its length. A terminal writes each key whole.
fn first_key(input: &[u8]) -> (Key, usize) {
    match input {
        [0x1d, ..] => (Key::Prefix, 1),
        [b'd' | 0x04, ..] => (Key::D, 1),
        [0x1b, b'[', rest @ ..] => extended_key(rest).map_or((Key::Other, 1), |(key, length)| (key, 2 + length)),
        _ => (Key::Other, 1),
    }
}

/// `CODE;MODIFIERS:EVENT u` in the kitty protocol, and `27;MODIFIERS;CODE ~` in xterm's.
fn extended_key(rest: &[u8]) -> Option<(Key, usize)> {
    let end = rest.iter().take(40).position(|byte| !matches!(byte, b'0'..=b';'))?;
    let fields: Vec<Vec<_>> =
        str::from_utf8(&rest[..end]).ok()?.split(';').map(|field| field.split(':').collect()).collect();
    let number = |field: usize, part: usize| fields.get(field)?.get(part)?.parse::<u32>().ok();
    let code = match (rest[end], number(0, 0)?) {
        (b'u', code) => code,
        (b'~', 27) => number(2, 0)?,
        _ => return None,
    };
    let key = match (char::from_u32(code), number(1, 0).unwrap_or(1).saturating_sub(1) & !LOCKS) {
        _ if number(1, 1) == Some(3) || MODIFIER_KEYS.contains(&code) => Key::Silent,
        (Some(']'), CONTROL) => Key::Prefix,
        (Some('d'), 0 | CONTROL) => Key::D,
        _ => Key::Other,
    };
    Some((key, end + 1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn detaches(reads: &[&str]) -> bool {
        let mut keys = DetachKeys::default();
        reads.iter().any(|read| keys.feed(read.as_bytes()).1)
    }

    #[test]
    fn r31_the_keys_work_in_each_encoding_and_not_inside_a_paste() {
        assert!(detaches(&["a\x1d", "d"]) && detaches(&["\x1b[27;5;93~d"]) && detaches(&["\x1b[93;5u", "d"]));
        assert!(detaches(&["\x1b[93:125;133:1u", "\x1b[93;5:3u", "\x1b[57442;1:3u", "\x1b[100;129u"]));
        assert!(!detaches(&["\x1dxd"]) && !detaches(&["\x1d\x1dd"]) && !detaches(&["\x1b[93u", "d"]));
        assert!(!detaches(&["\x1b[20", "0~\x1dd\x1b[201~"]) && detaches(&["\x1b[200~\x1b[2", "01~\x1dd"]));
    }

    proptest! {
        #[test]
        fn input_that_does_not_detach_arrives_unchanged(reads in prop::collection::vec("(\x1d|\x1b\\[|93|13|;5|:3|u|200~|201~|d|x){0,8}", 0..6)) {
            let (mut keys, mut passed) = (DetachKeys::default(), Vec::new());
            let detached = reads.iter().any(|read| {
                let (bytes, detach) = keys.feed(read.as_bytes());
                passed.extend(bytes);
                detach
            });
            passed.extend(keys.release());
            let typed = reads.concat().into_bytes();
            prop_assert!(typed.starts_with(&passed) && (detached || passed == typed));
        }
    }
}
