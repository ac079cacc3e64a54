//! The latest output of a command on a terminal. Playing it again gives back the screen and some of the scrollback,
//! with no need to emulate a terminal on a hostile guest's bytes.

use std::collections::VecDeque;

use super::Filter;

const PIECE_BYTES: usize = 16 << 10;
const MAX_BYTES: usize = 512 << 10;

pub struct Replay {
    filter: Filter,
    /// Each holds only whole sequences.
    pieces: VecDeque<Vec<u8>>,
    /// Has seen the pieces that were dropped, and so knows the modes at the start of those that are left.
    dropped: Option<Filter>,
}

impl Replay {
    pub fn new() -> Self {
        Self { filter: Filter::for_replay(), pieces: VecDeque::new(), dropped: None }
    }

    pub fn add(&mut self, output: &[u8]) {
        for passed in output.chunks(PIECE_BYTES).map(|chunk| self.filter.pass(chunk)) {
            match self.pieces.back_mut().filter(|last| last.len() < PIECE_BYTES) {
                Some(last) => last.extend(passed),
                None => self.pieces.push_back(passed),
            }
        }
        while self.pieces.iter().map(Vec::len).sum::<usize>() > MAX_BYTES {
            self.dropped.get_or_insert_default().pass(&self.pieces.pop_front().unwrap_or_default());
        }
    }

    /// If not, parts of the screen may be missing until the program draws it again.
    pub fn is_whole(&self) -> bool {
        self.dropped.is_none()
    }

    pub fn bytes(&self) -> Vec<u8> {
        let modes = self.dropped.as_ref().map(Filter::restore).unwrap_or_default();
        format!("\x1b[H\x1b[2J{modes}").into_bytes().into_iter().chain(self.pieces.iter().flatten().copied()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn r31_modes_outlast_the_output_that_set_them_and_no_query_is_asked_twice() {
        let mut replay = Replay::new();
        replay.add(b"\x1b[?1049;2004h\x1b[?25l\x1b[>1u\x1b[>4;2m\x1b[>4m\x1b[c\x1b[6n\x1b]11;?\x07\x07first");
        assert!(replay.is_whole() && replay.bytes().ends_with(b"\x1b[>4mfirst"));
        (0..100_000).for_each(|number| replay.add(format!("\x1b[Hline {number}").as_bytes()));
        let bytes = replay.bytes();
        assert!(!replay.is_whole() && bytes.len() < MAX_BYTES + 100 && bytes.ends_with(b"line 99999"));
        assert!(bytes.starts_with(b"\x1b[H\x1b[2J\x1b[?25l\x1b[?1049h\x1b[?2004h\x1b[>1u\x1b[Hline"));
    }
}
