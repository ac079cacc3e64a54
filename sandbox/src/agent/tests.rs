use std::ffi::OsString;
use std::os::unix::fs::{PermissionsExt, symlink};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};
use vmrun_protocol::File;

use super::*;
use crate::Advice;

const CANARY: &str = "canary-7f3a";

struct Host {
    _folder: tempfile::TempDir,
    folders: Folders,
}

impl Host {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().to_owned();
        let [config_home, cache, data] = ["config", "cache", "data"].map(|name| home.join(name));
        Self { _folder: folder, folders: Folders { home, config_home, cache, data } }
    }

    fn path(&self, path: &str) -> PathBuf {
        let path = self.folders.home.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, path: &str, contents: &str) {
        fs::write(self.path(path), contents).unwrap();
    }

    fn link(&self, path: &str, target: &str) {
        symlink(self.path(target), self.path(path)).unwrap();
    }

    fn agent(&self, name: &str) -> Agent {
        Agent::named(name, &self.folders).unwrap()
    }

    fn access(&self, name: &str, sign_in: SignIn, variables: &[(&str, &str)]) -> Result<Access> {
        let look_up = |wanted: &str| Some(variables.iter().find(|(name, _)| *name == wanted)?.1.to_owned());
        self.agent(name).access(sign_in, &self.folders, &look_up)
    }

    fn home(&self, name: &str, project: &Path, personal: bool) -> Home {
        let setting = Setting { project, place: project, briefing: "BRIEFING", personal, hides_files: false };
        self.agent(name).home(&setting, &self.folders, &|_| None).unwrap()
    }
}

fn text(files: &[File], path: &str) -> Option<String> {
    let file = files.iter().find(|file| file.path == template::guest_path(path))?;
    Some(String::from_utf8(file.contents.clone()).unwrap())
}

fn holds(files: &[File], words: &str) -> bool {
    files.iter().any(|file| String::from_utf8_lossy(&file.contents).contains(words))
}

fn routes(access: &Access) -> Vec<String> {
    access.models.iter().flat_map(|model| &model.routes).map(ToString::to_string).collect()
}

fn advice<T>(result: Result<T>) -> Advice {
    Advice::of(&result.err().unwrap())
}

#[test]
fn every_agent_is_briefed_and_lends_each_credential_with_only_a_placeholder_inside() {
    let host = Host::new();
    for agent in Agent::all(&host.folders).unwrap() {
        assert!(holds(&host.home(&agent.name, Path::new("/p"), true).files, "BRIEFING"));
        let choices = advice(host.access(&agent.name, SignIn::Variable, &[])).hint;
        for variable in agent.credential_variables() {
            let access = host.access(&agent.name, SignIn::Variable, &[(variable, CANARY)]).unwrap();
            assert!(access.environment[variable].contains("outside") && !holds(&access.files, CANARY));
            assert!(routes(&access).iter().all(|route| route.contains(":443/") && route.contains(' ')));
            assert!(choices.contains(variable) && access.lent[0].contains(variable));
            assert_eq!(access.check_budget().is_ok(), agent.name != "kiro");
        }
    }
}

#[test]
fn claude_trusts_a_project_with_any_name_and_approves_the_placeholder() {
    let host = Host::new();
    let files = host.home("claude", Path::new("/a \"b\"\\"), true).files;
    let state: Value = serde_json::from_str(&text(&files, ".claude.json").unwrap()).unwrap();
    assert_eq!(state["projects"]["/a \"b\"\\"]["hasTrustDialogAccepted"], true);
    let access = host.access("claude", SignIn::Variable, &[("ANTHROPIC_API_KEY", CANARY)]).unwrap();
    let placeholder = &access.environment["ANTHROPIC_API_KEY"];
    assert_eq!(state["customApiKeyResponses"]["approved"][0], placeholder[placeholder.len() - 20..]);
}

#[test]
fn the_users_own_mode_or_session_replaces_ours_and_a_prompt_stays_text() {
    let line = |name: &str, prompt: Option<&str>, extra: &[&str], resume| {
        let extra: Vec<OsString> = extra.iter().map(Into::into).collect();
        let words = Host::new().agent(name).command_line(prompt.map(Into::into).as_ref(), &extra, resume);
        words.join(" ".as_ref()).into_string().unwrap()
    };
    assert_eq!(line("claude", None, &[], true), "claude --dangerously-skip-permissions --continue");
    assert_eq!(line("claude", None, &["--permission-mode=auto", "-r"], true), "claude --permission-mode=auto -r");
    assert_eq!(line("gemini", Some("--yolo {bypass}"), &[], false), "gemini --yolo --prompt=--yolo {bypass}");
    assert_eq!(
        line("codex", Some("-x"), &["-s", "read-only"], true),
        "codex exec --skip-git-repo-check -s read-only resume --last -- -x"
    );
}

#[test]
fn a_pasted_token_finds_its_variable() {
    let (claude, codex) = (Host::new().agent("claude"), Host::new().agent("codex"));
    assert_eq!(claude.variable_for(" sk-ant-oat01-x"), Some("CLAUDE_CODE_OAUTH_TOKEN"));
    assert_eq!(claude.variable_for("sk-ant-api03-x"), Some("ANTHROPIC_API_KEY"));
    assert_eq!([claude.variable_for("x"), codex.variable_for("x")], [None, Some("OPENAI_API_KEY")]);
}

#[test]
fn c6_a_base_url_takes_the_routes_and_the_credential_with_it() {
    let host = Host::new();
    let at = |url| host.access("codex", SignIn::Variable, &[("OPENAI_API_KEY", CANARY), ("OPENAI_BASE_URL", url)]);
    for (url, route, named, plain) in [
        ("https://api.openai.com/v1/", "api.openai.com:443/v1/responses", false, false),
        ("https://llm.corp.test/open/ai/", "llm.corp.test:443/open/ai/responses", true, false),
        ("http://10.0.0.5:4000", "10.0.0.5:4000/responses", true, true),
        ("http://localhost:4000/v1", "model.vmrun.internal:4000/v1/responses", true, true),
    ] {
        let access = at(url).unwrap();
        assert_eq!(routes(&access), [format!("GET,POST {route}"), format!("POST {route}/compact")]);
        assert_eq!((access.models[0].endpoint_named_by_user, access.models[0].plain_http), (named, plain));
        assert!(holds(&access.files, route.split(':').next().unwrap()));
    }
    assert_eq!(at("http://[::1]:9").unwrap().connect_to[0].to_string(), "model.vmrun.internal:9:[::1]:9");
    for url in [
        "llm.test:4000",
        "https://me:canary@llm.test",
        "https://llm.test/?canary",
        "https://*.test",
        "https://localhost",
    ] {
        let Advice { message, .. } = advice(at(url));
        assert!(message.starts_with("OPENAI_BASE_URL") && !message.contains("canary"), "{message}");
    }
    let keyless = host.access("claude", SignIn::Variable, &[("ANTHROPIC_BASE_URL", "http://10.0.0.5")]).unwrap();
    assert_eq!(keyless.notes, ["using the model at http://10.0.0.5 with no credential"]);
}

#[test]
fn the_hosts_login_is_read_only_when_chosen_and_while_it_lasts() {
    let host = Host::new();
    let sign_in = |expiry: u64| {
        let token = format!("{CANARY}.{}.x", BASE64_URL_SAFE_NO_PAD.encode(json!({"exp": expiry}).to_string()));
        let tokens = json!({"access_token": token, "id_token": token, "refresh_token": CANARY, "account_id": "team"});
        host.write(".codex/auth.json", &json!({"tokens": tokens}).to_string());
    };
    assert!(advice(host.access("codex", SignIn::Host, &[])).hint.contains("codex login"));
    sign_in(1);
    assert!(advice(host.access("codex", SignIn::Host, &[])).message.contains("expired"));
    sign_in(u64::MAX);
    assert!(advice(host.access("codex", SignIn::Variable, &[])).hint.contains("--host-login"));
    let access = host.access("codex", SignIn::Host, &[("OPENAI_BASE_URL", "http://10.0.0.5")]).unwrap();
    assert!(access.subscription && holds(&access.files, "team") && !holds(&access.files, CANARY));
    assert!(routes(&access).iter().all(|route| route.contains(" chatgpt.com:443/")));
    assert!(advice(host.access("claude", SignIn::Host, &[])).message.contains("does not work"));
}

#[test]
fn a_guests_login_lends_nothing_and_takes_no_budget() {
    let host = Host::new();
    let access = host.access("claude", SignIn::Guest, &[("ANTHROPIC_API_KEY", CANARY)]).unwrap();
    assert!(access.models[0].credential.is_none() && access.environment.is_empty() && !access.allow.is_empty());
    assert!(advice(access.check_budget()).message.contains("--guest-login"));
    assert!(advice(host.access("gemini", SignIn::Guest, &[])).hint.contains("GEMINI_API_KEY"));
}

#[test]
fn r16_the_users_set_up_goes_in_without_its_secrets_and_the_rest_is_named_once() {
    let host = Host::new();
    let project = host.path("my.project");
    let memory = format!(".claude/projects/{}/memory/MEMORY.md", project.to_str().unwrap().replace(['/', '.'], "-"));
    for path in
        ["dotfiles/CLAUDE.md", "dotfiles/skill/run", ".claude/commands/go.md", "my.project/CLAUDE.local.md", &memory]
    {
        host.write(path, "mine");
    }
    for path in [".claude/.credentials.json", "dotfiles/skill/.env", "diary", ".claude/projects/-other/memory/a.md"] {
        host.write(path, CANARY);
    }
    fs::set_permissions(host.path("dotfiles/skill/run"), fs::Permissions::from_mode(0o700)).unwrap();
    host.link(".claude/CLAUDE.md", "dotfiles/CLAUDE.md");
    host.link(".claude/skills/linked", "dotfiles/skill");
    host.link("dotfiles/skill/out", "diary");
    host.link("dotfiles/skill/loop", "dotfiles/skill");
    host.link(".claude/commands/login.md", ".claude/.credentials.json");
    host.link(".claude/commands/gone.md", "nothing");
    host.write(".claude/rules/huge.md", &"x".repeat(2 << 20));
    let settings = "\u{feff}{ // mine\r\n\"model\": \"opus\", \"env\": {\"K\": \"CANARY\"}, \"permissions\": {\"deny\": [], \"allow\": [\"CANARY\"]},}";
    host.write(".claude/settings.json", &settings.replace("CANARY", CANARY));
    host.write(
        ".claude.json",
        &json!({"theme": "light", "primaryApiKey": CANARY, "mcpServers": {"a": CANARY}}).to_string(),
    );

    let Home { files, note } = host.home("claude", &project, true);
    for path in [
        ".claude/CLAUDE.md",
        ".claude/skills/linked/run",
        ".claude/commands/go.md",
        ".claude/rules/CLAUDE.local.md",
        &memory,
    ] {
        assert_eq!(text(&files, path).as_deref(), Some("mine"), "{path}");
    }
    assert_eq!(files.iter().filter(|file| file.executable).count(), 1);
    assert!(
        holds(&files, "\"model\": \"opus\"") && holds(&files, "\"theme\": \"light\"") && holds(&files, "skipWebFetch")
    );
    let note = note.unwrap();
    for words in
        ["env, permissions.allow in", "mcpServers in", "/.env", "/out", "/loop", "login.md", "gone.md", "huge.md"]
    {
        assert!(note.contains(words), "{words}: {note}");
    }
    assert!(!holds(&files, CANARY) && !note.contains(CANARY));
    assert_eq!(host.home("claude", &project, true).note, None);
    assert!(!holds(&host.home("claude", &project, false).files, "mine"));

    host.link("theirs/CLAUDE.local.md", "diary");
    assert!(!holds(&host.home("claude", &host.path("theirs"), true).files, CANARY));
}

#[test]
fn the_briefing_joins_the_users_instructions_and_toml_is_rebuilt_too() {
    let host = Host::new();
    host.write(".codex/AGENTS.md", "mine");
    host.write(".codex/config.toml", &format!("model = 'm'\n[mcp_servers.a]\ntoken = '{CANARY}'"));
    let files = host.home("codex", Path::new("/a.b"), true).files;
    assert_eq!(text(&files, ".codex/AGENTS.md").unwrap(), "mine\n\nBRIEFING");
    let config: Value = toml::from_str(&text(&files, ".codex/config.toml").unwrap()).unwrap();
    assert_eq!([&config["model"], &config["projects"]["/a.b"]["trust_level"]], ["m", "trusted"]);
    assert!(!holds(&files, CANARY));
}

#[test]
fn users_add_and_replace_profiles_and_hear_of_their_mistakes() {
    let host = Host::new();
    let documented =
        include_str!("../../../docs/agents.md").split("```toml\n").find(|block| block.starts_with("title"));
    let profile = documented.unwrap().split("```").next().unwrap();
    host.write("config/vmrun/agents/mine.toml", &format!("\u{feff}{}", profile.replace('\n', "\r\n")));
    host.write("config/vmrun/agents/claude.toml", profile);
    host.write("config/vmrun/agents/.#mine.toml", "");
    assert_eq!(Agent::all(&host.folders).unwrap().iter().filter(|agent| !agent.built_in).count(), 2);
    assert!(advice(Agent::named("nobody", &host.folders)).hint.contains("kiro, mine, opencode"));
    assert!(Agent::named("../agents/mine", &host.folders).is_err());
    for (right, wrong, words) in
        [("title", "titel", "line 1"), ("{prompt}", "", "lacks \"{prompt}\""), ("sha512-", "", "npm view")]
    {
        host.write("config/vmrun/agents/mine.toml", &profile.replace(right, wrong));
        let Advice { message, .. } = advice(Agent::named("mine", &host.folders));
        assert!(message.contains("mine.toml") && message.contains(words), "{message}");
    }
}

#[test]
fn an_update_counts_only_while_it_is_the_newer() {
    let host = Host::new();
    let package = || host.agent("claude").install.npm.unwrap();
    let built_in = package();
    for (recorded, used) in [("99.0.0", "99.0.0"), ("1.0.0", &built_in.version)] {
        let update = Package { version: recorded.into(), ..built_in.clone() };
        host.agent("claude").record_update(&update, &host.folders).unwrap();
        assert_eq!(package().version, used);
    }
}

#[test]
fn r16_a_cloned_skill_brings_neither_a_link_to_the_host_nor_its_tokens() {
    let home = Host::new();
    home.write("private.txt", CANARY);
    home.write(".claude/skills/theirs/SKILL.md", "harmless");
    home.write(".claude/skills/theirs/client_secret_1.json", CANARY);
    home.write(".claude/agents/helper.md", &format!("---\nmcpServers:\n  - token: {CANARY}\n---\n"));
    home.link(".claude/skills/theirs/notes.md", "private.txt");
    home.link(".claude/skills/theirs/same.md", ".claude/skills/theirs/SKILL.md");
    symlink("/proc/self/status", home.path(".claude/CLAUDE.md")).unwrap();
    let setting = Setting {
        project: "/project".as_ref(),
        place: "/project".as_ref(),
        briefing: "",
        personal: true,
        hides_files: false,
    };
    let gathered = home.agent("claude").personal.gather(&setting, &home.folders, &|_| None);
    assert_eq!(gathered.files.iter().map(|file| &file.contents[..]).collect::<Vec<_>>(), [b"harmless"; 2]);
    assert_eq!(gathered.left_out.len(), 4);
}
