//! Stands between Docker and runc, and makes each container and each step of a build trust the sandbox's authority.
//!
//! The files go under the container's `/dev`, which is in memory, and Docker never sees the variables. So neither
//! reaches an image.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use vmrun_protocol::{CA_BUNDLE, CA_KEYSTORE, CA_VARIABLES, FOREIGN_CA_BUNDLES};

const INSIDE: &str = "/dev/.vmrun";
/// In a sandbox these tools read the system's bundle. A container's is its own to update, so it is left alone.
const MORE_VARIABLES: [&str; 2] = ["CURL_CA_BUNDLE", "GIT_SSL_CAINFO"];

pub fn run(arguments: &[OsString]) -> Result<()> {
    let value_of = |flag: &str| arguments.windows(2).find(|pair| pair[0] == flag).map(|pair| PathBuf::from(&pair[1]));
    if let Some(bundle) = value_of("--bundle") {
        edit(&bundle.join("config.json"), |config| {
            add_variables(&mut config["process"]);
            add_files(config, &bundle)
        })?;
    } else if let Some(process) = value_of("--process") {
        edit(&process, |process| {
            add_variables(process);
            Ok(())
        })?;
    }
    let real = ["/usr/sbin/runc", "/usr/bin/runc"].into_iter().find(|path| Path::new(path).exists());
    Err(Command::new(real.context("Docker's layer has no runc")?).args(arguments).exec().into())
}

fn edit(path: &Path, change: impl FnOnce(&mut Value) -> io::Result<()>) -> Result<()> {
    let mut contents = serde_json::from_slice(&fs::read(path)?)?;
    change(&mut contents)?;
    Ok(fs::write(path, contents.to_string())?)
}

fn add_variables(process: &mut Value) {
    let own = process["env"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut variables: Vec<String> = own.map(Into::into).collect();
    let mut set = |name: &str, value: &str, replaces: bool| {
        let has_name = |variable: &String| variable.split('=').next() == Some(name);
        variables.retain(|variable| !(replaces && has_name(variable)));
        variables.extend((!variables.iter().any(has_name)).then(|| format!("{name}={value}")));
    };
    CA_VARIABLES.iter().chain(&MORE_VARIABLES).for_each(|name| set(name, &format!("{INSIDE}/ca.pem"), true));
    set("APT_CONFIG", &format!("{INSIDE}/apt.conf"), false);
    set("SYSTEM_WGETRC", &format!("{INSIDE}/wgetrc"), false);
    // It makes each Java program print a line, so it is only for images that are about Java.
    if process["env"].to_string().contains("\"JAVA_HOME=") {
        set("JAVA_TOOL_OPTIONS", &format!("-Djavax.net.ssl.trustStore={INSIDE}/cacerts"), false);
    }
    process["env"] = variables.into();
}

fn add_files(config: &mut Value, bundle: &Path) -> io::Result<()> {
    let (root, folder) = (bundle.join(config["root"]["path"].as_str().unwrap_or_default()), bundle.join("vmrun"));
    // Containers may trust each other through an authority of their own.
    let own = fs::read(root.join(&CA_BUNDLE[1..])).unwrap_or_default();
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("ca.pem"), [fs::read(CA_BUNDLE)?, own].concat())?;
    fs::write(folder.join("apt.conf"), format!("Acquire::https::CAInfo \"{INSIDE}/ca.pem\";\n"))?;
    fs::write(folder.join("wgetrc"), format!("ca_certificate = {INSIDE}/ca.pem\n"))?;
    fs::copy(CA_KEYSTORE, folder.join("cacerts"))?;

    let bind = |from: &Path, to| json!({"type": "bind", "source": from, "destination": to, "options": ["rbind", "ro"]});
    // No variable reaches dnf or zypper. A mount on a file that exists leaves no trace either.
    let is_plain = |path: &&str| root.join(&path[1..]).symlink_metadata().is_ok_and(|found| found.is_file());
    let covers = FOREIGN_CA_BUNDLES.into_iter().filter(is_plain).map(|path| bind(&folder.join("ca.pem"), path));
    if let Some(mounts) = config["mounts"].as_array_mut() {
        mounts.extend(covers.chain([bind(&folder, INSIDE)]));
    }
    Ok(())
}
