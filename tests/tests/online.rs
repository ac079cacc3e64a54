//! Tests that download packages. They also fill the cache that the offline tests start from.

use rustix::process::Signal;
use vmrun_tests::user::User;
use vmrun_tests::{eventually, processes};

#[test]
fn npm_pip_and_apt_install_with_no_flags() {
    let script = "
        npm install --silent is-odd && node -p 'require(\"is-odd\")(3)'
        python3 -m venv ~/venv && ~/venv/bin/pip install --quiet six && ~/venv/bin/python -c 'import six; print(six.PY3)'
        pip install --quiet idna && python -c 'import idna; print(idna.__name__)'
        sudo apt-get install -qy hello >&2 && hello";
    let ran = User::with_folder().inside(&[], script);
    assert_eq!(ran.ok(), "true\nTrue\nidna\nHello, world!");
    assert!(!ran.stderr.contains("vmrun: refused"), "{}", ran.stderr);
}

#[test]
fn the_agent_is_fetched_from_its_makers_package() {
    let mut user = User::with_folder();
    user.set("ANTHROPIC_API_KEY", "made-up");
    // With no path to find it by, the agent is installed but never starts, here where there is a network.
    user.vmrun(&["claude", "--name", "agent", "--net", "locked", "-e", "PATH=/none"])
        .says(127, "claude: command not found");
    let name = user.inside(
        &["--name", "agent", "-e", "PATH=/usr/bin"],
        "test -x /usr/local/bin/claude; jq -r .name /opt/claude/package.json",
    );
    assert_eq!(name.ok(), "@anthropic-ai/claude-code-linux-x64");
}

/// The emulator is the quickest of the things that are built, and goes through the same store.
#[test]
fn a_build_that_is_killed_leaves_no_bad_cache_and_is_taken_up_again() {
    let mut user = User::with_folder();
    let cache = user.home.path().join("cache");
    user.set("XDG_CACHE_HOME", cache.to_str().unwrap());
    user.options = vec!["--engine=emulated".into()];
    let count = |folder: &str, prefix: &str| {
        user.shell(&format!("ls {}/vmrun/{folder} | grep -c '^{prefix}' || true", cache.display()))
    };

    let mut first = user.spawn(&["run", "--", "true"]);
    eventually("some downloads", || (count("downloads/*", "").parse::<u32>().unwrap() > 10).then_some(()));
    let second = user.spawn(&["run", "--", "true"]);
    processes::signal(first.child.id(), Signal::KILL);
    first.finish();
    assert_eq!(count("records", "emulator"), "0");
    eventually("the emulator", || (count("folders", "") == "1").then_some(()));
    drop(second);
    let version = user.shell(&format!(
        "cd {}/vmrun/folders/*; ./ld-linux* --library-path . ./qemu-system-x86_64 --version",
        cache.display()
    ));
    assert!(version.starts_with("QEMU emulator version"), "{version}");
}
