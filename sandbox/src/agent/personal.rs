//! The user's own instructions, skills and settings, on their way into a sandbox. Nothing here stops a start: what
//! cannot go in is left out and named.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};
use vmrun_protocol::File;

use super::home::{Setting, merge};
use super::{LookUp, template};
use crate::Folders;

/// The files travel in one message, with the rest of a start.
const MAX_TOTAL_BYTES: usize = 4 << 20;
const MAX_FILE_BYTES: u64 = 1 << 20;
/// Files and folders that are looked at.
const MAX_ENTRIES: usize = 4000;
const MAX_SETTINGS_BYTES: u64 = 64 << 20;
/// Large, and made again by their tools.
const PASSED_OVER: [&str; 5] = [".git", ".system", ".venv", "__pycache__", "node_modules"];
/// Where agents and skills keep their sign-ins, besides the names that suggest a secret anywhere.
const LOGIN_FILES: [&str; 8] = [
    ".claude.json",
    ".mcp.json",
    "auth.encrypted",
    "auth.json",
    "client_secret*.json",
    "*credentials.json",
    "oauth_creds.json",
    "token.json",
];
/// A subagent's settings for MCP servers may hold their tokens.
const MCP_KEYS: [&str; 3] = ["mcpServers:", "mcp-servers:", "mcp_servers"];

/// Paths start from the user's home.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Personal {
    copy: Vec<String>,
    /// Files of the project that git usually ignores, each with the place in the agent's home that it goes to.
    copy_from_project: BTreeMap<String, String>,
    /// Named if they exist, since they cannot work inside.
    mention: Vec<String>,
    /// Folders that a variable can move on the host.
    moved_by: BTreeMap<String, String>,
    settings: BTreeMap<String, Keys>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    /// Dotted paths to values that hold no secret and run no command.
    keep: Vec<String>,
    /// Those to name if they are set. Without this, all that are not kept.
    mention: Option<Vec<String>>,
}

#[derive(Default)]
pub struct Gathered {
    pub files: Vec<File>,
    pub settings: template::Files,
    pub left_out: Vec<String>,
    entries: usize,
    bytes: usize,
}

/// The user's own links lead anywhere, as to a folder of dotfiles. A skill, a clone or whatever a link leads to may be
/// someone else's work, so its links must stay within it.
#[derive(Clone, Copy)]
enum Place<'a> {
    Listed,
    /// Directly in a listed folder.
    UsersOwn,
    Fenced(&'a Path),
}

impl Personal {
    pub fn host_path(&self, path: &str, folders: &Folders, look_up: LookUp<'_>) -> PathBuf {
        let moved = self.moved_by.iter().find_map(|(folder, variable)| {
            let rest = Path::new(path).strip_prefix(folder).ok()?;
            Some(Path::new(&look_up(variable).filter(|value| !value.is_empty())?).join(rest))
        });
        let configured = || Some(folders.config_home.join(path.strip_prefix(".config/")?));
        moved.or_else(configured).unwrap_or_else(|| folders.home.join(path))
    }

    pub fn gather(&self, setting: &Setting<'_>, folders: &Folders, look_up: LookUp<'_>) -> Gathered {
        let mut gathered = Gathered::default();
        let on_host = |path: &str| self.host_path(path, folders, look_up);
        for (path, keys) in self.settings.iter().filter(|(path, _)| on_host(path).exists()) {
            match read_settings(&on_host(path), template::is_toml(path)) {
                Some(theirs) => gathered.rebuild(path, &theirs, keys),
                None => gathered.left_out.push(format!("~/{path} (it cannot be parsed)")),
            }
        }
        for (name, target) in self.copy_from_project.iter().filter(|_| !setting.hides_files) {
            // A project may come from anyone, so a link in it is never followed.
            let source = setting.project.join(name);
            if source.symlink_metadata().is_ok_and(|found| found.is_file()) {
                gathered.copy(&source, Path::new(target), Place::Listed);
            }
        }
        // Claude Code counts in UTF-16.
        let dashed = |unit: u16| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric).map_or('-', char::from);
        let name = |folder: &Path| folder.to_string_lossy().encode_utf16().map(dashed).collect::<String>();
        for path in &self.copy {
            let [from, to] =
                [setting.project, setting.place].map(|folder| path.replace("{project-dashed}", &name(folder)));
            if on_host(&from).symlink_metadata().is_ok() {
                gathered.copy(&on_host(&from), Path::new(&to), Place::Listed);
            }
        }
        gathered
            .left_out
            .extend(self.mention.iter().filter(|path| on_host(path).exists()).map(|path| format!("~/{path}")));
        gathered
    }
}

impl Gathered {
    fn rebuild(&mut self, path: &str, theirs: &Value, keys: &Keys) {
        let find = |key: &str| key.split('.').try_fold(theirs, |value, part| value.get(part));
        let mut rebuilt = json!({});
        for (key, value) in keys.keep.iter().filter_map(|key| Some((key, find(key)?))) {
            merge(&mut rebuilt, key.rsplit('.').fold(value.clone(), |inner, part| json!({part: inner})));
        }
        let dropped: Vec<_> = match &keys.mention {
            Some(keys) => {
                keys.iter().filter(|key| find(key).is_some_and(|value| *value != json!({}))).cloned().collect()
            }
            None => missing_keys(theirs, &rebuilt),
        };
        if !dropped.is_empty() {
            self.left_out.push(format!("{} in ~/{path}", dropped.join(", ")));
        }
        self.settings.insert(path.into(), rebuilt);
    }

    fn copy(&mut self, source: &Path, target: &Path, place: Place<'_>) {
        self.entries += 1;
        let copied = match self.entries.checked_sub(MAX_ENTRIES) {
            None => self.try_copy(source, target, place),
            Some(0) => Err(io::Error::other(format!("it and the rest are past the limit of {MAX_ENTRIES} files"))),
            Some(_) => Ok(()),
        };
        if let Err(error) = copied {
            self.left_out.push(format!("~/{} ({error})", target.to_string_lossy().escape_debug()));
        }
    }

    fn try_copy(&mut self, source: &Path, target: &Path, place: Place<'_>) -> io::Result<()> {
        let real = source.canonicalize()?;
        let refuse = |why: &str| Err(io::Error::other(why));
        if matches!(place, Place::Fenced(fence) if !real.starts_with(fence)) {
            return refuse("it is a link out of its own folder");
        }
        if ["/proc", "/sys", "/dev"].iter().any(|system| real.starts_with(system))
            || real.iter().any(|part| part == ".git")
        {
            return refuse("it is a link into the system or into git's own files");
        }
        if is_secret(&real) || is_secret(target) {
            return refuse("its name suggests a secret");
        }
        let found = real.metadata()?;
        if found.is_dir() {
            if source.is_symlink() && source.parent().is_some_and(|parent| parent.starts_with(&real)) {
                return refuse("it is a link to a folder that holds it");
            }
            let inside = match place {
                Place::Fenced(_) => place,
                Place::Listed if !source.is_symlink() && !real.join(".git").exists() => Place::UsersOwn,
                _ => Place::Fenced(&real),
            };
            let names = fs::read_dir(&real)?.take(MAX_ENTRIES).map(|entry| Ok(entry?.file_name()));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            names.retain(|name| !PASSED_OVER.iter().any(|passed| name == passed));
            names.sort();
            names.iter().for_each(|name| self.copy(&real.join(name), &target.join(name), inside));
            return Ok(());
        }
        let contents = read_file(&real, MAX_FILE_BYTES)?;
        if String::from_utf8_lossy(&contents)
            .lines()
            .any(|line| MCP_KEYS.iter().any(|key| line.trim_start_matches('[').starts_with(key)))
        {
            return refuse("it sets up MCP servers");
        }
        let bytes = self.bytes + contents.len() + target.as_os_str().len();
        if bytes > MAX_TOTAL_BYTES {
            return refuse(&format!("it is past the limit of {} MiB in all", MAX_TOTAL_BYTES >> 20));
        }
        self.bytes = bytes;
        let executable = found.permissions().mode() & 0o100 != 0;
        self.files.push(File { executable, ..template::guest_file(target, contents) });
        Ok(())
    }
}

fn is_secret(path: &Path) -> bool {
    vmrun_workspace::is_secret(path.as_os_str().as_bytes())
        || LOGIN_FILES.iter().any(|pattern| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            pattern
                .split_once('*')
                .map_or(name == *pattern, |(start, end)| name.starts_with(start) && name.ends_with(end))
        })
}

fn read_file(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let found = path.metadata()?;
    if !found.is_file() || found.len() > limit {
        return Err(io::Error::other(format!("it is not a plain file of at most {} MiB", limit >> 20)));
    }
    let mut contents = Vec::new();
    fs::File::open(path)?.take(limit).read_to_end(&mut contents)?;
    Ok(contents)
}

/// A parser's error is dropped, since it could quote a secret.
fn read_settings(path: &Path, is_toml: bool) -> Option<Value> {
    let text = String::from_utf8(read_file(path, MAX_SETTINGS_BYTES).ok()?).ok()?;
    let text = text.trim_start_matches('\u{feff}');
    if is_toml { toml::from_str(text).ok() } else { jsonc_parser::parse_to_serde_value(text, &Default::default()).ok() }
}

fn missing_keys(theirs: &Value, ours: &Value) -> Vec<String> {
    let fields = theirs.as_object().into_iter().flatten().filter(|(key, _)| *key != "$schema");
    let missing = |(key, value): (&String, &Value)| match ours.get(key) {
        Some(kept) => missing_keys(value, kept).iter().map(|inner| format!("{key}.{inner}")).collect(),
        None => vec![key.escape_debug().to_string()],
    };
    fields.flat_map(missing).collect()
}
