//! From nothing running to the end of `true`.

use std::fs;

use crate::report::row;
use crate::rivals::{Rivals, output, time};

pub fn measure(rivals: &Rivals) {
    let (our_size, their_size) = (rivals.our_size(), rivals.their_size());
    output(&mut rivals.msb(&format!("create {their_size} --name source base")));
    output(&mut rivals.msb("snapshot create ready -q --full --sandbox source"));
    output(&mut rivals.msb("stop source"));
    // Its layer is a long job, which the lab survives better with one CPU.
    output(&mut rivals.vmrun("large", "image build --cpus 1"));
    let run = |project| time([rivals.vmrun(project, &format!("run {our_size} -- true"))]);
    let mut edits = 0..;
    let [small, cold, large, restored] = rivals.alternate([
        &mut || run("small"),
        &mut || time([rivals.msb(&format!("run {their_size} --no-stdin base -- true"))]),
        &mut || {
            fs::write(rivals.folder.join("large/stdio.h"), format!("{:?}", edits.next())).unwrap();
            run("large")
        },
        &mut || {
            let steps = ["restore -q --cow-mem --name copy source:ready", "exec -q --no-stdin copy -- true"];
            let taken = time(steps.map(|step| rivals.msb(step)));
            output(&mut rivals.msb("remove --force copy"));
            taken
        },
    ]);
    row("run true, ms", &small, &cold);
    row("  against its restore and exec", &small, &restored);
    row("  with a large project and one edit, against none", &large, &cold);
}
