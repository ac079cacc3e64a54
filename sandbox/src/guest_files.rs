//! What vmrun writes into a guest at each start, and the variables that go with it.

use vmrun_protocol::{File, User};
use vmrun_rootfs::registries::Mirrors;

use crate::network::Trust;

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Where Debian's Java looks.
const KEYSTORE: &str = "/etc/ssl/certs/java/cacerts";

/// For the tools that bring their own roots.
const BUNDLE_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "CONDA_SSL_VERIFY",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

/// They describe the user's terminal, and hold nothing private.
const TERMINAL_VARIABLES: [&str; 5] = ["TERM", "COLORTERM", "TERM_PROGRAM", "NO_COLOR", "TZ"];

pub fn for_network(trust: &Trust, mirrors: &Mirrors) -> Vec<File> {
    let certificates = [
        (BUNDLE, trust.bundle.clone()),
        // With this, the authority survives `update-ca-certificates`.
        ("/usr/local/share/ca-certificates/vmrun.crt", trust.authority.clone()),
    ];
    let texts =
        certificates.into_iter().chain(mirrors.guest_files()).map(|(path, text)| File::new(path, text, User::Root));
    texts.chain([File::new(KEYSTORE, trust.keystore.clone(), User::Root)]).collect()
}

pub fn network_variables() -> impl Iterator<Item = (String, String)> {
    // Debian's npm would look under `/etc` only for some prefixes.
    let npm = ("NPM_CONFIG_GLOBALCONFIG".into(), "/etc/npmrc".into());
    // For a Java from elsewhere. `JAVA_TOOL_OPTIONS` would reach every program, but makes each print a line.
    let java =
        ["MAVEN_OPTS", "GRADLE_OPTS"].map(|name| (name.into(), format!("-Djavax.net.ssl.trustStore={KEYSTORE}")));
    BUNDLE_VARIABLES.into_iter().map(|name| (name.into(), BUNDLE.into())).chain([npm]).chain(java)
}

pub fn terminal_variables() -> impl Iterator<Item = (String, String)> {
    TERMINAL_VARIABLES.into_iter().filter_map(|name| Some((name.into(), std::env::var(name).ok()?)))
}

/// What an agent is told of where it is.
pub fn briefing(shared: bool, left_out: &[String]) -> String {
    let project = match shared {
        true => "The project's files are the user's own, live. Hooks and editor and agent settings are read-only.",
        false => {
            "The project is a private clone. Your commits and uncommitted changes go back to the user when you finish."
        }
    };
    let mut text = format!(
        "You are running in a vmrun sandbox: a virtual machine of your own, where you have `sudo`.\n{project}\n\
         The user's ignored files are not here, so dependencies may need installing.\n\
         The network is filtered. If a reply says that vmrun refused a request, tell the user and do not work around it.\n",
    );
    if !left_out.is_empty() {
        text += &format!("These stayed outside because their names suggest secrets: {left_out:?}\n");
    }
    text
}
