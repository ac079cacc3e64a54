//! The project's way in and back, through a real machine. `workspace/tests` has the edge cases.

use vmrun_tests::user::User;

#[test]
fn deleting_the_project_inside_harms_nothing_outside() {
    let user = User::with_repository();
    user.shell("echo draft > draft.txt");
    let fingerprint = "find . -type f -print0 | sort -z | xargs -0 sha256sum";
    let before = user.shell(fingerprint);
    let ran = user.inside(&[], "test -d .git; project=$PWD; cd; sudo rm -rf \"$project\"; test ! -e \"$project\"");
    ran.says(0, "the project was deleted inside the sandbox");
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
