//! Cases whose ragged shapes come from the seed, so that each seed tries edges that no list has.

use super::*;
use crate::AttentionLayer;

/// An inexact result is verified relative to the largest of its row, which among fewer may be a sum that cancels.
const FEWEST_OUTPUTS: usize = 9;

/// From 1 to below `2^bits`. Every order of magnitude is as likely, since each has kernels of its own.
fn extent(rng: &mut Rng, bits: u32) -> usize {
    let least = 1 << rng.u32(..bits);
    rng.usize(least..2 * least)
}

fn group(rng: &mut Rng) -> usize {
    Group::ALL[rng.usize(..Group::ALL.len())].size()
}

pub fn add(list: &mut List) {
    for (size, label, bits) in [(Small, "small", 6), (Medium, "medium", 10)] {
        let name = |start: &str| format!("{start} in a {label} shape from the seed");
        // M, a K that `unit` divides, and N.
        let shape = move |rng: &mut Rng, unit: usize| {
            [extent(rng, bits), (8 * extent(rng, bits)).next_multiple_of(unit), extent(rng, bits)]
        };
        let wide_shape = move |rng: &mut Rng, unit: usize| {
            let [rows, k, n] = shape(rng, unit);
            [rows, k, n + FEWEST_OUTPUTS - 1]
        };
        list.problem(size, name("quantize_convrot"), move |rng| {
            let group = group(rng);
            let [rows, k, _] = shape(rng, group);
            Problem::quantize(rng, rows, k, group)
        });
        list.problem(size, name("matmul_int8"), move |rng| {
            let group = group(rng);
            Linear { packed: rng.bool(), bias: rng.bool(), ..Linear::new(shape(rng, group), group) }
                .problem(rng)
        });
        list.problem(size, name("w4a8"), move |rng| {
            let group = W4a8::GROUPS[rng.usize(..W4a8::GROUPS.len())];
            W4a8Layer { zero_points: rng.bool(), ..W4a8Layer::new(wide_shape(rng, group), group) }
                .problem(rng)
        });
        for dtype in [DType::F16, DType::Q4_0, DType::Q8_0, DType::Q4_K, DType::Q6_K] {
            list.problem(size, name(&format!("matmul {dtype}")), move |rng| {
                let [rows, k, n] = wide_shape(rng, 1);
                Problem::matmul(rng, dtype, [rows, ragged(dtype, k), n])
            });
        }
        list.problem(size, name("attention"), move |rng| {
            let (width, heads) = (64 << rng.u32(..2), [2 * rng.usize(1..=3), 2]);
            let layer = AttentionLayer::new(width, heads, extent(rng, bits - 1), extent(rng, bits + 1));
            layer.with(|op| op.mask = rng.bool()).problem(rng)
        });
    }
}
