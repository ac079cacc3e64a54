//! Checks whether this machine can run sandboxes, and says how to mend what it lacks.

mod confinement;
mod verify;

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

pub(crate) use self::confinement::probe;
pub use self::verify::verify;
use crate::agent::{Agent, SignIn};
use crate::image::Base;
use crate::settings::Settings;
use crate::{Advice, Engine, Folders, advise};

/// The base, an agent, and room to build them.
const NEEDED_BYTES: u64 = 5 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Sandboxes run, but not as well as they could.
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
    pub hint: String,
}

impl Check {
    fn new(name: &str, otherwise: Verdict, result: Result<String>) -> Self {
        match result.map_err(|error| Advice::of(&error)) {
            Ok(detail) => Self { name: name.into(), verdict: Verdict::Ok, detail, hint: String::new() },
            Err(Advice { message, hint }) => Self { name: name.into(), verdict: otherwise, detail: message, hint },
        }
    }
}

pub fn run() -> Result<Vec<Check>> {
    let folders = Folders::of_user()?;
    let read = Settings::of_user(&folders).and_then(|settings| settings.check().map(|()| settings));
    let settings = read.as_ref().cloned().unwrap_or_default();
    let engine = match Engine::choose(settings.engine) {
        Ok(Engine::Emulated) => {
            let hint = "turn virtualisation on in the firmware's settings (or nesting, in a cloud VM), and do not set `engine`";
            Check::new(
                "engine",
                Verdict::Warning,
                Err(advise("emulated, which is several times slower than KVM", hint)),
            )
        }
        other => Check::new("engine", Verdict::Failed, other.map(|_| "KVM".into())),
    };
    let base = folders.store().map(|store| store.get::<Base>(&Base::key(&settings)));
    let is_built = matches!(base, Ok(Some(_)));
    let image = base.map(|base| {
        base.map_or("not built yet; the first start does that".into(), |base| format!("Linux {}", base.kernel.release))
    });
    let mut checks = vec![
        Check::new("settings", Verdict::Failed, read.map(|_| folders.config_file().display().to_string())),
        engine,
        Check::new("confinement", Verdict::Failed, confinement::check()),
        Check::new("landlock", Verdict::Failed, Ok(confinement::landlock_scope())),
        Check::new("git", Verdict::Failed, vmrun_workspace::git_version().map_err(Into::into)),
        Check::new("image", Verdict::Failed, image),
        Check::new("disk space", if is_built { Verdict::Warning } else { Verdict::Failed }, space(&folders.cache)),
    ];
    let secrets = crate::secrets::Secrets::of(&folders);
    let look_up = |name: &str| secrets.find(name).ok().flatten();
    // Few people use every agent.
    for agent in
        Agent::all(&folders)?.iter().filter(|agent| agent.name == "claude" || !agent.lacks_credential(&look_up))
    {
        let access = agent.access(SignIn::Variable, &folders, &look_up);
        checks.push(Check::new(
            &agent.name,
            Verdict::Warning,
            access.map(|access| [access.lent, access.notes].concat().join("; ")),
        ));
    }
    Ok(checks)
}

fn space(folder: &Path) -> Result<String> {
    let found = rustix::fs::statvfs(folder)?;
    let free = found.f_bavail * found.f_frsize;
    let detail = format!("{} GiB free in {}", free >> 30, folder.display());
    if free < NEEDED_BYTES {
        Err(advise(detail, "free 5 GiB, or point XDG_CACHE_HOME at a larger disk"))
    } else {
        Ok(detail)
    }
}
