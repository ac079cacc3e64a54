//! Huge inputs, and a public file-system exerciser.

use std::path::Path;

use vmrun_tests::user::{User, setting};

#[test]
fn fsx_finds_no_fault_on_a_share() {
    let user = User::with_folder();
    let fsx = Path::new(&setting("VMRUN_TEST_PROGRAM")).with_file_name("fsx");
    let operations =
        "close_open fsync fdatasync invalidate posix_fallocate punch_hole sendfile posix_fadvise copy_file_range";
    let weights: String = operations.split(' ').map(|name| format!("{name} = 1\n")).collect();
    user.write("my project/fsx.toml", &format!("[weights]\n{weights}"));
    user.shell(&format!("cp {} .", fsx.display()));
    assert!(
        user.inside(&["--share"], "./fsx -f fsx.toml -N 20000 -S 1 file")
            .ok()
            .contains("All operations completed A-OK")
    );
}

#[test]
fn npm_and_cargo_build_on_a_share() {
    let user = User::with_folder();
    // With no manifest at the root, nothing here goes to the guest's own disk.
    let script = "sudo apt-get install -qy --no-install-recommends cargo >&2
        cargo new -q --vcs none app; (cd app; cargo run -q)
        mkdir web; cd web; npm install --silent express; node -p 'typeof require(\"express\")'";
    assert_eq!(user.inside(&["--share"], script).ok(), "Hello, world!\nfunction");
    assert_eq!(user.shell("test -d web/node_modules/express; ls app/target/debug/app"), "app/target/debug/app");
}

#[test]
fn a_repository_of_100_000_files_and_a_gibibyte_of_history_goes_in_and_comes_back() {
    let user = User::with_folder();
    user.shell(
        r#"git init -q -b main
           commit() { printf 'commit refs/heads/main\ncommitter t <t@example.test> 1 +0000\ndata 0\n'; }
           {   for _ in $(seq 64); do commit; printf 'M 644 inline big\ndata 16777216\n'; head -c 16777216 /dev/urandom; done
               commit; echo 'D big'
               seq 100000 | awk '{ printf "M 644 inline d%d/f%d\ndata %d\n%d\n", $1 % 1000, $1, length($1) + 1, $1 }'
           } | git -c core.compression=0 -c core.bigFileThreshold=1m fast-import --quiet
           git reset -q --hard"#,
    );
    // The limit on data holds for vmrun and each git that it runs, and leaves out the guest's shared memory.
    let script = "ulimit -d 2000000; vmrun run --name big -- sh -c 'git ls-files | wc -l; git rev-list --count HEAD; echo new > d1/f1' 2> ~/log";
    assert_eq!(user.shell(&format!("({script}) || {{ cat ~/log >&2; false; }}")), "100000\n65");
    assert_eq!(user.shell("git diff --name-only main vmrun/big; grep -c 'Copying the project in' ~/log"), "d1/f1\n1");
}

#[test]
fn returned_commits_are_signed_with_the_hosts_gpg_key() {
    let user = User::with_repository();
    let verdicts = user.shell(
        "trap 'gpgconf --kill all' EXIT
        gpg --quiet --batch --passphrase '' --quick-generate-key 'Test <test@example.test>' ed25519
        vmrun run --sign --branch signed -- git commit -q --allow-empty -m second
        git log --format=%G? signed",
    );
    assert_eq!(verdicts, "G\nN");
}
