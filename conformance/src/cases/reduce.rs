//! Cases for norms, sums, softmax, sorting and RoPE.

mod sampling;

use gyre_ops::DType::{BF16, F16, F32, I32};
use gyre_ops::{Op, Reduction, Rope, RopeMode, SoftMax, Yarn};

use super::List;
use super::Size::{Medium, Small};
use crate::problem::data::Layout::{Dense, Gaps, Permuted, Transposed};
use crate::problem::data::{filled, holding};
use crate::random;

pub fn add(list: &mut List) {
    norms(list);
    softmaxes(list);
    rotations(list);
    argmaxes(list);
    sums(list);
    sampling::add(list);
    for (size, width, rows, count, descending) in [
        (Small, 128, 3, 128, true),
        (Small, 37, 5, 37, false),
        (Small, 300, 2, 8, true),
        (Small, 2049, 2, 2049, false),
        (Small, 8300, 1, 8000, true),
        (Small, 2500, 3, 1, false),
        (Small, 13_001, 2, 600, true),
        (Medium, 128, 4096, 128, true),
        (Medium, 262_144, 2, 262_144, true),
        (Medium, 262_144, 1, 40, true),
        (Medium, 160_000, 1, 2048, true),
        (Medium, 40_000, 300, 2051, true),
        (Medium, 3000, 2200, 3000, false),
    ] {
        let (op, result) = (Op::ArgSort { descending, count }, Dense.of(I32, [count, rows, 1, 1]));
        list.strided(size, format!("of {width} values with ties"), (op, result), move |rng| {
            let mut x: Vec<f32> =
                random::activations(rng, width * rows).iter().map(|x| (4.0 * x).round()).collect();
            x[..3].copy_from_slice(&[f32::NEG_INFINITY, f32::NAN, f32::INFINITY]);
            vec![holding(Gaps(3).of(F32, [width, rows, 1, 1]), &x)]
        });
    }
}

fn argmaxes(list: &mut List) {
    for (size, width, layout) in [
        (Small, 0, Gaps(1)),
        (Small, 1, Dense),
        (Small, 37, Permuted),
        (Small, 700, Gaps(3)),
        (Small, 16_500, Gaps(1)),
        (Medium, 151_936, Dense),
    ] {
        let (x, columns) = (layout.of(F32, [width, 3, 2, 1]), Dense.of(I32, [3, 2, 1, 1]));
        list.strided(
            size,
            format!("of {width} values with ties and NaNs"),
            (Op::ArgMax, columns),
            move |rng| {
                // The first rows have only NaNs, no finite number, and zeros of both signs as their largest values.
                let value = |at: usize| match (at / width, rng.u8(..8)) {
                    (0, _) | (_, 0) => f32::NAN,
                    (1, _) => f32::NEG_INFINITY,
                    (2, pick) => [0.0, -0.0, -1.0][usize::from(pick) % 3],
                    _ => rng.i32(-1 - width as i32 / 8..=width as i32 / 8) as f32,
                };
                vec![holding(x, &(0..x.values()).map(value).collect::<Vec<_>>())]
            },
        );
    }
}

fn norms(list: &mut List) {
    for (size, dtype, shape, layout) in [
        (Small, F32, [64, 3, 2, 1], Permuted),
        (Small, F32, [7, 5, 1, 1], Gaps(1)),
        (Small, F32, [1, 2, 1, 1], Dense),
        (Small, F32, [1100, 2, 1, 1], Dense),
        (Small, BF16, [261, 3, 1, 1], Gaps(3)),
        (Small, F16, [33, 3, 2, 1], Dense),
        (Medium, F32, [4096, 512, 1, 1], Dense),
        (Medium, F32, [128, 32, 2100, 1], Gaps(128)),
    ] {
        let x = layout.of(dtype, shape);
        // The shortest rows are shorter than the L2 norm's epsilon.
        for reduction in [
            Reduction::RmsNorm { epsilon: 1e-6 },
            Reduction::LayerNorm { epsilon: 1e-2 },
            Reduction::L2Norm { epsilon: 2.0 },
        ] {
            list.strided(size, format!("{layout:?}"), (Op::Reduce(reduction), x), move |rng| {
                vec![filled(rng, x)]
            });
        }
    }
}

fn sums(list: &mut List) {
    for (size, shape, layout, reductions) in [
        (Small, [0, 3, 2, 1], Gaps(2), &[Reduction::Sum, Reduction::Total][..]),
        (Small, [8, 3, 2, 1], Gaps(2), &[Reduction::Sum, Reduction::Mean, Reduction::CumSum]),
        (Small, [131, 5, 1, 1], Dense, &[Reduction::CumSum, Reduction::Total]),
        (Small, [700, 3, 2, 1], Gaps(2), &[Reduction::Sum, Reduction::CumSum]),
        (Small, [5000, 1, 1, 1], Dense, &[Reduction::CumSum]),
        (Small, [16_500, 2, 1, 1], Gaps(1), &[Reduction::Mean, Reduction::CumSum]),
        (Small, [33, 300, 2, 1], Transposed, &[Reduction::Total]),
        (Small, [1, 1, 1, 1], Dense, &[Reduction::Mean, Reduction::CumSum, Reduction::Total]),
        (Medium, [262_144, 1, 1, 1], Dense, &[Reduction::Total, Reduction::CumSum]),
        (Medium, [151_936, 100, 1, 1], Dense, &[Reduction::Sum, Reduction::Total, Reduction::CumSum]),
    ] {
        let x = layout.of(F32, shape);
        for op in reductions.iter().map(|&reduction| Op::Reduce(reduction)) {
            let result = op.output(&[x], None).expect("a case obeys its op's rules");
            // Positive, as a sum that cancels has no magnitude to measure its error against.
            list.strided(size, format!("of {x}"), (op, result), move |rng| {
                vec![holding(x, &random::scales(rng, x.values()))]
            });
        }
    }
}

fn softmaxes(list: &mut List) {
    for (size, shape, mask, max_bias, sinks) in [
        (Small, [128, 5, 1, 1], None, 0.0, false),
        (Small, [33, 2, 3, 1], None, 0.0, true),
        (Small, [77, 3, 6, 2], Some((F16, [4, 2, 1])), 8.0, true),
        (Small, [257, 3, 2, 1], Some((F32, [3, 2, 1])), 0.0, false),
        (Small, [16_500, 1, 2, 1], Some((F16, [1, 2, 1])), 8.0, true),
        (Medium, [262_144, 1, 1, 1], None, 0.0, false),
        (Medium, [1024, 128, 32, 1], Some((F32, [128, 1, 1])), 0.0, true),
        (Medium, [65537, 2, 8, 1], Some((F16, [64, 1, 1])), 8.0, false),
    ] {
        let options = SoftMax { scale: 0.7, max_bias, mask: mask.is_some(), sinks };
        let x = Dense.of(F32, shape);
        list.strided(
            size,
            format!("{options:?}"),
            (Op::Reduce(Reduction::SoftMax(options)), x),
            move |rng| {
                let mut inputs = vec![filled(rng, x)];
                inputs.extend(mask.map(|(dtype, [rows, heads, batches])| {
                    let desc = Dense.of(dtype, [shape[0], rows, heads, batches]);
                    let mut biases = random::values(desc.values(), || {
                        if rng.bool() { f32::NEG_INFINITY } else { -4.0 * rng.f32() }
                    });
                    biases[..shape[0]].fill(f32::NEG_INFINITY);
                    holding(desc, &biases)
                }));
                inputs.extend(sinks.then(|| filled(rng, Dense.of(F32, [shape[2], 1, 1, 1]))));
                inputs
            },
        );
    }
}

fn rotations(list: &mut List) {
    let plain = |mode, pairs| Rope::new(mode, pairs, 5e5);
    let yarn = Some(Yarn { share: 1.0, start: 8.1, end: 17.4 });
    let stretched =
        Rope { frequency_scale: 1.0 / 32.0, magnitude: 1.35, yarn, ..plain(RopeMode::Halves, 32) };
    for (size, rope, dtype, shape, layout, has_divisors) in [
        (Small, plain(RopeMode::Adjacent, 32), F32, [64, 3, 5, 2], Dense, true),
        (Small, stretched, F32, [64, 2, 5, 1], Permuted, false),
        (Small, Rope { frequency_scale: -1.0 / 32.0, ..stretched }, F32, [64, 2, 3, 1], Dense, false),
        (Small, Rope { first: 6, ..plain(RopeMode::Adjacent, 10) }, BF16, [41, 2, 3, 1], Dense, false),
        (Small, plain(RopeMode::Halves, 24), F16, [64, 3, 4, 1], Gaps(16), true),
        (Small, plain(RopeMode::Sections([4, 6, 6, 0]), 20), F32, [48, 2, 3, 1], Dense, false),
        (Small, plain(RopeMode::Interleaved([8, 5, 4, 3]), 24), F32, [48, 2, 3, 1], Dense, false),
        (Small, plain(RopeMode::Vision([5, 5, 4, 2]), 20), F32, [40, 2, 3, 1], Dense, true),
        (Medium, plain(RopeMode::Adjacent, 64), F32, [128, 28, 512, 1], Dense, true),
        (Medium, stretched, F16, [64, 8, 2048, 1], Gaps(64), false),
    ] {
        let x = layout.of(dtype, shape);
        list.strided(size, format!("{:?}, {layout:?}", rope.mode), (Op::Rope(rope), x), move |rng| {
            let count = shape[2] * if rope.mode.sections().is_some() { 4 } else { 1 };
            // A context shift rotates backward. In F32, an angle at the far end would be off by a radian.
            let positions = random::values(count, || (rng.i32(-1 << 20..1 << 24) >> rng.u8(..16)) as f32);
            let mut inputs = vec![filled(rng, x), holding(Dense.of(I32, [count, 1, 1, 1]), &positions)];
            let divisors = random::values(rope.pairs as usize, || 1.0 + 7.0 * rng.f32());
            inputs.extend(has_divisors.then(|| holding(Dense.of(F32, [divisors.len(), 1, 1, 1]), &divisors)));
            inputs
        });
    }
}
