//! Rules that change while a sandbox runs, credentials, and ports.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use vmrun_tests::desktop::Desktop;
use vmrun_tests::eventually;
use vmrun_tests::mock::{Mock, head};
use vmrun_tests::terminal::Terminal;
use vmrun_tests::user::User;

const TOKEN: &str = "canary-of-the-api-7d41";
const NPM_TOKEN: &str = "canary-of-the-registry";

fn echoing_headers(host: &str) -> Mock {
    Mock::start(host, |request, reply| {
        write!(reply, "{}{}", head("text/plain"), request.header("authorization").unwrap_or("none"))
    })
}

#[test]
fn n2_c7_p4_s3_r27_r28_rules_secrets_and_the_clock_in_a_running_sandbox() {
    let mut user = User::with_folder();
    let mocks = ["api.test", "npm.test", "later.test", "pinned.test"].map(|host| {
        let mock = echoing_headers(host);
        user.route(host, &mock);
        mock
    });
    user.write(".npmrc", &format!("//npm.test/private/:_authToken={NPM_TOKEN}\r\n"));
    user.write("my project/vmrun.toml", "allow = ['later.test']\n");
    user.shell(&format!("echo {TOKEN} | vmrun secret set API_TOKEN"));
    let started =
        user.vmrun(&["shell", "-d", "--name", "net", "--secret", "API_TOKEN@api.test", "--tunnel", "pinned.test"]);
    started.says(0, "lent, and kept outside: API_TOKEN for api.test; npm's login for downloads from npm.test");
    started.says(0, "vmrun.toml would loosen the sandbox (allow)");

    let script = r#"try() { curl -s "$@" | cut -c-32; }
        sudo date -s '-2 hours' >/dev/null
        try -H "Authorization: Bearer theirs" https://api.test/?q=private; echo "$API_TOKEN"
        try https://npm.test/private/a; try -X PUT https://npm.test/private/a; try https://npm.test/other
        try https://later.test/
        curl -sv https://pinned.test/ 2>&1 | grep -o 'mock authority'"#;
    let (masked, refused) = (format!("Bearer {}", "*".repeat(TOKEN.len())), "vmrun refused a request to");
    let expected =
        [&*masked, "the-secret-is-outside-vmrun", &masked, &format!("{refused} npm.t"), &format!("{refused} npm.t")];
    assert_eq!(user.exec("net", script).ok(), format!("{}\n{refused} later\nmock authority", expected.join("\n")));
    let seen = |index: usize| {
        mocks[index].requests().iter().map(|seen| seen.header("authorization").map(String::from)).collect::<Vec<_>>()
    };
    assert_eq!(
        [seen(0), seen(1), seen(2)],
        [vec![Some(format!("Bearer {TOKEN}"))], vec![Some(format!("Bearer {NPM_TOKEN}"))], vec![]]
    );

    let check = || user.vmrun(&["net", "check", "later.test"]);
    check().says(1, "to allow it: vmrun net allow net 'GET,HEAD later.test'");
    user.vmrun(&["net", "allow", "later.test", "--remember"]).ok();
    assert_eq!(check().ok(), "allowed: allow later.test");
    user.vmrun(&["net", "deny", "net", "POST api.test"]).ok();
    assert_ne!(user.vmrun(&["net", "deny", "net", "no such/ rule ://"]).code, Some(0));
    let script = r#"curl -s https://later.test/; curl -sd x https://api.test/ | grep -o 'deny POST api.test'
        echo 'net = "open"' > vmrun.toml; curl -s https://own.test/ | cut -c-13"#;
    let verdicts = "nonedeny POST api.test\nvmrun refused";
    assert_eq!(user.exec("net", script).ok(), verdicts);
    eventually("the guest's clock", || {
        let (before, inside) = (vmrun_sandbox::since_epoch().as_secs(), user.exec("net", "date +%s").ok());
        (before - 1..=vmrun_sandbox::since_epoch().as_secs() + 1).contains(&inside.parse().unwrap()).then_some(())
    });

    user.vmrun(&["stop"]).ok();
    let log = user.vmrun(&["net", "log"]).ok();
    assert!(
        log.contains(
            "allowed GET api.test/ 200 (sent 0 B, received 29 B) credential API_TOKEN; its own credential was dropped"
        ),
        "{log}"
    );
    assert_eq!(user.vmrun(&["net", "log", "--denied", "--json"]).ok().lines().count(), 5);
    assert_eq!(user.inside(&["--name", "net"], script).ok(), verdicts);
    user.vmrun(&["net", "check", "-X", "POST", "net", "api.test"]).says(1, "");
    assert!(user.vmrun(&["config"]).ok().contains("remembered for this project"));
    let places = format!(
        "grep -rlE 'canary|private$|=private' --exclude=disk --exclude=base --exclude=kernel --exclude=modules '{}' || true",
        user.sandboxes()[0].display()
    );
    assert_eq!(user.shell(&places), "");
    assert_eq!(
        vmrun_tests::processes::file_holds(&user.sandboxes()[0].join("disk"), [TOKEN, NPM_TOKEN, "nameserver"]),
        [false, false, true]
    );
}

fn echo_server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(std::io::copy(&mut &stream, &mut &stream)))
    });
    port
}

#[test]
fn r20_r25_one_port_leads_to_the_host_and_others_come_from_it() {
    const SIZE: usize = 2 << 20;
    let user = User::with_folder();
    let (open, shut) = (echo_server().to_string(), echo_server());
    let script = format!(
        "import socket, time
database = socket.create_connection(('localhost', {open}))
database.sendall(bytes(range(256)))
database.shutdown(socket.SHUT_WR)
print(database.makefile('rb').read() == bytes(range(256)), socket.socket().connect_ex(('localhost', {shut})))
server = socket.create_server(('::1', 3000), family=socket.AF_INET6)
print('ready', flush=True)
for _ in range(8):
    with server.accept()[0] as client:
        time.sleep(0.2)
        client.sendall(client.recv(1) * {SIZE})"
    );
    let mut vmrun = user.spawn(&["run", "--host-port", &open, "--publish", "0:3000", "--", "python3", "-c", &script]);
    assert_eq!([vmrun.line(), vmrun.line()], ["True 111", "ready"]);
    user.vmrun(&["port", &format!("{shut}:3000")]).says(125, "let 0:3000 choose one");
    let published: serde_json::Value = user.vmrun(&["port", "0:3000", "--json"]).ok().parse().unwrap();
    for round in 0..8 {
        let port = published[usize::from(round % 2)]["host"].as_u64().unwrap();
        let (mut server, mut reply) = (TcpStream::connect(format!("127.0.0.1:{port}")).unwrap(), Vec::new());
        assert!(TcpStream::connect(format!("127.0.0.2:{port}")).is_err());
        server.write_all(&[round]).and_then(|()| server.read_to_end(&mut reply)).unwrap();
        assert!(reply == vec![round; SIZE], "{} bytes", reply.len());
    }
    vmrun.finish().says(0, "its port 3000 is at http://localhost:");
}

#[test]
fn with_a_person_there_a_request_waits_for_a_button_or_a_command() {
    let mut user = User::with_folder();
    let desktop = Desktop::start(&mut user, "button.test");
    let mocks = [Mock::saying("button.test", "by-button"), Mock::saying("command.test", "by-command")];
    user.route("button.test", &mocks[0]);
    user.route("command.test", &mocks[1]);
    let script = "curl -s https://button.test/; curl -sd x https://command.test/";
    let mut terminal = Terminal::open(&user, 24, 200, &["run", "--name", "ask", "--", "sh", "-c", script]);
    terminal.wait_for("by-button");
    let question = eventually("the second question", || desktop.notifications().get(1).cloned());
    assert_eq!(question, "vmrun: ask wants POST command.test; to allow it: vmrun net allow ask 'POST command.test'");
    assert_eq!(mocks[1].connections(), 0);
    user.vmrun(&["net", "allow", "command.test"]).ok();
    terminal.wait_for("by-command");
    assert_eq!(terminal.exit_code(), Some(0));
}

#[test]
fn secrets_go_to_the_keyring_when_there_is_one() {
    let mut user = User::with_folder();
    let index = "~/.local/share/vmrun/secrets/index.json";
    user.shell(&format!("printf '\\xef\\xbb\\xbfin-the-file\\r\\n' | vmrun secret set PLAIN; grep '\"in-the-file\"' {index}; [[ $(stat -c %a {index}) == 600 ]]"));
    let mut desktop = Desktop::start(&mut user, "");
    desktop.start_keyring(&user);
    eventually("the keyring", || {
        user.shell("echo canary | vmrun secret set KEPT 2>&1").contains("keyring").then_some(())
    });
    assert_eq!(user.shell(&format!("grep -c canary {index} || true")), "0");
    user.configure("secret = ['KEPT@api.test']");
    assert_eq!(user.vmrun(&["net", "check", "api.test"]).ok(), "allowed: credential KEPT");
    user.vmrun(&["secret", "rm", "KEPT"]).ok();
    user.vmrun(&["net", "check", "api.test"]).says(125, "run `vmrun secret set KEPT`");
    assert_eq!(user.shell("vmrun secret ls | cut -d' ' -f1"), "NAME\nPLAIN");
}

#[test]
fn p4_a_projects_file_is_approved_only_on_a_terminal_and_after_it_was_shown() {
    let user = User::with_folder();
    user.write(
        "my project/vmrun.toml",
        "\u{feff}allow = ['a.test']\r\nenv = {A = \"\\u001b[2J\\u009b\"}\r\nmemory = '512M'\r\n",
    );
    assert!(user.shell("yes | vmrun trust 2>&1 || true").contains("only on a terminal"));
    user.vmrun(&["net", "check", "a.test"]).says(1, "until `vmrun trust`");

    let mut terminal = Terminal::open(&user, 24, 120, &["trust"]);
    terminal.wait_for("[y/N]");
    assert!(terminal.screen().contains("\"a.test\"") && !terminal.screen().contains("512M"), "{}", terminal.screen());
    assert!(!terminal.output().contains("\x1b[2J") && !terminal.output().contains('\u{9b}'));
    terminal.press("y\n");
    assert_eq!(terminal.exit_code(), Some(0));
    assert_eq!(user.vmrun(&["net", "check", "a.test"]).ok(), "allowed: allow a.test");
    user.vmrun(&["trust", "--revoke"]).ok();
    user.vmrun(&["net", "check", "a.test"]).says(1, "until `vmrun trust`");
}
