//! The machine and the system inside it.

use std::io::Write;
use std::os::unix::fs::MetadataExt;

use vmrun_tests::user::{User, setting};
use vmrun_tests::{eventually, processes};

#[test]
fn by_default_code_that_another_thread_patches_runs_whole() {
    // The second word is by turns `mov al, 1; ret` and `mov ah, 2; ret`. A mix of the two returns something else.
    let script = r#"cc -O1 -pthread -x c -o /tmp/patch - <<'END'
        #include <pthread.h>
        #include <stdio.h>
        #include <sys/mman.h>
        #include <time.h>
        static volatile unsigned *code;
        static void *patch(void *unused) { for (;;) { code[1] = 0x90c301b0; code[1] = 0x90c302b4; } }
        int main(void) {
            code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            code[0] = 0x00ebc031; /* xor eax, eax; jmp to the second word */
            code[1] = 0x90c301b0;
            pthread_t patcher;
            pthread_create(&patcher, 0, patch, 0);
            long mixed = 0;
            for (time_t end = time(0) + 3; time(0) < end;) {
                int result = ((int (*)(void))code)();
                mixed += result != 1 && result != 0x200;
            }
            printf("%ld mixed", mixed);
        }
END
        /tmp/patch"#;
    assert_eq!(User::with_folder().inside(&[], script).ok(), "0 mixed");
}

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
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(clock) < 15 * 60);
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
fn r14_v6_space_and_memory_that_the_guest_frees_go_back_to_the_host() {
    let user = User::with_folder();
    let script = "head -c 200M /dev/zero | tr '\\0' x > ~/large; sync; echo written; read -r; rm ~/large; sync; read -r
                  head -c 200M /dev/zero > ~/last; sync; rm ~/last";
    let mut vmrun = user.spawn(&["run", "--name", "space", "--", "bash", "-ec", script]);
    assert_eq!(vmrun.line(), "written");
    let used_mib = || user.sandboxes()[0].join("disk").metadata().unwrap().blocks() / 2048;
    let machine = processes::machine_of(vmrun.child.id());
    let own_mib = || machine.status("RssAnon").unwrap().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10;
    let (full_disk, full_memory) = (used_mib(), own_mib());
    assert!(full_disk >= 200);
    let mut stdin = vmrun.child.stdin.take().unwrap();
    writeln!(stdin).unwrap();
    // The guest discards blocks and reports pages in the background. The emulated engine has no balloon.
    eventually("the space to come back", || (used_mib() < 20).then_some(()));
    if is_kvm() {
        eventually("the memory to come back", || (own_mib() + 30 < full_memory).then_some(()));
    }
    writeln!(stdin).unwrap();
    vmrun.finish().ok();
    assert!(used_mib() < 20, "{} MiB are left after powering off", used_mib());
}

fn is_kvm() -> bool {
    setting("VMRUN_TEST_ENGINE") == "kvm"
}

/// The size of memory is this test's own, and so is its template. The emulated engine must not use one.
#[test]
fn s1_s2_s3_s4_v5_clones_share_nothing_and_a_damaged_template_is_never_run() {
    let user = User::with_folder();
    let script = r#"
        test ! -e /dev/shm/canary; echo "canary-of-a-$((1 + 1))nd-clone" > /dev/shm/canary
        head -c 16 /dev/urandom | od -An -tx8; cat /proc/sys/kernel/random/boot_id; date +%s
        sudo dd if=/dev/vmrun/base bs=4k count=1 iflag=direct status=none | sha256sum
        sudo dd if=/dev/urandom of=/dev/vmrun/base bs=512 count=1 oflag=direct status=none 2>/dev/null || true
        read -r"#;
    let start = || {
        let seconds = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let (before, mut vmrun) = (seconds(), user.spawn(&["run", "--memory", "600M", "--", "bash", "-ec", script]));
        let [random, boot_id, clock, base] = [(); 4].map(|()| vmrun.line());
        assert!((before..=seconds()).contains(&clock.parse().unwrap()));
        let machine = processes::machine_of(vmrun.child.id());
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", machine.id)).unwrap();
        let template = maps
            .lines()
            .find(|line| line.contains("/templates/"))
            .map(|line| line[line.find('/').unwrap()..].to_owned());
        writeln!(vmrun.child.stdin.take().unwrap()).unwrap();
        vmrun.finish().ok();
        (template, random, boot_id, base)
    };
    let (first, second) = (start(), start());
    assert!(first.1 != second.1 && first.2 != second.2 && first.3 == second.3, "{first:?} {second:?}");
    assert_eq!((first.0.is_some(), &first.0), (is_kvm(), &second.0));
    let Some(template) = first.0 else { return };
    assert_eq!(processes::file_holds(template.as_ref(), ["canary-of-a-2nd", "Linux version"]), [false, true]);

    // With its time put back, the file looks whole until the VMM reads it.
    user.shell(&format!(
        "t='{template}'; touch -r \"$t\" ~/time; chmod u+w \"$t\"; truncate -s -4096 \"$t\"; touch -r ~/time \"$t\""
    ));
    assert_eq!(start().0, None);
    assert!(!std::path::Path::new(&template).exists());
}
