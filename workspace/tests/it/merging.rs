use vmrun_workspace::Selection;

use crate::world::{ONE_COMMIT, World};

fn with_list() -> World {
    World::new(&format!("seq 9 > list; {ONE_COMMIT}"))
}

#[test]
fn apply_merges_with_the_users_newer_edits_and_keeps_what_it_replaces() {
    let world = with_list();
    world
        .host("echo '* merge=planted' > .git/info/attributes; git config merge.planted.driver 'touch $OUTSIDE/marker'");
    let mut sandbox = world.start();
    sandbox.agent(
        "sed -i s/1/one/ list; chmod +x list; rm a b; mkdir b; echo x > b/new; git add -A; git commit -qm agent",
    );
    world.host("sed -i s/9/nine/ list");
    let index = world.host("sha256sum .git/index; git rev-parse HEAD");
    assert_eq!(sandbox.apply(&[]).changed, ["a", "b", "b/new", "list"]);
    assert_eq!(world.host("test -x list; xargs < list; ls; cat b/new"), "one 2 3 4 5 6 7 8 nine\nb\nlist\nx");
    assert_eq!(world.host("cd $OUTSIDE; test ! -e marker; cat .tmp*/backup/* | xargs"), "a b 1 2 3 4 5 6 7 8 nine");
    assert_eq!(world.host("sha256sum .git/index; git rev-parse HEAD"), index);

    // The baseline has moved, so what the user then undoes stays undone.
    world.host("rm b/new");
    assert!(sandbox.apply(&[]).changed.is_empty());
}

#[test]
fn a_conflict_of_any_kind_changes_nothing() {
    for (agent, user, path) in [
        ("sed -i s/5/x/ list", "sed -i s/5/y/ list", "list"),
        ("rm list", "echo more >> list", "list"),
        ("echo x > new", "echo y > new", "new"),
        ("echo x > new", "mkdir new; touch new/mine", "new/mine"),
        ("echo x > new", "echo '*.o' > .git/info/exclude; mkdir new; touch new/ignored.o", "new/ignored.o"),
        ("mkdir out; echo x > out/planted", "ln -s $OUTSIDE out", "out/planted"),
    ] {
        let world = with_list();
        let mut sandbox = world.start();
        sandbox.agent(&format!("echo changed > a; {agent}"));
        world.host(user);
        let before = world.fingerprint();
        assert_eq!(sandbox.apply(&[]).conflicts[0], path, "{agent}");
        assert_eq!(world.fingerprint(), before);
        assert!(!world.folder.path().join("planted").exists());
    }
}

#[test]
fn protected_hidden_and_ignored_paths_change_only_when_named() {
    let world = World::new(&format!("echo '*.log' > .gitignore; {ONE_COMMIT}; echo mine | tee .env kept.log notes"));
    let mut sandbox = world.start_with(Selection { hide: vec!["notes".into()], ..Selection::default() }).unwrap();
    sandbox.agent("mkdir .claude; echo theirs | tee a .env kept.log new.log notes .claude/settings.json; git add -Af");
    let merged = sandbox.apply(&[]);
    assert_eq!((merged.changed, merged.skipped.len()), (vec!["a".to_owned()], 5));
    assert_eq!(world.host("cat .env kept.log notes; test ! -e .claude -a ! -e new.log"), "mine\nmine\nmine");

    assert_eq!(sandbox.apply(&[".env", "kept.log"]).conflicts[..2], [".env", "kept.log"]);
    assert_eq!(sandbox.apply(&[".claude/settings.json", "new.log"]).changed, [".claude/settings.json", "new.log"]);
    assert!(sandbox.sync().changed.is_empty());

    sandbox.agent("echo '*.tmp' >> .gitignore");
    assert_eq!(sandbox.apply(&[]).changed, [".gitignore"]);
    sandbox.agent("echo '!kept.log' >> .gitignore");
    assert!(sandbox.apply(&[]).changed.is_empty());
}

#[test]
fn a_plain_folder_gets_its_work_by_apply() {
    let world = World::new("echo a > a");
    let mut sandbox = world.start();
    sandbox.agent("echo b >> a; echo c > c");
    assert!(!sandbox.finish().is_complete());
    sandbox.apply(&[]);
    assert_eq!(world.host("ls -A; cat a c"), "a\nc\na\nb\nc");
    assert!(sandbox.finish().is_complete());
}

#[test]
fn sync_brings_the_users_commits_and_edits_in_and_stops_at_a_conflict() {
    let world = with_list();
    let mut sandbox = world.start();
    sandbox.agent("sed -i s/1/one/ list");
    world.host("sed -i s/9/nine/ list; git commit -qam newer; echo draft > draft; echo canary > .env");
    assert_eq!(sandbox.sync().changed, ["draft", "list"]);
    assert_eq!(
        sandbox.agent("xargs < list; git log -1 --format=%s; git status --short"),
        "one 2 3 4 5 6 7 8 nine\nnewer\n M list\n?? draft"
    );
    sandbox.finish();
    assert_eq!(
        world.host("git diff --shortstat main vmrun/test").trim(),
        "1 file changed, 1 insertion(+), 1 deletion(-)"
    );

    world.host("sed -i s/1/uno/ list; echo more > b");
    assert_eq!(sandbox.sync().conflicts, ["list"]);
    assert_eq!(sandbox.agent("head -1 list; cat b"), "one\nb");
}
