//! Each call to a vendor's library fails in turn, under a program with fused and generated kernels that is replayed.

use std::sync::Arc;

use gyre::{
    DType, Device, Error, Function, Graph, Group, Int8Preference, Op, Program, TensorDesc, Unary, Value,
};
use gyre_gpu::GpuOptions;
use gyre_tests::sim::Simulator;

use crate::discovery::preferring;

const WIDTH: usize = 64;
/// Too many for a GEMV kernel.
const ROWS: usize = 8;
/// One plain run, one that builds the CUDA graph, and two replays.
const RUNS: usize = 4;

/// Does `call`, and once more if it fails.
fn retry_once<T>(errors: &mut Vec<Error>, mut call: impl FnMut() -> Result<T, Error>) -> T {
    call().unwrap_or_else(|error| {
        errors.push(error);
        call().unwrap_or_else(|again| panic!("after {errors:?}, the same call gives {again:?}"))
    })
}

/// Two INT8 layers, each after a fused pointwise op. They give the same bits fused or not, and by any kernel.
fn layers() -> (Graph, [Value; 4]) {
    let mut graph = Graph::new();
    let [weights, scales, x] =
        [(DType::I8, &[WIDTH, WIDTH][..]), (DType::F32, &[WIDTH]), (DType::F32, &[WIDTH, ROWS])]
            .map(|(dtype, shape)| graph.input(TensorDesc::contiguous(dtype, shape).unwrap()));
    let y = (0..2).fold(x, |x, _| {
        let positive = graph.apply(Op::Map(Function::Unary(Unary::Relu)), &[x]).unwrap();
        let sum = graph.apply(Op::Map(Function::Add), &[positive, x]).unwrap();
        graph.apply(Op::MatMulInt8 { group: Group::new(64).ok() }, &[weights, sum, scales]).unwrap()
    });
    graph.mark_output(y).unwrap();
    // Enough steps without the BLAS to make a graph.
    for count in 1..=4 {
        let order = graph.apply(Op::ArgSort { descending: true, count }, &[y]).unwrap();
        graph.mark_output(order).unwrap();
    }
    (graph, [weights, scales, x, y])
}

/// The result of each run, on inputs of its own, and the errors on the way.
fn work(device: Arc<dyn Device>) -> (Vec<Vec<u32>>, Vec<Error>) {
    let (mut errors, mut random) = (Vec::new(), fastrand::Rng::with_seed(1));
    let (graph, [weights, scales, x, y]) = layers();
    let mut program = retry_once(&mut errors, || Program::compile(&graph, std::slice::from_ref(&device)));
    let quants: Vec<i8> = (0..WIDTH * WIDTH).map(|_| random.i8(..)).collect();
    retry_once(&mut errors, || program.write(weights, &quants));
    retry_once(&mut errors, || program.write(scales, &[0.01_f32; WIDTH]));
    let run = |_| {
        let values: Vec<f32> = (0..WIDTH * ROWS).map(|_| random.f32() - 0.5).collect();
        retry_once(&mut errors, || program.write(x, &values));
        retry_once(&mut errors, || program.run());
        retry_once(&mut errors, || program.read(y))
    };
    ((0..RUNS).map(run).collect(), errors)
}

/// `reached` holds a part of the name of each kind of call that must have failed.
fn fail_each_call(card: &str, reached: &[&str]) {
    let simulator = Simulator::new(card).lean();
    // No folder can be made in a file, so each device compiles anew.
    let no_cache = simulator.library_dir().join("settings/cache");
    let device = || {
        simulator.device(GpuOptions { cache_dir: Some(no_cache.clone()), ..preferring(Int8Preference::Blas) })
    };
    let (expected, errors) = work(device());
    assert_eq!(errors, []);

    let mut statuses = 0;
    for calls in 0.. {
        let gpu = device();
        let Some((results, errors)) = simulator.with_failure(calls, || work(gpu)) else { break };
        let failed = || format!("{card}, call {calls}, {}: {errors:?}", simulator.injected().pop().unwrap());
        assert!(results == expected, "wrong results on {}", failed());
        assert_eq!(simulator.live_objects(), 0, "a leak on {}", failed());
        match &errors[..] {
            [] => {}
            [Error::OutOfMemory { .. }] => statuses += 1,
            [Error::Device { message, .. }] if message.contains("status 999") => statuses += 1,
            _ => panic!("an error hides its cause on {}", failed()),
        }
    }
    let injected = simulator.injected();
    println!("{card}: of {} failures, {statuses} gave a status and the rest fell back", injected.len());
    let common = [
        "lloc",
        "CompileProgram",
        "ModuleLoad",
        "LaunchKernel",
        "HtoD",
        "DtoH",
        "Synchronize",
        "AddKernelNode",
        "Instantiate",
        "GraphLaunch",
    ];
    for part in common.iter().chain(reached) {
        assert!(injected.iter().any(|call| call.contains(part)), "no {part} failed on {card}");
    }
}

#[test]
fn any_call_of_cuda_or_cublaslt_may_fail() {
    fail_each_call("sm_61", &["cublasLtCreate", "Heuristic"]);
}

#[test]
fn any_call_of_hip_or_hipblaslt_may_fail() {
    fail_each_call("gfx942", &["hipblasLtCreate", "Heuristic"]);
}

#[test]
fn any_call_of_rocblas_may_fail() {
    fail_each_call("gfx1030", &["rocblas_create_handle", "rocblas_gemm_ex"]);
}
