//! Runs the commands that the README shows, as they stand there, on a terminal.

use vmrun_tests::model::{self, FINAL_ANSWER};
use vmrun_tests::terminal::Terminal;
use vmrun_tests::user::User;

const README: &str = include_str!("../../../README.md");

#[test]
#[ignore = "it needs a network namespace"]
fn every_command_works() {
    let mut user = User::with_repository();
    user.shell(
        r#"echo '{"scripts": {"test": "echo tested"}}' > package.json; git add .; git commit -qm package
        git update-ref refs/pull/123/head HEAD; git clone -q --mirror . ~/forge/app.git"#,
    );
    let forge = vmrun_tests::forge::start("localhost", user.home.path().join("forge"), false);
    user.shell(&format!("git remote add origin https://localhost:{}/app.git", forge.port));
    let roots = user.write("roots.pem", &vmrun_tests::mock::authority_pem());
    user.set("GIT_SSL_CAINFO", roots.to_str().unwrap());
    let mock = model::start("date +%N >> made", || ());
    user.route(model::HOST, &mock);
    user.set("ANTHROPIC_API_KEY", "made-up");
    let lines = README.lines().filter_map(|line| line.strip_prefix("vmrun ")?.split_once(" #"));
    let commands: Vec<_> = lines.flat_map(|(line, _comment)| line.split("; vmrun ")).collect();
    assert!(commands.len() > 8);
    for command in commands {
        let words = user.shell(&format!("printf '%s\\n' {command}"));
        let words: Vec<_> = words.lines().collect();
        let mut terminal = Terminal::open(&user, 40, 120, &words);
        match words[..] {
            ["claude"] | ["claude", "--share"] => {
                terminal.wait_for("bypass permissions on");
                terminal.press("/exit");
                terminal.wait_for("/exit");
                terminal.press("\r");
            }
            ["shell", ..] => {
                terminal.wait_for("my project$");
                terminal.press("touch by-hand; exit\r");
            }
            _ => {}
        }
        assert_eq!(terminal.exit_code(), Some(0), "{command}");
        if words.contains(&"-d") {
            assert!(user.vmrun(&["logs", "-f", "port"]).ok().contains(FINAL_ANSWER));
        }
    }
    assert!(user.project.join("by-hand").exists());
}
