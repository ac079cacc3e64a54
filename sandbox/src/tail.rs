//! The end of a log that a guest writes. However much comes, little is kept.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

const MAX_BYTES: usize = 16 << 10;
const MAX_LINES: usize = 60;

#[derive(Default)]
pub struct Tail(VecDeque<u8>);

impl Tail {
    /// The last lines. They are the guest's text, which must be made inert before it is shown.
    pub fn text(&self) -> String {
        let bytes: Vec<_> = self.0.iter().copied().collect();
        let text = String::from_utf8_lossy(&bytes);
        let lines: Vec<_> = text.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        lines[lines.len().saturating_sub(MAX_LINES)..].join("\n")
    }
}

/// Keeps the end of what comes through a pipe.
pub fn follow(mut source: io::PipeReader, log: Arc<Mutex<Tail>>) -> JoinHandle<()> {
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            let _ = crate::lock(&log).write(&buffer[..length]);
        }
    })
}

impl Write for Tail {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(MAX_BYTES));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn v3_a_flood_leaves_only_its_end() {
        let mut tail = Tail::default();
        (0..100_000).for_each(|number| write!(tail, "line {number}\r\n").unwrap());
        assert_eq!((tail.0.len(), tail.text().lines().count()), (MAX_BYTES, MAX_LINES));
        assert!(tail.text().ends_with("line 99998\nline 99999"));
    }
}
