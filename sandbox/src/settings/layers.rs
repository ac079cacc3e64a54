//! The places that settings come from, and what they add up to.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use vmrun_gateway::policy::Preset;

use super::project::read_small;
use super::{ProjectFile, Settings, claude};
use crate::Folders;
use crate::choices::Choices;

pub struct Layers {
    /// The strongest first, each with where it comes from.
    list: Vec<(String, Settings)>,
    pub project: Vec<ProjectFile>,
}

/// One value of a setting. Each item of a list is one.
#[derive(Debug, PartialEq, Serialize)]
pub struct Shown {
    pub key: String,
    pub value: Value,
    pub source: String,
    #[serde(skip)]
    adds_up: bool,
}

impl Layers {
    pub fn load(folders: &Folders, root: &Path, flags: Settings) -> Result<Self> {
        Self::load_over(Settings::default(), folders, root, flags)
    }

    /// `lowest` counts as the user's own, so a project's file cannot loosen it.
    pub(crate) fn load_over(lowest: Settings, folders: &Folders, root: &Path, flags: Settings) -> Result<Self> {
        let (mut user, choices) = (Settings::of_user(folders)?.over(lowest), Choices::about(root, folders)?);
        let remembered = Settings { allow: choices.allow.clone(), deny: choices.deny.clone(), ..Settings::default() };
        let mut list = vec![("flags".into(), flags), ("remembered for this project".into(), remembered)];
        let mut project = ProjectFile::all(root, &folders.home)?;
        let claudes_path = Self::claudes_file(folders);
        let claudes = read_small(&claudes_path)?.map(|bytes| claude::read(&claudes_path, &bytes, root, &folders.home));
        let mut claudes = claudes.transpose()?.unwrap_or_default().0;
        for file in &mut project {
            let (source, mut cut_down) = (root.join(file.name).display().to_string(), user.clone());
            let tightening = file.tightening(&mut cut_down);
            let harmless = shown(&source, &tightening);
            file.loosening.extend(shown(&source, &file.settings).into_iter().filter(|value| !harmless.contains(value)));
            file.is_approved = choices.approves(file);
            if !file.is_approved {
                file.tightening(&mut claudes);
                user = cut_down;
            }
            list.push((source, if file.is_approved { file.settings.clone() } else { tightening }));
        }
        list.extend([
            (folders.config_file().display().to_string(), user),
            (claudes_path.display().to_string(), claudes),
        ]);
        let mut layers = Self { list, project };
        // Claude Code's list stands where `balanced` does, and is not the user's word about a locked sandbox.
        if layers.effective().preset() == Preset::Locked {
            layers
                .list
                .iter_mut()
                .filter(|(source, _)| source.ends_with(".json"))
                .for_each(|(_, own)| own.allow.clear());
        }
        Ok(layers)
    }

    fn claudes_file(folders: &Folders) -> PathBuf {
        let moved = std::env::var_os("CLAUDE_CONFIG_DIR").filter(|folder| !folder.is_empty());
        moved.map_or_else(|| folders.home.join(".claude"), PathBuf::from).join("settings.json")
    }

    pub fn effective(&self) -> Settings {
        self.list.iter().fold(Settings::default(), |upper, (_, lower)| upper.over(lower.clone()))
    }

    /// Each value that is in effect.
    pub fn explain(&self) -> Vec<Shown> {
        let defaults = [("default".into(), Settings::defaults(self.effective().engine))];
        let mut all: Vec<Shown> = Vec::new();
        for next in self.list.iter().chain(&defaults).flat_map(|(source, settings)| shown(source, settings)) {
            let is_settled =
                all.iter().any(|known| known.key == next.key && (!next.adds_up || known.value == next.value));
            all.extend((!is_settled).then_some(next));
        }
        all.sort_by(|a, b| a.key.cmp(&b.key));
        all
    }

    /// A line for each of the project's files that asks for more than it gets.
    pub fn warnings(&self) -> Vec<String> {
        let warning = |file: &ProjectFile| {
            let mut keys: Vec<_> = file.loosening.iter().filter_map(|value| value.key.split('.').next()).collect();
            keys.dedup();
            let (name, keys) = (file.name, keys.join(", "));
            match &file.mistake {
                Some(mistake) => Some(format!("{mistake}; so that file is ignored")),
                None if !file.is_approved && !keys.is_empty() => Some(format!(
                    "{name} would loosen the sandbox ({keys}), so that part is ignored until `vmrun trust`"
                )),
                None => file.remark(),
            }
        };
        self.project.iter().filter_map(warning).collect()
    }
}

fn shown(source: &str, settings: &Settings) -> Vec<Shown> {
    let Ok(Value::Object(keys)) = serde_json::to_value(settings) else { return Vec::new() };
    let one = |key: String, value, adds_up| Shown { key, value, source: source.into(), adds_up };
    let values = keys.into_iter().flat_map(|(key, value)| match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items.into_iter().map(|item| one(key.clone(), item, true)).collect(),
        Value::Object(table) => {
            let is_set = |(_, item): &(String, Value)| ![Value::Null, json!([]), json!({})].contains(item);
            table.into_iter().filter(is_set).map(|(name, item)| one(format!("{key}.{name}"), item, false)).collect()
        }
        value => vec![one(key, value, false)],
    });
    values.collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;
    use crate::folders::tests::temporary;

    fn load(folders: &Folders, root: &Path, user: &str, project: &str) -> Result<Layers> {
        for (path, text) in [(folders.config_file(), user), (root.join("vmrun.toml"), project)] {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        }
        Layers::load(folders, root, Settings::default())
    }

    #[test]
    fn p3_approval_is_of_these_bytes_in_this_folder() {
        let (_home, folders) = temporary();
        let (root, other) = (folders.home.join("a"), folders.home.join("b"));
        let allowed = |root: &Path, text: &str| load(&folders, root, "", text).unwrap().effective().allow.len();
        let text = "allow = ['a.test']\ndeny = ['b.test']";
        let layers = load(&folders, &root, "", text).unwrap();
        assert!(layers.warnings()[0].contains("(allow)") && layers.effective().deny.len() == 1);
        assert_eq!(allowed(&root, text), 0);
        Choices::change(&root, &folders, |choices| choices.approve(&layers.project[0])).unwrap();
        assert_eq!([allowed(&root, text), allowed(&root, &format!("{text} ")), allowed(&other, text)], [1, 0, 0]);
    }

    #[test]
    fn p1_a_project_never_names_a_command_for_the_host() {
        let (_home, folders) = temporary();
        let error = load(&folders, &folders.home, "", "cpus = 1\r\nnotify = 'touch x'").err().unwrap().to_string();
        assert!(error.ends_with("line 2: `notify` can be set only in your own config.toml"), "{error}");
        assert!(load(&folders, &folders.home, "notify = 'touch x'", "cpus = 1").unwrap().effective().notify.is_some());
    }

    #[test]
    fn p2_a_projects_empty_list_takes_away_what_the_user_allowed() {
        let (_home, folders) = temporary();
        let allowed =
            |project| load(&folders, &folders.home, "allow = ['a.test']", project).unwrap().effective().allow.len();
        assert_eq!([allowed(""), allowed("allow = []"), allowed("allow = ['b.test', 'a.test']")], [1, 0, 1]);
    }

    /// Each key that a project may have, with a tighter and a looser value.
    const KEYS: [(&str, [&str; 2]); 39] = [
        ("timeout", ["'1h'", "'2h'"]),
        ("budget", ["1", "2"]),
        ("stall", ["'1m'", "'2h'"]),
        ("cpus", ["1", "200"]),
        ("memory", ["'256M'", "'1T'"]),
        ("disk", ["'1G'", "'1T'"]),
        ("save-interval", ["1", "999"]),
        ("share", ["false", "true"]),
        ("net", ["'locked'", "'open'"]),
        ("ask", ["false", "true"]),
        ("allow-push", ["false", "true"]),
        ("hide", ["['a', 'b']", "['a']"]),
        ("deny", ["['a.test', 'b.test']", "['a.test']"]),
        ("allow", ["['a.test']", "['a.test', 'b.test']"]),
        ("engine", ["'kvm'", "'emulated'"]),
        ("guest-login", ["false", "true"]),
        ("host-login", ["false", "true"]),
        ("sign", ["false", "true"]),
        ("env", ["{}", "{A = 'b'}"]),
        ("mount", ["[]", "['/a']"]),
        ("include", ["[]", "['/a']"]),
        ("tunnel", ["[]", "['a.test']"]),
        ("host-port", ["[]", "[1]"]),
        ("publish", ["[]", "[2]"]),
        ("connect-to", ["[]", "[':::1']"]),
        ("secret", ["[]", "['A@a.test']"]),
        ("provider-tools", ["[]", "['web_fetch']"]),
        ("image", ["'a'", "'b'"]),
        ("build", ["{}", "{target = 'a'}"]),
        ("user", ["'a'", "'root'"]),
        ("kernel", ["'/a'", "'/b'"]),
        ("workspace-folder", ["'/a'", "'/b'"]),
        ("on-create", ["[]", "['a']"]),
        ("on-start", ["[]", "['a']"]),
        ("background", ["[]", "['a']"]),
        ("withhold", ["['a']", "[]"]),
        ("never-mount", ["['/a']", "[]"]),
        ("docker", ["false", "true"]),
        ("setup", ["{}", "{steps = ['a']}"]),
    ];

    #[test]
    fn p2_every_key_is_known_to_the_next_test() {
        let all = serde_json::to_value(Settings::default()).unwrap();
        let is_known = |key: &&String| {
            KEYS.iter().any(|(known, _)| known == key) || key.starts_with("debian-") || *key == "notify"
        };
        assert_eq!(all.as_object().unwrap().keys().find(|key| !is_known(key)), None);
    }

    proptest! {
        #[test]
        fn p2_a_file_that_is_not_approved_changes_nothing_except_to_tighten(choices in prop::array::uniform2(prop::collection::vec(0..3usize, KEYS.len()))) {
            let (_home, folders) = temporary();
            let [user, project] = choices.map(|choices| {
                let lines = KEYS.iter().zip(choices).filter_map(|((key, values), choice)| Some(format!("{key} = {}\n", values.get(choice)?)));
                lines.collect::<String>()
            });
            let [alone, merged] = ["", &project].map(|project| load(&folders, &folders.home, &user, project).unwrap().explain());
            for Shown { key, value, .. } in &merged {
                let before: Vec<_> = alone.iter().filter(|known| known.key == *key).map(|known| &known.value).collect();
                let is_tightest = KEYS[..11].iter().any(|(known, [tight, _])| {
                    let tight = shown("", &toml::from_str(&format!("{known} = {tight}")).unwrap());
                    known == key && tight[0].value == *value
                });
                let restricts = matches!(&**key, "hide" | "deny" | "withhold" | "never-mount" | "docker" | "setup.steps") || matches!(&**key, "timeout" | "budget") && before.is_empty();
                prop_assert!(before.contains(&value) || is_tightest || restricts, "{key} = {value}");
            }
            let mut limits = alone.iter().filter(|known| matches!(&*known.key, "hide" | "deny"));
            prop_assert!(limits.all(|limit| merged.iter().any(|known| (&known.key, &known.value) == (&limit.key, &limit.value))));
        }
    }
}
