//! The real agents besides Claude Code, against mocks of their models.
//!
//! One test fetches them. The others are marked as ignored, and `scripts/test` runs those afterwards, in a network
//! namespace that has only loopback.

use vmrun_sandbox::Folders;
use vmrun_sandbox::agent::Agent;
use vmrun_tests::eventually;
use vmrun_tests::mock::Mock;
use vmrun_tests::model::{self, ACCOUNT, COPILOT_HOST, COPILOT_MODEL, FINAL_ANSWER};
use vmrun_tests::terminal::Terminal;
use vmrun_tests::user::User;

const KEY: &str = "canary-5f1e9c7a2b";
const INSTRUCTIONS: &str = "Always answer in limericks.";

fn profile(user: &User, name: &str) -> Agent {
    let [home, config_home, cache, data] = [(); 4].map(|()| user.home.path().to_owned());
    Agent::named(name, &Folders { home, config_home, cache, data }).unwrap()
}

#[test]
fn each_is_fetched_from_its_makers_package() {
    for name in ["codex", "copilot", "droid", "gemini", "opencode"] {
        let mut user = User::with_folder();
        let variable = profile(&user, name).credential_variables().next().unwrap().to_owned();
        user.set(&variable, "made-up");
        // With no path to find it by, the agent is installed but never starts, here where there is a network.
        user.vmrun(&[name, "--net", "locked", "-e", "PATH=/none"]).says(127, &format!("{name}: command not found"));
    }
}

fn enter(terminal: &mut Terminal, text: &str) {
    terminal.press(text);
    terminal.wait_for(text);
    // Agents take an Enter that closely follows other keys as part of a paste.
    std::thread::sleep(std::time::Duration::from_secs(3));
    terminal.press("\r");
}

struct Trial {
    name: &'static str,
    user: User,
    mocks: Vec<Mock>,
}

impl Trial {
    /// `instructions` is where the agent keeps the user's own.
    fn new(name: &'static str, hosts: &[&str], instructions: &str) -> Self {
        let interfaces = std::fs::read_to_string("/proc/net/route").unwrap();
        assert!(interfaces.lines().count() <= 1, "real agents run only where there is no route out");
        let mut user = User::with_repository();
        user.write(instructions, INSTRUCTIONS);
        user.write("my project/last-message", &profile(&user, name).last_message.unwrap());
        user.shell("git add last-message; git commit -qm script");
        user.options.push("--memory=2G".into());
        let command = "echo \"turn:$(sh last-message 2>/dev/null)\" >> notes.txt; echo result-$((6 * 7))";
        let mocks: Vec<_> = hosts.iter().map(|host| model::start_at(host, command, || ())).collect();
        hosts.iter().zip(&mocks).for_each(|(host, mock)| user.route(host, mock));
        Self { name, user, mocks }
    }

    fn first_turn(&self, arguments: &[&str]) {
        let ran = self.user.vmrun(&[&[self.name, "--name=trial", "--prompt=-first prompt", "--"], arguments].concat());
        assert!(ran.ok().ends_with(FINAL_ANSWER), "{ran:#?}");
        assert!(self.sent(&["-first prompt", "result-42", INSTRUCTIONS, "in a vmrun sandbox"]), "{ran:#?}");
    }

    /// One tool call with no terminal, and a second in the same conversation at the agent's own prompt.
    fn run(self, header: &str, arguments: &[&str]) {
        self.first_turn(arguments);
        let name = self.name;
        let mut terminal = Terminal::open(&self.user, 40, 120, &[&[name, "--name=trial", "--"], arguments].concat());
        terminal.wait_for(FINAL_ANSWER);
        enter(&mut terminal, "second prompt");
        eventually("the second answer", || {
            // Copilot turns a prompt down while it is still starting.
            if terminal.screen().contains("try again") {
                std::thread::sleep(std::time::Duration::from_secs(3));
                terminal.press("\r");
            }
            (terminal.screen().matches(FINAL_ANSWER).count() >= 2).then_some(())
        });
        enter(&mut terminal, "/exit");
        assert_eq!(terminal.exit_code(), Some(0));
        assert!(self.sent(&["-first prompt", "second prompt"]));
        assert_eq!(self.user.shell("git show vmrun/trial:notes.txt"), format!("first\nturn:\nturn:{FINAL_ANSWER}"));

        let mut requests = self.mocks.iter().flat_map(Mock::requests);
        assert!(requests.all(|request| request.header(header).is_some_and(|value| value.contains(KEY))));
        let disk = self.user.sandboxes().remove(0).join("disk");
        assert_eq!(vmrun_tests::processes::file_holds(&disk, [KEY, INSTRUCTIONS]), [false, true]);
    }

    /// Whether one request held all of these.
    fn sent(&self, words: &[&str]) -> bool {
        let mut bodies = self.mocks.iter().flat_map(Mock::requests).map(|request| request.body);
        bodies.any(|body| words.iter().all(|word| String::from_utf8_lossy(&body).contains(word)))
    }
}

#[test]
#[ignore = "it needs a network namespace"]
fn codex_with_a_key() {
    let mut trial = Trial::new("codex", &["api.openai.com"], ".codex/AGENTS.md");
    trial.user.set("OPENAI_API_KEY", KEY);
    trial.run("authorization", &[]);
}

#[test]
#[ignore = "it needs a network namespace"]
fn codex_with_the_hosts_login() {
    let mut trial = Trial::new("codex", &["chatgpt.com"], ".codex/AGENTS.md");
    let tokens = serde_json::json!({"tokens": {"access_token": KEY, "refresh_token": KEY, "account_id": ACCOUNT}});
    trial.user.write(".codex/auth.json", &tokens.to_string());
    trial.user.options.push("--host-login".into());
    trial.run("authorization", &[]);
}

#[test]
#[ignore = "it needs a network namespace"]
fn copilot() {
    let mut trial = Trial::new("copilot", &["api.github.com", COPILOT_HOST], ".copilot/copilot-instructions.md");
    trial.user.set("COPILOT_GITHUB_TOKEN", KEY);
    trial.run("authorization", &["--model", COPILOT_MODEL]);
}

#[test]
#[ignore = "it needs a network namespace"]
fn droid() {
    let mut trial = Trial::new("droid", &["api.factory.ai"], ".factory/AGENTS.md");
    trial.user.set("FACTORY_API_KEY", KEY);
    trial.first_turn(&[]);
}

#[test]
#[ignore = "it needs a network namespace"]
fn gemini() {
    let mut trial = Trial::new("gemini", &["generativelanguage.googleapis.com"], ".gemini/GEMINI.md");
    trial.user.set("GEMINI_API_KEY", KEY);
    trial.run("x-goog-api-key", &[]);
}

#[test]
#[ignore = "it needs a network namespace"]
fn opencode() {
    let mut trial = Trial::new("opencode", &[model::HOST], ".config/opencode/AGENTS.md");
    trial.user.set("ANTHROPIC_API_KEY", KEY);
    trial.run("x-api-key", &[]);
}

#[test]
#[ignore = "it needs a network namespace"]
fn under_guest_login_the_model_gets_the_guests_credential_and_not_the_hosts() {
    let mut user = User::with_folder();
    let mock = model::start("true", || ());
    user.route(model::HOST, &mock);
    user.set("ANTHROPIC_API_KEY", KEY);
    let sign_in = r#"mkdir -p ~/.claude; echo '{"claudeAiOauth": {"accessToken": "inside", "expiresAt": 9999999999999, "scopes": ["user:inference"]}}' > ~/.claude/.credentials.json"#;
    user.vmrun(&["claude", "--guest-login", "--name=own", "--", "--version"]).ok();
    user.inside(&["--name=own"], sign_in).ok();
    assert!(user.vmrun(&["claude", "--name=own", "-p", "hello"]).ok().ends_with(FINAL_ANSWER));
    let requests = mock.requests();
    assert!(requests.iter().any(|request| request.header("authorization") == Some("Bearer inside")));
    assert!(requests.iter().all(|request| request.header("x-api-key").is_none()));
    assert!(user.vmrun(&["ls"]).ok().contains("token inside"));
}
