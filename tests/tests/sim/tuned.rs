//! Stored results of `gyre tune`: what they change, and when they are ignored.

use std::collections::HashSet;
use std::fs;
use std::num::NonZeroUsize;
use std::sync::Arc;

use fastrand::Rng;
use gyre_conformance::{Experts, FusedLayer, Linear, Loaded, Problem};
use gyre_gpu::arch::DeviceProps;
use gyre_gpu::arch::tuned::{GgufKernel, Tuned};
use gyre_gpu::ops::matmul::int8::gemm::{Gemm, Shape};
use gyre_gpu::ops::matmul::int8::rates;
use gyre_gpu::{Gpu, GpuOptions, Int8Preference, ops};
use gyre_graph::Device;
use gyre_ops::linear::Epilogue;
use gyre_ops::{DType, Op, Signature, TensorDesc, Unary};
use gyre_tests::sim::Simulator;
use sha2::{Digest, Sha256};

use crate::messages::{assert_one_warning, with_warnings};

fn open(simulator: &Simulator) -> Arc<Gpu> {
    simulator.device(GpuOptions::default())
}

fn choosing(weights: DType, kernel: GgufKernel) -> Tuned {
    let mut tuned = Tuned::default();
    tuned.set_gguf_kernel(weights, 1..=usize::MAX, Some(kernel));
    tuned
}

fn int8_layer(rows: usize) -> Problem {
    Linear::new([rows, 64, 8], 64).problem(&mut Rng::with_seed(1)).unwrap()
}

fn route(gpu: &Gpu, problem: &Problem) -> String {
    gpu.plan(&problem.signature).unwrap().route()
}

#[test]
fn a_stored_choice_gives_later_devices_another_plan_and_equal_bits() {
    let simulator = Simulator::new("sm_86");
    let problem = Problem::matmul(&mut Rng::with_seed(1), DType::Q4_K, [1, 256, 16]).unwrap();
    let running = open(&simulator);
    assert!(route(&running, &problem).contains("gemv_mma"));
    running.write_tuned(&choosing(DType::Q4_K, GgufKernel::Simt)).unwrap();
    assert!(route(&running, &problem).contains("gemv_mma"), "a device in use keeps its kernels");

    let [first, second] = [open(&simulator), open(&simulator)].map(|gpu| {
        assert!(route(&gpu, &problem).contains("gemv_dp4a"));
        Loaded::verified(&*gpu, &problem).unwrap().result().unwrap()
    });
    assert_eq!(first, second);
}

#[test]
fn the_fastest_measured_tiling_is_planned() {
    let simulator = Simulator::new("sm_86");
    let (gpu, problem) = (open(&simulator), int8_layer(2048));
    let tilings = rates::measurable(gpu.props());
    assert!(tilings.len() > 1);
    for &(fastest, _) in &tilings {
        let seconds: Vec<f64> = tilings.iter().map(|it| if it.0 == fastest { 1.0 } else { 50.0 }).collect();
        let mut tuned = Tuned::default();
        tuned.int8_rates = rates::from_times(gpu.props(), Shape { m: 2048, n: 4096, k: 4096 }, &seconds);
        assert_eq!(Some(tuned.int8_rates[0].1), NonZeroUsize::new(tilings[0].1), "the scale is the table's");
        gpu.write_tuned(&tuned).unwrap();
        assert!(route(&open(&simulator), &problem).contains(&Gemm::new(fastest, 64, 1).kernel.name()));
    }
}

#[test]
fn the_measured_int8_route_takes_large_gemms_unless_the_user_names_one() {
    for (target, wins, named) in
        [("sm_86", true, Int8Preference::Tensor), ("gfx1030", false, Int8Preference::Blas)]
    {
        let (simulator, mut tuned) = (Simulator::new(target), Tuned::default());
        tuned.int8_uses_blas = Some(wins);
        open(&simulator).write_tuned(&tuned).unwrap();
        let uses_blas = |int8_gemm, rows| {
            let gpu = simulator.device(GpuOptions { int8_gemm, ..GpuOptions::default() });
            route(&gpu, &int8_layer(rows)).contains("blas")
        };
        assert_eq!(uses_blas(Int8Preference::Auto, Tuned::MIN_BLAS_ROWS), wins);
        assert!(!uses_blas(Int8Preference::Auto, Tuned::MIN_BLAS_ROWS - 1));
        assert_eq!(uses_blas(named, Tuned::MIN_BLAS_ROWS), !wins);
    }
}

#[test]
fn a_kernel_that_beats_amds_blas_also_takes_fused_layers_and_experts() {
    let gated = FusedLayer::new(40, 64, &[(DType::I8, 32); 2], Epilogue::Gated(Unary::Silu));
    let experts = Some(Experts { count: 4, used: 2, share_input: true });
    let layers = [FusedLayer { experts, ..gated.clone() }, gated];
    let problems = layers.map(|layer| layer.problem(&mut Rng::with_seed(1)).unwrap());
    let (simulator, mut tuned) = (Simulator::new("gfx1201"), Tuned::default());
    let untuned = open(&simulator);
    assert!(route(&untuned, &int8_layer(40)).contains("blas"));
    assert!(problems.iter().all(|problem| untuned.plan(&problem.signature).is_err()));

    tuned.int8_uses_blas = Some(false);
    untuned.write_tuned(&tuned).unwrap();
    let gpu = open(&simulator);
    for route in problems.iter().chain([&int8_layer(40)]).map(|problem| route(&gpu, problem)) {
        assert!(route.contains("int8_mma") && !route.contains("blas"), "{route}");
    }
    assert_eq!(gpu.props_with(Tuned::default()), *untuned.props(), "tuning again starts from the BLAS");
}

#[test]
fn results_serve_only_their_own_card_and_level() {
    let (owner, tuned) = (Simulator::new("sm_86").named("A"), choosing(DType::Q4_K, GgufKernel::Simt));
    open(&owner).write_tuned(&tuned).unwrap();
    let is_tuned = |simulator: Simulator, isa_cap| {
        let options = GpuOptions { isa_cap, cache_dir: Some(owner.cache_dir()), ..GpuOptions::default() };
        simulator.device(options).props().tuned == tuned
    };
    assert!(is_tuned(Simulator::new("sm_86").named("A"), None));
    assert!(!is_tuned(Simulator::new("sm_86").named("A"), Some(75)));
    assert!(!is_tuned(Simulator::new("sm_86").named("A").sm_count(6), None));
    assert!(!is_tuned(Simulator::new("sm_86").named("B"), None));
    assert!(!is_tuned(Simulator::new("sm_89").named("A"), None));
}

#[test]
fn stale_and_damaged_results_are_ignored_with_one_warning() {
    let simulator = Simulator::new("sm_86");
    let file = open(&simulator).write_tuned(&choosing(DType::Q4_K, GgufKernel::Simt)).unwrap();
    let whole = fs::read_to_string(&file).unwrap();
    let text = &whole[..=whole.rfind('\n').unwrap()];
    // As another build would have written it, with the right checksum.
    let sealed = |text: &str| {
        let parts = [file.file_stem().unwrap().to_str().unwrap(), text];
        let bytes = parts.map(|part| [&(part.len() as u64).to_le_bytes(), part.as_bytes()].concat()).concat();
        format!("{text}{:x}", Sha256::digest(bytes))
    };
    assert_eq!(sealed(text), whole);
    for (contents, why) in [
        (sealed(&text.replacen('\n', "0\n", 1)), "another version"),
        (sealed(&text.replace("dp4a", "gemm_fp4")), "another version"),
        (whole.replace("q4_K", "q5_K"), "is damaged"),
        (text.to_owned(), "is damaged"),
        (String::new(), "is damaged"),
    ] {
        fs::write(&file, contents).unwrap();
        let gpu = open(&simulator);
        let (details, warnings) = with_warnings(|| gpu.details());
        assert_one_warning(&warnings, &[why, "run `gyre tune` again"]);
        assert_eq!(gpu.props().tuned, Tuned::default());
        assert!(details.iter().any(|(name, value)| *name == "tuned" && value.starts_with("no: ")));
    }
}

#[test]
fn a_bundle_has_the_kernels_of_every_choice() {
    let card = open(&Simulator::new("sm_86")).props().clone();
    for target in ["sm_61", "sm_75", "sm_86", "sm_90a", "sm_120", "gfx1030", "gfx942"] {
        let target = target.parse().unwrap();
        let shipped: HashSet<_> = ops::catalog(&target).into_iter().collect();
        let own_route = gyre_gpu::arch::route::choose(&target, &[], Int8Preference::Auto).own_route;
        let props = |tuned| DeviceProps {
            target: target.clone(),
            int8_route: own_route,
            own_route,
            tuned,
            ..card.clone()
        };
        let mut picked = Vec::new();
        for (&weights, rows) in
            DType::BLOCKS.iter().flat_map(|it| [1, 4, 8, 16, 32, 64, 512].map(|m| (it, m)))
        {
            let desc = |dtype, shape: [usize; 2]| TensorDesc::contiguous(dtype, &shape).unwrap();
            let inputs = vec![desc(weights, [4096, 4096]), desc(DType::F32, [4096, rows])];
            let signature = Signature::new(Op::MatMul, inputs, desc(DType::F32, [4096, rows])).unwrap();
            for kernel in GgufKernel::ALL {
                picked.extend(ops::plan(&props(choosing(weights, kernel)), &signature).unwrap().kernels());
            }
        }
        let mut with_blas = props(Tuned::default());
        with_blas.tuned.int8_uses_blas = Some(true);
        picked.extend(ops::plan(&with_blas, &int8_layer(512).signature).unwrap().kernels());
        picked.extend(rates::measurable(&with_blas).into_iter().map(|it| Gemm::new(it.0, 64, 1).kernel));
        picked.retain(|kernel| !shipped.contains(kernel));
        assert!(picked.is_empty(), "a bundle for {target} lacks {picked:?}");
    }
}
