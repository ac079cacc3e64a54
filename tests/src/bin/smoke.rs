//! Runs one command on KVM with the real, confined VMM and the real init: in a guest that boots cold, and then in one
//! that is restored from a template. It needs no layers, so that it fits into the small and slow machine of
//! `scripts/intel-smoke`.
//!
//! Usage: `smoke KERNEL INITRAMFS DISK COMMAND...`

use std::io;
use std::process::ExitCode;

use vmrun_protocol::User;
use vmrun_protocol::process::{Command, Runner, View};
use vmrun_sandbox::machine::{Boot, Hardware, Machine};
use vmrun_sandbox::timing;
use vmrun_vmm::{Access, Disk};

fn main() -> ExitCode {
    if let Some(code) = vmrun_sandbox::role::play() {
        return code;
    }
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [kernel, initramfs, disk, command @ ..] = &arguments[..] else {
        panic!("usage: smoke KERNEL INITRAMFS DISK COMMAND...")
    };
    for templates in [None, Some(std::env::temp_dir().join("templates"))] {
        timing::mark("");
        let boot = Boot {
            hardware: &Hardware { emulator: None, templates, cpus: 2, memory_mib: 256 },
            kernel: kernel.into(),
            initramfs: vec![initramfs.into()],
            disks: [("sample", Access::ReadOnly), ("mapped", Access::Mapped)]
                .map(|(serial, access)| Disk { serial: serial.into(), path: disk.into(), access })
                .into(),
            shares: &[],
            network: None,
            folder: &std::env::temp_dir(),
        };
        let mut machine = Machine::boot(boot).unwrap();
        machine.start("smoke", &[], Vec::new(), false).unwrap();
        let command = Command { arguments: command.to_vec(), ..Command::script("", [], User::Root, View::Sandbox) };
        machine.run(command, &mut io::empty(), &mut io::stdout()).unwrap();
        machine.power_off().unwrap();
        // A template that fails is replaced by a cold boot in silence, and this is where that shows.
        println!("{}", timing::table(timing::take()).join("\n"));
    }
    ExitCode::SUCCESS
}
