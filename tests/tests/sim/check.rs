//! The first-use check of AMD's kernels.

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fs, thread};

use fastrand::Rng;
use gyre_conformance::{Experts, FusedLayer, Linear, Loaded, Problem};
use gyre_gpu::arch::Target;
use gyre_gpu::device::check::{Case, Verdict, cases, is_checked};
use gyre_gpu::jit::Kernel;
use gyre_gpu::{Gpu, GpuOptions, Int8Preference, ops};
use gyre_graph::Device;
use gyre_ops::DType;
use gyre_ops::linear::Epilogue;
use gyre_tests::launches;
use gyre_tests::sim::{Blas, Simulator};

use crate::discovery::preferring;
use crate::messages::{assert_one_warning, with_warnings};

/// A line that exchanges two of each lane's sums in a matrix instruction.
macro_rules! wrong_layout {
    ($builtin:literal, $order:literal) => {
        concat!(
            "#define __builtin_amdgcn_",
            $builtin,
            "(...) __builtin_shuffle(__builtin_amdgcn_",
            $builtin,
            "(__VA_ARGS__), ",
            $order,
            ")"
        )
    };
}

const WRONG_LAYOUT: &str =
    wrong_layout!("wmma_i32_16x16x16_iu8_w32_gfx12", "sim::Vector<int, 8>{1, 0, 2, 3, 4, 5, 6, 7}");

fn card() -> Simulator {
    Simulator::new("gfx1201").checking_kernels()
}

fn open(simulator: &Simulator) -> Arc<Gpu> {
    simulator.device(preferring(Int8Preference::Tensor))
}

/// It takes the smallest tile. A `k` that is no multiple of 16 takes another configuration.
fn layer(k: usize) -> Problem {
    Linear::new([20, k, 40], 4).problem(&mut Rng::with_seed(1)).unwrap()
}

/// The route, after a run with the right result.
fn verified(gpu: &Gpu, problem: &Problem) -> String {
    Loaded::verified(gpu, problem).unwrap().step.plan().route()
}

fn route(gpu: &Gpu) -> String {
    gpu.plan(&layer(64).signature).unwrap().route()
}

/// Whether a plan of [`layer`] launches anything.
fn runs_a_check(simulator: &Simulator, gpu: &Gpu) -> bool {
    let before = simulator.launches().len();
    route(gpu);
    simulator.launches().len() > before
}

fn verdict_files(simulator: &Simulator) -> Vec<PathBuf> {
    let paths = fs::read_dir(simulator.cache_dir()).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "verdict")).collect()
}

fn described(gpu: &Gpu) -> String {
    gpu.details().into_iter().find(|(label, _)| *label == "kernel checks").unwrap().1
}

#[test]
fn a_right_kernel_is_checked_once_when_it_is_first_wanted() {
    let simulator = card();
    let gpu = open(&simulator);
    assert_eq!(described(&gpu), "0 passed so far");
    assert_eq!(simulator.count_calls("hiprtcCompileProgram") + simulator.count_calls("hipMalloc"), 0);

    let routes =
        thread::scope(|scope| [(); 4].map(|()| scope.spawn(|| route(&gpu))).map(|it| it.join().unwrap()));
    assert!(routes.iter().all(|route| route.contains("int8_mma")), "{routes:?}");
    let [(name, Verdict::Passed)] = &Vec::from_iter(gpu.verdicts())[..] else {
        panic!("{:?}", gpu.verdicts())
    };
    let target = &gpu.props().target;
    let kernel = ops::catalog(target).into_iter().find(|kernel| kernel.name() == *name).unwrap();
    let count = |entry: &str| simulator.launches().iter().filter(|it| *it == entry).count();
    assert_eq!(count("gyre_int8_mma"), cases(target, &kernel).len());
    assert!(count("gyre_int8_dp4a") > 0, "the vector kernel gave no results to compare with");

    let second = open(&simulator);
    assert_eq!(described(&second), "1 passed so far");
    assert!(!runs_a_check(&simulator, &gpu) && !runs_a_check(&simulator, &second));
    assert_eq!(with_warnings(|| verified(&second, &layer(64))), (routes[0].clone(), Vec::new()));
}

#[test]
fn a_wrong_layout_costs_one_warning_and_no_right_answer() {
    let unchecked = Simulator::new("gfx1201").planting(WRONG_LAYOUT);
    assert!(Loaded::verified(&*open(&unchecked), &layer(64)).is_err(), "the planted layout is harmless");

    let simulator = card().planting(WRONG_LAYOUT);
    for is_cached in [false, true] {
        let gpu = open(&simulator);
        let (routes, warnings) = with_warnings(|| {
            assert_eq!(runs_a_check(&simulator, &gpu), !is_cached);
            [64, 68].map(|k| verified(&gpu, &layer(k)))
        });
        assert!(routes.iter().all(|route| !route.contains("mma")), "{routes:?}");
        assert_one_warning(
            &warnings,
            &["GYRE0: kernel int8_mma-", "failed its first-use check", "`gyre report`"],
        );
        assert!(described(&gpu).starts_with("0 passed so far; FAILED: int8_mma-"), "{}", described(&gpu));
    }
}

#[test]
fn a_wrong_kernel_does_not_back_up_the_blas() {
    let simulator = card().planting(WRONG_LAYOUT).blas(Blas::Refuses { after: 0 });
    let route = verified(&simulator.device(GpuOptions::default()), &layer(64));
    assert!(route.contains("blas, else int8_dp4a"), "{route}");
}

/// A host converts experts for good once they are accepted at one batch size.
#[test]
fn int8_experts_are_refused_if_any_batch_size_would_be() {
    let simulator = card().planting(WRONG_LAYOUT);
    let experts = Some(Experts { count: 4, used: 2, share_input: true });
    let layer = FusedLayer { experts, ..FusedLayer::new(1, 64, &[(DType::I8, 32)], Epilogue::Single) };
    let signature = layer.problem(&mut Rng::with_seed(1)).unwrap().signature;
    let gpu = open(&simulator);
    let needed = ops::plan(gpu.props(), &signature).unwrap().alternatives();
    let tall =
        ops::plan(gpu.props(), &Linear::new([512, 64, 512], 4).problem(&mut Rng::new()).unwrap().signature);
    assert!(tall.unwrap().kernels().iter().filter(|it| is_checked(it)).all(|it| needed.contains(it)));
    assert!(needed.len() > 1 && gpu.plan(&signature).is_err());
}

#[test]
fn a_check_that_cannot_run_gives_the_vector_kernels_and_no_cached_verdict() {
    let (simulator, broken) = (card().memory(1 << 20), card().planting("#error planted"));
    let gpu = open(&simulator);
    let taken = gpu.allocate(gpu.memory().unwrap().free).unwrap();
    for (simulator, gpu, why) in
        [(&simulator, &gpu, "out of memory"), (&broken, &open(&broken), "does not compile")]
    {
        let (route, warnings) = with_warnings(|| route(gpu));
        assert!(!route.contains("mma") && verdict_files(simulator).is_empty(), "{route}");
        assert_one_warning(&warnings, &["could not be checked", why]);
    }
    drop(taken);
    assert!(!verified(&gpu, &layer(64)).contains("mma"), "a device in use keeps its kernels");
    assert!(route(&open(&simulator)).contains("int8_mma"));
}

#[test]
fn a_verdict_serves_only_its_own_card_and_only_while_it_is_whole_and_private() {
    let owner = card();
    route(&open(&owner));
    let [file] = &verdict_files(&owner)[..] else { panic!("there is not one verdict") };
    let is_known = |simulator: Simulator| {
        let options = GpuOptions { cache_dir: Some(owner.cache_dir()), ..GpuOptions::default() };
        !simulator.device(options).verdicts().is_empty()
    };
    assert!(is_known(card()));
    let others = [card().named("B"), card().sm_count(6), card().hip_release(6, 3), Simulator::new("gfx1200")];
    assert!(!others.into_iter().any(is_known));
    fs::set_permissions(file, fs::Permissions::from_mode(0o666)).unwrap();
    assert!(!is_known(card()));
    fs::set_permissions(file, fs::Permissions::from_mode(0o600)).unwrap();
    fs::write(file, "").unwrap();
    assert!(runs_a_check(&owner, &open(&owner)) && is_known(card()));

    let nowhere = GpuOptions { cache_dir: Some(file.join("cache")), ..preferring(Int8Preference::Tensor) };
    let gpu = owner.device(nowhere);
    assert!(runs_a_check(&owner, &gpu) && route(&gpu).contains("int8_mma"));
}

#[test]
fn an_nvidia_card_checks_nothing() {
    let simulator = Simulator::new("sm_86").checking_kernels();
    let gpu = open(&simulator);
    assert!(!runs_a_check(&simulator, &gpu) && gpu.details().iter().all(|it| it.0 != "kernel checks"));
}

/// Whether a case of a GGUF or W4A8 GEMM, which has two tiles along N, has more blocks than tiles.
fn passes_partials(kernel: &Kernel, case: &Case) -> bool {
    let (_, geometry) = launches::of(&*case.launcher, &case.signature).pop().unwrap();
    let tile_m = kernel.defines.iter().find(|it| it.0 == "TILE_M").unwrap().1 as usize;
    let activations = case.signature.inputs().iter().find(|it| it.dtype() == DType::F32).unwrap();
    geometry.grid[0] as usize > 2 * activations.rows().div_ceil(tile_m)
}

/// A kernel that is ported to AMD needs a family in `device/check/cases.rs`, with a shape for each configuration.
fn assert_coverage(name: &str) {
    let target: Target = name.parse().unwrap();
    let (catalog, mut covered) = (ops::catalog(&target), HashSet::new());
    covered.extend(ops::catalog(&target.with_vector_kernels()));
    assert!(!covered.iter().any(is_checked), "{name}");
    for kernel in catalog.iter().filter(|kernel| is_checked(kernel)) {
        let cases = cases(&target, kernel);
        let is_split = |case| !kernel.file.starts_with("gemm_") || passes_partials(kernel, case);
        assert!(cases.first().is_some_and(is_split), "{} lacks its first case on {name}", kernel.name());
        covered.extend(cases.iter().flat_map(|case| case.launcher.kernels()));
        covered.extend(cases.iter().flat_map(|case| case.vector_plan(&target)).flat_map(|it| it.kernels()));
    }
    // The one only gives a time, and the other only rounds a mask.
    let is_exempt = |kernel: &Kernel| ["multiply_registers", "attention_mask_f16"].contains(&kernel.file);
    let missing: Vec<_> =
        catalog.iter().filter(|it| !covered.contains(it) && !is_exempt(it)).map(Kernel::name).collect();
    assert!(missing.is_empty(), "on {name}, no case runs {missing:?}");
    covered.retain(|kernel| !catalog.contains(kernel));
    assert!(covered.is_empty(), "a bundle for {name} lacks {covered:?}");
}

#[test]
fn some_case_runs_each_kernel_that_is_no_vector_kernel() {
    assert_coverage("gfx1201");
}

#[test]
#[ignore = "takes minutes"]
fn each_family_passes_its_check_and_fails_it_with_a_planted_fault() {
    const NO_BARRIER: &str = "#define __syncthreads()";
    const NO_SUM: &str = "#define dot2(a, b, sum) dot2(a, b, sum = 0)";
    const NO_LAST_BLOCK: &str = "#define atomicInc(...) 0u";
    ["gfx906", "gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1151"].into_iter().for_each(assert_coverage);
    let rdna4 = [
        WRONG_LAYOUT,
        wrong_layout!("wmma_f32_16x16x16_f16_w32_gfx12", "sim::Vector<int, 8>{1, 0, 2, 3, 4, 5, 6, 7}"),
        wrong_layout!("wmma_f32_16x16x16_bf16_w32_gfx12", "sim::Vector<int, 8>{1, 0, 2, 3, 4, 5, 6, 7}"),
    ];
    let cdna3 = [
        wrong_layout!("mfma_i32_16x16x32_i8", "sim::Vector<int, 4>{1, 0, 2, 3}"),
        wrong_layout!("mfma_f32_16x16x16f16", "sim::Vector<int, 4>{1, 0, 2, 3}"),
        wrong_layout!("mfma_f32_16x16x16bf16_1k", "sim::Vector<int, 4>{1, 0, 2, 3}"),
    ];
    let on_matrix_cores = |target, [int8, f16, bf16]: [&'static str; 3]| {
        [
            ("int8_mma", int8),
            ("gemm_int8", int8),
            ("gemm_mma", f16),
            ("attention_mma", f16),
            ("conv_mma", f16),
            ("chunk_scan_mma", bf16),
        ]
        .map(|(file, fault)| (target, file, fault))
    };
    let on_dots = [("gemm_int8", NO_LAST_BLOCK), ("gemv_fused_dp4a", NO_BARRIER), ("attention_mma", NO_SUM)];
    let on_dots = on_dots.map(|(file, fault)| ("gfx1030", file, fault));
    for (target, file, fault) in
        [&on_matrix_cores("gfx1201", rdna4)[..], &on_matrix_cores("gfx942", cdna3), &on_dots].concat()
    {
        let kernel = ops::catalog(&target.parse().unwrap()).into_iter().find(|it| it.file == file).unwrap();
        let [right, wrong] = ["", fault].map(|line| {
            let simulator = Simulator::new(target).checking_kernels().planting(line);
            let gpu = simulator.device(GpuOptions::default());
            gpu.may_run(&kernel);
            gpu.verdicts().remove(&kernel.name()).unwrap()
        });
        let is_told_apart = right == Verdict::Passed && matches!(wrong, Verdict::Failed(_));
        assert!(is_told_apart, "{} on {target} {right}, and with a fault {wrong}", kernel.name());
    }
}

/// A check that a right kernel fails would cost its owner the kernel.
#[test]
#[ignore = "takes minutes"]
fn every_configuration_passes_its_check_on_rdna4() {
    let simulator = card();
    let gpu = open(&simulator);
    let refused: Vec<_> =
        ops::catalog(&gpu.props().target).into_iter().filter(|it| !gpu.may_run(it)).collect();
    assert!(
        refused.is_empty(),
        "{:#?}",
        Vec::from_iter(refused.iter().map(|it| gpu.verdicts().remove(&it.name())))
    );
}
