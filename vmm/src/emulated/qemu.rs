//! QEMU's command line.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use crate::share::TAG;
use crate::{Access, KERNEL_COMMAND_LINE, Spec};

pub const PROGRAM: &str = "qemu-system-x86_64";
/// What the `microvm` machine needs to start a kernel.
pub const FIRMWARE: [&str; 4] = ["qboot.rom", "pvh.bin", "linuxboot_dma.bin", "kvmvapic.bin"];

/// The command that runs `spec`. `folder` holds [`PROGRAM`], [`FIRMWARE`], and the libraries and loader that it was
/// built for, so the host's own do not matter. The command must inherit the sockets that lead to [`super::Devices`], and
/// writes the serial port
/// to its standard output.
pub fn command(folder: &Path, spec: &Spec, vhost_sockets: &[RawFd]) -> Command {
    let mut command = Command::new(folder.join("ld-linux-x86-64.so.2"));
    // Relative paths, because a search path cannot hold every character that a folder's name can.
    command.current_dir(folder).args(["--inhibit-cache", "--library-path", ".", &format!("./{PROGRAM}")]);
    let memory = format!("{}M", spec.memory_mib);
    command
        .args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"])
        .args(["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"])
        .args(["-L", ".", "-bios", FIRMWARE[0]])
        .args(["-machine", "microvm,memory-backend=ram,pcie=off,usb=off,rtc=on"])
        .args(["-accel", "tcg,thread=multi"])
        // Five-level paging makes every miss of the emulator's TLB dearer.
        .args(["-cpu", "max,-svm,-la57", "-smp", &spec.cpus.to_string(), "-m", &memory])
        .args(["-object", &format!("memory-backend-memfd,id=ram,size={memory},share=on")])
        .args(["-global", "virtio-mmio.force-legacy=false"])
        .args(["-device", "virtio-rng-device"])
        // An emulated CPU does not speculate, so the guest's defences against that only cost time.
        .args(["-append", &format!("{KERNEL_COMMAND_LINE} mitigations=off tsc=reliable tsc_early_khz={}", tsc_khz())])
        .arg("-kernel")
        .arg(&spec.kernel)
        .arg("-initrd")
        .arg(&spec.initramfs);
    let devices = ["vhost-user-vsock-device".into(), format!("vhost-user-fs-device,tag={TAG},queue-size=1024")];
    for (socket, device) in vhost_sockets.iter().zip(devices) {
        command.args(["-chardev", &format!("socket,id=socket{socket},fd={socket}")]);
        command.args(["-device", &format!("{device},chardev=socket{socket}")]);
    }
    for disk in &spec.disks {
        let serial = &disk.serial;
        let access = match disk.access {
            Access::ReadOnly | Access::Mapped => "readonly=on",
            Access::Durable => "discard=unmap",
            Access::Scratch => "discard=unmap,cache=unsafe",
        };
        let options = format!("if=none,id={serial},format=raw,{access},werror=report,file.locking=off,file.filename=");
        command.arg("-drive").arg(with_path(options, &disk.path));
        command.args(["-device", &format!("virtio-blk-device,drive={serial},serial={serial}")]);
    }
    command
}

/// The emulated TSC is the host's. A guest that measures it against the emulated timer fails when the host is busy,
/// and then hangs, so it is told the rate.
#[allow(unsafe_code)]
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 CPU has this instruction, and it touches no memory.
    let ticks = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of several tries, the quickest was not interrupted between its readings.
    let sample = || {
        let tries = (0..32).map(|_| (ticks(), Instant::now(), ticks()));
        tries.min_by_key(|(before, _, after)| after.wrapping_sub(*before)).expect("there are several")
    };
    let (first, start, _) = sample();
    std::thread::sleep(Duration::from_millis(10));
    let (last, end, _) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// In a list of options, a comma that belongs to a value is written twice.
fn with_path(options: String, path: &Path) -> OsString {
    let mut bytes = options.into_bytes();
    for &byte in path.as_os_str().as_bytes() {
        bytes.extend(std::iter::repeat_n(byte, if byte == b',' { 2 } else { 1 }));
    }
    OsString::from_vec(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_in_a_path_starts_no_option() {
        assert_eq!(with_path("file=".into(), Path::new("/a,format=qcow2")), "file=/a,,format=qcow2");
    }
}
