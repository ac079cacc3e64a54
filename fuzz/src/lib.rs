//! Lets a unit test be a fuzz target, so that it can use its module's private parts and fixtures.
//!
//! As a test, a target gets its seeds, the inputs that are kept in `fuzz/inputs/NAME`, and as many seeded random ones as
//! a property test. Under `scripts/fuzz`, libFuzzer drives it.

use std::fs;
use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};

/// For a target that takes plain bytes. `seeds` are well-formed inputs to start from.
pub fn bytes(name: &str, seeds: &[&[u8]], target: impl Fn(&[u8])) {
    let kept = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("inputs").join(name)).into_iter().flatten();
    let kept = kept.map(|entry| fs::read(entry.unwrap().path()).unwrap());
    let inputs: Vec<_> = seeds.iter().map(|seed| seed.to_vec()).chain(kept).collect();
    inputs.iter().for_each(|input| target(input));
    #[cfg(feature = "libfuzzer")]
    libfuzzer::drive(&inputs, &target);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..std::env::var("PROPTEST_CASES").map_or(256, |cases| cases.parse().unwrap()) {
        let mut input = random.choice(&inputs).cloned().unwrap_or_default();
        for _ in 0..random.usize(..if input.is_empty() { 400 } else { 4 }) {
            input.insert(random.usize(..=input.len()), random.u8(..));
        }
        target(&input);
    }
}

/// For a target that takes values, which are made from the bytes.
pub fn values<T: for<'a> Arbitrary<'a>>(name: &str, target: impl Fn(T)) {
    bytes(name, &[], |input| T::arbitrary_take_rest(Unstructured::new(input)).into_iter().for_each(&target));
}

#[cfg(feature = "libfuzzer")]
#[allow(unsafe_code)]
mod libfuzzer {
    use std::cell::Cell;
    use std::ffi::{CString, c_char, c_int};

    use libfuzzer_sys as _;

    type Target<'a> = &'a dyn Fn(&[u8]);

    thread_local!(static TARGET: Cell<Option<Target<'static>>> = const { Cell::new(None) });

    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(
            count: *mut c_int,
            arguments: *mut *mut *mut c_char,
            test: extern "C" fn(*const u8, usize) -> c_int,
        ) -> c_int;
    }

    /// The library's own entry point refers to this, and is not used.
    #[unsafe(no_mangle)]
    extern "C" fn rust_fuzzer_test_input() {}

    extern "C" fn test(data: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer passes a buffer of that length, which lasts for the call.
        let input = if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, length) } };
        TARGET.get().expect("it is set before the driver runs")(input);
        0
    }

    /// It takes libFuzzer's arguments from `FUZZ_ARGUMENTS`, and ends the process. The first is the corpus.
    pub fn drive(seeds: &[Vec<u8>], target: Target<'_>) {
        let line = std::env::var("FUZZ_ARGUMENTS").unwrap();
        let corpus = std::path::Path::new(line.split(' ').next().unwrap());
        seeds
            .iter()
            .zip(0..)
            .for_each(|(seed, number)| std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap());
        // A panic on another thread, or in a task, is a finding too.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort()
        }));
        let words = ["fuzz"].into_iter().chain(line.split(' '));
        let mut words: Vec<_> = words.map(|word| CString::new(word).unwrap().into_raw()).collect();
        let (mut count, mut pointer) = (words.len().try_into().unwrap(), words.as_mut_ptr());
        // SAFETY: the process ends before this function returns, so `target` and the words outlive every use of them.
        unsafe {
            TARGET.set(Some(std::mem::transmute::<Target<'_>, Target<'static>>(target)));
            std::process::exit(LLVMFuzzerRunDriver(&raw mut count, &raw mut pointer, test));
        }
    }
}
