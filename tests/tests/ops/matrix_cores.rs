//! The conformance cases on simulated AMD cards, each with its own matrix instructions.

use gyre::{DType, GpuOptions, Int8Preference};
use gyre_conformance::Size;
use gyre_gpu::arch::tuned::{GgufKernel, Tuned};
use gyre_tests::sim::{LaneOrder, Simulator};

use crate::cases::{passes, simulate};
use crate::subjects;

/// The small cases have so few rows that the planners would choose the INT8 GEMM for most. Those of up to eight rows
/// have data that only integers multiply exactly.
fn dequantize_to_f16(simulator: Simulator, prefixes: &[&str]) {
    let mut tuned = Tuned::default();
    DType::BLOCKS.iter().for_each(|&it| tuned.set_gguf_kernel(it, 9..=usize::MAX, Some(GgufKernel::GemmF16)));
    simulator.device(GpuOptions::default()).write_tuned(&tuned).unwrap();
    let subject = subjects::simulated(&simulator, Int8Preference::Tensor);
    prefixes.iter().for_each(|prefix| passes(&subject, Size::Small, prefix));
    assert!(simulator.launches().iter().any(|it| it.contains("gemm_mma")));
}

#[test]
fn each_layout_of_matrix_cores_runs_the_gemms() {
    for card in ["gfx1100", "gfx1201", "gfx942"] {
        for prefix in ["matmul_int8 21 rows", "matmul q4_K 13x", "matmul q4_K 61x"] {
            simulate(Simulator::new(card).lane_order(LaneOrder::Reverse), Int8Preference::Tensor, prefix);
        }
    }
}

/// Each prefix compiles one attention kernel. The case for CDNA2 has the weights that it would take for zeros.
#[test]
fn matrix_cores_attend_in_prefill_and_in_decode() {
    for (card, prefix) in
        [("gfx1100", "attention [24,"), ("gfx90a", "attention [16, 16], heads [4, 1], 1 by 64")]
    {
        let simulator = Simulator::new(card).lane_order(LaneOrder::Reverse);
        passes(&subjects::simulated(&simulator, Int8Preference::Tensor), Size::Small, prefix);
        assert!(simulator.launches().iter().any(|it| it.contains("attention_mma")));
    }
}

macro_rules! slow_tests {
    ($($name:ident: $test:expr;)*) => {$(
        #[test]
        #[ignore = "takes minutes"]
        fn $name() {
            $test
        }
    )*};
}

fn every_small_case(card: &str, order: LaneOrder) {
    simulate(Simulator::new(card).lane_order(order), Int8Preference::Tensor, "");
}

fn every_gemm_in_f16(card: &str, order: LaneOrder) {
    dequantize_to_f16(Simulator::new(card).lane_order(order), &["matmul ", "linear"]);
}

slow_tests! {
    the_vector_kernels_pass_every_small_case: every_small_case("gfx900", LaneOrder::Reverse);
    vega_20_passes_every_small_case: every_small_case("gfx906", LaneOrder::Reverse);
    rdna2_passes_every_small_case: simulate(Simulator::new("gfx1030"), Int8Preference::Dp4a, "");
    rdna3_passes_every_small_case: every_small_case("gfx1100", LaneOrder::Forward);
    rdna3_5_passes_every_small_case: every_small_case("gfx1151", LaneOrder::Reverse);
    rdna4_passes_every_small_case: every_small_case("gfx1201", LaneOrder::Reverse);
    cdna2_passes_every_small_case: every_small_case("gfx90a", LaneOrder::Forward);
    cdna3_passes_every_small_case: every_small_case("gfx942", LaneOrder::Reverse);
    rdna3_passes_every_gemm_in_f16: every_gemm_in_f16("gfx1100", LaneOrder::Reverse);
    rdna4_passes_every_gemm_in_f16: every_gemm_in_f16("gfx1201", LaneOrder::Forward);
    cdna3_passes_every_gemm_in_f16: every_gemm_in_f16("gfx942", LaneOrder::Forward);
}
