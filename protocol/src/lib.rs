//! Messages between the host and the guest's init.
//!
//! The host opens one vsock connection to [`INIT_PORT`] for each [`Request`]. The guest opens one to [`READY_PORT`]
//! when it has booted, and one to [`NETWORK_PORT`] for each TCP connection made inside it. All that the guest sends
//! is hostile input: [`frame`] bounds its size, and the receiver checks its meaning.

pub mod frame;
pub mod process;
pub mod stream;

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Raised whenever a message changes shape, since the encoding does not describe itself.
pub const VERSION: u32 = 1;

/// The guest's port, where init takes requests.
pub const INIT_PORT: u32 = 1;
/// The guest's port, where init takes the file server's reports of what the host has changed.
pub const CHANGES_PORT: u32 = 2;
/// The host's port where init sends [`Ready`].
pub const READY_PORT: u32 = 1;
/// The host's port where the guest sends a [`Destination`], and then that connection's bytes.
pub const NETWORK_PORT: u32 = 2;

pub const CLOCK_INTERVAL: Duration = Duration::from_secs(5);

/// The account that the base image creates and commands run as. In an OCI image, this home leads to its user's.
pub const USER_NAME: &str = "agent";
pub const USER_ID: u32 = 1000;
pub const USER_HOME: &str = "/home/agent";
pub const PATH: &str = "/home/agent/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Serial numbers of the guest's disks. Device names depend on the engine; these do not.
pub mod disk {
    pub const BASE: &str = "base";
    pub const AGENT: &str = "agent";
    pub const PROJECT: &str = "project";
    /// An OCI image. It takes the base's place in the root, and the base is then only at its own path.
    pub const IMAGE: &str = "image";
    pub const TOOLCHAIN: &str = "toolchain";
    /// What the project's set-up has made.
    pub const SETUP: &str = "setup";
    /// Docker's programs. They are never part of the root, so that they work under any image.
    pub const DOCKER: &str = "docker";
    /// The sandbox's own ext4 disk, or a builder's scratch space.
    pub const WRITABLE: &str = "writable";
    /// Where a builder leaves what it made.
    pub const OUTPUT: &str = "output";
}

/// Where each layer is mounted by itself, read-only, under its serial number.
pub const LAYERS_FOLDER: &str = "/run/vmrun/layers";
/// Where the writable disk is mounted. A guest without one writes to memory.
pub const DISK_FOLDER: &str = "/run/vmrun/disk";
/// Where the file system with all shares is mounted.
pub const SHARES_FOLDER: &str = "/run/vmrun/shares";
/// Where the guest's repository is when the work tree is the host's.
pub const SHARED_GIT_FOLDER: &str = "/run/vmrun/git";
/// Init's own program, which does small jobs under other names: see `guest/src/helper`.
pub const HELPER: &str = "/run/vmrun/helper";
/// The certificates that a guest trusts, the sandbox's authority among them.
pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// The same, where Debian's Java looks.
pub const CA_KEYSTORE: &str = "/etc/ssl/certs/java/cacerts";
/// What points the tools that bring their own roots at a bundle.
pub const CA_VARIABLES: [&str; 9] = [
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
/// Where other distributions keep their bundle.
pub const FOREIGN_CA_BUNDLES: [&str; 4] = [
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Holds a link to each disk's device, under its serial number.
pub const DISKS_FOLDER: &str = "/dev/vmrun";
/// Where a command in [`process::View::Tools`] finds the sandbox's root.
pub const SANDBOX_FROM_TOOLS: &str = "/mnt";

/// The end of the first stage: the shared layers are mounted and init is listening.
#[derive(Debug, Serialize, Deserialize)]
pub struct Ready {
    pub version: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The second stage. Answered with a [`Reply`].
    Start(Start),
    /// Puts shared folders in place. Answered with a [`Reply`].
    Mount(Mounts),
    /// Followed by [`process::Input`] one way and [`process::Output`] the other.
    Run(process::Command),
    /// Makes these ports of the guest's loopback lead to the host's. Answered with a [`Reply`].
    Forward(Vec<u16>),
    /// Answered with a [`Reply`], after which the connection is one to that port in the guest.
    Connect(u16),
    /// The connection becomes the next one from git's remote helper.
    AcceptGit,
    /// Every [`CLOCK_INTERVAL`], init sends an empty message, and is answered with the time since 1970.
    FollowClock,
    /// Answered with a [`Reply`]. Nothing is written to the disk from then until the connection closes.
    Freeze,
    /// Answered with an `Option<u64>`: see [`process::Runner::fingerprint`].
    Fingerprint(OsString),
    /// Ends every process but init, so that the project holds still. Answered with a [`Reply`].
    EndProcesses,
    /// Flushes the disk and powers off. Not answered.
    PowerOff,
}

pub type Reply = Result<(), String>;

/// All that makes a generic guest one particular sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct Start {
    pub seed: [u8; 32],
    pub since_epoch: Duration,
    pub hostname: String,
    /// The root's layers, topmost first. With none, the initramfs stays the root: that is how the base is built.
    pub layers: Vec<String>,
    pub files: Vec<File>,
    /// Its disk has been used before. Whatever was done there to the places of these files, it must open.
    pub is_resumed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mounts {
    /// The name of the file system device.
    pub tag: String,
    /// The modification time that its server takes as no change, in seconds and nanoseconds.
    pub replay_time: (i64, u32),
    pub binds: Vec<Bind>,
}

/// A bind mount of one folder. Either is made if it is missing.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bind {
    pub source: OsString,
    pub target: OsString,
    pub read_only: bool,
}

/// A file that init writes into the new root, with any missing parent folders.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct File {
    pub path: OsString,
    #[serde(with = "serde_bytes")]
    pub contents: Vec<u8>,
    pub owner: User,
    /// Whether a version from an earlier start is overwritten.
    pub replace: bool,
    pub executable: bool,
}

impl File {
    /// A file that is written anew at every start.
    pub fn new(path: impl Into<OsString>, contents: impl Into<Vec<u8>>, owner: User) -> Self {
        Self { path: path.into(), contents: contents.into(), owner, replace: true, executable: false }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum User {
    Root,
    Agent,
}

/// Where a TCP connection made in the guest was going: the name that it looked up, or else the address.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    pub host: String,
    pub port: u16,
}
