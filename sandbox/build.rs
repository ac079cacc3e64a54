//! Builds the guest's init as a static program, to be embedded in vmrun.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in ["../guest", "../protocol", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let found =
        Command::new("cc").arg("-print-file-name=libc.a").output().expect("a C compiler must be installed as `cc`");
    assert!(
        Path::new(String::from_utf8_lossy(&found.stdout).trim()).is_absolute(),
        "the C library's static archive is missing: install glibc-static (Fedora) or libc6-dev (Debian, Ubuntu)"
    );

    // Cargo locks a target folder while it builds, so sharing ours would deadlock.
    let target_folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("guest");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        // Naming the target keeps the static flag away from build scripts and macros.
        .args([
            "build",
            "--locked",
            "--package",
            "vmrun-guest",
            "--profile",
            "guest",
            "--target",
            TARGET,
            "--target-dir",
        ])
        .arg(&target_folder)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cannot run cargo");
    assert!(status.success(), "cannot build the guest's init");
    println!("cargo::rustc-env=VMRUN_INIT={}", target_folder.join(TARGET).join("guest/vmrun-guest").display());
}
