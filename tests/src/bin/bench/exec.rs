//! A command in a sandbox that is running.

use crate::report::row;
use crate::rivals::{Rivals, output, time};

/// One trial is so short that its time varies much more than others'.
const TRIALS_IN_A_ROUND: usize = 5;

pub fn measure(rivals: &Rivals) {
    output(&mut rivals.vmrun("small", &format!("shell -d {} --name busy", rivals.our_size())));
    output(&mut rivals.msb(&format!("create {} --name busy base", rivals.their_size())));
    let mut ours = || time([rivals.vmrun("small", "exec busy -- true")]);
    let mut theirs = || time([rivals.msb("exec -q --no-stdin busy -- true")]);
    let (ours, theirs): (Vec<_>, Vec<_>) =
        (0..TRIALS_IN_A_ROUND).map(|_| rivals.alternate([&mut ours, &mut theirs]).into()).unzip();
    row("exec true, ms", &ours.concat(), &theirs.concat());
    output(&mut rivals.vmrun("small", "stop busy"));
    output(&mut rivals.msb("stop busy"));
}
