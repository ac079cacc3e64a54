//! The machine and the system inside it.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use vmrun_tests::user::User;

#[test]
fn v7_it_has_several_cpus_much_memory_and_the_promised_tools() {
    let script = r#"
        lscpu --parse=cpu,core,socket | grep -v '#' | xargs
        grep -cwE 'vmx|svm' /proc/cpuinfo || true
        awk '/MemTotal/ { print ($2 > 4.5 * 1024 * 1024) }' /proc/meminfo
        sudo grep -c '^100000000-.*System RAM' /proc/iomem
        cat /sys/class/misc/hw_random/rng_current; sudo head -c 64 /dev/hwrng | wc -c
        whoami; sudo whoami; pwd; date +%s
        echo 'int main(void) { return 5; }' | cc -x c -o /tmp/five -; /tmp/five || echo $?
        command -v git curl pip npm node rg jq make | wc -l
        sudo modprobe dummy numdummies=0; grep -c ^dummy /proc/modules
        (sleep 0.1 &); sleep 2; ps -eo stat | grep -c Z || true"#;
    let user = User::with_folder();
    let output = user.inside(&["--cpus", "3", "--memory", "5G"], script).ok();
    let mut lines: Vec<_> = output.lines().collect();
    let clock: u64 = lines.remove(9).parse().unwrap();
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(clock) < vmrun_tests::PATIENCE.as_secs());
    let project = user.project.to_str().unwrap();
    assert_eq!(
        lines,
        ["0,0,0 1,1,0 2,2,0", "0", "1", "1", "virtio_rng.0", "64", "agent", "root", project, "5", "8", "1", "0"]
    );
}

#[test]
fn a_guest_that_panics_or_cannot_boot_gives_the_end_of_its_log() {
    let user = User::with_folder();
    user.inside(&["--name", "broken"], "echo c | sudo tee /proc/sysrq-trigger").says(125, "Kernel panic");
    // The sandbox's link is replaced, and the cached layer stays as it is.
    let base = user.sandboxes()[0].join("base");
    std::fs::remove_file(&base).and_then(|()| std::fs::write(&base, vec![0; 1 << 20])).unwrap();
    let ran = user.inside(&["--name", "broken"], "true");
    ran.says(125, "the guest did not boot");
    ran.says(125, "init: cannot mount erofs");
}

#[test]
fn r14_space_that_the_guest_frees_goes_back_to_the_host() {
    let user = User::with_folder();
    let script = "head -c 200M /dev/urandom > ~/large; sync; echo written; read -r; rm ~/large; sync; read -r";
    let mut vmrun = user.spawn(&["run", "--name", "space", "--", "bash", "-ec", script]);
    assert_eq!(vmrun.line(), "written");
    let used_mib = || user.sandboxes()[0].join("disk").metadata().unwrap().blocks() / 2048;
    assert!(used_mib() >= 200);
    let mut stdin = vmrun.child.stdin.take().unwrap();
    writeln!(stdin).unwrap();
    // The guest's ext4 discards in the background.
    vmrun_tests::eventually("the space to come back", || (used_mib() < 20).then_some(()));
    writeln!(stdin).unwrap();
    vmrun.finish().ok();
}
