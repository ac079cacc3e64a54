//! `vmrun init`.

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result};
use vmrun_sandbox::settings::OWN_FILE;
use vmrun_sandbox::{current_project, detect};

use crate::{advise, say};

pub fn run() -> Result<u8> {
    let project = current_project()?;
    let (path, setup) = (project.root().join(OWN_FILE), detect::setup(project.root()));
    let steps: String = setup.steps.iter().map(|step| format!("    {step:?},\n")).collect();
    let toolchains: Vec<_> = setup.toolchains.iter().map(ToString::to_string).collect();
    let text = include_str!("init.toml")
        .replace("[] # toolchains", &format!("{toolchains:?}"))
        .replace("    # steps\n", &steps);
    let written = match File::create_new(&path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            return Err(advise(format!("{} exists", path.display()), "edit it, or remove it to get a new one"));
        }
        file => file.and_then(|mut file| file.write_all(text.as_bytes())),
    };
    written.with_context(|| format!("cannot write {}", path.display()))?;
    say::note(&format!("wrote {}", path.display()));
    setup.steps.iter().for_each(|step| say::detail(step));
    say::hint("the next start runs its set-up once; `vmrun image build` does that now");
    Ok(0)
}
