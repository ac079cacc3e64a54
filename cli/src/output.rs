//! What commands list and report, on standard output.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

use crate::say;

pub fn print(text: &str) -> Result<u8> {
    let mut stdout = anstream::stdout();
    written(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()))
}

/// A reader that closes the pipe has had all that it wants.
pub fn written(result: io::Result<()>) -> Result<u8> {
    match result {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(0),
    }
}

pub fn json(value: &impl Serialize) -> Result<u8> {
    print(&format!("{}\n", inert_json(&serde_json::to_string_pretty(value)?)))
}

/// JSON may hold characters as they are that a terminal would act on. Escaped, they mean the same.
pub fn inert_json(json: &str) -> String {
    let escaped = |character: char| match character != '\n' && say::is_active(character) {
        true => format!("\\u{:04x}", u32::from(character)),
        false => character.into(),
    };
    json.chars().map(escaped).collect()
}

/// Of the terminal that standard output is. A pipe has room for anything.
pub fn columns() -> usize {
    console::Term::stdout().size_checked().map_or(usize::MAX, |(_, columns)| columns.into())
}

/// Every cell is made inert.
pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    table_within(columns(), heading, rows)
}

/// The last column may wrap. Where the others would, each row becomes a block with a line for each cell.
fn table_within<const N: usize>(
    room: usize,
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> =
        [heading.map(String::from)].into_iter().chain(rows).map(|row| row.map(|cell| say::inert(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    if widths[..N - 1].iter().map(|width| width + 2).sum::<usize>() + heading[N - 1].len() > room {
        let width = heading.iter().map(|title| title.len()).max().unwrap_or(0);
        let block = |row: &[String; N]| {
            heading.iter().zip(row).map(|(title, cell)| format!("{title:width$}  {cell}\n")).collect()
        };
        return rows[1..].iter().map(block).collect::<Vec<String>>().join("\n");
    }
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

pub fn duration(seconds: u64) -> String {
    match seconds {
        ..60 => format!("{seconds}s"),
        60..3600 => format!("{}m", seconds / 60),
        3600..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// Since a time in seconds since 1970.
pub fn age(time: u64) -> String {
    duration(vmrun_sandbox::since_epoch().as_secs().saturating_sub(time))
}

/// In the user's time zone.
pub fn clock(time: u64, format: &str) -> String {
    let time = jiff::Timestamp::from_second(time.try_into().unwrap_or_default()).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime(format).to_string()
}

pub fn bytes(count: u64) -> String {
    indicatif::BinaryBytes(count).to_string()
}

pub fn dollars(amount: f64) -> String {
    if amount > 0.0 && amount < 0.01 { format!("${amount:.4}") } else { format!("${amount:.2}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_that_is_too_wide_becomes_blocks() {
        let table = |room| {
            table_within(room, ["NAME", "FOR"], [["first", "a long text"], ["b", "c"]].map(|row| row.map(Into::into)))
        };
        assert_eq!(table(10), "NAME   FOR\nfirst  a long text\nb      c\n");
        assert_eq!(table(9), "NAME  first\nFOR   a long text\n\nNAME  b\nFOR   c\n");
    }
}
