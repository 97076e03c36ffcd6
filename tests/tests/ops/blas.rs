//! Large floating-point GEMMs use the vendor's BLAS where it works, and our own kernel wherever it does not.

use fastrand::Rng;
use gyre::{DType, Int8Preference};
use gyre_conformance::{Layout, Loaded, Problem, Size};
use gyre_tests::sim::{Blas, Simulator};

use crate::subjects::{self, Subject};

/// A card for each library, with the name of its GEMM function.
const LIBRARIES: [(&str, &str); 3] =
    [("sm_86", "cublasLtMatmul"), ("gfx942", "hipblasLtMatmul"), ("gfx1030", "rocblas_gemm_ex")];

pub fn passes(subject: &Subject, problem: &Problem) {
    let loaded = Loaded::new(&*subject.device, problem).unwrap();
    loaded.run(&*subject.device).unwrap();
    loaded.verify(problem).unwrap_or_else(|failure| panic!("on {}: {failure}", subject.name));
}

/// F16 weights, and activations of which every other row is far beyond the range of F16.
pub fn beyond_f16() -> Problem {
    let enlarge = |x: &mut [f32]| x.chunks_mut(256).step_by(2).flatten().for_each(|x| *x *= 2.0_f32.powi(40));
    Problem::matmul(&mut Rng::with_seed(3), DType::F16, [32, 256, 128]).unwrap().edited(1, enlarge)
}

fn ran_own_kernel(simulator: &Simulator) -> bool {
    simulator.launches().iter().any(|kernel| kernel.contains("gemm_float"))
}

#[test]
fn each_library_takes_large_gemms_of_each_type_and_nothing_overflows() {
    for (card, gemm_call) in LIBRARIES {
        let simulator = Simulator::new(card);
        let subject = subjects::simulated(&simulator, Int8Preference::Auto);
        let mut cases = gyre_conformance::cases();
        cases.retain(|case| case.size == Size::Small && case.name.starts_with("matmul for a library"));
        for case in &cases {
            case.run(&*subject.device, 7)
                .unwrap_or_else(|failure| panic!("{} on {card}: {failure}", case.name));
        }
        passes(&subject, &beyond_f16());
        assert!(simulator.count_calls(gemm_call) > cases.len() && !ran_own_kernel(&simulator), "{card}");
    }
}

#[test]
fn a_batch_gives_the_library_each_matrix_in_turn() {
    let simulator = Simulator::new("sm_86");
    let types = [DType::BF16, DType::F32];
    let problem = Problem::batched_matmul(&mut Rng::with_seed(3), types, [128, 256, 1024], [2, 1], [2, 1]);
    passes(
        &subjects::simulated(&simulator, Int8Preference::Auto),
        &problem.unwrap().viewed(0, Layout::Permuted).unwrap(),
    );
    assert!(!ran_own_kernel(&simulator));
}

#[test]
fn a_library_that_is_missing_wrong_or_unwilling_leaves_floats_to_our_kernel() {
    for (card, _) in LIBRARIES {
        let faults = [Blas::Miscalculates, Blas::Refuses { after: 1 }, Blas::FailsAtLaunch { after: 1 }];
        let faulty = faults.into_iter().map(|fault| Simulator::new(card).blas(fault));
        for simulator in faulty.chain([Simulator::new(card).without_blas()]) {
            passes(&subjects::simulated(&simulator, Int8Preference::Auto), &beyond_f16());
            assert!(ran_own_kernel(&simulator), "{card}");
        }
    }
}
