//! `devcontainer.json`, as settings. What would act on the host, and what vmrun has no use for, is named and left out.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::{Build, ImageSource, Publish, Settings, mistake, parse_json};

pub const PATHS: [&str; 2] = [".devcontainer/devcontainer.json", ".devcontainer.json"];
/// Those that [`File`] reads, and two that only describe it.
#[rustfmt::skip]
const KNOWN_KEYS: [&str; 19] = [
    "$schema", "name", "image", "build", "dockerFile", "context", "remoteUser", "containerUser", "containerEnv",
    "remoteEnv", "workspaceFolder", "workspaceMount", "forwardPorts", "features", "onCreateCommand",
    "updateContentCommand", "postCreateCommand", "postStartCommand", "postAttachCommand",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct File {
    image: Option<String>,
    build: BuildKeys,
    docker_file: Option<String>,
    context: Option<String>,
    remote_user: Option<String>,
    container_user: Option<String>,
    container_env: BTreeMap<String, String>,
    remote_env: BTreeMap<String, Option<String>>,
    workspace_folder: Option<String>,
    workspace_mount: Option<String>,
    forward_ports: Vec<Value>,
    features: BTreeMap<String, Value>,
    on_create_command: Option<Hook>,
    update_content_command: Option<Hook>,
    post_create_command: Option<Hook>,
    post_start_command: Option<Hook>,
    post_attach_command: Option<Hook>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BuildKeys {
    dockerfile: Option<String>,
    context: Option<String>,
    args: BTreeMap<String, String>,
    target: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a command is a string, a list of strings, or an object of those")]
enum Hook {
    Shell(String),
    Words(Vec<String>),
    Parallel(BTreeMap<String, Hook>),
}

impl Hook {
    fn script(&self, fill: &mut dyn FnMut(&str) -> String) -> String {
        match self {
            Self::Shell(line) => fill(line),
            Self::Words(words) => words.iter().map(|word| crate::quoted(&fill(word))).collect::<Vec<_>>().join(" "),
            Self::Parallel(named) => {
                let start = |hook: &Hook| format!("sh -c {} & jobs=\"$jobs $!\"; ", crate::quoted(&hook.script(fill)));
                named.values().map(start).collect::<String>()
                    + "for job in $jobs; do wait $job || failed=1; done; exit ${failed:-0}"
            }
        }
    }
}

/// Also gives a remark on each thing that is left out.
pub fn read(path: &Path, bytes: &[u8], root: &Path) -> Result<(Settings, Vec<String>)> {
    let (file, whole): (File, Value) = (parse_json(path, bytes)?, parse_json(path, bytes)?);
    let name = root.file_name().unwrap_or_default().to_string_lossy();
    let mut filler =
        Filler { root, place: format!("/workspaces/{name}"), known: BTreeMap::new(), remarks: left_out(&whole) };
    let folder = file.workspace_folder.as_ref().map(|folder| filler.fill(folder));
    let mounted = file.workspace_mount.as_ref().and_then(|mount| filler.mount_target(mount));
    let place = mounted.unwrap_or_else(|| match &folder {
        Some(folder) if !Path::new(folder).starts_with(&filler.place) => folder.clone(),
        _ => filler.place.clone(),
    });
    filler.place = folder.unwrap_or(place.clone());
    // Life-cycle commands run in the workspace's folder, which may be a part of the project.
    let enter =
        if filler.place == place { String::new() } else { format!("cd {} || exit; ", crate::quoted(&filler.place)) };

    let given = file
        .container_env
        .iter()
        .chain(file.remote_env.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))));
    for (name, value) in given {
        if let Some(filled) = filler.value(value) {
            filler.known.insert(name.clone(), filled);
        }
    }
    filler.known.retain(|name, _| file.remote_env.get(name).is_none_or(Option::is_some));

    let image = match (file.build.dockerfile.or(file.docker_file), &file.image) {
        (Some(name), _) => {
            Some(ImageSource::Dockerfile(crate::exchange::tidied(&path.with_file_name(filler.fill(&name)))))
        }
        (_, Some(name)) => Some(ImageSource::Registry(filler.fill(name).parse().map_err(|what: String| {
            mistake(path, bytes, String::from_utf8_lossy(bytes).find("\"image\"").unwrap_or(0), &what)
        })?)),
        _ => None,
    };
    let build = matches!(image, Some(ImageSource::Dockerfile(_))).then(|| Build {
        context: Some(crate::exchange::tidied(
            &path.with_file_name(filler.fill(&file.build.context.or(file.context).unwrap_or(".".into()))),
        )),
        args: file.build.args.iter().filter_map(|(name, value)| Some((name.clone(), filler.value(value)?))).collect(),
        target: file.build.target.map(|target| filler.fill(&target)),
    });
    let is_docker =
        |feature: &&String| feature.contains("/docker-in-docker") || feature.contains("/docker-outside-of-docker");
    let (docker, others): (Vec<_>, Vec<_>) = file.features.keys().partition(is_docker);
    filler.remarks.extend(others.iter().map(|feature| format!("the feature {feature}")));
    let publish = file.forward_ports.iter().filter_map(|port| filler.port(port)).collect();
    let user = image.as_ref().map(|_| filler.fill(&file.remote_user.or(file.container_user).unwrap_or_default()));
    let mut scripts = |hooks: &[Option<Hook>]| {
        hooks.iter().flatten().map(|hook| enter.clone() + &hook.script(&mut |text| filler.fill(text))).collect()
    };
    let settings = Settings {
        on_create: scripts(&[file.on_create_command, file.update_content_command, file.post_create_command]),
        // Editors do not wait for these, so they are often servers.
        background: scripts(&[file.post_start_command, file.post_attach_command]),
        user,
        docker: (!docker.is_empty()).then_some(true),
        workspace_folder: Some(place.into()),
        env: filler.known,
        image,
        build,
        publish,
        ..Settings::default()
    };
    filler.remarks.dedup();
    Ok((settings, filler.remarks))
}

fn left_out(whole: &Value) -> Vec<String> {
    let keys =
        |value: &Value| value.as_object().into_iter().flat_map(|object| object.keys().cloned()).collect::<Vec<_>>();
    let of_build =
        keys(&whole["build"]).into_iter().filter(|key| !["dockerfile", "context", "args", "target"].contains(&&**key));
    let remark = |key: String| match &*key {
        "initializeCommand" => "initializeCommand (it would run on your machine)".into(),
        "mounts" => "mounts (give --mount for those that you want)".into(),
        _ => key,
    };
    let others = keys(whole).into_iter().filter(|key| !KNOWN_KEYS.contains(&&**key));
    others.map(remark).chain(of_build.map(|key| format!("build.{key}"))).collect()
}

/// Fills in the specification's variables.
struct Filler<'a> {
    root: &'a Path,
    place: String,
    known: BTreeMap<String, String>,
    remarks: Vec<String>,
}

impl Filler<'_> {
    fn fill(&mut self, text: &str) -> String {
        let last_part = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        substitute(text, |kind, name, default| match kind {
            "localWorkspaceFolder" => Some(self.root.to_string_lossy().into()),
            "localWorkspaceFolderBasename" | "devcontainerId" => Some(last_part(self.root)),
            "containerWorkspaceFolder" => Some(self.place.clone()),
            "containerWorkspaceFolderBasename" => Some(last_part(self.place.as_ref())),
            // Those that only the image has are filled in at the start.
            "containerEnv" => self.known.get(name).cloned(),
            "localEnv" | "env" => {
                self.remarks.push(format!("${{localEnv:{name}}} (pass a variable of yours with -e)"));
                Some(default.into())
            }
            _ => None,
        })
    }

    /// A value that was only a variable of the host's is left unset, so that the image's default holds.
    fn value(&mut self, text: &str) -> Option<String> {
        Some(self.fill(text)).filter(|filled| !filled.is_empty() || text.is_empty())
    }

    fn mount_target(&mut self, mount: &str) -> Option<String> {
        let field = |names: &[&str]| {
            mount.split(',').find_map(|field| names.iter().find_map(|name| field.trim().strip_prefix(name)))
        };
        if field(&["source=", "src="]) != Some("${localWorkspaceFolder}") {
            self.remarks.push("a workspaceMount of anything but the project".into());
            return None;
        }
        Some(self.fill(field(&["target=", "dst=", "destination="])?))
    }

    /// As an editor does, it takes another port of the host's where its own is in use.
    fn port(&mut self, port: &Value) -> Option<Publish> {
        let text = port.as_str().map_or_else(|| port.to_string(), Into::into);
        let Ok(guest) = text.trim_start_matches("localhost:").parse::<std::num::NonZeroU16>() else {
            self.remarks.push(format!("the port {text}"));
            return None;
        };
        let is_free = TcpListener::bind((Ipv4Addr::LOCALHOST, guest.get())).is_ok();
        Some(Publish { host: if is_free { guest.get() } else { 0 }, guest })
    }
}

/// Replaces each `${KIND[:NAME[:DEFAULT]]}` for which `value` gives something.
pub fn substitute(mut text: &str, mut value: impl FnMut(&str, &str, &str) -> Option<String>) -> String {
    let mut filled = String::new();
    while let Some((before, (inside, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    {
        let mut parts = inside.splitn(3, ':');
        let [kind, name, default] = [(); 3].map(|()| parts.next().unwrap_or_default());
        filled.extend([before, &value(kind, name, default).unwrap_or_else(|| format!("${{{inside}}}"))]);
        text = after;
    }
    filled + text
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn of(text: &str) -> Result<(Settings, Vec<String>)> {
        read("/work/café/.devcontainer/devcontainer.json".as_ref(), text.as_bytes(), "/work/café".as_ref())
    }

    #[test]
    fn p1_what_would_act_on_the_host_is_named_and_left_out() {
        let text = "\u{feff}// é\r\n{\"build\": {\"dockerfile\": \"Dockerfile\", \"context\": \"..\", \"options\": []},\r\n\
            \"initializeCommand\": \"touch x\", \"mounts\": [], \"runArgs\": [], \"forwardPorts\": [\"db:5432\"],\r\n\
            \"containerEnv\": {\"A\": \"${containerWorkspaceFolder}/a\", \"GONE\": \"1\", \"TOKEN\": \"${localEnv:HOME}\"},\r\n\
            \"remoteEnv\": {\"B\": \"${containerEnv:A}:${containerEnv:PATH}\", \"C\": \"${localEnv:HOME:none}\", \"GONE\": null},\r\n\
            \"postCreateCommand\": [\"echo\", \"a b\"],}";
        let (settings, remarks) = of(text).unwrap();
        let variables: Vec<_> = settings.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(variables, ["A=/workspaces/café/a", "B=/workspaces/café/a:${containerEnv:PATH}", "C=none"]);
        assert_eq!(settings.image.unwrap().to_string(), "/work/café/.devcontainer/Dockerfile");
        assert_eq!(
            (settings.build.unwrap().context.unwrap(), &*settings.on_create[0]),
            ("/work/café".into(), "echo 'a b'")
        );
        let starts: Vec<_> = remarks.iter().filter_map(|remark| remark.split(" (").next()).collect();
        assert_eq!(
            starts,
            ["initializeCommand", "mounts", "runArgs", "build.options", "${localEnv:HOME}", "the port db:5432"]
        );
    }

    #[test]
    fn a_mistake_is_named_by_its_line() {
        for text in ["{\r\n\r\n\"image\" 1}", "{\n\"name\": \"é\",\n\"remoteUser\": 1\n}", "{\n\n\"image\": \"A B\"}"]
        {
            let error = of(text).err().unwrap().to_string();
            assert!(error.contains("devcontainer.json, line 3: "), "{error}");
        }
    }

    proptest! {
        #[test]
        fn text_without_known_variables_is_left_as_it_is(text in "[${}:aé]{0,12}") {
            prop_assert_eq!(substitute(&text, |_, _, _| None), text);
        }
    }
}
