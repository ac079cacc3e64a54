//! Work inside a sandbox, which `work.sh` does and times by the guest's clock.

use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use vmrun_tests::mock::{Mock, authority_pem};

use crate::report::row;
use crate::rivals::{Rivals, output};

const SCRIPT: &str = include_str!("work.sh");
/// What microsandbox's guests call the host's loopback.
const PEERS_HOST: &str = "host.microsandbox.internal";

fn ours(rivals: &Rivals, project: &str, options: &str) -> Command {
    rivals.vmrun(project, &format!("run {} {options}", rivals.our_size()))
}

/// It takes no `..` in the source of a mount.
fn theirs(rivals: &Rivals, options: &str) -> Command {
    let options = options.replace("..", rivals.folder.to_str().unwrap());
    rivals.msb(&format!("run {} --no-stdin base {options}", rivals.their_size()))
}

fn with_script(mut command: Command, job: &str, rounds: RangeInclusive<usize>, argument: &str) -> Command {
    let [first, last] = [rounds.start(), rounds.end()].map(usize::to_string);
    command.args(["--", "bash", "-c", SCRIPT, "bench", job, &first, &last, argument]);
    command
}

/// Takes what a job printed in each sandbox, and shows a row for each thing that it timed.
fn compare(place: &str, ours: &str, theirs: &str) {
    let figures = |text: &str, title: &str| -> Vec<f64> {
        let values = text.lines().filter_map(|line| line.strip_prefix(title)?.strip_prefix('\t'));
        values.map(|microseconds| microseconds.trim().parse::<f64>().unwrap() / 1e3).collect()
    };
    let mut shown = Vec::new();
    for (title, _) in ours.lines().filter_map(|line| line.split_once('\t')) {
        if !shown.contains(&title) {
            row(&format!("{title}{place}, ms"), &figures(ours, title), &figures(theirs, title));
            shown.push(title);
        }
    }
}

/// The sides take turns, since the machine's speed can drift by more than they differ.
pub fn disk(rivals: &Rivals) {
    let mount = format!("{}/archive:/archive", rivals.folder.display());
    output(&mut rivals.vmrun("small", &format!("shell -d {} --name disk --mount {mount}", rivals.our_size())));
    output(&mut rivals.msb(&format!("create {} --name disk -v {mount} base", rivals.their_size())));
    let (mut ours, mut theirs) = (String::new(), String::new());
    for round in 0..=rivals.rounds {
        let job = |command| output(&mut with_script(command, "disk", round..=round, "/archive/files.tar"));
        ours += &job(rivals.vmrun("small", "exec disk"));
        theirs += &job(rivals.msb("exec -q --no-stdin disk"));
    }
    compare("", &ours, &theirs);
    output(&mut rivals.vmrun("small", "stop disk"));
    output(&mut rivals.msb("stop disk"));
}

pub fn files(rivals: &Rivals) {
    let job = |command| output(&mut with_script(command, "files", 0..=rivals.rounds, ""));
    let peer = job(theirs(rivals, "-v ../large:/work -w /work"));
    compare(": our clone, its share", &job(ours(rivals, "large", "")), &peer);
    compare(": both shares", &job(ours(rivals, "large", "--share")), &peer);
    // This needs each line as it is printed, which `msb run` does not give to a pipe.
    row("until a host's edit shows on a share, ms", &edit_delays(rivals, ours(rivals, "small", "--share")), &[]);
}

/// From the host's write until the guest's word that it has read the new contents.
fn edit_delays(rivals: &Rivals, sandbox: Command) -> Vec<f64> {
    let edit = |round: usize| fs::write(rivals.folder.join("small/notes.txt"), format!("{}\n", "x".repeat(round + 1)));
    edit(0).unwrap();
    let mut child =
        with_script(sandbox, "watch", 0..=rivals.rounds, "notes.txt").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    lines.next().unwrap().unwrap();
    let delays = (1..=rivals.rounds).map(|round| {
        std::thread::sleep(Duration::from_secs(1));
        let start = Instant::now();
        edit(round).and_then(|()| lines.next().unwrap()).unwrap();
        start.elapsed().as_secs_f64() * 1e3
    });
    let delays = delays.collect();
    assert!(child.wait().unwrap().success());
    delays
}

/// The path of a request is the number of KiB to send.
fn server(host: &str) -> Mock {
    Mock::start(host, |request, reply| {
        let kibibytes: usize = request.line.trim_start_matches("GET /").split('?').next().unwrap().parse().unwrap();
        write!(reply, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", kibibytes << 10)?;
        let piece = vec![b'x'; kibibytes.min(64) << 10];
        (0..kibibytes.div_ceil(64)).try_for_each(|_| reply.write_all(&piece))
    })
}

pub fn network(rivals: &Rivals) {
    let roots = rivals.folder.join("roots.pem");
    fs::write(&roots, authority_pem()).unwrap();
    let (our_server, their_server) = (server("bench.test"), server(PEERS_HOST));
    let port = their_server.port;
    let mut peer = theirs(rivals, &format!("--net host --tls-intercept --tls-intercept-port {port}"));
    peer.arg("--tls-upstream-ca-cert").arg(&roots);
    let peer = output(&mut with_script(peer, "network", 0..=rivals.rounds, &format!("https://{PEERS_HOST}:{port}")));
    let options = format!("--allow bench.test --connect-to bench.test:443:127.0.0.1:{}", our_server.port);
    let mut sandbox = ours(rivals, "small", &options);
    sandbox.env("SSL_CERT_FILE", roots);
    compare("", &output(&mut with_script(sandbox, "network", 0..=rivals.rounds, "https://bench.test")), &peer);
}
