//! The report as one page. It has no script and loads nothing, and the guest's text is only ever an element's text.

use maud::{DOCTYPE, Html, html};

use super::{Report, spent, traffic};
use crate::{output, say};

const STYLE: &str = include_str!("page.css");
const CHART: (f64, f64) = (800.0, 160.0);

/// As [`say::inert`], for text of several lines.
fn plain(text: &str) -> String {
    text.lines().map(say::inert_line).collect::<Vec<_>>().join("\n")
}

pub fn of(report: &Report) -> Html {
    let (account, spend) = (&report.account, &report.account.spend);
    let facts = [("Project", report.project.clone()), ("Command", report.command()), ("Started", report.when())];
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "vmrun: " (report.name) }
                style { (Html::from_already_escaped_const(STYLE)) }
            }
            body {
                h1 { (report.name) " " (report.outcome) }
                (pairs(facts.map(|(label, value)| (label.into(), value))))
                @for warning in report.warnings() { pre.warning { (plain(&warning)) } }
                @if !account.last_message.is_empty() { h2 { "Last message" } pre { (plain(&account.last_message)) } }
                @if let Some((heading, newest)) = report.commits() {
                    h2 { "Commits" }
                    p { (plain(&heading)) }
                    pre { (plain(&newest.join("\n"))) }
                }
                (section("Look at these before you run anything", report.flagged()))
                (section("Hosts reached", report.reached().map(|place| (place.name(), traffic(place))).collect()))
                (section("Refused or failed", report.troubles().collect()))
                @if !spend.by_model.is_empty() {
                    h2 { "Spend" }
                    p { (spent(spend)) }
                    (chart(report))
                    table.numbers {
                        tr { @for heading in ["Model", "In", "Out", "Cache reads", "Cache writes", "Dollars"] { th { (heading) } } }
                        @for (model, used) in &spend.by_model {
                            tr {
                                td { (say::inert(model)) }
                                @for count in [used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens] { td { (count) } }
                                td { (output::dollars(used.dollars)) }
                            }
                        }
                    }
                }
                (section("Files", report.files.iter().take(2000).map(|file| (file.change.into(), file.path.clone())).collect()))
                @if !report.diff.is_empty() {
                    h2 { "Diff" }
                    pre { @for line in report.diff.lines() { span class=(kind(line)) { (plain(line)) "\n" } } }
                }
                @if report.diff_is_cut { p { "That is only its start. " code { "vmrun diff " (report.name) } " shows it all." } }
            }
        }
    }
}

fn section(heading: &str, rows: Vec<(String, String)>) -> Html {
    html! { @if !rows.is_empty() { h2 { (heading) } (pairs(rows)) } }
}

fn pairs(rows: impl IntoIterator<Item = (String, String)>) -> Html {
    html! { table { @for (first, second) in rows { tr { th { (say::inert(&first)) } td { (say::inert(&second)) } } } } }
}

fn kind(line: &str) -> &'static str {
    let kinds = [("diff ", "file"), ("+", "added"), ("-", "removed"), ("@@", "place")];
    kinds.iter().find(|(start, _)| line.starts_with(start)).map_or("same", |(_, kind)| kind)
}

/// Dollars and tokens so far, each against its own total.
fn chart(report: &Report) -> Html {
    let (spend, started, (width, height)) = (&report.account.spend, report.account.started, CHART);
    let end = report
        .seconds
        .map(|seconds| started + seconds)
        .or(spend.over_time.last().map(|(time, _)| *time))
        .unwrap_or(started);
    let line = |amount: fn(&vmrun_sandbox::account::Used) -> f64| {
        let steps = spend.over_time.iter().map(|(time, used)| {
            let x = time.saturating_sub(started) as f64 / end.saturating_sub(started).max(1) as f64 * width;
            format!(
                "H{:.1}V{:.1}",
                x.min(width),
                height - amount(used) / amount(&spend.total).max(f64::MIN_POSITIVE) * height
            )
        });
        format!("M0 {height}{}H{width}", steps.collect::<String>())
    };
    html! {
        svg viewBox=(format!("-4 -24 {} {}", width + 8.0, height + 48.0)) role="img" aria-label="Spend and tokens over time" {
            path.axis d=(format!("M0 0V{height}H{width}")) {}
            path.tokens d=(line(|used| used.tokens() as f64)) {}
            path.dollars d=(line(|used| used.dollars)) {}
            text.dollars x="0" y="-8" { (output::dollars(spend.total.dollars)) }
            text.tokens x=(width) y="-8" text-anchor="end" { (spend.total.tokens()) " tokens" }
            text x="0" y=(height + 18.0) { (output::clock(started, "%R")) }
            text x=(width) y=(height + 18.0) text-anchor="end" { (output::clock(end, "%R")) }
        }
    }
}
