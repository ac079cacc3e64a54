use vmrun_workspace::{Project, Selection};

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
    world.host(
        "git init -q --bare planted; git -C planted config core.bare false; git -C planted config core.worktree ..",
    );
    assert_eq!(Project::find(&world.project.join("planted")).unwrap(), Project::find(&world.project).unwrap());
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

#[test]
fn an_ignored_path_goes_in_when_asked_and_a_hidden_one_stays_out() {
    let world = World::new(ONE_COMMIT);
    world.host("echo /build > .gitignore; mkdir build data; echo 1 | tee build/in build/out.csv data/x .env shown");
    let selection = |hide: &str| Selection {
        include: vec!["build".into(), ".env".into()],
        hide: vec!["*.csv".into(), hide.into()],
        ..Selection::default()
    };
    let mut sandbox = world.start_with(selection("data")).unwrap();
    assert_eq!(
        sandbox.agent("find . -type f -not -path './.git/*' | sort | xargs"),
        "./.env ./.gitignore ./a ./b ./build/in ./shown"
    );
    assert!(sandbox.finish().changes.is_none());

    world.host("git add data; git commit -qm data; git rm -qr --cached data; git commit -qm gone");
    assert!(world.start_with(selection("data")).err().unwrap().to_string().contains("the history would reveal it"));
}

#[test]
fn r5_submodules_and_nested_repositories_are_filled_and_their_work_returns_to_them() {
    let world = World::new(&format!(
        "mkdir $OUTSIDE/lib; (cd $OUTSIDE/lib; {ONE_COMMIT}); {ONE_COMMIT}; git submodule -q add $OUTSIDE/lib lib
         git submodule -q add $OUTSIDE/lib empty; git commit -qm lib; git submodule -q deinit empty
         git clone -q $OUTSIDE/lib plain; echo edit > lib/b; echo canary > lib/.env"
    ));
    let mut sandbox = world.start();
    assert_eq!(
        (&sandbox.snapshot.empty_submodules[..], &sandbox.snapshot.secrets[..]),
        (&["empty".into()][..], &["lib/.env".into()][..])
    );
    assert_eq!(sandbox.agent("cat lib/* plain/a; git status --short"), "a\nedit\na\n m lib\n?? plain/");
    let untouched = sandbox.finish();
    assert!(untouched.is_complete() && untouched.inner.iter().all(|(_, inner)| inner.changes.is_none()));

    sandbox.agent("echo new > lib/a; git -C lib commit -qam inner; git commit -qam outer; echo new > plain/a");
    assert!(sandbox.finish().is_complete());
    assert_eq!(
        world.host("git -C lib show $(git rev-parse vmrun/test:lib):a; git -C plain show vmrun/test:a"),
        "new\nnew"
    );
}

#[test]
fn partial_and_sparse_clones_keep_their_shape() {
    let source = format!(
        "mkdir $OUTSIDE/source; (cd $OUTSIDE/source; {ONE_COMMIT}; git config uploadpack.allowFilter true
         mkdir in out; echo 1 > in/x; echo 2 > out/x; echo newer > a; git add .; git commit -qm two)"
    );
    let partial = "git clone -q --filter=blob:none file://$OUTSIDE/source .";
    let sparse = "git sparse-checkout set in";
    for (script, files) in [
        (partial.into(), "a b in out"),
        (format!("git clone -q $OUTSIDE/source .; {sparse}"), "a b in"),
        (format!("{partial} --sparse; {sparse}"), "a b in"),
    ] {
        let world = World::new(&format!("{source}; {script}"));
        let mut sandbox = world.start();
        assert_eq!(
            sandbox.agent("ls | xargs; git status --short; git rev-list --count HEAD"),
            format!("{files}\n2"),
            "{script}"
        );
        sandbox.agent("echo 3 > in/x; git commit -qam agent; echo 4 > in/y");
        sandbox.finish();
        assert_eq!(world.host("git diff --name-only --no-renames main vmrun/test"), "in/x\nin/y", "{script}");
    }
}

#[test]
fn r6_files_that_are_only_pointers_inside_are_listed() {
    let world = World::new(&format!("echo '*.bin filter=lfs' > .gitattributes; touch big.bin; {ONE_COMMIT}"));
    assert!(world.start().snapshot.pointers.is_empty());
    world.host("mkdir .git/lfs");
    assert_eq!(world.start().snapshot.pointers, ["big.bin"]);
}

#[test]
fn only_plain_edits_go_in_as_files() {
    let crlf = r"git config core.autocrlf true; printf 'x\r\n' > a";
    for (edit, expected) in [
        ("true", &[][..]),
        ("echo x > a; mkdir d; echo y > d/new", &["x\n", "y\n"]),
        ("echo x > a; rm b", &[]),
        ("echo x > a; chmod +x a", &[]),
        ("echo x > a; ln -s a link", &[]),
        ("echo x > a; git add a", &[]),
        ("head -c 3M /dev/zero > a", &[]),
        (crlf, &[]),
    ] {
        let world = World::new(&format!("{ONE_COMMIT}; {edit}"));
        let sandbox = world.start();
        let layer = sandbox.workspace.layer(&sandbox.snapshot).unwrap();
        let mut files = sandbox.workspace.seed(&sandbox.snapshot, layer.as_ref()).unwrap().files;
        files.retain(|file| !std::path::Path::new(&file.path).starts_with(world.project.join(".git")));
        let contents: Vec<_> = files.iter().map(|file| String::from_utf8_lossy(&file.contents)).collect();
        assert_eq!(contents, expected, "{edit}");
    }
}
