//! W4A8 keeps the tolerance that the manual states.

use fastrand::Rng;
use gyre_ops::convrot::quantize;
use gyre_ops::formats::nibble;
use gyre_ops::w4a8::{DEFAULT_ZERO_POINT, Inputs, MAX_ZERO_POINT};
use gyre_ops::{DType, Op, W4a8};
use half::f16;
use proptest::prelude::*;

use crate::harness::{Node, Tensor, activations, floats, random_bytes, seeded};

/// The share of the sum of its terms' magnitudes by which an output may differ from the reference.
const TOLERANCE: f32 = 1e-5;

struct Layer {
    op: W4a8,
    /// Inputs, outputs and experts.
    shape: [usize; 3],
    quants: Vec<u8>,
    scales: Vec<f16>,
    f32_scales: bool,
    zero_points: Vec<u8>,
    bias: Vec<f32>,
}

impl Layer {
    /// Scales have both signs, and some zero points are out of range.
    fn random(rng: &mut Rng, op: W4a8, shape: [usize; 3]) -> Layer {
        let weights: usize = shape.iter().product();
        Layer {
            op,
            shape,
            quants: random_bytes(rng, weights / 2),
            scales: (0..weights / op.group).map(|_| f16::from_f32((rng.f32() - 0.5) / 16.0)).collect(),
            f32_scales: rng.bool(),
            zero_points: (0..weights / op.group)
                .map(|_| if rng.u8(..) < 8 { 255 } else { rng.u8(..=16) })
                .collect(),
            bias: activations(rng, shape[1] * shape[2]),
        }
    }

    /// The sum of the magnitudes of the terms that make one output.
    fn magnitude(&self, weight_row: usize, x: &[f32]) -> f32 {
        let term = |(index, values): (usize, &[f32])| {
            let group = weight_row * (x.len() / self.op.group) + index;
            let zero = if self.op.zero_points {
                self.zero_points[group].min(MAX_ZERO_POINT)
            } else {
                DEFAULT_ZERO_POINT
            };
            let mut quants = [0; 128];
            let scale = quantize(values, &mut quants) * self.scales[group].to_f32().abs();
            let weight = |at: usize| nibble(&self.quants, group * self.op.group + at).abs_diff(zero);
            (0..self.op.group)
                .map(|at| f32::from(weight(at)) * f32::from(quants[at].abs()) * scale)
                .sum::<f32>()
        };
        x.chunks(self.op.group).enumerate().map(term).sum::<f32>()
            + if self.op.bias { self.bias[weight_row].abs() } else { 0.0 }
    }

    /// `ids` has `used` choices for each token. `values` has a row for each token, or for each choice.
    fn check(&self, values: &[f32], ids: &[i32], used: usize) {
        let [k, n, experts] = self.shape;
        let (tokens, rows) = (ids.len() / used, values.len() / k);
        let per_group = [k / self.op.group, n, experts];
        let wide_scales: Vec<f32> = self.scales.iter().map(|scale| scale.to_f32()).collect();
        let inputs = Inputs {
            codes: Tensor::new(DType::U8, &[k / 2, n, experts], &self.quants),
            activations: Tensor::new(DType::F32, &[k, rows / tokens, tokens], values),
            scales: match self.f32_scales {
                true => Tensor::new(DType::F32, &per_group, &wide_scales),
                false => Tensor::new(DType::F16, &per_group, &self.scales),
            },
            zero_points: self.op.zero_points.then(|| Tensor::new(DType::U8, &per_group, &self.zero_points)),
            bias: self.op.bias.then(|| Tensor::new(DType::F32, &[n, experts], &self.bias)),
            expert_ids: self.op.experts.then(|| Tensor::new(DType::I32, &[used, tokens], ids)),
        };
        let bound = |at: usize| {
            let (row, column) = (at / n, at % n);
            let x = &values[row / (ids.len() / rows) * k..][..k];
            let expert = usize::try_from(ids[row]).ok().filter(|&expert| expert < experts);
            expert.map_or(0.0, |expert| TOLERANCE * self.magnitude(expert * n + column, x))
        };
        let bounds: Vec<f32> = (0..ids.len() * n).map(bound).collect();
        Node::new(Op::W4a8(self.op), inputs.into_vec()).assert_within(&bounds);
    }
}

prop_compose! {
    fn any_op(experts: bool)(
        group in prop::sample::select(W4a8::GROUPS.to_vec()),
        zero_points: bool,
        bias: bool,
    ) -> W4a8 {
        W4a8 { group, zero_points, bias, experts }
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn dense_layers_are_right(
        op in any_op(false),
        rows in prop_oneof![1..5_usize, 1..20_usize],
        groups in 1..8_usize,
        n in 1..80_usize,
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let k = groups * op.group;
        Layer::random(rng, op, [k, n, 1]).check(&activations(rng, rows * k), &vec![0; rows], 1);
    }

    #[test]
    fn expert_layers_are_right(
        op in any_op(true),
        (tokens, used, experts) in (1..12_usize, 1..4_usize, 1..6_usize),
        groups in 1..4_usize,
        n in 1..70_usize,
        shared_rows: bool,
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let k = groups * op.group;
        let ids: Vec<i32> = (0..tokens * used).map(|_| rng.i32(-1..=experts as i32)).collect();
        let values = activations(rng, k * if shared_rows { tokens } else { ids.len() });
        Layer::random(rng, op, [k, n, experts]).check(&values, &ids, used);
    }
}

#[test]
fn layers_that_outgrow_a_k_tile_or_one_thread_are_right() {
    let rng = &mut Rng::with_seed(1);
    let op = W4a8 { group: 64, zero_points: true, bias: true, experts: true };
    let layer = Layer::random(rng, op, [4160, 70, 4]);
    layer.check(&activations(rng, 5 * 4160), &[3, 0, 3, 1, 3, 1, 3, -1, 3, 1], 2);
}

#[test]
fn an_expert_that_straddles_two_packing_buffers_is_right() {
    let rng = &mut Rng::with_seed(3);
    let op = W4a8 { group: 128, zero_points: true, bias: false, experts: true };
    let ids: Vec<i32> = (0..450).map(|choice| choice % 3).collect();
    Layer::random(rng, op, [16_384, 2, 3]).check(&activations(rng, 9 * 16_384), &ids, 50);
}

#[test]
fn only_the_last_of_many_experts_is_chosen() {
    let rng = &mut Rng::with_seed(2);
    let layer =
        Layer::random(rng, W4a8 { group: 32, zero_points: true, bias: true, experts: true }, [96, 5, 128]);
    layer.check(&activations(rng, 96), &[-1, -1, -1, 127, -1, 128, i32::MAX, i32::MIN], 8);
    layer.check(&activations(rng, 96), &[-1; 8], 8);
}

#[test]
fn the_largest_sums_keep_their_signs() {
    for (quant, zero, rows) in [(0xff, 0, 1), (0xff, 0, 6), (0x00, 16, 1), (0x00, 16, 6)] {
        let inputs = vec![
            Tensor::new(DType::U8, &[64, 2], &[quant as u8; 128]),
            Tensor::new(DType::F32, &[128, rows], &vec![127.0_f32; 128 * rows]),
            Tensor::new(DType::F32, &[1, 2], &[0.5_f32, -0.5]),
            Tensor::new(DType::U8, &[1, 2], &[zero as u8; 2]),
        ];
        let node =
            Node::new(Op::W4a8(W4a8 { group: 128, zero_points: true, bias: false, experts: false }), inputs);
        let expected = (((quant & 15) - zero) * 127 * 64) as f32;
        for (isa, actual) in node.on_every_level() {
            assert_eq!(floats(&actual), [expected, -expected].repeat(rows), "{isa}");
        }
    }
}
