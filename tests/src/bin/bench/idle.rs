//! What sandboxes cost while they do nothing.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use crate::report::row;
use crate::rivals::{Rivals, output};

const COUNT: u8 = 8;
const SETTLING: Duration = Duration::from_secs(45);
const WATCHING: Duration = Duration::from_secs(15);

pub fn measure(rivals: &Rivals) {
    let (our_size, their_size) = (rivals.our_size(), rivals.their_size());
    let ours = |name: &str| rivals.vmrun("small", &format!("shell -d {our_size} --name {name}"));
    let theirs = |name: &str| rivals.msb(&format!("create {their_size} --name {name} base"));
    let (our_program, their_program) = (Program(rivals.folder.join("vmrun")), Program(rivals.folder.join("bin/msb")));
    output(&mut ours("idle-1"));
    output(&mut theirs("idle-1"));

    let [our_memory, our_load] =
        cost_of_more(&our_program, ours, |name| rivals.vmrun("small", &format!("stop {name}")));
    let [their_memory, their_load] = cost_of_more(&their_program, theirs, |name| rivals.msb(&format!("stop {name}")));
    row("each further idle sandbox of eight, MiB of PSS", &[our_memory], &[their_memory]);
    row("an idle sandbox, % of a core", &[our_load], &[their_load]);
    output(&mut rivals.msb("stop idle-1"));
    row("of 1 GiB that was freed, % still held a minute later", &[still_held(rivals, &our_program)], &[]);
    output(&mut rivals.vmrun("small", "stop idle-1"));
}

/// Adds sandboxes to the one that runs, and gives the memory and the share of a core that one takes.
fn cost_of_more(program: &Program, start: impl Fn(&str) -> Command, stop: impl Fn(&str) -> Command) -> [f64; 2] {
    let names: Vec<_> = (2..=COUNT).map(|number| format!("idle-{number}")).collect();
    let with_one = program.mebibytes();
    names.iter().for_each(|name| drop(output(&mut start(name))));
    sleep(SETTLING);
    let before = program.cpu_seconds();
    sleep(WATCHING);
    let load = (program.cpu_seconds() - before) / WATCHING.as_secs_f64() / f64::from(COUNT) * 100.0;
    let memory = (program.mebibytes() - with_one) / f64::from(COUNT - 1);
    names.iter().for_each(|name| drop(output(&mut stop(name))));
    [memory, load]
}

fn still_held(rivals: &Rivals, program: &Program) -> f64 {
    let before = program.mebibytes();
    let mut command = rivals.vmrun("small", "exec idle-1 -- python3 -uc");
    command.arg("import sys; held = b'x' * 2**30; print(); sys.stdin.read()");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let peak = program.mebibytes();
    assert!(child.wait().unwrap().success());
    sleep(Duration::from_secs(60));
    (program.mebibytes() - before) / (peak - before) * 100.0
}

/// All processes that run one file.
struct Program(PathBuf);

impl Program {
    fn files(&self, name: &str) -> impl Iterator<Item = String> {
        let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path());
        let ours = processes.filter(|process| fs::read_link(process.join("exe")).is_ok_and(|file| file == self.0));
        ours.filter_map(move |process| fs::read_to_string(process.join(name)).ok())
    }

    fn mebibytes(&self) -> f64 {
        let kibibytes = |text: String| text.split_once("\nPss:")?.1.split_whitespace().next()?.parse::<f64>().ok();
        self.files("smaps_rollup").filter_map(kibibytes).sum::<f64>() / 1024.0
    }

    /// After the name come eleven other fields, and then the user's and the kernel's time in hundredths of a second.
    fn cpu_seconds(&self) -> f64 {
        let ticks = |text: String| {
            let fields = text.rsplit_once(')').unwrap().1.split_whitespace();
            fields.skip(11).take(2).map(|field| field.parse::<f64>().unwrap()).sum::<f64>()
        };
        self.files("stat").map(ticks).sum::<f64>() / 100.0
    }
}
