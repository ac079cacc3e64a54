//! File names that call for care. All match at any depth and in any letter case.

use wildmatch::WildMatch;

const SECRET_FILES: [&str; 22] = [
    ".env",
    ".env.*",
    "*.env",
    ".envrc",
    ".npmrc",
    ".netrc",
    ".pypirc",
    ".pgpass",
    ".git-credentials",
    ".credentials.json",
    "*.tfstate",
    "*.tfstate.*",
    "*.pem",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.jks",
    "*.keystore",
    "id_rsa",
    "id_dsa",
    "id_ecdsa*",
    "id_ed25519*",
];
const SECRET_FOLDERS: [&str; 4] = [".ssh", ".aws", ".gnupg", ".kube"];
/// Files that show the shape of a secret one.
const SAMPLE_ENDINGS: [&str; 5] = [".example", ".sample", ".template", ".dist", ".pub"];

/// Whether a file at `path` is likely to hold a credential.
pub fn is_secret(path: &[u8]) -> bool {
    let path = String::from_utf8_lossy(path).to_ascii_lowercase();
    let mut parts = path.rsplit('/');
    let name = parts.next().unwrap_or_default();
    let is_sample = SAMPLE_ENDINGS.iter().any(|ending| name.ends_with(ending));
    !is_sample && SECRET_FILES.iter().any(|glob| WildMatch::new(glob).matches(name))
        || parts.any(|folder| SECRET_FOLDERS.contains(&folder))
}

/// What tools on the host read and act on without being asked.
const PROTECTED_NAMES: [&str; 22] = [
    "vmrun.toml",
    ".envrc",
    ".gitattributes",
    ".gitmodules",
    ".lfsconfig",
    ".githooks",
    ".husky",
    ".pre-commit-config.yaml",
    "lefthook.yml",
    ".vscode",
    ".idea",
    ".zed",
    ".nvim.lua",
    ".exrc",
    ".dir-locals.el",
    ".devcontainer",
    ".devcontainer.json",
    ".claude",
    ".mcp.json",
    ".codex",
    ".gemini",
    ".cursor",
];
const CI_NAMES: [&str; 9] = [
    ".github",
    ".forgejo",
    ".gitea",
    ".circleci",
    ".buildkite",
    ".gitlab-ci.yml",
    "jenkinsfile",
    "azure-pipelines.yml",
    "bitbucket-pipelines.yml",
];

/// What agents take orders from: instructions, skills, hooks and MCP servers.
const AGENT_NAMES: [&str; 22] = [
    ".agents",
    ".claude",
    ".codex",
    ".copilot",
    ".cursor",
    ".cursorrules",
    // Gemini CLI takes its own settings from it.
    ".env",
    ".factory",
    ".gemini",
    ".kiro",
    ".mcp.json",
    ".opencode",
    "agents.md",
    "agents.override.md",
    "claude.local.md",
    "claude.md",
    "context.md",
    "copilot-instructions.md",
    "gemini.md",
    "mcp.json",
    "opencode.json",
    "opencode.jsonc",
];
/// The same, under `.github`.
const COPILOT_NAMES: [&str; 6] = ["agents", "copilot", "hooks", "instructions", "prompts", "skills"];

pub fn is_for_agents(path: &[u8]) -> bool {
    // A link in the place of `.github` would bring any of those.
    has_part(path, &AGENT_NAMES)
        || has_part(path, &[".github"]) && (has_part(path, &COPILOT_NAMES) || path.ends_with(b".github"))
}

pub fn is_protected(path: &[u8]) -> bool {
    has_part(path, &PROTECTED_NAMES)
}

/// Whether a tool on the host may act on a file at `path` unasked. Any `HEAD` may make its folder a bare repository.
pub fn acts_unasked(path: &[u8]) -> bool {
    is_git(path)
        || is_protected(path)
        || is_for_agents(path)
        || path.rsplit(|&byte| byte == b'/').next() == Some(b"HEAD")
}

pub fn is_git(path: &[u8]) -> bool {
    has_part(path, &[".git"])
}

pub fn is_ci(path: &[u8]) -> bool {
    has_part(path, &CI_NAMES)
}

fn has_part(path: &[u8], names: &[&str]) -> bool {
    path.split(|&byte| byte == b'/').any(|part| names.iter().any(|name| part.eq_ignore_ascii_case(name.as_bytes())))
}

/// Whether `path` is `folder` or lies under it.
pub fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_their_samples_and_neighbours() {
        for path in [".env", "app/.ENV.local", "deploy/tls.key", "a/.aws/credentials", "x/terraform.tfstate.backup"] {
            assert!(is_secret(path.as_bytes()), "{path}");
        }
        for path in [".env.example", "src/env.rs", "id_ed25519.pub", "keyboard.rs", ".env/bin/python"] {
            assert!(!is_secret(path.as_bytes()), "{path}");
        }
    }
}
