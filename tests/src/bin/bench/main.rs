//! Measures vmrun beside microsandbox. `scripts/bench` fills the folder and runs this where there is KVM.
//!
//! Usage: `bench FOLDER PEER_IMAGE ROUNDS CPUS [PART...]`

mod agent;
mod exec;
mod idle;
mod report;
mod rivals;
mod start;
mod work;

use crate::rivals::Rivals;

type Part = fn(&Rivals);

const PARTS: [(&str, Part); 7] = [
    ("start", start::measure),
    ("exec", exec::measure),
    ("idle", idle::measure),
    ("disk", work::disk),
    ("files", work::files),
    ("network", work::network),
    ("agent", agent::measure),
];

fn main() {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [folder, image, rounds, cpus, chosen @ ..] = &arguments[..] else {
        panic!("usage: bench FOLDER PEER_IMAGE ROUNDS CPUS [PART...]")
    };
    let names = PARTS.map(|(name, _)| name);
    assert!(chosen.iter().all(|name| names.contains(&&**name)), "the parts are: {}", names.join(" "));
    let rounds = rounds.parse().ok().filter(|&rounds| rounds > 0).expect("ROUNDS must be a number above zero");
    let rivals = Rivals::set_up(folder.into(), image, rounds, cpus);
    report::heading();
    for (name, part) in PARTS {
        if chosen.is_empty() || chosen.iter().any(|chosen| chosen == name) {
            part(&rivals);
        }
    }
}
