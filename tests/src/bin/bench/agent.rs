//! From nothing running to Claude Code's prompt. The other column is the same program outside any machine.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::report::row;
use crate::rivals::{Rivals, output};

/// The last word of the line under the prompt, in the mode that both get.
const PROMPT: &str = "shift+tab";
const KEY: &str = "sk-ant-api03-the-key-is-outside-vmrun";

pub fn measure(rivals: &Rivals) {
    let vmrun = |arguments: &str| output(rivals.vmrun("small", arguments).env("ANTHROPIC_API_KEY", KEY));
    let (size, home) = (rivals.our_size(), rivals.folder.join("home").display().to_string());
    // It gets the program, and the answers to its dialogs, out of a sandbox.
    vmrun(&format!("claude {size} --name source -- --version"));
    for path in ["/opt/claude/claude", "~/.claude.json", "~/.claude"] {
        vmrun(&format!("cp source:{path} {home}"));
    }
    let inside = format!("exec {} claude {size} --timeout 5m", rivals.folder.join("vmrun").display());
    let outside =
        "IS_SANDBOX=1 CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 exec ~/claude --dangerously-skip-permissions";
    let mut ours = || {
        let taken = until_prompt(rivals.command("small", "script", "/dev/null -qfc"), &inside);
        vmrun("stop");
        taken
    };
    let [ours, theirs] = rivals
        .alternate([&mut ours, &mut || until_prompt(rivals.command("small", "script", "/dev/null -qfc"), outside)]);
    row("Claude Code's prompt, against no machine, ms", &ours, &theirs);
}

/// `script` gives the command a terminal.
fn until_prompt(mut script: Command, line: &str) -> f64 {
    script.arg(format!("stty rows 40 cols 120; {line}")).envs([("ANTHROPIC_API_KEY", KEY), ("TERM", "xterm-256color")]);
    let (start, mut child) = (Instant::now(), script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let (mut screen, mut buffer) = (vt100::Parser::new(40.try_into().unwrap(), 120.try_into().unwrap(), 0), [0; 4096]);
    while !screen.screen().contents().contains(PROMPT) {
        let length = child.stdout.as_mut().unwrap().read(&mut buffer).unwrap();
        assert!(length > 0, "{line} ended:\n{}", screen.screen().contents());
        screen.process(&buffer[..length]);
    }
    let taken = start.elapsed().as_secs_f64() * 1e3;
    child.kill().and_then(|()| child.wait()).unwrap();
    taken
}
