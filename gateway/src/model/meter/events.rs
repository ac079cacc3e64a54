//! Cuts a reply into its JSON values as it passes: each event of a stream, or else the whole body.

use serde_json::Value;

/// A larger value is passed over.
const MAX_VALUE_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Events {
    /// Told by the first byte, since not every server labels its streams.
    is_stream: Option<bool>,
    pending: Vec<u8>,
    overflowed: bool,
}

impl Events {
    pub fn push(&mut self, chunk: &[u8], take: &mut impl FnMut(&Value)) {
        self.is_stream = self.is_stream.or_else(|| chunk.trim_ascii_start().first().map(|byte| !b"{[".contains(byte)));
        if self.is_stream != Some(true) {
            return self.keep(chunk);
        }
        for piece in chunk.split_inclusive(|byte| b"\r\n".contains(byte)) {
            self.keep(piece);
            if piece.ends_with(b"\n") || piece.ends_with(b"\r") {
                self.flush(take);
            }
        }
    }

    /// Takes what is pending as a whole value. Providers put each event's JSON on one line.
    pub fn flush(&mut self, take: &mut impl FnMut(&Value)) {
        let pending = std::mem::take(&mut self.pending);
        self.overflowed = false;
        let json = pending.trim_ascii_start();
        match serde_json::from_slice(json.trim_prefix(b"data:")) {
            Ok(Value::Array(values)) => values.iter().for_each(take),
            Ok(value) => take(&value),
            Err(_) => {}
        }
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.overflowed |= self.pending.len() + bytes.len() > MAX_VALUE_BYTES;
        if self.overflowed {
            self.pending = Vec::new();
        } else {
            self.pending.extend(bytes);
        }
    }
}
