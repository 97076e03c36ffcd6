//! The harness's cases and the fork's vectors, on each kind of device.

use gyre::{DeviceKind, Int8Preference};
use gyre_conformance::{Failure, Size, cases};
use gyre_tests::sim::{LaneOrder, Simulator};

use crate::subjects::{self, Subject};
use crate::vectors;

/// All that a card may refuse. The CPU may refuse nothing.
const REFUSED_BY_CARDS: &[&str] = &[
    "quantize_convrot: operand 1 misaligned by 1",
    "matmul_int8 packed: operand 1 misaligned by 1",
    "w4a8: codes misaligned by 1",
];

/// Runs the cases up to `largest` whose names start with `prefix`.
pub fn passes(subject: &Subject, largest: Size, prefix: &str) {
    let is_card = subject.device.info().kind == DeviceKind::Gpu;
    let (mut passed, mut failures) = (0, Vec::new());
    for case in cases().iter().filter(|case| case.size <= largest && case.name.starts_with(prefix)) {
        // The CPU refuses fused layers, and the weights of the whole ones take a minute to make.
        if !is_card && case.size > Size::Small && case.name.starts_with("linear") {
            continue;
        }
        match case.run(&*subject.device, 7) {
            Ok(_) => passed += 1,
            Err(Failure::Refused(_))
                if is_card && REFUSED_BY_CARDS.iter().any(|start| case.name.starts_with(start)) => {}
            // A gate refuses a fused layer that it would only run as its parts.
            Err(Failure::Refused(gyre::Refusal::Op { .. })) if case.name.starts_with("linear") => {}
            Err(failure) => failures.push(format!("{}: {failure}", case.name)),
        }
    }
    assert!(passed > 0 && failures.is_empty(), "on {}:\n{}", subject.name, failures.join("\n"));
    vectors::check(subject);
    println!("{}: {passed} cases and the vectors pass", subject.name);
}

#[test]
fn every_cpu_tier_passes_the_small_cases() {
    subjects::cpu_tiers().iter().for_each(|tier| passes(tier, Size::Small, ""));
}

#[test]
fn the_best_cpu_tier_passes_whole_layers() {
    passes(subjects::cpu_tiers().last().unwrap(), Size::Medium, "");
}

fn simulate(simulator: Simulator, route: Int8Preference, prefix: &str) {
    passes(&subjects::simulated(&simulator, route), Size::Small, prefix);
}

#[test]
fn simulated_ampere_passes_with_matrix_cores_and_async_copies() {
    simulate(Simulator::new("sm_86"), Int8Preference::Auto, "");
}

#[test]
fn simulated_turing_passes_with_matrix_cores() {
    simulate(Simulator::new("sm_75").lane_order(LaneOrder::Reverse), Int8Preference::Auto, "matmul_int8");
    simulate(Simulator::new("sm_75").lane_order(LaneOrder::Reverse), Int8Preference::Auto, "matmul q4_K 17x");
}

#[test]
fn simulated_turing_attends_on_matrix_cores() {
    // These widths have decoding and tall tiles, and compile one kernel each.
    for prefix in ["attention [64,", "attention [24,"] {
        simulate(Simulator::new("sm_75").lane_order(LaneOrder::Reverse), Int8Preference::Auto, prefix);
    }
}

#[test]
fn simulated_ampere_passes_with_cublaslt_and_dp4a() {
    simulate(Simulator::new("sm_86"), Int8Preference::Blas, "matmul_int8");
    simulate(Simulator::new("sm_86").lane_order(LaneOrder::Reverse), Int8Preference::Dp4a, "matmul_int8");
}

#[test]
fn simulated_rdna2_passes_with_sdot4_and_rocblas() {
    simulate(Simulator::new("gfx1030"), Int8Preference::Dp4a, "");
    simulate(Simulator::new("gfx1030"), Int8Preference::Auto, "matmul_int8");
}

#[test]
fn simulated_cdna_passes_in_waves_of_64_with_sdot4_and_hipblaslt() {
    simulate(Simulator::new("gfx942").lane_order(LaneOrder::Reverse), Int8Preference::Dp4a, "");
    simulate(Simulator::new("gfx942"), Int8Preference::Auto, "matmul_int8");
}

#[test]
fn simulated_rdna3_passes_with_sudot4() {
    simulate(Simulator::new("gfx1100"), Int8Preference::Dp4a, "matmul_int8 21 rows");
}
