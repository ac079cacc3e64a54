//! Names a system call that the filter has refused, and lets it fail with `ENOSYS`.

use std::ffi::{c_int, c_void};
use std::io::{self, IoSlice};
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{REG_RAX, SA_NODEFER, SA_SIGINFO, SIGSYS, siginfo_t, ucontext_t};

/// Each is named once. Numbers past the end share the last.
static IS_NAMED: [AtomicBool; 1024] = [const { AtomicBool::new(false) }; 1024];

#[allow(unsafe_code)]
pub fn report() -> io::Result<()> {
    // SAFETY: all zeroes are a valid action with an empty mask, and the handler does only what is safe in one.
    let failed = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (on_refusal as *const () as usize, SA_SIGINFO | SA_NODEFER);
        // Whoever started vmrun may have blocked the signal, which would make it fatal.
        libc::sigaction(SIGSYS, &action, std::ptr::null_mut()) != 0
            || libc::sigprocmask(libc::SIG_SETMASK, &action.sa_mask, std::ptr::null_mut()) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

#[allow(unsafe_code)]
extern "C" fn on_refusal(_: c_int, _: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the registers of the interrupted thread, which nothing else refers to. After a refusal,
    // this one holds the number of the call, and what is left in it is the call's result.
    let register = unsafe { &mut (*context.cast::<ucontext_t>()).uc_mcontext.gregs[REG_RAX as usize] };
    let number = usize::try_from(std::mem::replace(register, (-libc::ENOSYS).into())).unwrap_or(usize::MAX);
    if !IS_NAMED[number.min(IS_NAMED.len() - 1)].swap(true, Ordering::Relaxed) {
        let name = ::syscalls::Sysno::new(number).map_or("with an unknown number", |call| call.name());
        let parts = ["confinement: the system call ", name, " was refused\n"];
        let _ = rustix::io::writev(rustix::stdio::stderr(), &parts.map(|part| IoSlice::new(part.as_bytes())));
    }
}
