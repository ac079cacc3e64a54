//! Agent profiles: what to install, how to start it with no dialog, and where its model is.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;
use vmrun_gateway::model::{self, Format, Model};
use vmrun_gateway::{Rule, Secret};
use vmrun_protocol::{File, USER_HOME, User};
use vmrun_rootfs::npm::Package;

use crate::advise;

const PROFILES: [(&str, &str); 1] = [("claude", include_str!("../agents/claude.toml"))];

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Agent {
    #[serde(skip)]
    pub name: String,
    pub title: String,
    arguments: Vec<String>,
    prompt_flag: String,
    pub briefing: String,
    /// The program's path inside the package.
    pub program: String,
    pub package: Package,
    pub environment: BTreeMap<String, String>,
    model: Routes,
    credentials: Vec<Credential>,
    /// JSON files in the agent's home. The agent rewrites them, so they are written only where they are missing.
    files: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Routes {
    routes: Vec<Rule>,
    query: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Credential {
    variable: String,
    placeholder: String,
    header: String,
    #[serde(default)]
    prefix: String,
    source: String,
}

/// A credential from the user's environment. The gateway gets the model, and the guest the placeholder.
pub struct Lent {
    pub model: Model,
    pub variable: String,
    pub placeholder: String,
}

impl Agent {
    pub fn named(name: &str) -> Result<Self> {
        let (_, text) =
            PROFILES.iter().find(|(known, _)| *known == name).with_context(|| format!("no agent is called {name}"))?;
        Ok(Self { name: name.into(), ..toml::from_str(text)? })
    }

    pub fn all() -> Result<Vec<Self>> {
        PROFILES.iter().map(|(name, _)| Self::named(name)).collect()
    }

    pub fn credential_variables(&self) -> impl Iterator<Item = &str> {
        self.credentials.iter().map(|credential| credential.variable.as_str())
    }

    pub fn credential(&self) -> Result<Lent> {
        let set = self.credentials.iter().find_map(|credential| {
            Some((credential, std::env::var_os(&credential.variable).filter(|value| !value.is_empty())?))
        });
        let Some((Credential { variable, placeholder, header, prefix, .. }, value)) = set else {
            let ways: Vec<_> =
                self.credentials.iter().map(|way| format!("{} to {}", way.variable, way.source)).collect();
            let hint = format!("set {}. It stays outside the sandbox.", ways.join(", or "));
            return Err(advise(format!("{} needs a credential for its model", self.title), hint));
        };
        let secret = Secret::new(&value.to_string_lossy()).ok_or_else(|| {
            advise(format!("{variable} holds a space, or a character that no key has"), "copy the key again")
        })?;
        let (routes, query) = (self.model.routes.clone(), self.model.query.clone());
        let credential =
            Some(model::Credential { header: header.clone(), prefix: prefix.clone(), secret, account: Vec::new() });
        let model = Model {
            routes,
            query,
            credential,
            format: Format::Anthropic,
            endpoint_named_by_user: false,
            plain_http: false,
        };
        Ok(Lent { model, variable: variable.clone(), placeholder: placeholder.clone() })
    }

    pub fn command_line(&self, prompt: Option<&OsString>, extra: &[OsString]) -> Vec<OsString> {
        let fixed = std::iter::once(&self.name).chain(&self.arguments);
        // After `--`, a prompt that begins with a dash is still a prompt.
        let headless =
            prompt.into_iter().flat_map(|prompt| [self.prompt_flag.as_str().into(), "--".into(), prompt.clone()]);
        fixed.map(Into::into).chain(extra.iter().cloned()).chain(headless).collect()
    }

    pub fn first_run_files(&self, project: &Path) -> Vec<File> {
        let project = Value::from(project.to_string_lossy()).to_string();
        let file = |(path, contents): (&String, &Value)| File {
            replace: false,
            ..File::new(
                Path::new(USER_HOME).join(path),
                contents.to_string().replace("\"{project}\"", &project),
                User::Agent,
            )
        };
        self.files.iter().map(file).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn claude_trusts_a_project_with_any_name_and_approves_the_placeholder() {
        let agent = Agent::named("claude").unwrap();
        let state: Value = serde_json::from_slice(&agent.first_run_files(Path::new("/a \"b\"\\"))[0].contents).unwrap();
        assert_eq!(state["projects"]["/a \"b\"\\"]["hasTrustDialogAccepted"], true);
        let placeholder = &agent.credentials[0].placeholder;
        assert_eq!(state["customApiKeyResponses"]["approved"][0], placeholder[placeholder.len() - 20..]);
    }
}
