//! Mistakes planted in small kernels and in gyre's own, each beside the same kernel without it.

use gyre_gpu::GpuOptions;
use gyre_tests::sim::{LaneOrder, Simulator};

use crate::linear::Linear;
use crate::raw::{RawGpu, assert_fails};

const CARDS: [&str; 3] = ["sm_86", "gfx1030", "gfx942"];
const THREADS: i32 = 128;

fn counting() -> Vec<i32> {
    (0..THREADS).collect()
}

/// Runs the control, which must give `expected`, and then the kernel with `right` changed to `wrong`.
fn plant(card: &str, kernel: &str, expected: &[i32], right: &str, wrong: &str) -> Result<Vec<i32>, String> {
    assert!(kernel.contains(right));
    let gpu = RawGpu::new(card);
    assert_eq!(gpu.run(kernel, &counting()).as_deref(), Ok(expected), "the control on {card}");
    gpu.run(&kernel.replacen(right, wrong, 1), &counting())
}

const REVERSE: &str = "__shared__ int tile[128];
    tile[lane] = data[lane];
    __syncthreads();
    data[lane] = tile[127 - lane];";

fn reversed() -> Vec<i32> {
    (0..THREADS).rev().collect()
}

#[test]
fn a_missing_barrier_reads_poison() {
    for card in CARDS {
        let output = plant(card, REVERSE, &reversed(), "__syncthreads();", "").unwrap();
        assert_eq!(output[0], -1, "{card}");
    }
}

#[test]
fn the_reverse_order_exposes_a_missing_barrier_that_the_forward_order_hides() {
    let broadcast = "__shared__ int last;
        if (lane == 0) last = data[127];
        __syncthreads();
        data[lane] = last;";
    let planted = broadcast.replace("__syncthreads();", "");
    let right = Ok(vec![127; 128]);
    let backwards = RawGpu::on(Simulator::new("gfx1030").lane_order(LaneOrder::Reverse), "gfx1030");
    assert_eq!(RawGpu::new("gfx1030").run(&planted, &counting()), right);
    assert_eq!(backwards.run(broadcast, &counting()), right);
    assert_eq!(backwards.run(&planted, &counting()).unwrap()[1], -1);
}

#[test]
fn a_wave_size_of_32_gives_wrong_sums_only_at_wave_64() {
    let sum = "__shared__ int partial[4];
        int value = data[lane];
        for (int step = warpSize / 2; step > 0; step /= 2) value += shuffle_xor(value, step);
        if (lane % warpSize == 0) partial[lane / warpSize] = value;
        __syncthreads();
        data[lane] = 0;
        for (int wave = 0; wave < 128 / warpSize; ++wave) data[lane] += partial[wave];";
    let total = vec![counting().iter().sum(); 128];
    for (card, harmless) in CARDS.into_iter().zip([true, true, false]) {
        let output = plant(card, sum, &total, "step = warpSize / 2", "step = 16").unwrap();
        assert_eq!(output == total, harmless, "{card}");
    }
}

#[test]
fn an_overrun_of_one_element_fails_the_launch_and_names_its_line() {
    for card in CARDS {
        let read = plant(card, REVERSE, &reversed(), "= data[lane]", "= data[lane + 1]");
        assert_fails(read.clone(), "thread 127: out of bounds: read of 4 bytes at offset 512");
        assert_fails(read, "test.cu:2");
        let write = plant(card, REVERSE, &reversed(), "data[lane] =", "data[lane + 1] =");
        assert_fails(write, "write of 4 bytes at offset 512 of an allocation of 512 bytes");
    }
}

#[test]
fn an_underrun_and_an_overrun_of_shared_memory_fail_the_launch() {
    assert_fails(plant("sm_86", REVERSE, &reversed(), "= data[lane]", "= data[lane - 1]"), "at offset -4");
    let shared = plant("sm_86", REVERSE, &reversed(), "127 - lane", "128 - lane");
    assert_fails(shared, "offset 512 of 512 bytes of shared memory");
}

#[test]
fn a_misaligned_vector_fails_the_launch() {
    let kernel = "if (lane > 0) return;
        const int4 four = *reinterpret_cast<const int4*>(data + 4);
        data[0] = four.x + four.w - 11;";
    assert_fails(plant("gfx1030", kernel, &counting(), "data + 4", "data + 2"), "misaligned");
}

#[test]
fn a_barrier_that_some_lanes_miss_is_a_deadlock() {
    let skipped = "if (lane < 64) __syncthreads();";
    let another = "if (lane < 64) __syncthreads();\nelse __syncthreads();";
    for wrong in [skipped, another] {
        assert_fails(plant("sm_86", REVERSE, &reversed(), "__syncthreads();", wrong), "deadlock");
    }
}

#[test]
fn a_shuffle_that_some_lanes_miss_fails_the_launch() {
    let swap = "int value = data[lane];
        if (true) value = shuffle_xor(value, 1);
        __syncthreads();
        data[lane] = value;";
    let swapped: Vec<_> = counting().iter().map(|value| value ^ 1).collect();
    assert_fails(plant("sm_86", swap, &swapped, "true", "lane != 5"), "deadlock");
    assert_fails(plant("gfx942", swap, &swapped, "true", "lane != 5"), "a lane that takes no part");
}

#[test]
fn an_asynchronous_copy_lands_only_at_its_wait() {
    let kernel = "int* const tile = reinterpret_cast<int*>(ptx::dynamic_shared());
        if (lane < 32) ptx::cp_async(tile + 4 * lane, data + 4 * lane, 16);
        ptx::cp_async_commit();
        ptx::cp_async_wait<0>();
        __syncthreads();
        data[lane] = tile[127 - lane];";
    for (right, wrong) in [("<0>", "<1>"), ("ptx::cp_async_commit();", "")] {
        assert_eq!(plant("sm_86", kernel, &reversed(), right, wrong), Ok(vec![-1; 128]));
    }
    assert_fails(
        plant("sm_86", kernel, &reversed(), "tile + 4 * lane", "tile + 4 * (lane / 2)"),
        "the same bytes",
    );
    assert_fails(RawGpu::new("sm_75").run(kernel, &counting()), "lacks the instruction");
}

#[test]
fn another_card_s_builtin_does_not_compile() {
    let builtins = [
        ("sm_86", "ptx::dot4(0x7f80, 0x7f80, 1)"),
        ("gfx1030", "__builtin_amdgcn_sdot4(0x7f80, 0x7f80, 1, false)"),
        ("gfx1100", "__builtin_amdgcn_sudot4(true, 0x7f80, true, 0x7f80, 1, false)"),
    ];
    for (card, own) in builtins {
        let gpu = RawGpu::new(card);
        for (_, builtin) in builtins {
            let kernel = format!("data[0] = {builtin};");
            if builtin == own {
                assert_eq!(gpu.run(&kernel, &[0]), Ok(vec![127 * 127 + 128 * 128 + 1]));
            } else {
                assert_fails(gpu.kernel(&kernel), "declared");
            }
        }
    }
}

#[test]
fn gyre_s_own_kernels_fail_without_their_barriers_or_their_clamps() {
    for card in CARDS {
        let run = |simulator: &Simulator| Linear::run_once(&*simulator.device(GpuOptions::default()));
        let planting = |line| Simulator::new(card).without_blas().planting(line);
        assert_eq!(run(&planting("")), Ok(()), "{card}");
        assert_fails(
            run(&planting("#define __syncthreads()")).map_err(|failure| failure.to_string()),
            "wrong bits",
        );

        let unclamped = planting("#define min(index, last) (index)");
        assert!(run(&unclamped).is_err(), "{card}");
        assert!(unclamped.take_faults()[0].contains("out of bounds"), "{card}");
    }
}
