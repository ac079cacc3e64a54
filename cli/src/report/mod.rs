//! `vmrun report`: what a run did, for the terminal, as JSON, or as a page.

mod page;

use std::fmt::Write;
use std::io::{self, Read};

use anyhow::Result;
use serde::Serialize;
use vmrun_sandbox::account::{Account, Spend};
use vmrun_sandbox::state::Name;
use vmrun_sandbox::{Handle, Place, Status, Trouble};
use vmrun_workspace::ChangedFile;

use crate::{advise, net, output, say};

const MAX_DIFF_BYTES: usize = 2 << 20;
/// Of each list, in the terminal.
const MAX_LISTED: usize = 30;

#[derive(Serialize)]
struct Report {
    name: Name,
    project: String,
    agent: Option<String>,
    /// How it ended, as a phrase.
    outcome: String,
    seconds: Option<u64>,
    #[serde(flatten)]
    account: Account,
    files: Vec<ChangedFile>,
    diff: String,
    diff_is_cut: bool,
}

pub fn show(sandbox: &Handle, as_page: bool, as_json: bool) -> Result<u8> {
    let report = crate::progress::during("Saving the latest work", || Report::of(sandbox, as_page || as_json))?;
    match (as_page, as_json) {
        (true, _) => output::print(&page::of(&report).into_string()),
        (_, true) => output::json(&report),
        _ => output::print(&report.text()?),
    }
}

impl Report {
    fn of(sandbox: &Handle, with_diff: bool) -> Result<Self> {
        let (name, record) = (sandbox.name.clone(), sandbox.record()?);
        let never_ran = || {
            advise(format!("the sandbox {name} has not run yet"), format!("`vmrun diff {name}` shows what it holds"))
        };
        let account = sandbox.account()?.ok_or_else(never_ran)?;
        let (outcome, end) = match account.outcome() {
            Some(outcome) => (outcome, account.ending.map(|(_, time)| time)),
            None if sandbox.is_running() => ("is running".into(), Some(vmrun_sandbox::since_epoch().as_secs())),
            None => ("was cut off: it was killed, or the host went down. This is as it was last saved".into(), None),
        };
        // A guest that cannot be saved just now still has a report.
        let latest = matches!(sandbox.status(), Status::Running { .. }).then(|| sandbox.latest().ok()).flatten();
        let workspace = latest.map_or_else(|| sandbox.workspace(), Ok)?;
        let (mut files, mut diff, mut diff_is_cut) = (Vec::new(), Vec::new(), false);
        if !record.workspace.shared {
            files = workspace.changed_files()?;
        }
        if with_diff && !files.is_empty() {
            workspace.diff(&["--patch", "-M"], |patch| {
                patch.take(MAX_DIFF_BYTES as u64).read_to_end(&mut diff)?;
                io::copy(patch, &mut io::sink()).map(|rest| diff_is_cut = rest > 0)
            })?;
        }
        Ok(Self {
            project: record.workspace.project.root().to_string_lossy().into(),
            agent: record.agent,
            seconds: end.map(|end| end.saturating_sub(account.started)),
            diff: String::from_utf8_lossy(&diff).into(),
            name,
            outcome,
            account,
            files,
            diff_is_cut,
        })
    }

    fn when(&self) -> String {
        let length = self.seconds.map(|seconds| format!(", for {}", output::duration(seconds))).unwrap_or_default();
        format!("{}{length}", output::clock(self.account.started, "%F %R"))
    }

    fn command(&self) -> String {
        self.account.command.iter().map(|word| say::quoted(word)).collect::<Vec<_>>().join(" ")
    }

    /// What went wrong or deserves a look, worst first.
    fn warnings(&self) -> Vec<String> {
        let Account { error, stuck, incidents, shadowed, returned, .. } = &self.account;
        let stuck = stuck.iter().map(|reason| format!("not all work came back: {reason}"));
        let incidents = incidents.iter().map(|(time, what)| format!("{}: {what}", output::clock(*time, "%R")));
        let shadowed =
            shadowed.iter().map(|path| format!("a file with a secret name was kept from your folder, at {path}"));
        let nested =
            returned.nested.iter().map(|path| format!("{path} is a repository of its own, and is only in the sandbox"));
        let aside = (!returned.set_aside.is_empty())
            .then(|| "it has other branches or stashes, which are not on its branch".into());
        error.iter().cloned().chain(stuck).chain(incidents).chain(shadowed).chain(nested).chain(aside).collect()
    }

    /// Each path with the reason. On a share, only its commits are known.
    fn flagged(&self) -> Vec<(String, String)> {
        let of_files: Vec<_> =
            self.files.iter().filter_map(|file| Some((file.path.clone(), file.flag.clone()?))).collect();
        let of_commits = self.account.returned.changes.iter().flat_map(|changes| changes.flags.clone());
        if self.files.is_empty() { of_commits.collect() } else { of_files }
    }

    fn commits(&self) -> Option<(String, &[String])> {
        let changes = self.account.returned.changes.as_ref()?;
        let heading = format!(
            "{} on {}: {}",
            say::count(changes.commit_count, "commit"),
            changes.branch.as_ref()?,
            changes.diffstat
        );
        Some((heading, &changes.newest))
    }

    fn reached(&self) -> impl Iterator<Item = &Place> {
        self.account.places.iter().filter(|place| place.reached > 0)
    }

    /// Each place, with what happened there.
    fn troubles(&self) -> impl Iterator<Item = (String, String)> {
        self.account.places.iter().flat_map(|place| {
            let kinds = [("refused", &place.refused), ("failed", &place.failed)];
            kinds.into_iter().filter_map(|(kind, trouble)| {
                let Trouble { request, reason, remedy, count } = trouble.as_ref()?;
                let request = request.as_ref().map(|request| format!(" {request}")).unwrap_or_default();
                let remedy = remedy
                    .as_ref()
                    .map(|remedy| format!("; to allow it: {}", net::how_to_allow(remedy, Some(&self.name))));
                Some((place.name(), format!("{kind}{request} ({count}x): {reason}{}", remedy.unwrap_or_default())))
            })
        })
    }

    fn text(&self) -> Result<String> {
        let (Self { name, outcome, account, .. }, bold) = (self, anstyle::Style::new().bold());
        let mut text = format!("{bold}{name} {outcome}{bold:#}\n");
        for (label, value) in [("Project", self.project.clone()), ("Command", self.command()), ("Started", self.when())]
        {
            writeln!(text, "  {label}  {}", say::inert(&value))?;
        }
        let mut section = |heading: &str, lines: Vec<String>, most: usize| {
            let more = (lines.len() > most).then(|| format!("and {} more", lines.len() - most));
            let shown: String =
                lines.iter().take(most).chain(&more).map(|line| format!("  {}\n", say::inert(line))).collect();
            text.extend((!lines.is_empty()).then(|| format!("\n{bold}{}{bold:#}\n{shown}", say::inert(heading))));
        };
        let joined = |(first, second)| format!("{first}: {second}");
        section("Warnings", self.warnings().iter().flat_map(|warning| warning.lines().map(Into::into)).collect(), 80);
        section("Last message", account.last_message.lines().map(|line| format!("| {line}")).collect(), usize::MAX);
        self.commits().into_iter().for_each(|(heading, newest)| section(&heading, newest.into(), MAX_LISTED));
        let files = self.files.iter().map(|file| format!("{:8}  {}", file.change, file.path));
        section(&format!("Files (`vmrun diff {name}` shows the changes)"), files.collect(), MAX_LISTED);
        section("Look at these before you run anything", self.flagged().into_iter().map(joined).collect(), MAX_LISTED);
        section(
            "Hosts reached",
            self.reached().map(|place| joined((place.name(), traffic(place)))).collect(),
            MAX_LISTED,
        );
        section("Refused or failed", self.troubles().map(joined).collect(), MAX_LISTED);
        let models = account.spend.by_model.iter().map(|(model, used)| {
            let (read, written) = (used.cache_read_tokens, used.cache_write_tokens);
            let tokens = format!(
                "{} in, {} out, {read} read from the cache, {written} written to it",
                used.input_tokens, used.output_tokens
            );
            format!("{model}: {} ({tokens})", output::dollars(used.dollars))
        });
        section(&format!("Spend: {}", spent(&account.spend)), models.chain(self.curve()).collect(), MAX_LISTED);
        Ok(text)
    }

    /// How fast it spent, from start to end, as one line.
    fn curve(&self) -> Option<String> {
        const WIDTH: u64 = 24;
        let (samples, seconds) = (&self.account.spend.over_time, self.seconds.filter(|&seconds| seconds >= WIDTH)?);
        let until = |column: u64| {
            let time = self.account.started + seconds * column / WIDTH;
            samples.iter().rfind(|(at, _)| *at <= time && column > 0).map_or(0.0, |(_, used)| used.dollars)
        };
        let steps: Vec<_> = (0..WIDTH).map(|column| until(column + 1) - until(column)).collect();
        let most = steps.iter().copied().reduce(f64::max).filter(|&most| most > 0.0)?;
        let bar = |step: &f64| {
            " ▁▂▃▄▅▆▇█"
                .chars()
                .zip(0u8..)
                .find(|(_, level)| step / most * 8.0 <= f64::from(*level))
                .map_or('█', |(bar, _)| bar)
        };
        Some(format!("over time: [{}]", steps.iter().map(bar).collect::<String>()))
    }
}

pub fn traffic(place: &Place) -> String {
    format!("{}x, sent {}, received {}", place.reached, output::bytes(place.sent), output::bytes(place.received))
}

pub fn spent(spend: &Spend) -> String {
    let budget = spend.budget.map(|budget| format!(" of {}", output::dollars(budget))).unwrap_or_default();
    let basis = if spend.at_list_prices { ", at list prices (your subscription paid)" } else { "" };
    format!("{}{budget} for {} tokens{basis}", output::dollars(spend.total.dollars), spend.total.tokens())
}
