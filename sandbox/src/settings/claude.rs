//! The keys of Claude Code's own sandbox, for those who have set that up.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::{Settings, parse_json};

pub const PROJECT_PATHS: [&str; 2] = [".claude/settings.local.json", ".claude/settings.json"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    sandbox: Sandbox,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Sandbox {
    network: Network,
    filesystem: Filesystem,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Network {
    allowed_domains: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Filesystem {
    deny_read: Vec<String>,
}

/// Also gives the domains and paths that no setting can stand for.
pub fn read(path: &Path, bytes: &[u8], root: &Path, home: &Path) -> Result<(Settings, Vec<String>)> {
    let (mut settings, mut remarks) = (Settings::default(), Vec::new());
    // The file is another program's, and its mistakes are no business of ours unless it is about this.
    if !String::from_utf8_lossy(bytes).contains("\"sandbox\"") {
        return Ok((settings, remarks));
    }
    let Sandbox { network, filesystem } = parse_json::<File>(path, bytes)?.sandbox;
    for domain in network.allowed_domains {
        match format!("GET,HEAD {domain}").parse() {
            Ok(rule) if !domain.contains(char::is_whitespace) => settings.allow.push(rule),
            _ => remarks.push(format!("the domain {domain}")),
        }
    }
    for entry in filesystem.deny_read {
        let whole = entry.strip_prefix("~/").map_or_else(|| root.join(&entry), |rest| home.join(rest));
        let whole = crate::exchange::tidied(if entry == "~" { home } else { &whole });
        let fixed: PathBuf = whole.iter().take_while(|part| !part.to_string_lossy().contains('*')).collect();
        match (whole.strip_prefix(root), whole.trim_prefix(&fixed)) {
            // To deny the whole home is how Claude Code is told to see only the project, as any sandbox does.
            (_, rest) if root.starts_with(&fixed) && rest.iter().all(|part| part == "**" || part == "*") => {}
            (_, rest) if root.starts_with(&fixed) && rest.starts_with("**") => {
                settings.withhold.push(rest.display().to_string())
            }
            (Ok(inside), _) => settings.withhold.push(format!("/{}", inside.display())),
            _ if root.starts_with(&fixed) => remarks.push(format!("the path {entry}")),
            _ => settings.never_mount.push(fixed),
        }
    }
    Ok((settings, remarks))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn domains_become_downloads_and_denied_paths_stay_outside() {
        let text = r#"{"sandbox": {"enabled": true, "network": {"allowedDomains": ["*.a.test", "not a host"]},
            "filesystem": {"denyRead": ["./private", "~/**/*.csv", "//**", "~/", "~/taxes/**", "/home/me/app/keys"]}}}"#;
        let read =
            |text: &str| read("settings.json".as_ref(), text.as_bytes(), "/home/me/app".as_ref(), "/home/me".as_ref());
        let (settings, remarks) = read(text).unwrap();
        assert_eq!((settings.allow[0].to_string(), remarks.len()), ("GET,HEAD *.a.test".into(), 1));
        assert_eq!(settings.withhold, ["/private", "**/*.csv", "/keys"]);
        assert_eq!(settings.never_mount, [Path::new("/home/me/taxes")]);
        assert!(read("{broken").is_ok() && read("{\"sandbox\": 1}").is_err());
    }
}
