//! A command in a sandbox behaves as it would outside.

use std::io::Write;

use rustix::process::Signal;
use vmrun_tests::processes;
use vmrun_tests::terminal::Terminal;
use vmrun_tests::user::{User, setting};

#[test]
fn binary_streams_pass_whole_and_stay_apart() {
    let script = "head -c 20000000 /dev/urandom > ~/in
        vmrun run -- sh -c 'echo warning > /dev/stderr; cat; sleep 1000 & exit 42' < ~/in > ~/out 2> ~/err || echo $?
        cmp ~/in ~/out; cat ~/err";
    assert_eq!(User::with_folder().shell(script), "42\nwarning");
}

#[test]
fn joined_outputs_keep_their_order_and_a_closed_pipe_ends_the_writer() {
    let script = "vmrun run -- sh -c 'for n in $(seq 200); do echo $n; echo $n >&2; done; exec yes' 2>&1 | head -400 | uniq | wc -l
        echo ${PIPESTATUS[0]}";
    assert_eq!(User::with_folder().shell(script), "200\n141");
}

#[test]
fn what_goes_to_the_terminal_is_not_lost_when_both_outputs_are_redirected() {
    let user = User::with_folder();
    let (program, run) = (setting("VMRUN_TEST_PROGRAM"), user.arguments(&["run"]).join(" "));
    let line =
        format!("{program} {run} -- sh -c 'test -t 0 && exec <&- && sleep 1 && seq 50000 > /dev/tty' > ~/log 2>&1");
    assert_eq!(
        user.shell(&format!("timeout 900 script -qec \"{line}\" /dev/null > /dev/null; tail -1 ~/log")),
        "50000"
    );
}

#[test]
fn r33_exit_codes_tell_the_command_from_vmrun() {
    let user = User::with_folder();
    user.inside(&[], "kill -KILL $$").says(137, "");
    user.vmrun(&["run", "--", "no-such-program"]).says(127, "no-such-program: command not found");
    user.vmrun(&["run", "--", "/etc/passwd"]).says(126, "cannot run /etc/passwd");
    user.vmrun(&["run", "--memory", "lots", "--", "true"]).says(125, "is not a size such as");
    user.vmrun(&["rm", "absent"]).says(125, "no sandbox is named absent");
    assert!(user.sandboxes().is_empty());
}

#[test]
fn signals_arrive_even_while_input_is_blocked() {
    let user = User::with_folder();
    let script = "trap 'echo interrupted' INT; trap 'exit 9' TERM; echo ready; while :; do sleep 1; done";
    let mut vmrun = user.spawn(&["run", "--", "bash", "-c", script]);
    let mut stdin = vmrun.child.stdin.take().unwrap();
    std::thread::spawn(move || stdin.write_all(&vec![0; 64 << 20]));
    assert_eq!(vmrun.line(), "ready");
    processes::signal(vmrun.child.id(), Signal::INT);
    assert_eq!(vmrun.line(), "interrupted");
    processes::signal(vmrun.child.id(), Signal::TERM);
    assert_eq!(vmrun.finish().code, Some(9));
}

#[test]
fn r30_t1_a_shell_has_the_terminals_size_and_keys_but_not_its_clipboard() {
    let user = User::with_folder();
    let mut terminal = Terminal::open(&user, 50, 132, &["shell"]);
    terminal.wait_for("my project$");
    assert!(terminal.is_raw());
    terminal.press("stty size; sh -c 'trap \"stty size\" WINCH; echo wait$((1))ng; while :; do sleep 1; done'\r");
    terminal.wait_for("50 132\nwait1ng");
    terminal.resize(30, 100);
    terminal.wait_for("30 100");
    terminal.press("\x03");
    terminal.wait_for("^C\n");
    terminal.press("printf '\\e]52;c;eA==\\a\\e[?1000h\\e[31mstatus %s\\n' $?; exit 7\r");
    terminal.wait_for("status 130");
    assert_eq!((terminal.exit_code(), terminal.is_raw()), (Some(7), false));
    let output = vmrun_tests::eventually("the reset", || {
        Some(terminal.output()).filter(|output| output.contains("\x1b[?1000l"))
    });
    assert!(output.contains("\x1b[31mstatus") && !output.contains("\x1b]52"));
}

#[test]
fn t2_a_guest_that_dies_within_a_sequence_leaves_no_mode_and_no_input() {
    let user = User::with_folder();
    let script = r"printf '\e[?1003h\e[?1049hready\e]0;half'; sleep 600";
    let mut terminal = Terminal::open(&user, 24, 80, &["run", "--", "bash", "-c", script]);
    terminal.wait_for("ready");
    let machine = processes::machine_of(terminal.id());
    processes::stop(terminal.id());
    processes::signal(machine.id, Signal::KILL);
    terminal.press("typed\r");
    vmrun_tests::eventually("the keys", || (terminal.unread_input() > 0).then_some(()));
    processes::signal(terminal.id(), Signal::CONT);
    assert_eq!((terminal.exit_code(), terminal.is_raw(), terminal.unread_input()), (Some(125), false, 0));
    let is_reset = |output: &String| output.contains("\x1b[?1003l") && output.contains("\x1b[?1049l");
    assert!(!vmrun_tests::eventually("the reset", || Some(terminal.output()).filter(is_reset)).contains("half"));
}
