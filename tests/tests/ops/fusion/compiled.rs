//! Generated kernels in the vendors' real compilers.

use std::collections::HashSet;
use std::sync::Arc;

use gyre::{Int8Preference, Program};
use gyre_gpu::arch::Target;
use gyre_gpu::jit::Kernel;
use gyre_gpu::ops::plan;

use super::scalar::Scalar;
use super::{Sample, blocks};
use crate::catalog::profile;
use crate::toolchain::Toolchain;

fn generated(samples: &[Sample], target: &Target) -> HashSet<Kernel> {
    let device = Arc::new(Scalar::new());
    let devices = [Arc::clone(&device) as _];
    samples.iter().for_each(|sample| drop(Program::compile(&sample.graph, &devices).unwrap()));
    let (signatures, profile) =
        (device.signatures.lock().unwrap(), profile(target, 100, Int8Preference::Dp4a));
    let formulas = signatures.iter().filter(|signature| signature.pointwise().is_some());
    formulas.flat_map(|signature| plan(&profile, signature).unwrap().kernels()).collect()
}

fn models(tokens: usize) -> [Sample; 3] {
    [
        blocks::diffusion_block(3840, 10240, tokens),
        blocks::gated_mlp(7680, tokens),
        blocks::routed_experts(128, 8, false, tokens),
    ]
}

/// INT8 layers are fused in one way up to 64 rows, and in another beyond.
const ALIKE_ROWS: [[usize; 4]; 2] = [[2, 3, 4, 64], [65, 66, 77, 128]];

fn all_generated(target: &Target) -> Vec<Kernel> {
    let samples: Vec<_> = ALIKE_ROWS.iter().flat_map(|rows| models(rows[0])).collect();
    generated(&samples, target).into_iter().collect()
}

#[test]
fn a_new_number_of_rows_needs_no_new_kernel() {
    let target = "sm_90a".parse().unwrap();
    for [fewest, others @ ..] in ALIKE_ROWS {
        let first = generated(&models(fewest), &target);
        assert!(first.len() >= 10);
        for tokens in others {
            assert!(generated(&models(tokens), &target) == first, "{tokens} rows select other kernels");
        }
    }
}

#[test]
fn the_formulas_of_real_models_compile_and_do_not_spill() {
    for toolchain in ["sm_90a", "gfx906"].into_iter().filter_map(Toolchain::find) {
        let kernels = all_generated(&toolchain.target);
        let functions = toolchain.compile(gyre_gpu::jit::sources::Sources::embedded(), &kernels);
        for (kernel, function) in kernels.iter().zip(functions.unwrap_or_else(|log| panic!("{log}"))) {
            let (spilled, text) = (toolchain.stack_bytes(&function), kernel.text().unwrap());
            assert_eq!(spilled, 0, "on {}, this spills:\n{text}", toolchain.target);
        }
    }
}

#[test]
fn the_formulas_of_real_models_compile_with_the_oldest_nvrtc() {
    let Some(toolchain) = Toolchain::oldest("sm_90a") else { return };
    let kernels = all_generated(&toolchain.target);
    let compiled = toolchain.compile(gyre_gpu::jit::sources::Sources::embedded(), &kernels);
    assert_eq!(compiled.map(|functions| functions.len()), Ok(kernels.len()));
}
