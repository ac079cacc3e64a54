//! `vmrun doctor`.

use anyhow::Result;
use vmrun_sandbox::doctor::{self, Verdict};

use crate::{output, say};

pub fn run(verify: bool, as_json: bool) -> Result<u8> {
    let mut checks = doctor::run()?;
    if verify && checks.iter().all(|check| check.verdict != Verdict::Failed) {
        checks.extend(doctor::verify(&crate::progress::Bars::new())?);
    }
    let (gap, indent) = if output::columns() < 60 { ("\n  ", 2) } else { ("", 21) };
    let lines = checks.iter().map(|check| {
        let (style, word) = match check.verdict {
            Verdict::Ok => (say::GOOD, "ok"),
            Verdict::Warning => (say::WARNING, "warning"),
            Verdict::Failed => (say::ERROR, "failed"),
        };
        let hint =
            if check.hint.is_empty() { String::new() } else { format!("{:indent$}{}\n", "", say::inert(&check.hint)) };
        format!("{style}{word:8}{style:#}{:13}{gap}{}\n{hint}", check.name, say::inert(&check.detail))
    });
    if as_json { output::json(&checks) } else { output::print(&lines.collect::<String>()) }?;
    Ok(checks.iter().any(|check| check.verdict == Verdict::Failed).into())
}
