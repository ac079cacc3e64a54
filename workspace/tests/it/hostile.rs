//! A guest that answers with whatever it likes.

use std::assert_matches;
use std::io::{self, Read, Write};

use vmrun_protocol::process::{Command, Runner};
use vmrun_workspace::{Error, Limits};

use crate::world::{ONE_COMMIT, World};

struct Answer(Vec<u8>);

impl Runner for Answer {
    fn run(&self, _: Command, _: &mut (dyn Read + Send), stdout: &mut dyn Write) -> io::Result<()> {
        stdout.write_all(&self.0)
    }
}

/// Runs `script` in the guest, where it sets `tree` and perhaps `head` or `cut`, and offers all objects as its work.
fn offer(script: &str, limits: Limits) -> Result<bool, Error> {
    let world = World::new(ONE_COMMIT);
    let mut sandbox = world.start();
    sandbox.workspace.limits = limits;
    let answer = world.folder.path().join("answer");
    sandbox.agent(&format!(
        r#"object() {{ git hash-object -w --literally --stdin -t "$1"; }}
           entry() {{ printf '%s %s\0' "$1" "$2"; printf "$(sed 's/../\\x&/g' <<< "$3")"; }}
           blob=$(echo x | object blob); cut=0
           {script}
           head=${{head:-$(git rev-parse HEAD)}}
           {{ printf 'tree %s\0head %s\0\0' "$tree" "$head"
              git cat-file --batch-all-objects --batch-check='%(objectname)' | git pack-objects -q --stdout | head -c "-$cut"; }} > {}"#,
        answer.display()
    ));
    let stored = || world.host(&format!("cd {}; find . | sort", sandbox.workspace.folder().display()));
    let before = (world.fingerprint(), stored());
    let private = sandbox.workspace.folder().to_owned();
    let result = sandbox.workspace.save(&Answer(std::fs::read(answer).unwrap()));
    if result.is_err() {
        assert_eq!((world.fingerprint(), world.host(&format!("cd {}; find . | sort", private.display()))), before);
    }
    result
}

const HONEST: &str = "tree=$(entry 100644 fine $blob | object tree)";

#[test]
fn g3_malformed_objects_are_refused_and_leave_no_trace() {
    assert!(offer(HONEST, Limits::default()).unwrap());
    for script in [
        "tree=$(entry 100644 .GIT $blob | object tree)",
        "tree=$(entry 100644 .. $blob | object tree)",
        "tree=$(entry 100644 a/b $blob | object tree)",
        "tree=$({ entry 100644 a $blob; entry 100644 a $blob; } | object tree)",
        "tree=$(entry 104755 a $blob | object tree)",
        "tree=$(entry 100644 .gitmodules $(printf '[submodule \"../x\"]\\npath = x\\n' | object blob) | object tree)",
        "tree=$(entry 100644 .gitmodules $(echo '[broken' | object blob) | object tree)",
        &format!("{HONEST}; head=$(git cat-file commit HEAD | sed \"1a parent $(printf 1%039d 0)\" | object commit)"),
        &format!("{HONEST}; head=$blob"),
        &format!("{HONEST}; cut=30"),
    ] {
        assert_matches!(offer(script, Limits::default()), Err(Error::Refused(_)), "{script}");
    }
}

#[test]
fn g4_a_small_pack_cannot_expand_without_limit() {
    let limits = Limits {
        pack_bytes: 100_000,
        stored_bytes: 1 << 20,
        objects: 100,
        unpacked_bytes: 1 << 20,
        paths: 1000,
        depth: 50,
    };
    assert!(offer(HONEST, limits).unwrap());
    let repeat = |count: u32, entries: &str| {
        format!("{HONEST}; for _ in $(seq {count}); do tree=$({{ {entries}; }} | object tree); done")
    };
    for (script, reason) in [
        (format!("head -c 100000 /dev/urandom | object blob; {HONEST}"), "over the limit"),
        (format!("for number in $(seq 100); do echo $number | object blob; done; {HONEST}"), "objects"),
        (format!("head -c 2000000 /dev/zero | object blob; {HONEST}"), "unpacks to more"),
        (repeat(40, "entry 40000 a $tree; entry 40000 b $tree"), "more than 1000 paths"),
        (format!("blob=$(head -c 100000 /dev/zero | object blob); {}", repeat(4, "entry 40000 a $tree; entry 40000 b $tree")), "unpacks to more"),
        ("tree=$(entry 100644 $(printf %04000d 0) $blob | object tree); for _ in {1..17}; do tree=$(entry 40000 $(printf %04000d 0) $tree | object tree); done".into(), "too long"),
        (repeat(60, "entry 40000 a $tree"), "deeper than 50"),
    ] {
        let error = offer(&script, limits).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_save_writes_at_most_a_million_files() {
    let repeat = |folders: u32| {
        let level = |count, entry| {
            format!("tree=$(for n in $(seq -w {count}); do printf '{entry}\\t%s\\n' $tree $n; done | git mktree)")
        };
        format!("tree=$blob; {}; {}", level(1000, "100644 blob %s"), level(folders, "040000 tree %s"))
    };
    assert!(offer(&repeat(10), Limits::default()).unwrap());
    let error = offer(&repeat(1001), Limits::default()).unwrap_err().to_string();
    assert!(error.contains("more than 1000000 new or changed files"), "{error}");
}
