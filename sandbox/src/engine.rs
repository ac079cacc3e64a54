//! Chooses between KVM and emulation.

use std::fs::File;
use std::io::ErrorKind;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::advise;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Kvm,
    Emulated,
}

impl Engine {
    /// What [`Self::choose`] gives if it succeeds.
    pub(crate) fn expected(asked: Option<Self>) -> Self {
        asked.unwrap_or_else(|| kvm_module().map_or(Self::Emulated, |_| Self::Kvm))
    }

    /// Emulation is chosen unasked only on a CPU that cannot do better. On any other, a missing KVM is an error,
    /// because it can be put right and emulation is several times slower.
    pub(crate) fn choose(asked: Option<Self>) -> Result<Self> {
        match (Self::expected(asked), kvm_module()) {
            (Self::Emulated, _) => Ok(Self::Emulated),
            (Self::Kvm, Some(module)) => match File::options().read(true).write(true).open("/dev/kvm") {
                Ok(_) => Ok(Self::Kvm),
                Err(error) => Err(advise(format!("cannot open /dev/kvm: {error}"), fix(error.kind(), module))),
            },
            (Self::Kvm, None) => Err(advise(
                "this CPU offers no hardware virtualisation",
                "turn it on in the firmware's settings (or nesting, in a cloud VM), or use `--engine emulated`",
            )),
        }
    }
}

/// The kernel module that this CPU would need, if it has VT-x or AMD-V.
fn kvm_module() -> Option<&'static str> {
    let has_vmx = std::arch::x86_64::__cpuid(1).ecx & 1 << 5 != 0;
    let has_svm = std::arch::x86_64::__cpuid(0x8000_0001).ecx & 1 << 2 != 0;
    has_vmx.then_some("kvm_intel").or(has_svm.then_some("kvm_amd"))
}

fn fix(error: ErrorKind, module: &str) -> String {
    match error {
        ErrorKind::PermissionDenied => "run `sudo usermod -aG kvm $USER`, then log out and in again".into(),
        _ => format!(
            "run `sudo modprobe {module}`; if that fails, turn virtualisation on in the firmware's settings; \
             in a container, pass `--device /dev/kvm`"
        ),
    }
}
