//! The stand-in libraries refuse what the real ones refuse.

use std::ptr::null_mut;

use bytemuck::Zeroable;
use gyre_gpu::vendor::blas::{Heuristic, LtApi, RocblasApi};
use gyre_gpu::vendor::driver::CudaApi;
use gyre_tests::sim::Simulator;

use crate::raw::{RawGpu, Sizes, assert_fails};

#[test]
fn launches_are_held_to_the_card_s_limits() {
    let block = Sizes::ONE_BLOCK;
    for (card, shared_bytes) in [("sm_86", 48 << 10), ("gfx1030", 64 << 10)] {
        let gpu = RawGpu::new(card);
        let kernel = gpu.kernel("").unwrap();
        let launch = |sizes| gpu.launch(kernel, sizes, 0);
        assert_eq!(launch(Sizes { grid: [1, 65535, 1], threads: 256, shared_bytes }), Ok(()));
        assert_fails(launch(Sizes { grid: [1, 65536, 1], ..block }), "the grid is too large");
        assert_fails(launch(Sizes { grid: [1, 1, 65536], ..block }), "the grid is too large");
        assert_fails(launch(Sizes { grid: [0, 1, 1], ..block }), "a size is zero");
        assert_fails(launch(Sizes { threads: 257, ..block }), "the block is too large");
        assert_fails(launch(Sizes { shared_bytes: shared_bytes + 1, ..block }), "too much dynamic shared");

        let declare =
            |bytes| gpu.kernel(&format!("__shared__ char x[{bytes}]; x[lane] = 1; *data = x[*data];"));
        assert!(declare(shared_bytes).is_ok());
        assert_fails(declare(shared_bytes + 1), "static shared memory");
    }
}

#[test]
fn hip_counts_a_grid_s_threads_in_32_bits() {
    // Nothing waits for these launches, so they never run.
    let launch = |card, blocks| {
        let gpu = RawGpu::new(card);
        gpu.launch(gpu.kernel("").unwrap(), Sizes { grid: [blocks, 1, 1], ..Sizes::ONE_BLOCK }, 0)
    };
    assert_eq!(launch("sm_86", 1 << 25), Ok(()));
    assert_eq!(launch("gfx1030", (1 << 25) - 1), Ok(()));
    assert_fails(launch("gfx1030", 1 << 25), "below 2^32");
}

#[test]
fn more_shared_memory_must_be_asked_for_and_depends_on_the_card() {
    for (card, limit) in [("sm_75", 64 << 10), ("sm_86", 99 << 10)] {
        let gpu = RawGpu::new(card);
        let cuda = CudaApi::load(&gpu.library("libcuda.so.1", ""), gpu.vendor).unwrap();
        let kernel = gpu.kernel("").unwrap();
        // SAFETY: the kernel is loaded.
        let ask = |bytes| gpu.outcome(unsafe { (cuda.function_set)(kernel, 8, bytes) });
        assert_fails(ask(limit + 1), "exceed the card's limit");
        assert_eq!(ask(limit), Ok(()));
        assert_eq!(gpu.launch(kernel, Sizes { shared_bytes: limit as u32, ..Sizes::ONE_BLOCK }, 0), Ok(()));
    }
}

#[test]
fn cuda_needs_a_context_on_each_thread() {
    let gpu = RawGpu::new("sm_86");
    let synchronize = gpu.driver.stream_synchronize;
    // SAFETY: the function takes no arguments.
    let synchronize = move || unsafe { synchronize(std::ptr::null_mut()) };
    assert_eq!(gpu.outcome(synchronize()), Ok(()));
    assert_fails(gpu.outcome(std::thread::spawn(synchronize).join().unwrap()), "no context is current");
}

#[test]
fn memory_is_poison_until_something_waits_for_the_write() {
    let gpu = RawGpu::new("gfx1030");
    let data = gpu.upload(&7i32.to_le_bytes());
    assert_eq!(gpu.download(data, 1, null_mut()), Ok(vec![-1]));
    assert_eq!(gpu.download(data, 1, gpu.stream), Ok(vec![7]));
    assert_fails(gpu.download(data, 2, gpu.stream), "not within an allocation");
}

#[test]
fn the_host_cannot_read_device_memory() {
    let gpu = RawGpu::new("sm_86");
    let data = gpu.upload(&[1; 4]);
    gpu.download(data, 1, gpu.stream).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let permissions = maps.lines().find_map(|line| {
        let (start, rest) = line.split_once('-')?;
        let (end, rest) = rest.split_once(' ')?;
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        (start..end).contains(&data).then(|| &rest[..3])
    });
    assert_eq!(permissions, Some("---"));
}

#[test]
fn what_crashes_amd_s_libraries_is_a_fault() {
    let unknown = RawGpu::new("gfx9999");
    assert!(unknown.kernel("").is_err());
    assert!(unknown.simulator.take_faults()[0].contains("hiprtc crashes"));

    let create_lt = |card| {
        let gpu = RawGpu::new(card);
        let lt = LtApi::load(&gpu.library("", "libhipblaslt.so.0"), gpu.vendor).unwrap();
        // SAFETY: the pointer is to a temporary handle.
        gpu.outcome(unsafe { (lt.create)(&mut null_mut()) })
    };
    assert_eq!(create_lt("gfx1100"), Ok(()));
    assert_fails(create_lt("gfx1030"), "no kernels for gfx1030");

    assert_eq!(rocblas_gemm(Simulator::new("gfx1030")), Ok(vec![-9, -19, 39, 83]));
    assert_fails(rocblas_gemm(Simulator::new("gfx1030").without_tensile_file()), "aborts without");
}

/// The transpose of columns (1, 2) and (3, 4), times columns (-1, -4) and (5, 17).
fn rocblas_gemm(simulator: Simulator) -> Result<Vec<i32>, String> {
    let gpu = RawGpu::on(simulator, "gfx1030");
    let blas = RocblasApi::load(&gpu.library("", "librocblas.so.4"), gpu.vendor).unwrap();
    let [a, b] = [[1i8, 2, 3, 4], [-1, -4, 5, 17]].map(|matrix| gpu.upload(bytemuck::cast_slice(&matrix)));
    let (d, mut handle) = (gpu.allocate(16), null_mut());
    let [one, zero] = [&1i32, &0].map(|scalar| std::ptr::from_ref(scalar).cast());
    // SAFETY: the host pointers are to locals and constants, and the simulator checks the rest.
    gpu.outcome(unsafe {
        assert_eq!((blas.create)(&mut handle), 0);
        assert_eq!((blas.set_stream)(handle, gpu.stream), 0);
        (blas.gemm)(
            handle, 112, 111, 2, 2, 2, one, a, 160, 2, b, 160, 2, zero, d, 162, 2, d, 162, 2, 162, 0, 0, 0,
        )
    })?;
    gpu.download(d, 4, gpu.stream)
}

/// A 4 x 4 x 4 GEMM in cuBLASLt, with these constants and with A this far from an aligned address.
fn cublaslt_gemm(transpose: i32, compute_type: i32, offset: u64) -> Result<(), String> {
    let gpu = RawGpu::new("sm_86");
    let lt = LtApi::load(&gpu.library("libcublasLt.so.12", ""), gpu.vendor).unwrap();
    let [mut handle, mut desc, mut input, mut output, mut preference] = [null_mut(); 5];
    let (mut algorithm, mut found) = (Heuristic::zeroed(), 0);
    let (a, d) = (gpu.allocate(32) + offset, gpu.allocate(64));
    let [one, zero, transpose] = [&1i32, &0, &transpose].map(|value| std::ptr::from_ref(value).cast());
    // SAFETY: the host pointers are to locals and constants, and the simulator checks the rest.
    unsafe {
        gpu.outcome((lt.create)(&mut handle) | (lt.preference_create)(&mut preference))?;
        gpu.outcome(
            (lt.layout_create)(&mut input, 3, 4, 4, 4) | (lt.layout_create)(&mut output, 10, 4, 4, 4),
        )?;
        gpu.outcome((lt.desc_create)(&mut desc, compute_type, 10))?;
        gpu.outcome((lt.desc_set)(desc, 3, transpose, 4))?;
        let (heuristic, matmul, algorithm) = (lt.heuristic, lt.matmul, &raw mut algorithm);
        gpu.outcome(heuristic(
            handle, desc, input, input, output, output, preference, 1, algorithm, &mut found,
        ))?;
        let (i, o) = (input, output);
        gpu.outcome(matmul(
            handle,
            desc,
            one,
            a,
            i,
            a,
            i,
            zero,
            d,
            o,
            d,
            o,
            algorithm.cast(),
            0,
            0,
            gpu.stream,
        ))
    }
}

#[test]
fn cublaslt_refuses_amd_s_constants_and_an_alignment_that_it_was_not_told_of() {
    assert_eq!(cublaslt_gemm(1, 72, 0), Ok(()));
    assert_fails(cublaslt_gemm(112, 72, 0), "112 is no operation");
    assert_fails(cublaslt_gemm(1, 9, 0), "only INT8 to INT32");
    assert_fails(cublaslt_gemm(1, 72, 16), "less aligned than the heuristic was told");
}

#[test]
fn a_kernel_cannot_use_freed_memory() {
    let gpu = RawGpu::new("sm_86");
    let (kernel, data, other) = (gpu.kernel("*data = 1;").unwrap(), gpu.allocate(4), gpu.allocate(4));
    let run = || gpu.launch(kernel, Sizes::ONE_BLOCK, data).and_then(|()| gpu.download(other, 1, gpu.stream));
    assert!(run().is_ok());
    // SAFETY: the simulator checks the address.
    assert_eq!(unsafe { (gpu.driver.free)(data) }, 0);
    assert_fails(run(), "out of bounds");
}

#[test]
#[should_panic(expected = "hiprtc crashes")]
fn a_fault_that_nobody_takes_fails_the_test() {
    _ = RawGpu::new("gfx9999").kernel("");
}
