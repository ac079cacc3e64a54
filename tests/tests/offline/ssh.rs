//! The real OpenSSH client, through `vmrun ssh`.

use vmrun_tests::terminal::Terminal;
use vmrun_tests::user::User;

#[test]
fn ssh_scp_rsync_and_local_forwarding_work_and_nothing_of_the_hosts_is_forwarded() {
    let user = User::with_folder();
    user.vmrun(&["shell", "-d", "--name", "box"]).ok();
    user.write("ssh_config", &user.vmrun(&["ssh", "--setup"]).ok());
    let script = r#"cd; ssh() { command ssh -F ssh_config "$@"; }
        head -c 3000000 /dev/urandom > blob
        scp -qF ssh_config blob box.vmrun:there; rsync -e 'ssh -F ssh_config' box.vmrun:there back; cmp blob back
        cat blob blob blob blob > more; ssh box.vmrun cat < more | (sleep 1; cmp - more)
        eval "$(ssh-agent)" >/dev/null; trap 'kill $SSH_AGENT_PID' EXIT
        ssh -A box.vmrun 'echo "$(whoami) ${SSH_AUTH_SOCK:-no agent}"; exit 7' || echo $?
        ssh -o ExitOnForwardFailure=yes -R 9000:localhost:9 box.vmrun true 2>/dev/null || echo no remote port
        ssh box.vmrun 'echo served > page; setsid python3 -m http.server 8000 &>/dev/null </dev/null &
            until curl -so /dev/null localhost:8000; do sleep 0.2; done'
        command ssh -F ssh_config -N -L ~/socket:localhost:8000 box.vmrun &
        until [ -S socket ]; do sleep 0.1; done; curl -sS --unix-socket socket http://box/page; kill $!"#;
    assert_eq!(user.shell(script), "agent no agent\n7\nno remote port\nserved");

    let mut terminal = Terminal::open(&user, 30, 100, &["ssh", "box"]);
    terminal.wait_for("agent@box");
    terminal.press("printf '\\e]52;c;aGk=\\a'; stty size; exit 3\r");
    assert_eq!(terminal.exit_code(), Some(3));
    terminal.wait_for("30 100");
    assert!(!terminal.output().contains("\x1b]52"), "T1");
}
