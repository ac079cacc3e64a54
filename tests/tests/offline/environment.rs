//! What a sandbox's root is made of: set-up, OCI images and devcontainers.

use vmrun_tests::mock::Mock;
use vmrun_tests::registry::{DOCKER_CONFIG, IMAGE_TOOLS, PASSWORD, Registry};
use vmrun_tests::terminal::Terminal;
use vmrun_tests::user::User;
use vmrun_tests::{model, processes};

#[test]
fn set_up_runs_once_under_the_policy_and_again_when_its_lockfile_changes() {
    let mut user = User::with_repository();
    let mock = Mock::saying("packages.test", "fetched");
    user.route("packages.test", &mock);
    user.set("TOKEN", "canary-of-the-token");
    user.options.push("--secret=TOKEN@api.test".into());
    let steps = [
        "mkdir node_modules; curl -fsS https://packages.test/ | cat - deps.lock > node_modules/a",
        "mkdir -p .venv/bin; ln -s /bin/cat .venv/bin/installed-cat",
        "sudo touch /opt/tool; sudo rm /usr/bin/nano; echo changed >> notes.txt; test ! -e .env -a -z \"${TOKEN:-}\"",
    ];
    user.write("my project/vmrun.toml", &format!("\u{feff}# café\r\n[setup]\r\nsteps = {steps:?}\r\n"));
    user.shell("echo -1 > deps.lock; git add .; git commit -qm set-up; echo canary > .env");
    user.inside(&["--net", "locked"], "true").says(125, "`vmrun image build --net balanced`");
    let refused = user.inside(&[], "true");
    refused.says(125, "returned error: 403");
    refused.says(125, "`vmrun image build --allow 'GET,HEAD packages.test'` allows that");

    let script = "installed-cat node_modules/a notes.txt; git status --short; ls /opt/tool; ! test -e /usr/bin/nano
                  find /run/vmrun/layers/setup -name '*.crt' -o -name cacerts -o -name .git";
    let first = user.inside(&["--allow", "packages.test"], script);
    assert_eq!(first.ok(), "fetched-1\nfirst\n/opt/tool");
    first.says(0, "does not ignore are not kept: notes.txt");
    assert_eq!(
        user.inside(&["--net", "locked", "--share"], "cat node_modules/a; touch node_modules/b").ok(),
        "fetched-1"
    );
    assert_eq!(
        (mock.requests().len(), user.shell("ls; git branch --list 'vmrun/*'")),
        (1, "deps.lock\nnotes.txt\nvmrun.toml".into())
    );
    user.shell("echo -2 > deps.lock");
    assert_eq!(user.inside(&["--allow", "packages.test"], "cat node_modules/a").ok(), "fetched-2");
}

#[test]
fn an_approved_devcontainer_runs_its_image_as_its_user_at_its_folder() {
    let mut user = User::with_repository();
    let registry = Registry::start(&mut user);
    user.shell(&format!(
        r#"{IMAGE_TOOLS}
        layer 0 'mkdir -p etc opt/opaque; touch opt/gone opt/opaque/old; ln -s dash bin/sh
            printf "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\n" > etc/passwd' /bin/dash /bin/stat
        layer 1000 'mkdir -p home/node; echo mine > home/node/a; ln home/node/a home/node/b'
        layer 0 'mkdir -p opt/opaque; touch opt/.wh.gone opt/opaque/.wh..wh..opq opt/opaque/new'
        finish '{{"Env": ["NODE_VERSION=22", "PATH=/opt/bin:/bin"]}}'; push {} devcontainers/javascript-node 22"#,
        registry.port
    ));
    let file = r#"{"name": "agent-sandbox", "image": "registry.test/devcontainers/javascript-node:22", "remoteUser": "node",
        "workspaceFolder": "/workspace", "workspaceMount": "source=${localWorkspaceFolder},target=/workspace,type=bind"}"#;
    let approve = |text: &str| {
        user.write("my project/.devcontainer/devcontainer.json", text);
        user.vmrun(&["config"]).says(0, "ignored until `vmrun trust`");
        let mut terminal = Terminal::open(&user, 40, 200, &["trust"]);
        terminal.wait_for("[y/N]");
        terminal.press("y\n");
        assert_eq!(terminal.exit_code(), Some(0));
    };
    approve(file);
    user.inside(&[], "true").says(125, "`docker login registry.test`");
    user.write(".docker/config.json", DOCKER_CONFIG);
    let script = "id -un; pwd; echo $HOME $NODE_VERSION; stat -c '%u %h' ~/a; find /opt -type f; sudo id -u
                  echo second >> notes.txt; git commit -qm inside notes.txt";
    assert_eq!(
        user.inside(&["--name", "dev"], script).ok(),
        "node\n/workspace\n/home/node 22\n1000 2\n/opt/opaque/new\n0"
    );
    assert_eq!(user.shell("git show vmrun/dev:notes.txt"), "first\nsecond");
    assert_eq!(processes::file_holds(&user.sandboxes()[0].join("image"), [PASSWORD, "node:x:1000"]), [false, true]);

    drop(registry);
    let more = r#", // more
        "initializeCommand": "touch ~/marker", "postCreateCommand": {"a": ["touch", "made"], "b": "echo started"},
        "postStartCommand": "touch /tmp/up; sleep 9999",
        "remoteEnv": {"MORE": "${containerEnv:NODE_VERSION}-${localEnv:HOME}"},}"#;
    approve(&format!("{}{more}", &file[..file.len() - 1]));
    let shared = user.inside(&["--share"], "pwd; echo $MORE; until test -e /tmp/up; do sleep 0.1; done");
    assert_eq!(
        (shared.ok(), user.shell("ls made; ls ~ | grep -c marker || true")),
        ("/workspace\n22-".into(), "made\n0".into())
    );
    shared.says(0, "vmrun leaves out: initializeCommand");
    shared.says(0, "started");

    user.vmrun(&["image", "rm", "registry.test/devcontainers/javascript-node:22"]).says(0, "dev keeps its own link");
    assert!(!user.vmrun(&["image", "ls"]).ok().contains("javascript-node"));
    assert_eq!(user.exec("dev", "cat ~/a").ok(), "mine");
}

#[test]
fn an_agent_works_in_an_archives_image_that_has_no_glibc_git_or_user() {
    let mut user = User::with_repository();
    user.shell(&format!(
        "{IMAGE_TOOLS}\nbusybox_layer; finish {{}}; docker_archive ~/good.tar.gz a:b
         layer 0 'echo right > file'; diff_ids[1]=${{diff_ids[0]}}; finish {{}}; oci_archive ~/bad.tar"
    ));
    user.inside(&["--image", "../bad.tar"], "true").says(125, "does not match its digest");
    let mock = model::start("sudo touch /proof && id -un > who.txt && git add . && git commit -qm agent", || ());
    user.route(model::HOST, &mock);
    user.set("ANTHROPIC_API_KEY", "made-up");
    let ran = user.vmrun(&["claude", "--image", "../good.tar.gz", "--branch", "done", "-p", "commit"]);
    assert_eq!(
        (ran.ok(), user.shell("git log -1 --format=%s done; git show done:who.txt")),
        (model::FINAL_ANSWER.into(), "agent\nagent".into())
    );
    user.vmrun(&["image", "rm", &user.home.path().join("good.tar.gz").to_string_lossy()]).ok();
}

#[test]
fn init_writes_a_file_that_is_read_and_claude_codes_own_settings_count() {
    let user = User::with_repository();
    user.shell("touch package.json package-lock.json Cargo.toml; mkdir ~/taxes");
    user.vmrun(&["init"]).says(0, "npm ci");
    user.vmrun(&["init"]).says(125, "exists");
    let config = user.vmrun(&["config"]).ok();
    assert!(config.contains(r#"["cargo fetch","npm ci"]"#) && config.contains(r#"["rust"]"#), "{config}");

    let settings = |domain: &str| {
        format!(
            r#"{{"sandbox": {{"network": {{"allowedDomains": ["{domain}"]}}, "filesystem": {{"denyRead": ["~/taxes"]}}}}}}"#
        )
    };
    user.write(".claude/settings.json", &settings("mine.test"));
    user.write("my project/.claude/settings.json", &settings("theirs.test"));
    let check = |arguments: &[&str]| user.vmrun(&[&["net", "check"], arguments].concat()).code.unwrap();
    assert_eq!([check(&["mine.test"]), check(&["-X", "POST", "mine.test"]), check(&["theirs.test"])], [0, 1, 1]);
    user.inside(&["--mount", "../taxes"], "true").says(125, "is not to be read");
    user.configure("net = 'locked'\nnever-mount = ['~/letters']");
    assert_eq!(check(&["mine.test"]), 1);
    user.write("letters/first", "");
    user.inside(&["--mount", "../letters"], "true").says(125, "is not to be read");
}
