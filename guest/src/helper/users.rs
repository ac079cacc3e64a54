//! Chooses the user of an image. All but root get the number that projects' files have, much as the devcontainer
//! specification's `updateRemoteUserUID` gives them the host's.

use anyhow::{Context, Result, ensure};
use vmrun_protocol::{USER_HOME, USER_ID, USER_NAME};

const NAME: usize = 0;
const ID: usize = 2;
const GROUP: usize = 3;
const HOME: usize = 5;
const SHELL: usize = 6;

#[derive(Debug, PartialEq)]
pub struct Chosen {
    pub passwd: String,
    pub line: String,
    pub home: String,
    pub id: u32,
    /// The number that its files have in the image.
    pub former_id: u32,
}

/// `wanted` is a name or a number, perhaps with `:GROUP`. If it is empty, the user is whoever is not root.
pub fn choose(passwd: &str, wanted: &str) -> Result<Chosen> {
    let split = |line: &str| line.split(':').map(String::from).collect::<Vec<_>>();
    let mut users: Vec<_> = passwd.lines().map(split).filter(|fields| fields.len() > SHELL).collect();
    if !users.iter().any(|user| user[ID] == "0") {
        users.insert(0, split("root:x:0:0::/root:/bin/sh"));
    }
    let (wanted, usual) = (wanted.split(':').next().unwrap_or_default(), USER_ID.to_string());
    let is_number = wanted.bytes().all(|byte| byte.is_ascii_digit());
    let key = if wanted.is_empty() { &usual } else { wanted };
    let find = |column: usize, key: &str| users.iter().position(|user| user[column] == key);
    let found = find(if is_number { ID } else { NAME }, key).or(find(NAME, USER_NAME).filter(|_| is_number));
    let mut user = match found {
        Some(index) => users.remove(index),
        None if is_number => split(&format!("{USER_NAME}:x:{key}:{key}::{USER_HOME}:/bin/bash")),
        // A devcontainer's feature would have made this one.
        None => {
            let is_plain = wanted.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
            ensure!(is_plain, "the image has no user {wanted}");
            split(&format!("{wanted}:x:{usual}:{usual}::/home/{wanted}:/bin/bash"))
        }
    };
    let former_id = user[ID].parse().context("the image's /etc/passwd cannot be read")?;
    let id = if former_id == 0 { 0 } else { USER_ID };
    (user[ID], user[GROUP]) = (id.to_string(), id.to_string());
    if matches!(&*user[HOME], "" | "/" | "/nonexistent" | "/dev/null") {
        user[HOME] = USER_HOME.into();
    }
    let (line, home) = (user.join(":"), user[HOME].clone());
    // Of two users with one number, the first counts.
    let passwd = [user].iter().chain(&users).map(|user| user.join(":") + "\n").collect();
    Ok(Chosen { passwd, line, home, id, former_id })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PASSWD: &str = "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\napp:x:999:9::/:/bin/false\n";

    #[test]
    fn a_user_is_found_renumbered_or_made() {
        let line = |passwd, wanted| choose(passwd, wanted).map(|chosen| (chosen.line, chosen.former_id)).unwrap();
        assert_eq!(line(PASSWD, ""), ("node:x:1000:1000::/home/node:/bin/sh".into(), 1000));
        assert_eq!(line(PASSWD, "app:app"), ("app:x:1000:1000::/home/agent:/bin/false".into(), 999));
        assert_eq!(line(PASSWD, "65532"), ("agent:x:1000:1000::/home/agent:/bin/bash".into(), 65532));
        assert_eq!(line("", "root"), ("root:x:0:0::/root:/bin/sh".into(), 0));
        assert_eq!(line(PASSWD, "vscode"), ("vscode:x:1000:1000::/home/vscode:/bin/bash".into(), 1000));
        assert_eq!(choose(PASSWD, "../a").unwrap_err().to_string(), "the image has no user ../a");
    }

    proptest! {
        #[test]
        fn whoever_is_chosen_comes_first(passwd in "([a-b0-1]{0,4}[:\n]){0,20}", wanted in "[a-b0-1]{0,2}") {
            if let Ok(chosen) = choose(&passwd, &wanted) {
                prop_assert!(chosen.passwd.starts_with(&chosen.line) && [0, USER_ID].contains(&chosen.id));
            }
        }
    }
}
