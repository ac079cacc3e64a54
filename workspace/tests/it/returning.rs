use crate::world::{ONE_COMMIT, World};

#[test]
fn commits_and_uncommitted_work_return_without_the_users_untouched_files() {
    let world =
        World::new(&format!("{ONE_COMMIT}; echo mine > notes; echo mine > draft; echo '*.log' > .git/info/exclude"));
    let state = "git for-each-ref --format='%(refname)' | grep -v vmrun/; sha256sum .git/index .git/HEAD a b; ls";
    let before = world.host(state);
    let mut sandbox = world.start();
    sandbox.agent("echo 1 >> a; git commit -qam first; rm b; echo new > c; echo edited >> draft; echo x > out.log");
    let changes = sandbox.finish().changes.unwrap();
    assert_eq!((changes.branch.unwrap(), changes.commit_count), ("vmrun/test".into(), 2));
    assert!(changes.diffstat.starts_with("4 files changed"), "{}", changes.diffstat);
    assert_eq!(
        world.host("git ls-tree --name-only vmrun/test; git log -1 --format=%s vmrun/test~"),
        "a\nc\ndraft\nfirst"
    );
    assert_eq!(world.host(state), before);
}

#[test]
fn work_survives_a_deleted_git_folder_and_a_deleted_project_harms_nothing() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    sandbox.agent("echo kept > a; rm -rf .git");
    sandbox.finish();
    assert_eq!(world.host("git show vmrun/test:a; git log -1 --format=%s vmrun/test~"), "kept\none");

    let before = world.fingerprint();
    sandbox.agent("rm -rf \"$PWD\"");
    assert!(!sandbox.save());
    assert_eq!(world.fingerprint(), before);
}

#[test]
fn other_branches_stashes_and_nested_repositories_are_never_dropped_in_silence() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    let side = sandbox.agent("git checkout -qb side; echo s > s; git add s; git commit -qm side; git rev-parse HEAD");
    sandbox.agent("git checkout -q main; echo x > a; git stash -q; git init -q inner; echo x > inner/x");
    let returned = sandbox.finish();
    assert!(returned.changes.is_none() && !returned.is_complete());
    assert_eq!((returned.set_aside.len(), returned.nested), (2, vec!["inner".to_owned()]));
    let private = sandbox.workspace.folder().display();
    assert_eq!(world.host(&format!("git fetch -q {private} refs/saved/{side}; git show FETCH_HEAD:s")), "s");
}

#[test]
fn g5_the_branch_moves_only_while_it_is_still_ours() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    let mut work = |text: &str| {
        sandbox.agent(&format!("echo {text} > a"));
        sandbox.finish().changes.unwrap().branch.unwrap()
    };
    assert_eq!([work("1"), work("2")], ["vmrun/test", "vmrun/test"]);
    world.host("git checkout -q vmrun/test");
    assert_eq!([work("2"), work("3")], ["vmrun/test", "vmrun/test-2"]);
    world.host("git branch -f vmrun/test-2 main; git symbolic-ref refs/heads/vmrun/test-3 refs/heads/main");
    assert_eq!(work("4"), "vmrun/test-4");
    assert_eq!(world.host("for branch in main vmrun/test{,-2,-4}; do git show $branch:a; done"), "a\n2\na\n4");
}

#[test]
fn a_branch_called_vmrun_does_not_stop_the_return() {
    let world = World::new(&format!("{ONE_COMMIT}; git branch vmrun"));
    let mut sandbox = world.start();
    sandbox.agent("echo 1 > a");
    assert_eq!(sandbox.finish().changes.unwrap().branch.unwrap(), "vmrun-test");
}

#[test]
fn g1_r3_no_hook_or_setting_of_either_repository_runs() {
    let plant = |marker: &str| {
        format!(
            "printf '#!/bin/sh\\ntouch {marker}\\n' > .git/mark; chmod +x .git/mark; mkdir -p .git/hooks
             for hook in reference-transaction post-index-change pre-commit; do cp .git/mark .git/hooks/$hook; done
             git config core.fsmonitor .git/mark; git config core.pager .git/mark"
        )
    };
    let world = World::new(ONE_COMMIT);
    let marker = world.folder.path().join("marker");
    world.host(&plant(marker.to_str().unwrap()));
    let mut sandbox = world.start();
    sandbox.agent(&format!(
        "echo '* filter=x' > .gitattributes; git config filter.x.clean .git/mark; {}",
        plant(marker.to_str().unwrap())
    ));
    assert!(sandbox.finish().changes.is_some() && !marker.exists());
    world.host("git branch hooks-do-work");
    assert!(marker.exists());
}

#[test]
fn a_committed_repository_and_another_work_tree_keep_the_sandbox() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    sandbox.agent("git worktree add -q --detach ../other");
    assert!(sandbox.finish().is_complete());
    sandbox.agent("git clone -q . inner; git add inner 2>&1; git commit -qm inner; git -C ../other commit -qm there --allow-empty");
    let returned = sandbox.finish();
    assert_eq!((returned.nested, returned.set_aside.len()), (vec!["inner".to_owned()], 1));
}

#[test]
fn a_commit_that_was_saved_and_then_reset_away_can_still_be_fetched() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    let lost = sandbox.agent("echo precious > a; git commit -qam good; git rev-parse HEAD");
    sandbox.save();
    sandbox.agent("git reset -q --hard HEAD~");
    let returned = sandbox.finish();
    assert_eq!(returned.abandoned[0].as_str(), lost);
    let private = returned.repository;
    assert_eq!(world.host(&format!("git fetch -q {private} refs/saved/{lost}; git show FETCH_HEAD:a")), "precious");
}

#[test]
fn g6_changes_that_would_act_on_the_host_arrive_and_are_flagged() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    sandbox.agent(
        "mkdir -p .github/workflows sub/.VSCode bare; touch .github/workflows/ci.yml sub/.VSCode/tasks.json .gitattributes
         touch A bare/HEAD $'odd\\r' plain; ln -s ../a sub/inward; ln -s ../../x sub/outward; ln -s /etc absolute; git add -A",
    );
    let flags = sandbox.finish().changes.unwrap().flags;
    let flagged: Vec<_> = flags.iter().map(|(path, _)| path.as_str()).collect();
    assert_eq!(
        flagged,
        [
            ".gitattributes",
            ".github/workflows/ci.yml",
            "A",
            "absolute",
            "bare/HEAD",
            "odd\r",
            "sub/.VSCode/tasks.json",
            "sub/outward"
        ]
    );
    assert_eq!(world.host("git ls-tree -r vmrun/test | wc -l; git status --short"), "12");
}

#[test]
fn a_link_may_take_the_place_of_a_folder_on_either_side() {
    let world =
        World::new(&format!("mkdir x y; echo 1 | tee x/f y/f; {ONE_COMMIT}; mv x x2; ln -s x2 x; echo 2 > x2/f"));
    let mut sandbox = world.start();
    sandbox.agent("mv y y2; ln -s y2 y; echo 3 > y2/f; git add x x2");
    sandbox.finish();
    assert_eq!(world.host("git show vmrun/test:y2/f vmrun/test:y"), "3\ny2");
}

#[test]
fn a_large_uncommitted_file_is_sent_only_once() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    sandbox.workspace.limits.stored_bytes = 1_500_000;
    sandbox.agent("head -c 1000000 /dev/urandom > large");
    for text in 0..3 {
        sandbox.agent(&format!("echo {text} > a"));
        assert!(sandbox.save());
    }
    sandbox.agent("head -c 1000000 /dev/urandom > large");
    assert!(sandbox.workspace.save(&sandbox.guest).unwrap_err().to_string().contains("over the limit"));
}

#[test]
fn branches_that_stay_as_they_are_use_up_no_room() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    sandbox.workspace.limits.stored_bytes = 200_000;
    sandbox.agent("for n in $(seq 30); do git branch b$n $(git commit-tree -m $n HEAD^{tree}); done");
    for text in 0..4 {
        sandbox.agent(&format!("echo {text} > a"));
        assert!(sandbox.save());
    }
}

#[test]
fn a_change_that_the_index_overlooks_still_comes_back() {
    let world = World::new(&format!("{ONE_COMMIT}; echo c > c; echo d > d; git add .; git commit -qm two"));
    let mut sandbox = world.start();
    sandbox.agent("touch -d 2020-01-01 a b; git update-index --refresh; mv b a");
    sandbox.agent("git update-index --assume-unchanged c; git update-index --skip-worktree d; echo C > c; echo D > d");
    sandbox.finish();
    assert_eq!(world.host("git show vmrun/test:{a,c,d}"), "b\nC\nD");
}

#[test]
fn links_and_ignore_files_past_the_limits_are_flagged_unread() {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    sandbox.agent("mkdir d{1..200}; for n in {1..200}; do ln -s a l$n; echo x > d$n/.gitignore; done; ln -s a more");
    sandbox.agent("printf '#%01100000d' 0 > .gitignore");
    let flagged: Vec<_> = sandbox.finish().changes.unwrap().flags.into_iter().map(|(path, _)| path).collect();
    assert_eq!(flagged, [".gitignore", "d99/.gitignore", "more"]);
}
