//! What can go wrong overnight. Each time the message is true, nothing is left over, and what was synced comes back.

use std::time::Duration;

use rustix::process::Signal;
use vmrun_tests::mock::Mock;
use vmrun_tests::processes::{self, Process};
use vmrun_tests::user::{User, setting};
use vmrun_tests::{eventually, model};

fn assert_nothing_left(user: &User, started: &[Process], name: &str) {
    eventually("all processes to end", || started.iter().all(Process::is_gone).then_some(()));
    let is_stopped = |line: &str| line.starts_with(name) && line.contains("stopped");
    eventually("it to be listed as stopped", || user.vmrun(&["ls"]).ok().lines().any(is_stopped).then_some(()));
    assert!(!user.sandboxes().iter().any(|sandbox| sandbox.ends_with(name) && sandbox.join("control").exists()));
}

#[test]
#[ignore = "it needs a network namespace"]
fn each_process_is_killed_at_odd_moments() {
    let user = User::with_repository();
    user.configure("save-interval = 1");
    user.vmrun(&["shell", "-d", "--name", "bystander"]).ok();
    let script = "for ((n = $(cat count || echo 0) + 1; ; n++)); do echo $n > next; sync next; mv next count; sync; echo $n; done";
    let messages = [
        ("supervisor", "supervisor ended unexpectedly"),
        ("gateway", "its gateway died"),
        ("emulator", "ended by signal: 9"),
        ("devices", "ended by signal: 9"),
    ];
    for (round, (role, message)) in (0u64..8).zip(messages.iter().cycle()) {
        let mut vmrun = user.spawn(&["run", "--name", "victim", "--", "bash", "-c", script]);
        vmrun.line();
        std::thread::sleep(Duration::from_millis(round * 7919 % 3000));
        let started = processes::descendants(vmrun.child.id());
        processes::signal(started.iter().find(|process| process.role == *role).unwrap().id, Signal::KILL);
        let ran = vmrun.finish();
        ran.says(125, message);
        assert_nothing_left(&user, &started, "victim");
        user.exec("victim", "true").ok();
        let synced = ran.stdout.lines().last().map_or(1, |line| line.parse().unwrap());
        assert!(user.shell("git show vmrun/victim:count").parse::<u64>().unwrap() >= synced, "{role}");
    }
    assert_eq!(user.exec("bystander", "cat notes.txt").ok(), "first");
}

#[test]
#[ignore = "it needs a network namespace"]
fn a_guest_fills_its_disk_and_its_memory() {
    let user = User::with_repository();
    let script = "echo synced > notes.txt; sync; python3 -c 'print(len(b\"x\" * 2**30))' || echo killed; ! cat /dev/zero > ~/full";
    let ran = user.inside(&["--name", "full", "--disk", "1G", "--memory", "384M"], script);
    assert!(ran.ok() == "killed" && ran.stderr.contains("No space left"), "{ran:#?}");
    assert_eq!(user.shell("git show vmrun/full:notes.txt"), "synced");
    user.exec("full", "rm ~/full; echo later > notes.txt").ok();
    assert_eq!(user.shell("git show vmrun/full:notes.txt"), "later");
}

#[test]
#[ignore = "it needs a network namespace"]
fn the_hosts_state_runs_out_of_room() {
    let user = User::with_repository();
    let script = format!(
        r#"mkdir ~/small; mount -t tmpfs -o size=3G small ~/small; export XDG_DATA_HOME=~/small; vmrun={}
        $vmrun shell -d --name tight --engine emulated
        $vmrun exec tight -- sh -c 'echo synced > notes.txt; sync'
        ! cat /dev/zero > ~/small/filler
        ! $vmrun exec tight -- dd if=/dev/zero of=/var/tmp/more bs=1M count=50 conv=fsync
        ! $vmrun checkpoint tight
        $vmrun stop tight 2>&1
        rm ~/small/filler; $vmrun rm tight; git show vmrun/tight:notes.txt"#,
        setting("VMRUN_TEST_PROGRAM")
    );
    user.write("script", &script);
    let said = user.shell("unshare --user --map-current-user --keep-caps --mount bash -eu ~/script");
    assert!(said.contains("not all") && said.ends_with("synced"), "{said}");
}

#[test]
#[ignore = "it needs a network namespace"]
fn r29_r35_eight_start_at_once_and_outlast_their_cache_and_their_program() {
    let mut user = User::with_folder();
    user.configure("cpus = 1");
    let (cache, program) = (setting("VMRUN_TEST_CACHE"), setting("VMRUN_TEST_PROGRAM"));
    user.shell(&format!("cp -al {cache} ~/cache; cp {program} ~/vmrun"));
    user.set("XDG_CACHE_HOME", user.home.path().join("cache").to_str().unwrap());
    let start = "~/vmrun shell -d --engine emulated --name $name 2>&1";
    let said = user.shell(&format!("for name in a b c d e f g g; do {start} & done; wait"));
    assert_eq!(
        (said.matches("is running: `vmrun attach").count(), said.matches("error: the sandbox g is running").count()),
        (7, 1),
        "{said}"
    );

    user.shell("mv ~/cache ~/elsewhere; rm ~/vmrun; echo broken > ~/vmrun");
    ["a", "g"].iter().for_each(|name| assert_eq!(user.exec(name, "echo kept > ~/file; hostname").ok(), *name));
    user.vmrun(&["stop", "a", "b", "c", "d", "e", "f", "g"]).ok();
    // Only the emulator is needed again, and there is no network to fetch it from.
    user.shell("rm -r ~/elsewhere/vmrun/records/{base,blank}*; mv ~/elsewhere ~/cache");
    user.shell("for _ in {1..20}; do vmrun shell -d --name a; vmrun stop a; done");
    assert_eq!(user.exec("a", "cat ~/file").ok(), "kept");
}

#[test]
#[ignore = "it needs a network namespace"]
fn a_headless_agent_waits_out_a_usage_limit_and_goes_on() {
    let mut user = User::with_repository();
    let reset = std::sync::OnceLock::new();
    let mock = Mock::start(model::HOST, move |request, reply| {
        let now = vmrun_sandbox::since_epoch().as_secs();
        match request.line.starts_with("POST").then(|| *reset.get_or_init(|| now + 90)).filter(|reset| now < *reset) {
            Some(reset) => write!(
                reply,
                "HTTP/1.1 429 Too Many Requests\r\nanthropic-ratelimit-unified-status: rejected\r\nx-should-retry: false\r\n\
                 anthropic-ratelimit-unified-reset: {reset}\r\nconnection: close\r\n\r\n\
                 {{\"type\":\"error\",\"error\":{{\"type\":\"rate_limit_error\",\"message\":\"limit\"}}}}"
            ),
            None => model::answer(request, reply, "echo done > notes.txt", &|| ()),
        }
    });
    user.route(model::HOST, &mock);
    user.shell("echo sk-ant-oat01-made-up | vmrun secret set CLAUDE_CODE_OAUTH_TOKEN");
    user.vmrun(&["claude", "-d", "--name", "night", "-p", "the first task", "--timeout", "10m", "--budget", "20"]).ok();
    user.vmrun(&["logs", "-f"]).ok();
    let report = user.vmrun(&["report"]).ok();
    for words in [
        "night finished",
        "usage limit, and waits until",
        model::FINAL_ANSWER,
        "of $20.00",
        "at list prices",
        "1 commit on",
    ] {
        assert!(report.contains(words), "{words}:\n{report}");
    }
    assert!(String::from_utf8_lossy(&mock.requests().pop().unwrap().body).contains("the first task"));
}

/// Memory in KiB, and threads.
fn use_of(process: &Process) -> [u64; 3] {
    ["RssAnon", "Threads", "FDSize"]
        .map(|field| process.status(field).unwrap().trim_end_matches(" kB").parse().unwrap())
}

#[test]
#[ignore = "it needs a network namespace"]
fn soak_with_a_chatty_agent_for_half_an_hour() {
    let mut user = User::with_repository();
    user.configure("save-interval = 60\ncpus = 1");
    let mock = Mock::saying("api.test", "answered\n");
    user.route("api.test", &mock);
    let script = "while sleep 2; do curl -s https://api.test/ http://$RANDOM.test/; seq -f '\x1b[1m%01000g' 200; date > notes.txt; done";
    let options = ["run", "--name", "soak", "--allow", "api.test", "--", "bash", "-c", script];
    let mut terminal = vmrun_tests::terminal::Terminal::open(&user, 24, 80, &options);
    terminal.wait_for("0000");
    let ours: Vec<_> =
        processes::descendants(terminal.id()).into_iter().filter(|process| !process.runs_the_guest()).collect();
    terminal.hang_up();
    let samples = [10, 20].map(|minutes| {
        std::thread::sleep(Duration::from_secs(minutes * 60));
        ours.iter().map(use_of).collect::<Vec<_>>()
    });
    println!("{ours:?} {samples:?}");
    for ([memory, threads, descriptors], later) in samples[0].iter().zip(&samples[1]) {
        assert!(later[0] < memory + 8192 && later[1] <= threads + 4 && later[2] == *descriptors, "{samples:?}");
    }
    let logs = user.shell("cat ~/.local/share/vmrun/sandboxes/soak/output.log* | wc -c").parse::<u64>().unwrap();
    assert!((8 << 20..17 << 20).contains(&logs) && mock.connections() > 100, "{logs}");
    user.vmrun(&["stop"]).says(0, "on the branch vmrun/soak");
}
