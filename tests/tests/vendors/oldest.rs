//! Our kernels in NVRTC 12.0, which lacks some built-in functions and instructions, and every target after Hopper.

use gyre_gpu::arch::Target;
use gyre_gpu::jit::Kernel;
use gyre_gpu::jit::sources::Sources;
use gyre_gpu::ops::catalog;

use crate::compiled::{intended, uses};
use crate::toolchain::Toolchain;

/// One target of each tier. The first has no dot instruction, and the last gets PTX.
const TIERS: [&str; 6] = ["sm_52", "sm_61", "sm_75", "sm_86", "sm_90a", "sm_120"];

/// Hopper gets the last configuration of every file. The older tiers differ from it in their GEMMs and in the
/// quantizer, and the newer in no source.
fn sample(target: &Target) -> Vec<Kernel> {
    let all = catalog(target);
    let is_checked = |kernel: &&Kernel| {
        let last = all.iter().rfind(|other| other.file == kernel.file);
        let uses_matrix_cores = intended(kernel, target).concat().iter().any(|it| it.contains("MMA"));
        let differs = uses_matrix_cores && target.compiled_level() < 90
            || ["int8_dp4a", "int8_mma", "convrot_quantize"].contains(&kernel.file);
        last == Some(kernel) && (differs || target.caps().wgmma)
    };
    all.iter().filter(is_checked).cloned().collect()
}

fn check(kernels_to_check: fn(&Target) -> Vec<Kernel>) {
    let mut faults = Vec::new();
    for toolchain in TIERS.into_iter().filter_map(Toolchain::oldest) {
        let target = &toolchain.target;
        let kernels = kernels_to_check(target);
        let functions =
            toolchain.compile(Sources::embedded(), &kernels).unwrap_or_else(|log| panic!("{log}"));
        for (kernel, function) in kernels.iter().zip(functions) {
            let wanted = match target.compiled_level() {
                ..61 => vec![&["EXIT"][..]],
                61..=90 => intended(kernel, target),
                _ => vec![&[".target sm_90"][..], &["griddepcontrol.wait"]],
            };
            // 12.0 has no `st.async`.
            let missing = wanted.into_iter().filter(|it| **it != ["STAS"] && !uses(&function, it));
            faults.extend(
                missing.map(|it| format!("{} on {target} has no {}", kernel.name(), it.join(" or "))),
            );
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

// `cargo xtask test` picks this by name, to run it beside the other tests.
#[test]
fn kernels_use_their_instructions_with_the_oldest_nvrtc() {
    check(sample);
}

#[test]
#[ignore = "takes many minutes"]
fn every_kernel_compiles_with_the_oldest_nvrtc() {
    check(catalog);
}

#[test]
fn ptx_leaves_the_driver_no_freedom_to_fuse_or_approximate() {
    let Some(toolchain) = Toolchain::oldest("sm_120") else { return };
    let ptx = toolchain.compile_body("x[0] = (x[1] * x[2] + x[3]) / x[4];").unwrap();
    for rounded in ["mul.rn.f32", "add.rn.f32", "div.rn.f32"] {
        assert!(uses(&ptx, &[rounded]), "{ptx:?}");
    }
}
