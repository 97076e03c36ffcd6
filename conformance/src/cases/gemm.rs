//! Cases for GEMM with block weights, which GPUs dequantize to F16 or multiply as INT8.

use super::*;
use crate::problem::data::{map_scales, weights};

pub fn add(list: &mut List) {
    add_tiles(list);
    add_streamed(list);
    add_rounding(list);
    add_wide_ranges(list);
}

fn add_tiles(list: &mut List) {
    // Rows that start at every offset from a multiple of 16 bytes, and short tiles that are full to each degree.
    for &dtype in DType::BLOCKS {
        list.matmul(Medium, dtype, [75, ragged(dtype, 700), 136]);
        list.matmul(Medium, dtype, [90, ragged(dtype, 1500), 264]);
    }
    // An H100 takes these in its two taller tiles.
    for dtype in [Q4_K, Q6_K, Q8_0] {
        list.matmul(Medium, dtype, [410, 768, 4096]);
        list.matmul(Medium, dtype, [1000, 2048, 4200]);
    }
    // Qwen3-30B-A3B's router.
    for rows in [17, 100, 200, 512] {
        list.matmul(Medium, F32, [rows, 2048, 128]);
    }
    // A matrix for each head, as latent attention has.
    for (size, dtype, shape, heads) in [
        (Small, Q5_0, [19, 96, 8], 3),
        (Medium, Q5_0, [13, 192, 512], 20),
        (Medium, Q4_K, [515, 512, 256], 20),
        (Medium, Q8_0, [3000, 512, 128], 128),
    ] {
        list.problem(
            size,
            format!("matmul {dtype} {}, for each of {heads} heads", label(shape)),
            move |rng| {
                Problem::batched_matmul(rng, [dtype, F32], shape, [heads, 1], [1, 1])?.viewed(1, Permuted)
            },
        );
    }
    // A host's cache of experts is one tensor for all layers.
    for (size, tokens, count) in [(Small, 9, 4200), (Medium, 32, 40_000)] {
        list.problem(size, format!("matmul_id {tokens} tokens, {count} experts"), move |rng| {
            Problem::matmul_id(rng, Q8_0, [tokens, 32, 8], Experts { count, used: 8, share_input: true })
        });
    }
    for (size, dtype, shape) in [(Small, Q8_0, [17, 288, 8]), (Medium, Q6_K, [300, 1280, 1000])] {
        list.problem(size, format!("matmul {dtype} {}, padded", label(shape)), move |rng| {
            Problem::matmul(rng, dtype, shape)?.viewed(0, Gaps(2))?.viewed(1, Gaps(4))
        });
    }
    list.problem(Small, "linear 21x256 by q6_K 24, norm, residual with gaps", |rng| {
        let layer = FusedLayer::new(21, 256, &[(Q6_K, 24)], Epilogue::Residual).with_norm();
        layer.problem(rng)?.viewed(3, Gaps(3))?.misaligned(3, 4)?.misaligned(4, 4)
    });
    for &dtype in DType::FP8 {
        list.problem(
            Small,
            format!("linear 19x96 by {dtype} 21, gated, with gaps in up alone"),
            move |rng| {
                FusedLayer::new(19, 96, &[(dtype, 21); 2], Epilogue::Gated(Unary::Silu))
                    .problem(rng)?
                    .viewed(1, Gaps(16))
            },
        );
    }
    for (size, shape, scratch) in [(Small, [17, 2304, 9], 1 << 17), (Medium, [200, 8192, 1024], 1 << 25)] {
        list.deterministic(size, &format!("matmul q4_K {}, split-K", label(shape)), scratch, move |rng| {
            Problem::matmul(rng, Q4_K, shape)
        });
    }
    list.problem(Medium, "matmul q4_0: rows longer than a thread block", |rng| {
        Problem::matmul(rng, Q4_0, [33, 33056, 64])
    });
    // Neither experts nor tiles that fill the card use split-K, so one CTA accumulates a whole row.
    list.problem(Small, "matmul_id q6_K: long accumulations do not drift", |rng| {
        Problem::matmul_id(rng, Q6_K, [65, 28672, 32], Experts { count: 1, used: 1, share_input: true })
    });
    for (dtype, shape) in
        [(Q6_K, [2048, 14336, 4096]), (Q4_K, [1030, 28672, 4096]), (Q8_0, [2048, 7168, 4096])]
    {
        list.problem(
            Medium,
            format!("matmul {dtype} {}: long accumulations do not drift", label(shape)),
            move |rng| Problem::matmul(rng, dtype, shape),
        );
    }
    for (size, tokens, used) in [(Small, 2, 37), (Medium, 700, 8)] {
        list.problem(size, format!("matmul_id {tokens} tokens: most rows for one expert"), move |rng| {
            let experts = Experts { count: 40, used, share_input: true };
            Ok(Problem::matmul_id(rng, Q8_0, [tokens, 32, 8], experts)?.edited(2, |ids: &mut [i32]| {
                ids.iter_mut().filter(|id| **id > 1).for_each(|id| *id = 33);
            }))
        });
    }
    list.problem(Small, "matmul q4_K: rows of zeros, and of tiny and huge values", |rng| {
        Ok(Problem::matmul(rng, Q4_K, [18, 256, 16])?.edited(1, |x: &mut [f32]| {
            for (row, factor) in x.chunks_exact_mut(256).zip([0.0, 2.0_f32.powi(-90), 2.0_f32.powi(90)]) {
                row.iter_mut().for_each(|value| *value *= factor);
            }
        }))
    });
}

/// Weights that end at a multiple of 16 bytes, as a model's do. The INT8 GEMM takes no others.
fn add_streamed(list: &mut List) {
    // A last K tile that is not whole, and rows that start at every even offset from a multiple of 16 bytes.
    for &dtype in DType::BLOCKS {
        list.matmul(Small, dtype, [11, 320_usize.next_multiple_of(dtype.block_values()), 24]);
        list.matmul(Medium, dtype, [27, 1344_usize.next_multiple_of(dtype.block_values()), 2056]);
        list.matmul(Medium, dtype, [250, 832_usize.next_multiple_of(dtype.block_values()), 8200]);
    }
    // Each tile size, with stream-K, and with more tiles for a CTA than it plans at once.
    for shape in [[13, 1280, 8], [29, 768, 136], [61, 256, 8], [125, 256, 512]] {
        list.matmul(Small, Q4_K, shape);
    }
    list.problem(Small, "matmul_id q5_0: many short tiles", |rng| {
        Problem::matmul_id(rng, Q5_0, [30, 32, 8], Experts { count: 150, used: 6, share_input: true })
    });
    for (size, rows, n) in [(Small, 13, 8), (Medium, 13, 2056), (Medium, 300, 2056)] {
        for types in [[Q4_K, Q4_K, Q6_K], [Q8_0, Q5_K, Q8_0]] {
            let name = format!("linear {rows}x512 by {n} each of {}", types.map(DType::name).join(", "));
            list.problem(size, name, move |rng| {
                FusedLayer::new(rows, 512, &types.map(|dtype| (dtype, n)), Epilogue::Stacked(3))
                    .with_norm()
                    .problem(rng)
            });
        }
    }
}

/// Multiplies each `period`-th block of the weights at `input` by two to the `power`.
fn magnified(problem: Problem, input: usize, period: usize, power: i32) -> Problem {
    let dtype = problem.signature.inputs()[input].dtype();
    problem.edited(input, |bytes: &mut [u8]| {
        for block in bytes.chunks_exact_mut(dtype.block_bytes()).step_by(period) {
            map_scales(dtype, block, |scale| f16::from_f32(scale.to_f32() * 2.0_f32.powi(power)));
            if dtype == MXFP4 {
                block[0] = (i32::from(block[0]) + power) as u8;
            }
            if dtype == DType::NVFP4 {
                // Its scales end far sooner, at bytes that are NaN in other E4M3s.
                block[..4].copy_from_slice(&[0x7e, 0x7f, 0xff, 0x70]);
            }
        }
    })
}

fn add_wide_ranges(list: &mut List) {
    let mut add = |size, dtype, shape, period, power| {
        let name = format!("matmul {dtype} {}: one block in {period} times 2^{power}", label(shape));
        list.problem(size, name, move |rng| {
            Ok(magnified(Problem::matmul(rng, dtype, shape)?, 0, period, power))
        });
    };
    // The scales are still F16 numbers, but not their products with the quants.
    for &dtype in DType::BLOCKS {
        add(Small, dtype, [17, 512, 9], 3, 22);
        add(Medium, dtype, [300, 2048, 264], 43, 22);
    }
    for power in [-100, -24, 60, 90] {
        add(Small, MXFP4, [17, 544, 9], 1, power);
        add(Medium, MXFP4, [300, 2880, 264], 1, power);
        add(Medium, MXFP4, [300, 2880, 264], 101, power);
    }
    for (size, rows) in [(Small, 17), (Medium, 600)] {
        list.problem(size, format!("linear {rows} rows by q4_K beyond F16, norm, residual"), move |rng| {
            let layer = FusedLayer::new(rows, 256, &[(Q4_K, 24)], Epilogue::Residual).with_norm();
            Ok(magnified(layer.problem(rng)?, 0, 2, 22))
        });
        list.problem(size, format!("linear {rows} rows by q8_0, gated, with up beyond F16"), move |rng| {
            let layer = FusedLayer::new(rows, 256, &[(Q8_0, 24); 2], Epilogue::Gated(Unary::Silu));
            Ok(magnified(layer.problem(rng)?, 1, 11, 22))
        });
        list.problem(size, format!("matmul_id {rows} tokens by q6_K beyond F16"), move |rng| {
            let experts = Experts { count: 5, used: 4, share_input: true };
            Ok(magnified(Problem::matmul_id(rng, Q6_K, [rows, 256, 8], experts)?, 0, 3, 22))
        });
    }
}

fn add_rounding(list: &mut List) {
    let mut add = |size, dtype, shape, subnormal| {
        let scales = if subnormal { ", subnormal scales" } else { "" };
        let name = format!("matmul {dtype} {}{scales}: as exact as 8-bit activations", label(shape));
        list.check(size, name, move |device, rng| {
            rounds_little(device, &arbitrary(rng, dtype, shape, subnormal))
        });
    };
    for &dtype in DType::BLOCKS {
        add(Small, dtype, [17, 256, 16], matches!(dtype, Q4_0 | Q6_K));
    }
    add(Small, Q4_K, [17, 256, 16], true);
    for dtype in [Q4_K, Q6_K, Q4_0, Q8_0] {
        add(Medium, dtype, [300, 4096, 1024], false);
    }
}

/// Data that no device holds exactly, with a channel near 1e7 in every fourth row.
fn arbitrary(rng: &mut Rng, dtype: DType, [rows, k, n]: [usize; 3], subnormal: bool) -> Problem {
    let (desc, mut bytes) = weights(rng, dtype, &[k, n], false).expect("the shape is valid");
    for block in bytes.chunks_exact_mut(dtype.block_bytes()).filter(|_| subnormal) {
        map_scales(dtype, block, |_| f16::from_bits(rng.u16(1..32)));
    }
    let mut x = random::activations(rng, rows * k);
    x.iter_mut().skip(77).step_by(4 * k).for_each(|value| *value *= 1e7);
    valid(input(F32, &[k, rows], |_| x).and_then(|x| Problem::new(Op::MatMul, vec![(desc, bytes), x], None)))
}

/// Asks that the error be no larger than that of ggml's backend for such a device, which rounds the activations to
/// 8 bits: each 32 on a card, and up to 256 on a CPU. A device that does the same may differ by its F32 sums.
fn rounds_little(device: &dyn Device, problem: &Problem) -> Result<String, Failure> {
    const ROWS: usize = 16;
    let group = if device.info().kind == DeviceKind::Gpu { 32 } else { 256 };
    let mut rounded: Vec<f32> = bytemuck::pod_collect_to_vec(&problem.inputs[1]);
    for values in rounded.chunks_exact_mut(group) {
        let scale = values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        values.iter_mut().for_each(|value| *value = (*value / scale).round() * scale);
    }
    let loaded = Loaded::new(device, problem)?;
    loaded.run(device)?;
    let (mut error, mut bound) = (0.0, 0.0);
    for row in 0..ROWS {
        let exact = reference::row(&problem.signature, &problem.input_slices(), row);
        let squares =
            |found: &[f32]| found.iter().zip(&exact).map(|(&a, &b)| f64::from(a - b).powi(2)).sum::<f64>();
        let size = squares(&vec![0.0; exact.len()]);
        let peer =
            reference::row(&problem.signature, &[&problem.inputs[0], bytemuck::cast_slice(&rounded)], row);
        error += squares(&loaded.row(row)?) / size;
        bound += squares(&peer) / size;
    }
    let ratio = (error / bound).sqrt();
    require(ratio <= 1.01, &format!("the error is {ratio:.2} times as large"))?;
    Ok(format!("{}, at {ratio:.2} of the error", route(&loaded)))
}
