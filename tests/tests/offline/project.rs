//! The project's way in and back, through a real machine. `workspace/tests` has the edge cases.

use std::io::Write;

use vmrun_tests::user::User;
use vmrun_tests::{eventually, processes};

#[test]
fn deleting_the_project_inside_harms_nothing_outside() {
    let user = User::with_repository();
    user.shell("echo draft > draft.txt");
    let fingerprint = "find . -type f -print0 | sort -z | xargs -0 sha256sum";
    let before = user.shell(fingerprint);
    let ran = user.inside(&[], "test -d .git; project=$PWD; cd; sudo rm -rf \"$project\"; test ! -e \"$project\"");
    ran.says(125, "the project was deleted or moved inside the sandbox");
    assert_eq!(user.shell(fingerprint), before);
    assert_eq!(user.inside(&[], "cat *; git log --format=%s").ok(), "draft\nfirst\nfirst");
}

#[test]
fn a_later_start_adds_what_changed_to_the_cached_layer() {
    let mut user = User::with_repository();
    user.shell("mkdir sub; echo 1 > sub/gone; echo 1 > sub/kept; git add .; git commit -qm second");
    let first = user.inside(&[], "git status --short");
    first.says(0, "Copying the project in");
    assert_eq!((first.ok(), user.shell("git branch --list 'vmrun/*'")), (String::new(), String::new()));

    user.shell("git rm -q sub/gone; git commit -qm third; echo FIRST > notes.txt; echo new > sub/new; git add sub/new");
    user.project = user.project.join("sub");
    // The sandbox's own git is gone by the time the work is saved.
    let second = user.inside(
        &[],
        "git log -1 --format=%s; git status --short; cat ../notes.txt; mv ../sub ../moved; sudo rm /usr/bin/git",
    );
    assert_eq!(second.ok(), "third\n M ../notes.txt\nA  new\nFIRST");
    assert!(!second.stderr.contains("Copying the project in"), "{}", second.stderr);
    assert_eq!(
        user.shell("git ls-tree -r --full-tree --name-only $(git branch --list 'vmrun/*')"),
        "moved/kept\nmoved/new\nnotes.txt"
    );
}

#[test]
fn an_unchanged_project_runs_no_git_inside_and_the_least_change_comes_back() {
    let user = User::with_repository();
    user.shell("echo draft > draft.txt");
    // Every save by git makes this folder.
    let script =
        "cat draft.txt; echo outside > ~/file; read -r; test ! -e /run/vmrun/disk/saves; ls .git/objects/pack | wc -l
                  echo FIRST | dd of=notes.txt conv=notrunc status=none";
    let mut vmrun = user.spawn(&["run", "--name", "still", "--", "bash", "-ec", script]);
    assert_eq!(vmrun.line(), "draft");
    assert_eq!(user.vmrun(&["diff", "--json"]).ok(), "[]");
    writeln!(vmrun.child.stdin.take().unwrap()).unwrap();
    // There is only the layer's pack, with its two indexes.
    assert_eq!(vmrun.finish().ok(), "3");
    assert_eq!(user.shell("git show vmrun/still:notes.txt"), "FIRST");
}

#[test]
fn diff_apply_and_sync_work_on_a_running_sandbox_and_on_a_stopped_one() {
    let user = User::with_repository();
    user.shell("echo /cache > .gitignore; seq 9 > list; git add .; git commit -qm list; mkdir cache; echo warm > cache/x; echo x > private");
    let script = "cat cache/x; test ! -e private; sed -i s/1/one/ list; mkdir .vscode; touch .vscode/tasks.json; echo ready; read -r; xargs < list";
    let options = ["--name", "pair", "--branch", "topic/pair", "--include", "cache", "--hide", "private"];
    let mut vmrun = user.spawn(&[&["run"], &options[..], &["--", "bash", "-ec", script]].concat());
    assert_eq!([vmrun.line(), vmrun.line()], ["warm", "ready"]);
    assert!(user.vmrun(&["diff"]).ok().contains("-1\n+one"));
    user.shell("sed -i s/9/nine/ list");
    user.vmrun(&["apply"]).says(0, "left .vscode/tasks.json alone");
    assert_eq!(user.shell("xargs < list; ls -d .v* 2>/dev/null || true"), "one 2 3 4 5 6 7 8 nine");
    user.vmrun(&["sync"]).says(0, "synced 1 file");
    writeln!(vmrun.child.stdin.take().unwrap()).unwrap();
    let ran = vmrun.finish();
    assert_eq!(ran.ok(), "one 2 3 4 5 6 7 8 nine");
    ran.says(0, "on the branch topic/pair");
    ran.says(0, "look at: .vscode/tasks.json");

    user.shell("echo later > notes.txt");
    user.vmrun(&["sync", "pair"]).says(0, "synced 1 file");
    user.vmrun(&["apply", "pair", "--", ".vscode/tasks.json"]).says(0, "applied 1 file");
    assert_eq!(user.vmrun(&["diff", "--json"]).ok(), "[]");
    user.inside(&["--name", "pair", "--hide", "other"], "true").says(125, "--hide cannot change");
    user.inside(&["--hide", "list"], "true").says(125, "the history would reveal it");
    user.inside(&["--branch", "main"], "true").says(125, "the branch main exists");
}

#[test]
fn work_that_was_saved_on_the_timer_comes_back_when_the_machine_is_killed() {
    let user = User::with_repository();
    user.configure("save-interval = 2");
    let mut vmrun = user.spawn(&[
        "run",
        "--name",
        "timer",
        "--",
        "sh",
        "-c",
        "echo saved > notes.txt; git commit -qam timer; echo ready; sleep 1000",
    ]);
    assert_eq!(vmrun.line(), "ready");
    let private = user.sandboxes()[0].join("repository");
    eventually("a save", || {
        user.shell(&format!("git -C '{}' log --all --format=%s", private.display())).contains("timer").then_some(())
    });
    let machine = processes::machine_of(vmrun.child.id());
    processes::signal(machine.id, rustix::process::Signal::KILL);
    vmrun.finish().says(125, "1 commit on the branch vmrun/timer");
    assert_eq!(user.shell("git show vmrun/timer:notes.txt"), "saved");
}

#[test]
fn g1_p1_the_hosts_git_runs_only_on_its_own_repositories_and_never_comes_from_the_project() {
    let mut user = User::with_repository();
    let home = user.home.path().to_str().unwrap().to_owned();
    user.write(
        "bin/git",
        &format!("#!/bin/sh\necho \"${{GIT_DIR:-$PWD/.git}}\" >> {home}/used\nexec /usr/bin/git \"$@\"\n"),
    );
    user.write("my project/git", &format!("#!/bin/sh\ntouch {home}/planted\n"));
    user.shell("chmod +x git ~/bin/git");
    user.set("PATH", &format!(".:{home}/my project:{home}/bin:/usr/bin:/bin"));
    user.inside(&["--name", "paths"], "echo changed > notes.txt").says(0, "on the branch vmrun/paths");
    user.vmrun(&["apply"]).says(0, "applied 1 file");
    let expected = format!("{home}/.local/share/vmrun/sandboxes/paths/repository\n{home}/my project/.git");
    assert_eq!(user.shell("test ! -e ~/planted; sort -u ~/used"), expected);
}

#[test]
fn a_file_that_is_moved_over_one_of_the_same_size_is_seen_inside_and_comes_back() {
    let user = User::with_repository();
    user.shell("mkdir many; for n in 1000 1001 2000; do echo $n > many/$n; done; git add .; git commit -qm many");
    let script =
        "mv many/1001 many/1000; git update-index --assume-unchanged many/2000; echo 9999 > many/2000; git status -s";
    let ran = user.inside(&["--branch", "moved"], script);
    ran.says(0, "Copying the project in");
    assert_eq!(ran.ok(), " M many/1000\n D many/1001");
    assert_eq!(user.shell("git show moved:many/{1000,2000}"), "1001\n9999");
}
