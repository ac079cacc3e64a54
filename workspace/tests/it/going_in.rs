use vmrun_workspace::Project;

use crate::world::{ONE_COMMIT, World};

#[test]
fn staged_unstaged_and_untracked_work_looks_the_same_inside() {
    let world = World::new(ONE_COMMIT);
    world.host(
        r#"git checkout -qb topic/x; git tag -am note v1; echo staged > a; git add a; echo more >> a; git rm -q b
           mkdir sub; printf x > $'sub/-odd \n"name"\xff'; ln -s /etc/passwd link; echo '#!' > run; chmod +x run; git add run"#,
    );
    let before = world.fingerprint();
    let mut sandbox = world.start();
    let view = "git status --porcelain --branch -uall; git diff HEAD; git describe; readlink link";
    assert_eq!(
        sandbox.agent(view),
        world.host(&view.replace("git ", "git --no-optional-locks -c diff.autoRefreshIndex=false "))
    );
    assert!(sandbox.finish().changes.is_none());
    assert_eq!(world.fingerprint(), before);
}

#[test]
fn g2_r2_no_secret_of_the_hosts_is_among_the_guests_files_or_objects() {
    let world = World::new(ONE_COMMIT);
    world.host(
        "git remote add origin https://me:canary@forge.test/a.git; git config http.extraHeader canary; git config user.name 'A \"B\"'
         echo shown > .env.example; echo old > tracked.key; echo ignored > .gitignore; git add .; git commit -qm two
         git checkout -qb other; echo canary > c; git add c; git commit -qm canary; git tag on-other; git checkout -q main
         echo canary > a; git stash -q; mkdir app; echo canary | tee ignored app/.env.local tracked.key .env; git add .env",
    );
    let sandbox = world.start();
    assert_eq!(sandbox.snapshot.secrets, [".env", "tracked.key", "app/.env.local"]);
    let everything = sandbox
        .agent("git cat-file --batch-all-objects --batch; find . -type f -not -path '*/objects/*' -exec cat {} +");
    assert!(everything.contains("shown") && !everything.contains("canary"));
    assert_eq!(sandbox.agent("git remote get-url origin; git config user.name"), "https://forge.test/a.git\nA \"B\"");
}

#[test]
fn r4_r7_work_returns_from_every_shape_of_repository() {
    let source = format!(
        "git init -q -b main $OUTSIDE/source; (cd $OUTSIDE/source; {ONE_COMMIT}; git commit -qm two --allow-empty)"
    );
    for script in [
        format!("{ONE_COMMIT}; git checkout -q --detach"),
        "git init -q -b main; echo a > a".into(),
        ONE_COMMIT.replace("init", "init --object-format=sha256"),
        format!("{source}; git clone -q --depth 1 file://$OUTSIDE/source ."),
        format!("{source}; git -C $OUTSIDE/source worktree add -q -b linked \"$PWD\""),
        format!(
            "{source}; git clone -q --bare $OUTSIDE/source $OUTSIDE/bare; git -C $OUTSIDE/bare worktree add -q \"$PWD\" main"
        ),
    ] {
        let world = World::new(&script);
        let mut sandbox = world.start();
        sandbox.agent("git fsck; echo new >> a; git add a; git commit -qm agent");
        assert!(sandbox.finish().is_complete());
        assert_eq!(
            world.host("git fsck >&2; git log -1 --format=%s vmrun/test; git show vmrun/test:a"),
            "agent\na\nnew",
            "{script}"
        );
    }
}

#[test]
fn the_remotes_default_branch_and_the_upstream_are_there() {
    let world = World::new(&format!(
        "mkdir $OUTSIDE/source; (cd $OUTSIDE/source; {ONE_COMMIT}; git branch topic; git branch other); git clone -q $OUTSIDE/source .; git checkout -q topic"
    ));
    let refs = world.start().agent("git for-each-ref --format='%(refname) %(upstream:short)%(symref:short)'");
    let expected = "refs/heads/topic origin/topic\nrefs/remotes/origin/HEAD origin/main\nrefs/remotes/origin/main \nrefs/remotes/origin/topic";
    assert_eq!(refs, expected);
}

#[test]
fn a_subfolder_belongs_to_its_repository_and_system_folders_are_no_project() {
    let world = World::new(&format!("{ONE_COMMIT}; mkdir sub"));
    assert_eq!(Project::find(&world.project.join("sub")).unwrap().root(), world.project);
    assert!(Project::find(&world.project.join(".git")).unwrap_err().to_string().contains("start in a work tree"));
    assert!(Project::find("/usr".as_ref()).unwrap_err().to_string().contains("belongs to the system"));
}

#[test]
fn g2_a_layer_is_reused_only_if_it_holds_no_other_history() {
    let world = World::new(ONE_COMMIT);
    let layer_after = |script: &str| {
        world.host(script);
        let sandbox = world.start();
        (sandbox.workspace.layer(&sandbox.snapshot).unwrap().unwrap(), sandbox.workspace)
    };
    let (first, _) = layer_after("true");
    let (side, workspace) = layer_after("git checkout -qb side; git commit -qm private --allow-empty");
    assert!(workspace.can_reuse(&first, &side));
    let (main, workspace) = layer_after("git checkout -q main");
    assert!(!workspace.can_reuse(&side, &main));
}
