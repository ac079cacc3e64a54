//! The real Claude Code, against a mock of its model.

use std::path::Path;
use std::sync::{Mutex, mpsc};

use vmrun_tests::model::{self, FINAL_ANSWER};
use vmrun_tests::terminal::Terminal;
use vmrun_tests::user::User;
use vmrun_tests::{eventually, processes};

const KEY: &str = "sk-ant-api03-canary-5f1e9c7a2b";
/// What the guest has instead. Finding it shows that a search looks in the right place.
const PLACEHOLDER: &str = "the-key-is-outside-vmrun";

fn dashed(path: &Path) -> String {
    path.to_str().unwrap().replace(|character: char| !character.is_ascii_alphanumeric(), "-")
}

#[test]
fn claude_commits_to_a_new_branch_and_never_holds_the_key() {
    let mut user = User::with_repository();
    user.shell("git branch other; git tag v1; echo staged > staged.txt; git add staged.txt; echo draft > draft.txt");
    user.write("dotfiles/CLAUDE.md", "Always answer in limericks.");
    user.write(".claude/skills/sums/SKILL.md", "---\nname: sums\ndescription: Multiplies small numbers.\n---\n");
    user.write(".claude/skills/sums/run", "#!/bin/sh\necho product-$((6 * 7))");
    user.write(".claude/.credentials.json", KEY);
    user.write(".claude/settings.json", &format!(r#"{{"model": "haiku", "env": {{"TOKEN": "{KEY}"}}}}"#));
    user.write(&format!(".claude/projects/{}/memory/MEMORY.md", dashed(&user.project)), "The cat is called Miso.");
    user.shell("ln -s ~/dotfiles/CLAUDE.md ~/.claude/; chmod +x ~/.claude/skills/sums/run");
    let host_state = "git for-each-ref | grep -v refs/heads/vmrun/; sha256sum .git/index .git/HEAD .git/config * ~/.claude/CLAUDE.md";
    let before = user.shell(host_state);

    let ((paused, agent_waits), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel::<()>());
    let may_go_on = Mutex::new(may_go_on);
    let command = "echo second >> notes.txt && git commit -qm 'Add a line' notes.txt && \
                   ~/.claude/skills/sums/run && echo edited >> ~/.claude/CLAUDE.md && \
                   sudo sh -c 'cat /proc/[0-9]*/environ' | tr '\\0' '\\n' | sort -u | tee ~/environments | grep ANTHROPIC";
    let mock = model::start(command, move || {
        let _ = (paused.send(()), may_go_on.lock().unwrap().recv());
    });
    user.route(model::HOST, &mock);
    user.set("ANTHROPIC_API_KEY", KEY);
    let mut vmrun = user.spawn(&["claude", "--name", "fix", "-e", "ANTHROPIC_API_KEY", "-p", "add a line"]);
    drop(vmrun.child.stdin.take());

    eventually("the tool's result", || {
        assert!(vmrun.child.try_wait().unwrap().is_none(), "{:#?}", vmrun.finish());
        agent_waits.try_recv().ok()
    });
    let machine = processes::machine_of(vmrun.child.id());
    assert_eq!(machine.memory_holds([KEY, PLACEHOLDER]), [false, true]);
    drop(go_on);
    let ran = vmrun.finish();
    assert_eq!(ran.ok(), FINAL_ANSWER);
    ran.says(0, "2 commits on the branch vmrun/fix");

    assert_eq!(
        user.shell("git log -1 --format='%s by %an' vmrun/fix~; git show vmrun/fix~:notes.txt"),
        "Add a line by Test\nfirst\nsecond"
    );
    assert_eq!(user.shell(host_state), before);

    let requests = mock.requests();
    assert!(requests.iter().all(|request| request.header("x-api-key") == Some(KEY)));
    let result = requests
        .iter()
        .map(|request| String::from_utf8_lossy(&request.body))
        .find(|body| body.contains("tool_use_id"))
        .unwrap();
    assert!(result.contains(PLACEHOLDER) && !result.contains(KEY));
    for words in ["limericks", "Multiplies small", "product-42", "Miso", "claude-haiku", "in a vmrun sandbox"] {
        assert!(result.contains(words), "R16: {words}");
    }
    ran.says(0, "stay outside: env in ~/.claude/settings.json");
    let sandbox = user.sandboxes().remove(0);
    assert_eq!(processes::file_holds(&sandbox.join("disk"), [KEY, PLACEHOLDER]), [false, true]);
    assert_eq!(processes::file_holds(&sandbox.join("sandbox.json"), [KEY, "vmrun/fix"]), [false, true]);
}

#[test]
fn claude_opens_at_its_prompt_in_bypass_mode_with_no_dialog() {
    let mut user = User::with_folder();
    let mock = model::start("touch made-by-the-agent", || ());
    user.route(model::HOST, &mock);
    user.set("ANTHROPIC_API_KEY", KEY);
    let mut terminal = Terminal::open(&user, 40, 120, &["claude"]);
    terminal.wait_for("bypass permissions on");
    terminal.press("do the thing");
    terminal.wait_for("do the thing");
    terminal.press("\r");
    terminal.wait_for(FINAL_ANSWER);
    terminal.press("/exit");
    terminal.wait_for("/exit");
    terminal.press("\r");
    assert_eq!(terminal.exit_code(), Some(0));
    terminal.wait_for("1 file changed");
}

#[test]
fn without_a_key_it_says_how_to_give_one_before_any_download() {
    let mut user = User::with_folder();
    let cache = user.home.path().join("cache");
    user.set("XDG_CACHE_HOME", cache.to_str().unwrap());
    user.vmrun(&["claude"]).says(125, "from `claude setup-token`");

    // The missing secret stops the start at its next step.
    let mut terminal = Terminal::open(&user, 40, 200, &["claude", "--secret", "MISSING@api.test"]);
    terminal.wait_for("Paste a key or a token");
    eventually("the echo to be off", || (!terminal.echoes()).then_some(()));
    terminal.press("sk-ant-oat01-canary\n");
    terminal.wait_for("names MISSING");
    assert!(
        user.vmrun(&["secret", "ls"]).ok().contains("CLAUDE_CODE_OAUTH_TOKEN") && !terminal.output().contains("canary")
    );
    assert!(!cache.exists() && user.sandboxes().is_empty());
}

/// A profile of the user's own makes the agent a shell script, so that the requests are the test's.
#[test]
fn a_base_url_on_loopback_gets_the_key_and_is_held_to_the_budget() {
    let mut user = User::with_folder();
    let profile = include_str!("../../../sandbox/agents/claude.toml");
    let line = profile.lines().find(|line| line.contains("{prompt}")).unwrap();
    let script = r#"line = ["bash", "-c", "{prompt}", "{bypass}", "{resume}", "{arguments}"]"#;
    user.write(".config/vmrun/agents/claude.toml", &profile.replace(line, script));
    user.write(".config/vmrun/prices.toml", "models.mine = { input = 0, output = 600_000 }");
    user.configure("provider-tools = ['web_fetch']");
    let (port, keys) = model::start_plain(r#"{"type":"message","usage":{"input_tokens":1,"output_tokens":1}}"#);
    user.set("ANTHROPIC_BASE_URL", &format!("http://localhost:{port}/llm"));
    user.set("ANTHROPIC_API_KEY", KEY);
    let script = r#"for tool in code_execution_20250825 web_fetch_20250910 custom custom; do
        curl -s "$ANTHROPIC_BASE_URL/v1/messages" -d '{"model":"mine","max_tokens":1,"tools":[{"type":"'$tool'"}]}' |
            jq -r '.error.message // .type'
    done"#;
    let ran = user.vmrun(&["claude", "--budget=1", "-p", script]);
    let lines: Vec<_> = ran.stdout.lines().collect();
    assert!(lines[0].contains(r#"provider-tools = ["code_execution"]"#) && lines[1] == "message", "{ran:#?}");
    assert!([&ran.stdout, &ran.stderr].iter().any(|text| text.contains("budget")), "{ran:#?}");
    assert_eq!(keys.try_iter().collect::<Vec<_>>(), [KEY, KEY]);
}
