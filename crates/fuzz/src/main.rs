//! libFuzzer on the target that `ORTET_FUZZ_TARGET` names. `cargo xtask fuzz` runs this.
#![no_main]

use std::sync::LazyLock;

use ortet_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("ORTET_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("there is no such target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        for (number, seed) in (TARGET.seeds)().iter().enumerate() {
            std::fs::write(format!("seed-{number}"), seed).expect("cannot write to the corpus");
        }
    },
    |input: &[u8]| {
        (TARGET.read)(input);
    }
);
