//! `--share` and `--mount`, through a real guest kernel. The file server's own tests send it raw messages.

use std::io::Write;

use vmrun_tests::user::User;

#[test]
fn r2_r3_a_share_is_live_but_hides_secrets_and_protects_what_the_host_runs() {
    let user = User::with_repository();
    user.shell(
        "printf 'node_modules\\n*.log\\n' > .gitignore; echo {} > package.json; echo committed > test.key; mkdir app .aws .vscode ../data
         echo shown | tee app/main .aws/task .env.example .vscode/tasks.json ../data/table; git add .; git commit -qm more
         mkdir node_modules; echo canary | tee .env app/.env.local app/debug.log node_modules/x test.key ../data/.env .git/canary",
    );
    let script = r#"
        git status --short; cat test.key .env.example /data/table
        mv app moved; sudo grep -rl canary . /data /run/vmrun/shares/{0,1}/ || echo hidden; mv moved app
        sudo mount -o remount,rw /data
        for path in .git .vscode/tasks.json app/.VSCode app/.git vmrun.toml /data/table /data/new; do
            sudo sh -c "echo x > $path" 2>/dev/null && echo "wrote $path"
        done
        echo own | tee .env node_modules/x > /dev/null; stat -fc %T node_modules .
        echo live >> notes.txt; git commit -qam agent; echo uncommitted > new"#;
    let ran = user.inside(&["--share", "--name", "live", "--mount", "../data:/data"], script);
    assert_eq!(ran.ok(), "committed\nshown\nshown\nhidden\next2/ext3\nfuse");
    assert_eq!(
        user.shell("cat notes.txt new .env node_modules/x; git log -1 --format=%s"),
        "first\nlive\nuncommitted\ncanary\ncanary\nmore"
    );
    ran.says(0, "a file with a secret name was not written to your folder");
    assert_eq!(user.shell("git diff --name-only main vmrun/live"), "notes.txt");

    // The guest cannot reveal an ignored file by editing the list and waiting for the next start.
    user.shell(": > .gitignore");
    assert_eq!(user.inside(&["--name", "live"], "ls app; cat .env node_modules/x").ok(), "main\nown\nown");
    user.inside(&["--mount", "~/"], "true").says(125, "it is or holds your home folder");
}

#[test]
fn r10_the_hosts_edits_reach_the_guest_and_its_watchers() {
    let user = User::with_folder();
    user.shell("echo old | tee edited renamed deleted");
    // The guest has cached all of this for a minute, and looks only when it gets an event.
    let script = r#"
        const fs = require('fs'), state = () => fs.readdirSync('.').filter(name => name[0] != '.').map(name => `${name}=${fs.readFileSync(name)}`.trim()).join();
        fs.existsSync('created');
        fs.watch('.', () => { try { console.log(state()) } catch {} });
        console.log(state());
        process.stdin.on('data', () => process.exit())"#;
    let mut vmrun = user.spawn(&["run", "--share", "--", "node", "-e", script]);
    assert_eq!(vmrun.line(), "deleted=old,edited=old,renamed=old");
    for (change, expected) in [
        ("echo new > edited", "deleted=old,edited=new,renamed=old"),
        ("echo new > .tmp; mv .tmp renamed", "deleted=old,edited=new,renamed=new"),
        ("echo new > created", "created=new,deleted=old,edited=new,renamed=new"),
        ("rm deleted", "created=new,edited=new,renamed=new"),
        ("echo cpy > ~/copy; touch -r edited ~/copy; cp -p ~/copy edited", "created=new,edited=cpy,renamed=new"),
    ] {
        user.shell(change);
        while vmrun.line() != expected {}
    }
    writeln!(vmrun.child.stdin.take().unwrap()).unwrap();
    vmrun.finish().ok();
}

#[test]
fn r11_a_writable_mount_takes_mmap_sqlite_locks_and_builds() {
    let user = User::with_folder();
    user.shell("mkdir ../data");
    let program = r#"
import fcntl, mmap, os, sqlite3
with open("mapped", "w+b") as file:
    file.truncate(8192)
    with mmap.mmap(file.fileno(), 0) as view:
        view[4096:4101] = b"hello"
sqlite3.connect("db").executescript("pragma journal_mode=wal; create table t(n)").connection.close()
for _ in range(4):
    if os.fork() == 0:
        db = sqlite3.connect("db", timeout=600)
        for batch in range(10):
            with db:
                db.executemany("insert into t values (?)", [(n,) for n in range(100)])
        os._exit(0)
for _ in range(4):
    os.wait()
db = sqlite3.connect("db")
print(*db.execute("select count(*) from t").fetchone(), *db.execute("pragma integrity_check").fetchone())
for lock in (fcntl.flock, fcntl.lockf):
    held = open("mapped", "r+")
    lock(held, fcntl.LOCK_EX)
    if os.fork() == 0:
        try:
            lock(open("mapped", "r+"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            print("excluded", flush=True)
        os._exit(0)
    os.wait()
    held.close()
"#;
    let script = format!(
        "cd /data; python3 -u - <<'END'{program}END
         echo 'int main(void) {{ return 0; }}' > a.c; cc a.c; ./a.out; ln a.c b.c; ln -s a.c c.c; exec 3< b.c; rm a.c b.c; wc -l <&3
         head -c 5000000 /dev/urandom | tee big | sha256sum > sum"
    );
    assert_eq!(user.inside(&["--mount", "../data:/data:rw"], &script).ok(), "4000 ok\nexcluded\nexcluded\n1");
    assert_eq!(user.shell("cd ../data; sha256sum < big | cmp - sum; ./a.out; tr -d '\\0' < mapped"), "hello");
}

#[test]
fn g7_nothing_is_applied_or_copied_where_a_running_guest_could_swap_a_folder_for_a_link() {
    let user = User::with_repository();
    user.inside(&["--name", "clone"], "echo second > notes.txt").ok();
    user.vmrun(&["shell", "-d", "--share", "--name", "live"]).ok();
    user.vmrun(&["apply", "clone"]).says(125, "the sandbox live is running, and can write in");
    user.vmrun(&["cp", "live:/etc/hostname", "."]).says(125, "the sandbox live is running, and can write in");
    assert_eq!(
        user.shell("vmrun cp live:/etc/hostname ~; vmrun stop live; vmrun apply clone; cat ~/hostname notes.txt"),
        "live\nsecond"
    );
}
