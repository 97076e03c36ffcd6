//! Cases for the ops that read float and block weights.

use gyre_ops::formats::BlockIq4Nl;

use super::*;
use crate::problem::data::map_scales;

pub fn add(list: &mut List) {
    add_shapes(list);
    add_views(list);
    add_large_values(list);
    add_codebooks(list);
    add_blas_sized(list);
    add_several_passes(list);
    add_experts(list);
    add_get_rows(list);
}

pub(super) fn weight_types() -> impl Iterator<Item = DType> {
    DType::FLOAT_WEIGHTS.iter().chain(DType::BLOCKS).copied()
}

/// The least odd number of blocks that holds `values`, in values.
pub(super) fn ragged(dtype: DType, values: usize) -> usize {
    (values.div_ceil(dtype.block_values()) | 1) * dtype.block_values()
}

fn add_shapes(list: &mut List) {
    for dtype in weight_types() {
        list.matmul(Small, dtype, [1, ragged(dtype, 1100), 13]);
        list.matmul(Small, dtype, [3, ragged(dtype, 96), 9]);
        list.matmul(Small, dtype, [5, ragged(dtype, 160), 21]);
        list.matmul(Small, dtype, [19, ragged(dtype, 96), 37]);
        list.matmul(Medium, dtype, [1, 4096, 4096]);
        list.matmul(Medium, dtype, [130, 4096, 1024]);
    }
    // Tensor cores take FP8 in whole blocks alone.
    for (size, shape) in
        [(Small, [1, 576, 13]), (Small, [11, 128, 21]), (Small, [19, 288, 37]), (Medium, [300, 2080, 264])]
    {
        list.matmul(size, F8_E4M3, shape);
        list.matmul(size, F8_E5M2, shape);
    }
    // A BLAS gets them as BF16, the largest in two parts, and so does a CPU with a BF16 dot product.
    for dtype in [F8_E4M3, F8_E5M2] {
        list.matmul(Small, dtype, [66, 208, 84]);
        list.matmul(Medium, dtype, [600, 4096, 17412]);
    }
    for dtype in [F16, Q4_0, Q4_K] {
        list.matmul(Small, dtype, [7, 512, 10]);
        list.matmul(Small, dtype, [70, ragged(dtype, 32), 131]);
    }
    // Llama-3-8B's feed-forward layers.
    list.matmul(Medium, Q4_K, [1, 4096, 14336]);
    list.matmul(Medium, Q6_K, [1, 14336, 4096]);
    list.matmul(Medium, Q4_K, [512, 14336, 1024]);
    list.matmul(Medium, F16, [512, 14336, 1024]);
}

fn add_views(list: &mut List) {
    for rows in [1, 11] {
        for types in [
            [F32, F32],
            [F16, F32],
            [F16, F16],
            [F32, F16],
            [BF16, F16],
            [F32, BF16],
            [Q8_0, F32],
            [Q4_K, F32],
        ] {
            let [dtype, activations] = types;
            let shape = [rows, 40_usize.next_multiple_of(dtype.block_values()), 7];
            list.problem(
                Small,
                format!("matmul {dtype} by {activations} {}, broadcast and permuted", label(shape)),
                move |rng| {
                    Problem::batched_matmul(rng, types, shape, [2, 2], [3, 1])?
                        .viewed(0, Permuted)?
                        .viewed(1, Permuted)
                },
            );
        }
        for dtype in [F16, Q4_0, Q6_K, MXFP4] {
            let shape = [rows, 64_usize.next_multiple_of(dtype.block_values()), 7];
            list.problem(
                Small,
                format!("matmul {dtype} {}, broadcast, padded and misaligned", label(shape)),
                move |rng| {
                    let problem = Problem::batched_matmul(rng, [dtype, F32], shape, [1, 2], [1, 2])?;
                    problem
                        .viewed(0, Gaps(1))?
                        .viewed(1, Gaps(3))?
                        .misaligned(0, dtype.alignment())?
                        .misaligned(1, 4)
                },
            );
        }
        // Llama-3-8B's attention without the fused op, over 2304 keys.
        let queries = rows * rows;
        list.problem(Medium, format!("matmul f16: {queries} queries by a cache of keys"), move |rng| {
            let problem = Problem::batched_matmul(rng, [F16, F32], [queries, 128, 2304], [8, 1], [4, 1])?;
            problem.viewed(0, Permuted)?.viewed(1, Permuted)
        });
        list.problem(Medium, format!("matmul f16: {queries} queries by a cache of values"), move |rng| {
            Problem::batched_matmul(rng, [F16, F32], [queries, 2304, 128], [8, 1], [4, 1])?
                .viewed(0, Gaps(1792))
        });
    }
}

/// One-hot activations read single weights back, so that no wrong codebook entry or sign hides in a sum.
fn add_codebooks(list: &mut List) {
    for &dtype in DType::BLOCKS.iter().filter(|dtype| dtype.name().starts_with("iq")) {
        for rows in [1, 8, 256] {
            list.problem(
                Small,
                format!("matmul {dtype} {rows} one-hot rows, with scales of 1"),
                move |rng| {
                    let one_hot = |x: &mut [f32]| {
                        x.fill(0.0);
                        (0..rows).for_each(|row| x[256 * row + (37 * row + 5) % 256] = 1.0);
                    };
                    Ok(Problem::matmul(rng, dtype, [rows, 256, 16])?.edited(1, one_hot).edited(
                        0,
                        |bytes: &mut [u8]| {
                            bytes
                                .chunks_exact_mut(dtype.block_bytes())
                                .for_each(|block| map_scales(dtype, block, |_| f16::ONE));
                        },
                    ))
                },
            );
        }
    }
    list.check(Small, "matmul iq4_nl 23x224x50: every code twice in each block, by ones", |device, rng| {
        let block = BlockIq4Nl { scale: f16::ONE, quants: std::array::from_fn(|code| 0x11 * code as u8) };
        let problem = valid(Problem::matmul(rng, IQ4_NL, [23, 224, 50]))
            .edited(0, |blocks| blocks.fill(block))
            .edited(1, |x| x.fill(1.0_f32));
        let loaded = Loaded::new(device, &problem)?;
        loaded.run(device)?;
        let results: Vec<f32> = bytemuck::pod_collect_to_vec(&loaded.result()?);
        require(results.iter().all(|result| (result + 1316.0).abs() < 0.01), "a result is not -1316")?;
        Ok(route(&loaded))
    });
}

fn add_large_values(list: &mut List) {
    for rows in [1, 64] {
        // The sum of the first overflows F16, and so does the scale of the second. Both have 11 significant bits.
        for value in [2100.0_f32, 10_002_432.0] {
            list.problem(
                Small,
                format!("matmul q4_K {rows} rows with 32 activations of {value}"),
                move |rng| {
                    Ok(Problem::matmul(rng, Q4_K, [rows, 256, 16])?.edited(1, |x: &mut [f32]| {
                        x.chunks_exact_mut(256).for_each(|row| row[64..96].fill(value));
                    }))
                },
            );
        }
        for dtype in [F32, BF16] {
            list.problem(Small, format!("matmul {dtype} {rows} rows beyond the range of f16"), move |rng| {
                let enlarge = |x: &mut [f32]| x.iter_mut().for_each(|x| *x *= 2.0_f32.powi(40));
                Ok(Problem::matmul(rng, dtype, [rows, 64, 16])?.edited(1, enlarge))
            });
        }
    }
}

/// Floating-point matmuls that are just large enough for a card to offer them to its BLAS.
fn add_blas_sized(list: &mut List) {
    const SHAPE: [usize; 3] = [33, 264, 124];
    for types @ [dtype, activations] in
        [[F32, F32], [F32, F16], [F16, F32], [F16, F16], [BF16, F32], [BF16, BF16]]
    {
        list.problem(Small, format!("matmul for a library: {dtype} by {activations}"), move |rng| {
            Problem::batched_matmul(rng, types, SHAPE, [1, 1], [1, 1])
        });
    }
    list.problem(Small, "matmul for a library: f16, broadcast, padded and permuted", |rng| {
        Problem::batched_matmul(rng, [F16, F32], SHAPE, [1, 1], [2, 1])?
            .viewed(0, Gaps(8))?
            .viewed(1, Permuted)
    });
    for shape in [[7, 64, 64], [33, 160, 160]] {
        list.problem(
            Small,
            format!("matmul f32 {}: a rotation of heads, padded", label(shape)),
            move |rng| Problem::matmul(rng, F32, shape)?.viewed(0, Gaps(4))?.viewed(1, Gaps(8)),
        );
    }
    // The skinny matrices of MoE routers are left to a kernel of our own.
    for (size, shape) in [(Small, [19, 1028, 35]), (Medium, [333, 2880, 32]), (Medium, [512, 2048, 511])] {
        list.problem(size, format!("matmul f32 {}: skinny, padded", label(shape)), move |rng| {
            Problem::matmul(rng, F32, shape)?.viewed(0, Gaps(4))?.viewed(1, Gaps(8))
        });
    }
    for (size, dtype, shape) in
        [(Small, F16, [17, 4136, 16]), (Small, BF16, [17, 4136, 16]), (Medium, F16, [100, 14336, 64])]
    {
        let name = format!("matmul for a library: {dtype} {}, downcast in several passes", label(shape));
        list.problem(size, name, move |rng| Problem::matmul(rng, dtype, shape));
    }
    list.problem(Medium, "matmul for a library: bf16 in batches", |rng| {
        Problem::batched_matmul(rng, [BF16, F32], [130, 512, 512], [2, 2], [2, 2])?.viewed(0, Permuted)
    });
}

/// More than a card's grid or scratch takes at once.
fn add_several_passes(list: &mut List) {
    for dtype in [F16, Q4_0] {
        list.problem(Medium, format!("matmul {dtype}: 70000 matrices"), move |rng| {
            Problem::batched_matmul(rng, [dtype, F32], [1, 32, 2], [700, 50], [1, 2])
        });
        list.problem(Medium, format!("matmul {dtype}: over a million rows"), move |rng| {
            Problem::matmul(rng, dtype, [1_100_000, 32, 4])
        });
        list.problem(Medium, format!("matmul_id {dtype}: over a million rows"), move |rng| {
            Problem::matmul_id(
                rng,
                dtype,
                [140_000, 32, 4],
                Experts { count: 16, used: 8, share_input: true },
            )
        });
    }
}

fn add_experts(list: &mut List) {
    let mut add = |size, dtype, shape, count, used, share_input| {
        let inputs = if share_input { "one input" } else { "own inputs" };
        let name = format!("matmul_id {dtype} {}, {used} of {count} experts, {inputs}", label(shape));
        list.problem(size, name, move |rng| {
            Problem::matmul_id(rng, dtype, shape, Experts { count, used, share_input })?
                .edited(2, |ids| ids[1..3].copy_from_slice(&[-1, count as i32]))
                .viewed(2, Gaps(count - used))
        });
    };
    for (index, dtype) in weight_types().enumerate() {
        add(Small, dtype, [2, ragged(dtype, 96), 9], 5, 3, index % 2 == 0);
        add(Small, dtype, [34, ragged(dtype, 32), 11], 3, 2, index % 2 == 1);
    }
    add(Small, Q4_0, [100, 32, 70], 2, 2, true);
    add(Small, F8_E4M3, [2, 128, 9], 5, 3, true);
    add(Small, F8_E4M3, [34, 96, 11], 3, 2, false);
    // Qwen3-30B-A3B's experts, and a quarter of gpt-oss-20b's.
    for tokens in [1, 256] {
        add(Medium, Q4_K, [tokens, 2048, 768], 128, 8, true);
        add(Medium, Q6_K, [tokens, 768, 2048], 128, 8, false);
        add(Medium, F16, [tokens, 2048, 768], 16, 8, true);
        add(Medium, MXFP4, [tokens, 2880, 2880], 8, 4, true);
    }
    let experts = |count, used| Experts { count, used, share_input: true };
    for tokens in [1, 40] {
        let name =
            format!("matmul_id {tokens} tokens: one row for the last of 128 experts, none for the rest");
        list.problem(Small, name, move |rng| {
            Ok(Problem::matmul_id(rng, Q4_K, [tokens, 256, 5], experts(128, 8))?.edited(2, |ids| {
                ids.fill(-1);
                ids[7] = 127;
            }))
        });
    }
    for (size, shape @ [m, k, _], count) in [(Small, [12, 256, 9], 4), (Medium, [96, 512, 256], 32)] {
        let name = format!("matmul_id {}, {count} experts", label(shape));
        list.deterministic(size, &name, 4 * m * k + (1 << 15), move |rng| {
            Problem::matmul_id(rng, Q4_K, shape, experts(count, 4))
        });
    }
}

fn add_get_rows(list: &mut List) {
    for dtype in weight_types().chain([I32]) {
        list.problem(Small, format!("get_rows {dtype}, batched, padded and out of range"), move |rng| {
            Problem::get_rows(rng, dtype, [ragged(dtype, 290), 5, 2, 2], 3)?
                .edited(1, |indices| indices[..5].copy_from_slice(&[4, -1, 5, i32::MAX, i32::MIN]))
                .viewed(0, Gaps(1))?
                .viewed(1, Gaps(2))
        });
    }
    for (size, dtype, table, rows) in [
        (Small, F32, [1, 128, 9, 1], 8),
        (Medium, F32, [1, 128, 70_000, 1], 8),
        (Medium, Q4_K, [4096, 32_000, 1, 1], 512),
    ] {
        list.problem(size, format!("get_rows {dtype} {rows} of {table:?}"), move |rng| {
            Problem::get_rows(rng, dtype, table, rows)
        });
    }
}
