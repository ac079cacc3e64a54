//! The system calls that each confined process may make.
//!
//! Any other fails with `ENOSYS`, which C libraries take as the sign to use an older call, and `violation` names it.
//! A call through another ABI ends the process.

use std::collections::BTreeMap;

use anyhow::Result;
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule, TargetArch,
};

use super::Profile;

/// Memory, threads, time, and descriptors that the process already holds.
#[rustfmt::skip]
const COMMON: &[c_long] = &[
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_gettid, SYS_getpid, SYS_exit, SYS_exit_group,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday, SYS_getrandom,
    SYS_read, SYS_readv, SYS_write, SYS_writev, SYS_close, SYS_fstat, SYS_lseek,
    SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_shutdown,
    SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_eventfd2, SYS_poll, SYS_ppoll,
];

const DISKS: &[c_long] = &[SYS_pread64, SYS_pwrite64, SYS_fdatasync, SYS_fallocate];

#[rustfmt::skip]
const READING_SHARES: &[c_long] = &[
    SYS_statx, SYS_getdents64, SYS_readlinkat, SYS_fstatfs, SYS_fsync, SYS_inotify_add_watch, SYS_inotify_rm_watch,
];

/// Landlock does not cover modes and times, so a VMM that is taken over can change those of the user's other files.
#[rustfmt::skip]
const WRITING_SHARES: &[c_long] = &[
    SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat2, SYS_ftruncate, SYS_fchmodat, SYS_utimensat,
];

const GATEWAY: &[c_long] = &[SYS_connect, SYS_getsockopt, SYS_setsockopt];

/// What the loader and QEMU need besides. Landlock limits `execve` and `openat` to QEMU's own files, and QEMU gives
/// up `execve` by itself, with a filter of its own, before the guest runs.
#[rustfmt::skip]
const EMULATOR: &[c_long] = &[
    SYS_execve, SYS_arch_prctl, SYS_set_tid_address, SYS_prctl, SYS_seccomp, SYS_mmap, SYS_mprotect, SYS_mincore, SYS_membarrier,
    SYS_openat, SYS_access, SYS_newfstatat, SYS_statx, SYS_fstatfs, SYS_readlink, SYS_getcwd, SYS_chdir, SYS_getdents64,
    SYS_preadv, SYS_pwritev, SYS_ftruncate, SYS_memfd_create, SYS_pipe2, SYS_dup, SYS_signalfd4, SYS_rt_sigtimedwait,
    SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_uname, SYS_sysinfo, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
];

const KVM_RUN: u32 = 0xae80;

/// The numbers of the KVM calls in `vmm/src/kvm/x86/state.rs`, from `linux/kvm.h`. Both lists start with
/// `CHECK_EXTENSION` and `GET_TSC_KHZ`. Then they get or set the interrupt controllers, the clock, the registers, the
/// special ones, MSRs, the APIC, the activity, events, debug registers, the XSAVE area and its control registers.
/// The last one for restoring maps pages ahead of time.
const KVM_SAVING: [u32; 13] = [0x03, 0xa3, 0x62, 0x7c, 0x81, 0x83, 0x88, 0x8e, 0x98, 0x9f, 0xa1, 0xa4, 0xa6];
const KVM_RESTORING: [u32; 14] = [0x03, 0xa3, 0x63, 0x7b, 0x82, 0x84, 0x89, 0x8f, 0x99, 0xa0, 0xa2, 0xa5, 0xa7, 0xd5];

/// Conditions that must all hold: an argument, a mask, and the value that it must give.
type Rule<'a> = &'a [(u8, u32, u32)];

/// With `restoring`, the process can do a little more, until it adds [`end_of_restoring`].
pub fn filter(profile: &Profile, restoring: bool) -> Result<BpfProgram> {
    let is = |argument: u8, value: c_int| (argument, u32::MAX, value.cast_unsigned());
    let no_execute: Rule<'_> = &[(2, PROT_EXEC.cast_unsigned(), 0)];
    let thread = CLONE_THREAD.cast_unsigned();
    let commands = [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC, F_ADD_SEALS].map(|command| [is(1, command)]);
    let non_blocking = [(1, u32::MAX, u32::try_from(FIONBIO)?)];
    let tcp = [AF_INET, AF_INET6].map(|family| [is(0, family), (1, 0xf, SOCK_STREAM.cast_unsigned()), is(2, 0)]);

    let mut allowed = Calls::default();
    allowed.always(COMMON);
    allowed.when(SYS_clone, &[&[(0, thread, thread)]])?;
    allowed.when(SYS_fcntl, &commands.each_ref().map(|rule| &rule[..]))?;
    allowed.when(SYS_ioctl, &[&non_blocking])?;
    // Signals go only to the process's own threads, which is how `abort` works.
    allowed.when(SYS_tgkill, &[&[(0, u32::MAX, std::process::id())]])?;
    allowed.when(SYS_prctl, &[&[is(0, PR_SET_NAME)]])?;
    allowed.when(SYS_mmap, &[no_execute])?;
    allowed.when(SYS_mprotect, &[no_execute])?;
    if restoring {
        allowed.kvm_calls(&KVM_RESTORING)?;
        allowed.when(SYS_prctl, &[&[is(0, PR_SET_NO_NEW_PRIVS)]])?;
        allowed.always(&[SYS_seccomp]);
    }
    match profile {
        Profile::Templater => {
            allowed.kvm_calls(&KVM_SAVING)?;
            allowed.running_a_machine()?;
        }
        Profile::Vmm { shared } => {
            if !shared.is_empty() {
                allowed.always(READING_SHARES);
                // Before Linux 6.2, Landlock lets a file that may only be read be emptied as it is opened.
                let flags = |mask: c_int, value: c_int| [(2, mask.cast_unsigned(), value.cast_unsigned())];
                allowed
                    .when(SYS_openat, &[&flags(O_TRUNC, 0), &flags(O_ACCMODE, O_WRONLY), &flags(O_ACCMODE, O_RDWR)])?;
            }
            if shared.iter().any(|(_, writable)| *writable) {
                allowed.always(WRITING_SHARES);
            }
            allowed.running_a_machine()?;
        }
        Profile::Gateway => {
            allowed.always(GATEWAY);
            allowed.when(SYS_socket, &[&tcp[0], &tcp[1]])?;
        }
        Profile::Emulator { .. } => {
            allowed.always(DISKS);
            allowed.always(EMULATOR);
            allowed.when(SYS_prlimit64, &[&[is(0, 0)]])?;
        }
    }
    // QEMU would have no handler for the signal.
    let is_ours = !matches!(profile, Profile::Emulator { .. });
    let otherwise = if is_ours { SeccompAction::Trap } else { SeccompAction::Errno(ENOSYS.cast_unsigned()) };
    let rest: BpfProgram =
        SeccompFilter::new(allowed.0, otherwise, SeccompAction::Allow, TargetArch::x86_64)?.try_into()?;
    Ok([&without_clone3()?[..], &rest].concat())
}

/// A filter cannot see the flags of `clone3`, so C libraries must fall back to `clone`. They try it with all signals
/// blocked, where one for a violation would end the process.
fn without_clone3() -> Result<[seccompiler::sock_filter; 3]> {
    let step =
        |code: u32, skipped, k| anyhow::Ok(seccompiler::sock_filter { code: code.try_into()?, jt: 0, jf: skipped, k });
    Ok([
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0)?,
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_clone3.try_into()?)?,
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | ENOSYS.cast_unsigned())?,
    ])
}

/// Takes back what restoring needed. A call must pass every filter that a process has.
pub fn end_of_restoring() -> Result<BpfProgram> {
    let mut refused = Calls::default();
    refused.kvm_calls(&KVM_RESTORING)?;
    refused.always(&[SYS_seccomp]);
    let refusal = SeccompAction::Errno(ENOSYS.cast_unsigned());
    Ok(SeccompFilter::new(refused.0, SeccompAction::Allow, refusal, TargetArch::x86_64)?.try_into()?)
}

#[derive(Default)]
struct Calls(BTreeMap<c_long, Vec<SeccompRule>>);

impl Calls {
    fn always(&mut self, calls: &[c_long]) {
        self.0.extend(calls.iter().map(|&call| (call, Vec::new())));
    }

    fn running_a_machine(&mut self) -> Result<()> {
        self.always(DISKS);
        self.when(SYS_ioctl, &[&[(1, u32::MAX, KVM_RUN)]])?;
        // A datagram socket could send to any named one, even as half of a pair.
        self.when(SYS_socketpair, &[&[(0, u32::MAX, AF_UNIX.cast_unsigned()), (1, 0xf, SOCK_STREAM.cast_unsigned())]])
    }

    /// The upper half of a request holds only the size and direction of its argument.
    fn kvm_calls(&mut self, numbers: &[u32]) -> Result<()> {
        numbers.iter().try_for_each(|number| self.when(SYS_ioctl, &[&[(1, 0xffff, 0xae00 | number)]]))
    }

    /// The kernel reads these arguments as 32 bits, so only those are compared.
    fn when(&mut self, call: c_long, rules: &[Rule<'_>]) -> Result<()> {
        for rule in rules {
            let conditions = rule.iter().map(|&(argument, mask, value)| {
                SeccompCondition::new(
                    argument,
                    SeccompCmpArgLen::Dword,
                    SeccompCmpOp::MaskedEq(mask.into()),
                    value.into(),
                )
            });
            self.0.entry(call).or_default().push(SeccompRule::new(conditions.collect::<Result<_, _>>()?)?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const X86_64: u32 = 0xc000_003e;
    const I386: u32 = 0x4000_0003;

    /// Runs a filter as the kernel would.
    fn allows(program: &BpfProgram, abi: u32, call: c_long, arguments: [u64; 2]) -> bool {
        let words = [call.cast_unsigned() | u64::from(abi) << 32, 0, arguments[0], arguments[1], 0, 0, 0, 0];
        let data = words.map(u64::to_le_bytes).concat();
        let (mut next, mut value) = (0, 0);
        loop {
            let step = &program[next];
            let jump = |holds: bool| usize::from(if holds { step.jt } else { step.jf });
            next += 1 + match u32::from(step.code) {
                0x06 => return step.k == SECCOMP_RET_ALLOW,
                0x05 => step.k as usize,
                0x15 => jump(value == step.k),
                code @ (0x20 | 0x54) => {
                    let loaded = || u32::from_le_bytes(*data[step.k as usize..].first_chunk().unwrap());
                    value = if code == 0x20 { loaded() } else { value & step.k };
                    0
                }
                other => panic!("unknown instruction {other:#x}"),
            };
        }
    }

    #[test]
    fn h2_h3_no_profile_takes_a_terminals_ioctl_another_abi_or_a_way_to_other_processes() {
        let emulator = Profile::Emulator { program_folder: "/".into(), readable: Vec::new(), writable: Vec::new() };
        for profile in
            [Profile::Vmm { shared: vec![("/".into(), true)] }, Profile::Templater, Profile::Gateway, emulator]
        {
            let program = filter(&profile, true).unwrap();
            assert!(allows(&program, X86_64, SYS_ioctl, [0, FIONBIO]) && allows(&program, X86_64, SYS_read, [0, 0]));
            for request in [TIOCSTI, TIOCLINUX, TIOCSTI | 1 << 32, TIOCSTI | FIONBIO << 32] {
                assert!(!allows(&program, X86_64, SYS_ioctl, [0, request]), "{profile:?} {request:#x}");
            }
            assert!(!allows(&program, I386, SYS_read, [0, 0]) && !allows(&program, X86_64, SYS_read | 1 << 30, [0, 0]));
            for call in [
                SYS_kill,
                SYS_ptrace,
                SYS_process_vm_readv,
                SYS_io_uring_setup,
                SYS_fork,
                SYS_clone,
                SYS_clone3,
                SYS_socket,
            ] {
                assert!(!allows(&program, X86_64, call, [1, 1]), "{profile:?} {call}");
            }
        }
    }
}
