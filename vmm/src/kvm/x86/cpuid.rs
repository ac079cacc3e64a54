//! The CPU that a guest sees: what KVM supports, as one package of equal cores with one thread each.
//!
//! `KVM_GET_SUPPORTED_CPUID` gives features that are safe to pass on, but its topology is that of whichever host CPU
//! ran the call, or is empty (the kernel's `Documentation/virt/kvm/api.rst`, under that call). KVM sizes the
//! XSAVE area of leaf 0xD by what the guest enables. AMX is hidden everywhere: its state needs a permission that
//! this process does not ask for, and KVM still reports parts of it.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};

#[derive(Clone, Copy)]
pub struct Position {
    /// Also the APIC identifier.
    pub index: u8,
    pub count: u8,
}

const TOPOLOGY_LEAVES: [u32; 2] = [0xb, 0x1f];

pub fn for_vcpu(supported: &[Leaf], position: Position, tsc_deadline: bool) -> Vec<Leaf> {
    let (id, count) = (u32::from(position.index), u32::from(position.count));
    let id_space = count.next_power_of_two();
    let mut leaves = Vec::new();
    for mut leaf in supported.iter().copied() {
        match (leaf.function, leaf.index) {
            (1, _) => {
                set(&mut leaf.ebx, 24..32, id);
                set(&mut leaf.ebx, 16..24, id_space.min(255));
                flag(&mut leaf.ecx, 5, false); // VMX
                flag(&mut leaf.ecx, 15, false); // performance capabilities
                flag(&mut leaf.ecx, 24, tsc_deadline);
                flag(&mut leaf.ecx, 31, true); // a hypervisor, which makes Linux look for kvmclock
                flag(&mut leaf.edx, 28, count > 1); // the count in ebx is valid
            }
            // Intel's and AMD's descriptions of a cache. A type of zero ends the list.
            (4 | 0x8000_001d, _) if leaf.eax & 0x1f != 0 => {
                let is_shared = leaf.eax >> 5 & 7 >= 3;
                let sharers = if leaf.function == 4 { id_space } else { count };
                set(&mut leaf.eax, 14..26, if is_shared { sharers - 1 } else { 0 });
                if leaf.function == 4 {
                    set(&mut leaf.eax, 26..32, id_space.min(64) - 1);
                }
            }
            (7, 0) => {
                flag(&mut leaf.ebx, 2, false); // SGX, which would need memory of its own
                flag(&mut leaf.ecx, 30, false); // SGX launch control
                flag(&mut leaf.ecx, 5, false); // WAITPKG, with which a guest idles without yielding its core
                flag(&mut leaf.edx, 15, false); // mixed core types: a vCPU may run on either
                for amx in [22, 24, 25] {
                    flag(&mut leaf.edx, amx, false);
                }
            }
            (7, 1) => {
                flag(&mut leaf.eax, 21, false); // AMX for half precision
                flag(&mut leaf.edx, 8, false); // AMX for complex numbers
            }
            (0xd, 0) => set(&mut leaf.eax, 17..19, 0), // AMX's state
            (function, index) if TOPOLOGY_LEAVES.contains(&function) => {
                if index == 0 {
                    leaves.extend(topology(function, id, count));
                }
                continue;
            }
            (0x8000_0001, _) => {
                flag(&mut leaf.ecx, 2, false); // SVM
                flag(&mut leaf.ecx, 23, false); // core performance counters
                let has_amd_topology = supported.iter().any(|leaf| leaf.function == 0x8000_001e);
                flag(&mut leaf.ecx, 22, has_amd_topology && is_amd(supported));
            }
            (0x8000_0008, _) if is_amd(supported) => {
                set(&mut leaf.ecx, 0..8, count - 1);
                set(&mut leaf.ecx, 12..16, id_space.ilog2());
            }
            // The APIC identifier, the core's with one thread, and a single node.
            (0x8000_001e, _) => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (id, id, 0, 0),
            // Performance counters, SGX, the core type, AMX, SVM, memory encryption and AMD's newer topology.
            (0xa | 0x12 | 0x1a | 0x1d | 0x1e | 0x8000_000a | 0x8000_001f | 0x8000_0022 | 0x8000_0026, _) => {
                (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0);
            }
            _ => {}
        }
        leaves.push(leaf);
    }
    leaves
}

/// The leaves that a booted guest relies on. Those for caches are left out, since they differ between the cores of
/// a hybrid CPU, and KVM reports whichever it ran on.
pub fn features(leaves: &[Leaf]) -> Vec<[u32; 6]> {
    const RELIED_ON: [u32; 9] = [0, 1, 7, 0xd, 0x4000_0001, 0x8000_0001, 0x8000_0007, 0x8000_0008, 0x8000_0021];
    let relied_on = leaves.iter().filter(|leaf| RELIED_ON.contains(&leaf.function));
    relied_on.map(|leaf| [leaf.function, leaf.index, leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).collect()
}

/// The thread level, the core level and the end of the list (Intel SDM volume 2A, CPUID leaf 0BH).
fn topology(function: u32, id: u32, count: u32) -> [Leaf; 3] {
    let level = |index: u32, kind: u32, shift, processors| Leaf {
        function,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax: shift,
        ebx: processors,
        ecx: kind << 8 | index,
        edx: id,
        ..Leaf::default()
    };
    [level(0, 1, 0, 1), level(1, 2, count.next_power_of_two().ilog2(), count), level(2, 0, 0, 0)]
}

fn is_amd(leaves: &[Leaf]) -> bool {
    leaves.iter().any(|leaf| leaf.function == 0 && matches!(&leaf.ebx.to_le_bytes(), b"Auth" | b"Hygo"))
}

fn set(register: &mut u32, bits: std::ops::Range<u32>, value: u32) {
    let mask = (u32::MAX >> (32 - bits.len())) << bits.start;
    *register = *register & !mask | value << bits.start & mask;
}

fn flag(register: &mut u32, bit: u32, on: bool) {
    set(register, bit..bit + 1, on.into());
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A host that claims everything, with a first-level and a third-level cache.
    fn host(vendor: &[u8; 4]) -> Vec<Leaf> {
        let full = |function, index| Leaf { function, index, eax: !0, ebx: !0, ecx: !0, edx: !0, ..Leaf::default() };
        let mut leaves = vec![Leaf { ebx: u32::from_le_bytes(*vendor), ..Leaf::default() }];
        leaves.extend(
            [1, 7, 0xb, 0xd, 0x1f, 0x8000_0001, 0x8000_0008, 0x8000_000a, 0x8000_001e].map(|number| full(number, 0)),
        );
        leaves.push(full(0xb, 1));
        for function in [4, 0x8000_001d] {
            leaves.extend(
                [(0, 1), (1, 3)].map(|(index, level)| Leaf { eax: !0xff | level << 5 | 1, ..full(function, index) }),
            );
        }
        leaves
    }

    fn find(leaves: &[Leaf], function: u32, index: u32) -> Leaf {
        let mut matches = leaves.iter().filter(|leaf| (leaf.function, leaf.index) == (function, index));
        let leaf = *matches.next().unwrap();
        assert!(matches.next().is_none());
        leaf
    }

    #[test]
    fn v7_nested_virtualisation_is_hidden_and_other_features_stay() {
        for vendor in [b"Genu", b"Auth"] {
            let leaves = for_vcpu(&host(vendor), Position { index: 0, count: 1 }, true);
            assert_eq!(find(&leaves, 1, 0).ecx, !(1 << 5 | 1 << 15));
            assert_eq!(find(&leaves, 0x8000_0001, 0).ecx & 0b111, 0b011);
            assert_eq!(find(&leaves, 0x8000_000a, 0).edx, 0);
            assert_eq!(find(&leaves, 0xd, 0).eax, !(0b11 << 17));
        }
    }

    proptest! {
        #[test]
        fn every_leaf_puts_a_vcpu_in_the_same_place((count, index) in (1..=crate::MAX_CPUS).prop_flat_map(|count| (Just(count), 0..count))) {
            let leaves = for_vcpu(&host(b"Auth"), Position { index, count }, true);
            let (id, count) = (u32::from(index), u32::from(count));
            prop_assert_eq!(find(&leaves, 1, 0).ebx >> 24, id);
            prop_assert_eq!(find(&leaves, 0x8000_001e, 0).eax, id);
            prop_assert_eq!(find(&leaves, 0x8000_0008, 0).ecx & 0xff, count - 1);
            for function in TOPOLOGY_LEAVES {
                let cores = find(&leaves, function, 1);
                prop_assert_eq!((cores.edx, cores.ebx, id >> cores.eax), (id, count, 0));
                prop_assert_eq!(cores.eax, find(&leaves, 0x8000_0008, 0).ecx >> 12 & 0xf);
            }
            for function in [4, 0x8000_001d] {
                prop_assert_eq!(find(&leaves, function, 0).eax >> 14 & 0xfff, 0);
                prop_assert!(find(&leaves, function, 1).eax >> 14 & 0xfff >= count - 1);
            }
        }
    }
}
