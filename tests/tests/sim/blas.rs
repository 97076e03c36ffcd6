//! A vendor's BLAS is used where it works, and our own kernel wherever it does not.

use std::fs;

use gyre_conformance::{Loaded, Problem};
use gyre_gpu::Int8Preference;
use gyre_graph::Device;
use gyre_ops::DType;
use gyre_tests::sim::{Blas, Simulator};

use crate::discovery::preferring;
use crate::linear::Linear;
use crate::messages::{assert_one_warning, with_warnings};

/// A card for each library, with the name of its GEMM function.
const LIBRARIES: [(&str, &str); 3] =
    [("sm_61", "cublasLtMatmul"), ("gfx942", "hipblasLtMatmul"), ("gfx1030", "rocblas_gemm_ex")];

/// Runs a layer with the BLAS asked for. Returns the GEMMs that the library was given, the self-test
/// included, and whether our own GEMM ran.
fn run(simulator: &Simulator, gemm_call: &str) -> (usize, bool) {
    Linear::run_once(&*simulator.device(preferring(Int8Preference::Blas))).unwrap();
    (simulator.calls().iter().filter(|&name| name == gemm_call).count(), ran_our_gemm(simulator))
}

fn ran_our_gemm(simulator: &Simulator) -> bool {
    simulator.launches().iter().any(|kernel| ["gyre_int8_dp4a", "gyre_int8_mma"].contains(&&**kernel))
}

#[test]
fn a_working_blas_is_tested_and_then_used() {
    for (card, gemm_call) in LIBRARIES {
        assert_eq!(run(&Simulator::new(card), gemm_call), (2, false), "{card}");
    }
}

#[test]
fn a_card_with_no_tensor_cores_keeps_f16_from_the_blas() {
    let gtx = "NVIDIA GeForce GTX 1660";
    for (name, dtype, expected) in
        [(gtx, DType::F16, false), (gtx, DType::F32, true), ("Tesla T4", DType::F16, true)]
    {
        let simulator = Simulator::new("sm_75").named(name);
        let gpu = simulator.device(preferring(Int8Preference::Auto));
        let problem = Problem::matmul(&mut fastrand::Rng::with_seed(3), dtype, [32, 256, 128]).unwrap();
        let loaded = Loaded::new(&*gpu, &problem).unwrap();
        loaded.run(&*gpu).unwrap();
        loaded.verify(&problem).unwrap();
        assert_eq!(simulator.count_calls("cublasLtMatmul") > 0, expected, "{dtype:?} on {name}");
    }
}

#[test]
fn tall_fp8_stays_on_tensor_cores_without_a_blas() {
    let problem = Problem::matmul(&mut fastrand::Rng::with_seed(3), DType::F8_E4M3, [128, 256, 32]).unwrap();
    for (simulator, kernel) in
        [(Simulator::new("sm_80"), "blas_widen"), (Simulator::new("sm_80").without_blas(), "gemm_mma")]
    {
        Loaded::verified(&*simulator.device(preferring(Int8Preference::Auto)), &problem).unwrap();
        let launches = simulator.launches();
        assert!(launches.last().unwrap().contains(kernel), "{launches:?}");
    }
}

#[test]
fn no_blas_means_our_own_gemm() {
    for (card, gemm_call) in LIBRARIES {
        assert_eq!(run(&Simulator::new(card).without_blas(), gemm_call), (0, true), "{card}");
    }
}

#[test]
fn kernels_are_found_where_debian_and_newer_rocm_put_them() {
    for (card, file, gemm_call, is_used) in [
        ("gfx1030", "rocblas/4.4.0/library/TensileLibrary_lazy_gfx1030.dat", "rocblas_gemm_ex", true),
        ("gfx1030", "rocblas/4.3.0/library/TensileLibrary_lazy_gfx1030.dat", "rocblas_gemm_ex", false),
        ("gfx1030", "rocblas/library/TensileLibrary_lazy_gfx1030.dat.zlib", "rocblas_gemm_ex", false),
        ("gfx942", "hipblaslt/library/gfx942/TensileLibrary_lazy_gfx942.dat.zlib", "hipblasLtMatmul", true),
        ("gfx1102", "rocblas/library/TensileLibrary_lazy_gfx1102.dat", "rocblas_gemm_ex", true),
    ] {
        let simulator = Simulator::new(card).without_tensile_file();
        let path = simulator.library_dir().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, card).unwrap();
        assert_eq!(run(&simulator, gemm_call), if is_used { (2, false) } else { (0, true) }, "{file}");
    }
}

#[test]
fn an_amd_blas_without_kernels_for_the_card_is_never_called() {
    for card in ["gfx1030", "gfx942"] {
        let simulator = Simulator::new(card).without_tensile_file();
        Linear::run_once(&*simulator.device(preferring(Int8Preference::Blas))).unwrap();
        assert!(ran_our_gemm(&simulator), "{card}");
        assert_eq!(simulator.count_calls("blas"), 0, "{card}");
    }
}

#[test]
fn a_blas_that_fails_its_self_test_is_dropped_with_one_warning() {
    for (card, gemm_call) in LIBRARIES {
        let simulator = Simulator::new(card).blas(Blas::Miscalculates);
        let (outcome, warnings) = with_warnings(|| run(&simulator, gemm_call));
        assert_eq!(outcome, (1, true), "{card}");
        assert_one_warning(&warnings, &["failed its self-test", "results are wrong"]);
    }
}

#[test]
fn a_blas_that_refuses_everything_falls_back() {
    for (card, gemm_call) in LIBRARIES {
        assert!(run(&Simulator::new(card).blas(Blas::Refuses { after: 0 }), gemm_call).1, "{card}");
    }
}

#[test]
fn a_blas_that_passes_its_self_test_and_then_refuses_falls_back_for_every_m() {
    for (card, gemm_call) in LIBRARIES {
        let simulator = Simulator::new(card).blas(Blas::Refuses { after: 1 });
        let gpu = simulator.device(preferring(Int8Preference::Blas));
        let mut queue = gpu.open_queue().unwrap();
        let ((), warnings) = with_warnings(|| {
            for rows in 1..=260 {
                Linear::new(&*gpu, rows).run(&mut *queue).unwrap();
            }
        });
        assert!(warnings.is_empty(), "{warnings:?}");
        assert!(ran_our_gemm(&simulator), "{card}");
        assert!(simulator.count_calls(gemm_call) > 200, "{card}: the library was hardly asked");
    }
}

#[test]
fn an_algorithm_that_fails_at_its_launch_falls_back() {
    for (card, gemm_call) in LIBRARIES {
        let simulator = Simulator::new(card).blas(Blas::FailsAtLaunch { after: 1 });
        assert_eq!(run(&simulator, gemm_call), (2, true), "{card}");
    }
}
