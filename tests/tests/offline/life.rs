//! Keeping, resuming and removing sandboxes, and what happens when one of their processes dies.

use rustix::process::Signal;
use vmrun_tests::user::User;
use vmrun_tests::{eventually, processes};

#[test]
fn work_comes_back_when_a_script_is_killed_and_its_command_ignores_the_hang_up() {
    let user = User::with_repository();
    let mut vmrun =
        user.spawn(&["run", "--", "sh", "-c", "trap '' HUP; echo late > notes.txt; echo ready; sleep 1000"]);
    assert_eq!(vmrun.line(), "ready");
    let started = processes::descendants(vmrun.child.id());
    processes::signal(vmrun.child.id(), Signal::HUP);
    eventually("all processes to end", || started.iter().all(processes::Process::is_gone).then_some(()));
    assert_eq!(user.shell("git show $(git branch --list 'vmrun/*'):notes.txt"), "late");
    assert!(user.sandboxes().is_empty());
}

#[test]
fn a_killed_machine_is_kept_and_gives_its_work_back_when_resumed_without_the_cache() {
    let mut user = User::with_repository();
    // Each start writes /etc/hostname, and a folder there must not shut the user out.
    let script =
        "echo synced > notes.txt; echo kept > ~/file; sudo sh -c 'rm /etc/hostname; mkdir /etc/hostname' || exit
        sync; echo ready; sleep 1000";
    let mut vmrun = user.spawn(&["run", "--name", "crash", "-e", "FLAG=saved", "--", "sh", "-c", script]);
    assert_eq!(vmrun.line(), "ready");
    eventually("it to be listed", || user.vmrun(&["ls"]).ok().contains("crash  running").then_some(()));
    user.vmrun(&["run", "--name", "crash", "--", "true"]).says(125, "the sandbox crash is running");

    let started = processes::descendants(vmrun.child.id());
    processes::signal(started.iter().find(|process| process.runs_the_guest()).unwrap().id, Signal::KILL);
    vmrun.finish().says(125, "open it with `vmrun shell --name crash`");
    eventually("all processes to end", || started.iter().all(processes::Process::is_gone).then_some(()));
    assert!(user.vmrun(&["ls"]).ok().contains("stopped, holds work"));

    // Only the emulator is left of the cache, and there is no network to build anything from.
    user.shell(
        r#"mkdir -p ~/cache/vmrun; cd $XDG_CACHE_HOME/vmrun
        jq -r '"blobs/" + .blobs[][0]' records/emulator* | sort -u | xargs cp --parents -t ~/cache/vmrun records/emulator*"#,
    );
    let cache = user.home.path().join("cache");
    user.set("XDG_CACHE_HOME", cache.to_str().unwrap());
    assert_eq!(user.inside(&["--name", "crash"], "cat ~/file; echo $FLAG").ok(), "kept\nsaved");
    assert_eq!(user.shell("git show vmrun/crash:notes.txt"), "synced");
    // Version 0.2.0 stored no registries, and none can be learned here.
    user.shell("cd ~/.local/share/vmrun/sandboxes/crash; sed -i 's/\"registries\"/\"unknown\"/' sandbox.json");
    user.inside(&["--name", "crash"], "test -e ~/file").says(0, "some package registries may be refused");
    user.vmrun(&["rm", "crash"]).ok();
    assert_eq!(user.vmrun(&["ls", "--json"]).ok(), "[]");
}
