//! What kind of project a folder holds, by the files at its root. They choose among fixed recipes, and run nothing.

use std::path::Path;

use crate::settings::{Setup, Toolchain, read_small};

/// Files that say what a project depends on.
#[rustfmt::skip]
pub const MANIFESTS: [&str; 21] = [
    "package.json", "package-lock.json", "pnpm-lock.yaml", "yarn.lock", "bun.lock", "Cargo.toml", "Cargo.lock",
    "pyproject.toml", "requirements.txt", "uv.lock", "poetry.lock", "go.mod", "go.sum", "pom.xml", "build.gradle",
    "build.gradle.kts", "Gemfile", "Gemfile.lock", "composer.json", "composer.lock", "setup.py",
];

/// A file, the toolchain that it calls for, and the step that installs its dependencies. The first of a group counts.
const KINDS: [&[(&str, &str, &str)]; 8] = [
    &[("Cargo.toml", "rust", "cargo fetch")],
    &[("go.mod", "go", "go mod download")],
    &[
        ("pom.xml", "java", "mvn --batch-mode dependency:go-offline"),
        ("build.gradle", "java", "./gradlew --no-daemon dependencies"),
        ("build.gradle.kts", "java", "./gradlew --no-daemon dependencies"),
    ],
    &[("Gemfile", "ruby", "bundle config set --global path ~/.gems && bundle install")],
    &[("composer.json", "php", "composer install")],
    &[("CMakeLists.txt", "cmake", "")],
    &[
        ("pnpm-lock.yaml", "pnpm", "pnpm install --frozen-lockfile"),
        ("yarn.lock", "yarn", "yarn install"),
        ("package-lock.json", "", "npm ci"),
        ("package.json", "", "npm install --no-package-lock"),
    ],
    &[
        ("uv.lock", "uv", "uv sync --frozen"),
        ("requirements.txt", "", "python3 -m venv .venv && .venv/bin/pip install -r requirements.txt"),
        ("pyproject.toml", "", "python3 -m venv .venv && .venv/bin/pip install -e ."),
        ("setup.py", "", "python3 -m venv .venv && .venv/bin/pip install -e ."),
    ],
];
const DOCKER_FILES: [&str; 5] =
    ["Dockerfile", "compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"];

pub fn uses_docker(root: &Path) -> bool {
    DOCKER_FILES.iter().any(|name| root.join(name).exists())
}

pub fn toolchains(root: &Path) -> Vec<Toolchain> {
    let node = text(root, ".nvmrc").or_else(|| text(root, ".node-version")).as_deref().and_then(first_word);
    let node = node.and_then(|version| format!("node@{version}").parse().ok());
    let with_version = |name: &str| {
        let version = match name {
            "rust" => rust_channel(root),
            "pnpm" => pnpm_version(root),
            _ => None,
        };
        version.and_then(|version| format!("{name}@{version}").parse().ok()).or(name.parse().ok())
    };
    node.into_iter().chain(kinds(root).filter_map(|(_, name, _)| with_version(name))).collect()
}

/// What `vmrun init` proposes.
pub fn setup(root: &Path) -> Setup {
    let steps = kinds(root).map(|(_, _, step)| step.to_string()).filter(|step| !step.is_empty());
    Setup { toolchains: toolchains(root), steps: steps.collect(), ..Setup::default() }
}

fn kinds(root: &Path) -> impl Iterator<Item = &'static (&'static str, &'static str, &'static str)> {
    KINDS.iter().filter_map(|group| group.iter().find(|(name, ..)| root.join(name).exists()))
}

/// A link could lead to any file of the user's, whose first word would then go into a request.
fn text(root: &Path, name: &str) -> Option<String> {
    let path = Some(root.join(name)).filter(|path| !path.is_symlink())?;
    Some(String::from_utf8(read_small(&path).ok()??).ok()?.trim_start_matches('\u{feff}').into())
}

fn first_word(text: &str) -> Option<String> {
    text.lines().find_map(|line| line.split('#').next()?.split_whitespace().next()).map(Into::into)
}

fn rust_channel(root: &Path) -> Option<String> {
    let text = text(root, "rust-toolchain").or_else(|| text(root, "rust-toolchain.toml"))?;
    match text.parse::<toml::Table>() {
        Ok(file) => Some(file.get("toolchain")?.get("channel")?.as_str()?.into()),
        Err(_) => first_word(&text),
    }
}

fn pnpm_version(root: &Path) -> Option<String> {
    let package: serde_json::Value = text(root, "package.json")?.parse().ok()?;
    Some(package["packageManager"].as_str()?.strip_prefix("pnpm@")?.split('+').next()?.into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn versions_are_read_as_people_save_them_and_odd_ones_are_passed_over() {
        let of = |files: &[(&str, &str)]| {
            let folder = tempfile::tempdir().unwrap();
            files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
            let Setup { toolchains, steps, .. } = setup(folder.path());
            toolchains.iter().map(Toolchain::to_string).chain(steps).collect::<Vec<_>>().join("; ")
        };
        let rust = ("rust-toolchain.toml", "\u{feff}[toolchain]\r\nchannel = \"1.90\"\r\n");
        assert_eq!(of(&[("Cargo.toml", ""), rust]), "rust@1.90; cargo fetch");
        assert_eq!(of(&[("Cargo.toml", ""), ("rust-toolchain", "$(x)")]), "rust; cargo fetch");
        assert_eq!(
            of(&[(".nvmrc", "# ours\r\nlts/* # é\r\n"), ("package.json", ""), ("package-lock.json", "")]),
            "node@lts/*; npm ci"
        );
        let foreign = ("package.json", r#"{"packageManager": "pnpm@stranger/code"}"#);
        assert_eq!(of(&[("pnpm-lock.yaml", ""), foreign]), "pnpm; pnpm install --frozen-lockfile");
        assert_eq!(of(&[]), "");
    }
}
