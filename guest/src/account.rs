//! Whom commands run as.

use std::os::unix::fs::chown;
use std::sync::OnceLock;
use std::{fs, io};

use rustix::process::Gid;
use vmrun_protocol::{USER_HOME, USER_ID, USER_NAME, User};

/// In an OCI image, the line of `/etc/passwd` that was chosen when it became a layer.
pub const FILE: &str = "/etc/vmrun/account";

static OF_IMAGE: OnceLock<Account> = OnceLock::new();

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Account {
    pub name: &'static str,
    /// Of both the user and its group.
    pub id: u32,
    pub home: &'static str,
    /// The others that it belongs to.
    pub groups: &'static [Gid],
}

pub fn of(user: User) -> Account {
    match user {
        User::Root => Account { name: "root", id: 0, home: "/root", groups: &[] },
        User::Agent => {
            OF_IMAGE.get().copied().unwrap_or(Account { name: USER_NAME, id: USER_ID, home: USER_HOME, groups: &[] })
        }
    }
}

pub fn take_from_image() -> io::Result<()> {
    let fields: Vec<_> = fs::read_to_string(FILE)?.leak().split(':').collect();
    let [name, _, id, _, _, home, ..] = fields[..] else { return Err(io::ErrorKind::InvalidData.into()) };
    let id = id.parse().map_err(io::Error::other)?;
    let membership = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
        [_, _, id, members] if members.split(',').any(|member| member == name) => id.parse().ok().map(Gid::from_raw),
        _ => None,
    };
    let groups =
        fs::read_to_string("/etc/group").unwrap_or_default().lines().filter_map(membership).collect::<Vec<_>>().leak();
    OF_IMAGE.get_or_init(|| Account { name, id, home, groups });
    // The layer of a project that lies in this home has it as root's.
    chown(home, Some(id), Some(id))
}
