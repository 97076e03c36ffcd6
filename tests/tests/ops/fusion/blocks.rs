//! Transformer blocks as the hosts write them, and the steps that each must fuse into.

use std::sync::Arc;

use gyre::{
    Attention, DType, Function, Group, Int8Preference, Op, Reduction, Rope, RopeMode, SoftMax, Unary, Value,
};
use gyre_tests::sim::Simulator;

use super::Sample;
use super::scalar::Scalar;
use crate::subjects::{self, Subject};

const HEAD: usize = 64;
/// The last bit of a norm can flip an 8-bit quant of the matmul after it.
pub(super) const ONE_QUANTIZER: f32 = 2e-3;
/// Once a quant has flipped, each later quantizer rounds that row anew. The two runs then differ by their noise: about
/// 1% for each of four, and five times that at the worst of millions of values, whose largest is itself four times
/// a typical one. [`stages`] holds each fused expression to its own rounding.
const CHAINED_QUANTIZERS: f32 = 4e-2;

impl Sample {
    pub(super) fn norm(&mut self, x: Value) -> Value {
        let (normed, width) =
            (self.apply(Op::Reduce(Reduction::RmsNorm { epsilon: 1e-5 }), &[x]), self.desc(x).width());
        let weights = self.floats(&[width]);
        self.map(Function::Mul, &[normed, weights])
    }

    fn scale(&mut self, x: Value, factor: f32) -> Value {
        self.map(Function::Scale { factor, offset: 0.0 }, &[x])
    }

    pub(super) fn int8(&mut self, x: Value, columns: usize) -> Value {
        let k = self.desc(x).width();
        let weights = self.noise(DType::I8, &[k, columns], 1.0);
        let scales = self.noise(DType::F32, &[columns], 0.02 / (k as f32).sqrt());
        self.apply(Op::MatMulInt8 { group: Group::new(256).ok() }, &[weights, x, scales])
    }

    fn modulated(&mut self, x: Value) -> Value {
        let (normed, scale) = (self.norm(x), self.floats(&[self.desc(x).width()]));
        let change = self.map(Function::Mul, &[normed, scale]);
        self.map(Function::Add, &[normed, change])
    }

    fn gated_residual(&mut self, y: Value, x: Value) -> Value {
        let gate = self.floats(&[self.desc(x).width()]);
        let gated = self.map(Function::Mul, &[y, gate]);
        self.map(Function::Add, &[gated, x])
    }

    /// RoPE as stable-diffusion.cpp spells it, in copies and multiplications by a table of matrices.
    fn rotated_by_table(&mut self, x: Value, table: Value) -> Value {
        let [width, heads, tokens, _] = self.desc(x).shape();
        let by_head = self.permute(x, [0, 2, 1, 3]);
        let by_head = self.copy(by_head);
        let pairs = self.reshape(by_head, &[2, width / 2, tokens, heads]);
        let [halves, columns] = [pairs, table].map(|it| {
            let moved = self.permute(it, [1, 2, 3, 0]);
            self.copy(moved)
        });
        let [first, second] = [0, 1].map(|side| {
            let (half, column) = (self.slice(halves, 3, side, 1), self.slice(columns, 3, side, 1));
            let half = self.reshape(half, &[1, width / 2, tokens, heads]);
            let twice = self.apply(Op::Repeat { shape: [2, width / 2, tokens, heads] }, &[half]);
            self.map(Function::Mul, &[twice, column])
        });
        let sum = self.graph.apply_over(Op::Map(Function::Add), &[first, second], first).unwrap();
        self.reshape(sum, &[width, tokens, heads])
    }
}

/// Z-Image's block, and the start of the next.
pub fn diffusion_block(width: usize, hidden: usize, tokens: usize) -> Sample {
    let (mut s, heads) = (Sample::new(1, CHAINED_QUANTIZERS), width / HEAD);
    let (x, table) = (s.floats(&[width, tokens]), s.floats(&[2, 2, HEAD / 2, tokens]));
    let modulated = s.modulated(x);
    let qkv = s.int8(modulated, 3 * width);
    let qkv = s.reshape(qkv, &[HEAD, 3 * heads, tokens]);
    let [q, k, v] = [0, 1, 2].map(|part| s.slice(qkv, 1, part * heads, heads));
    let [q, k] = [q, k].map(|it| {
        let normed = s.norm(it);
        s.rotated_by_table(normed, table)
    });
    let v = s.permute(v, [0, 2, 1, 3]);
    let [k, v] = [k, s.copy(v)].map(|it| {
        let scaled = s.scale(it, 1.0 / 128.0);
        s.apply(Op::Copy { to: DType::F16 }, &[scaled])
    });
    let attended = s.apply(Op::Attention(Attention::new(16.0)), &[q, k, v]);
    let attended = s.scale(attended, 128.0);
    let attended = s.copy(attended);
    let attended = s.reshape(attended, &[width, tokens]);
    let y = s.int8(attended, width);
    let y = s.norm(y);
    let x = s.gated_residual(y, x);

    let modulated = s.modulated(x);
    let gate_and_up = [(); 2].map(|()| s.int8(modulated, hidden));
    let y = s.map(Function::SWIGLU, &gate_and_up);
    let y = s.scale(y, 1.0 / 128.0);
    let y = s.int8(y, width);
    let y = s.scale(y, 128.0);
    let y = s.norm(y);
    let x = s.gated_residual(y, x);
    s.output(x);
    s
}

/// Flux's MLP, with a layer norm before it, and a bias, a gate and a residual after each matmul.
pub fn gated_mlp(width: usize, tokens: usize) -> Sample {
    let mut s = Sample::new(2, CHAINED_QUANTIZERS);
    let x = s.floats(&[width, tokens]);
    let normed = s.apply(Op::Reduce(Reduction::LayerNorm { epsilon: 1e-6 }), &[x]);
    let y = s.int8(normed, 2 * width);
    let y = s.map(Function::Unary(Unary::Gelu), &[y]);
    let y = s.int8(y, width);
    let (y, bias) = (s.scale(y, 3.0), s.floats(&[width]));
    let y = s.map(Function::Add, &[y, bias]);
    let y = s.gated_residual(y, x);
    s.output(y);
    s
}

/// The fused pointwise expressions of [`diffusion_block`], each straight from inputs.
fn stages(width: usize, hidden: usize, tokens: usize) -> [Sample; 3] {
    let mut rotation = Sample::new(5, 1e-5);
    let (x, table) =
        (rotation.floats(&[HEAD, 2 * width / HEAD, tokens]), rotation.floats(&[2, 2, HEAD / 2, tokens]));
    let x = rotation.slice(x, 1, 1, width / HEAD);
    let x = rotation.norm(x);
    let y = rotation.rotated_by_table(x, table);
    rotation.output(y);

    let mut residual = Sample::new(6, ONE_QUANTIZER);
    let [y, x] = [(); 2].map(|()| residual.floats(&[width, tokens]));
    let y = residual.norm(y);
    let x = residual.gated_residual(y, x);
    let y = residual.modulated(x);
    let y = residual.int8(y, 64);
    [x, y].into_iter().for_each(|value| residual.output(value));

    let mut exact = Sample::new(7, 0.0);
    let gate_and_up = [(); 2].map(|()| exact.floats(&[hidden, tokens]));
    let y = exact.map(Function::SWIGLU, &gate_and_up);
    let y = exact.scale(y, 1.0 / 128.0);
    let y = exact.int8(y, width);
    let (y, bias, x) = (exact.scale(y, 128.0), exact.floats(&[width]), exact.floats(&[width, tokens]));
    let y = exact.map(Function::Add, &[y, bias]);
    let y = exact.gated_residual(y, x);
    exact.output(y);
    [rotation, residual, exact]
}

fn cache_write(mode: RopeMode, pairs: u32, has_norms: bool, tokens: usize) -> Sample {
    let mut s = Sample::new(3, 1e-3);
    // The last two tokens name one row.
    let indices: Vec<i64> = (0..tokens as i64)
        .map(|token| if token == 2 { -1 } else { (tokens as i64 - token).max(2) })
        .collect();
    let positions: Vec<i32> = (0..tokens as i32).map(|token| 1000 * token + 7).collect();
    let indices = s.given(DType::I64, &[tokens], bytemuck::cast_slice(&indices));
    let positions = s.given(DType::I32, &[tokens], bytemuck::cast_slice(&positions));
    let [q, k] = [7, 3].map(|heads| {
        let x = s.floats(&[HEAD, heads, tokens]);
        let x = if has_norms { s.norm(x) } else { x };
        s.apply(Op::Rope(Rope::new(mode, pairs, 1e4)), &[x, positions])
    });
    for rows in [s.reshape(k, &[3 * HEAD, tokens]), s.floats(&[300, tokens])] {
        let cache = s.noise(DType::F16, &[s.desc(rows).width(), tokens + 3], 1.0);
        let cache = s.apply(Op::SetRows, &[rows, indices, cache]);
        s.output(cache);
    }
    s.output(q);
    s
}

pub fn routed_experts(experts: usize, used: usize, is_sigmoid: bool, tokens: usize) -> Sample {
    let mut s = Sample::new(4, 1e-5);
    let logits = s.noise(DType::F32, &[experts, tokens], 3.0);
    let softmax =
        Op::Reduce(Reduction::SoftMax(SoftMax { scale: 1.0, max_bias: 0.0, mask: false, sinks: false }));
    let probabilities =
        s.apply(if is_sigmoid { Op::Map(Function::Unary(Unary::Sigmoid)) } else { softmax }, &[logits]);
    // Models that weigh by the sigmoid select with a bias.
    let bias = is_sigmoid.then(|| s.floats(&[experts]));
    let scores = bias.map_or(probabilities, |bias| s.map(Function::Add, &[probabilities, bias]));
    let order = s.apply(Op::ArgSort { descending: true, count: experts }, &[scores]);
    let (ids, table) = (s.slice(order, 0, 0, used), s.reshape(probabilities, &[1, experts, tokens]));
    let picked = s.apply(Op::GetRows, &[table, ids]);
    let picked = s.reshape(picked, &[used, tokens]);
    let sum = s.apply(Op::Reduce(Reduction::Sum), &[picked]);
    let sum = s.map(Function::Clamp { low: 6e-5, high: f32::INFINITY }, &[sum]);
    let weights = s.map(Function::Div, &[picked, sum]);
    let weights = s.reshape(weights, &[1, used, tokens]);

    let (matrices, x) = (s.floats(&[32, 16, experts]), s.floats(&[32, used, tokens]));
    let y = s.apply(Op::MatMulId, &[matrices, x, ids]);
    let y = s.map(Function::Mul, &[y, weights]);
    let mut total = s.floats(&[16, 1, tokens]);
    for expert in 0..used {
        let part = s.slice(y, 1, expert, 1);
        total = s.map(Function::Add, &[part, total]);
    }
    s.output(total);
    s
}

/// The experts of gpt-oss. With `swaps_ids`, the biases of up are another expert's.
fn biased_experts(tokens: usize, swaps_ids: bool) -> Sample {
    let mut s = Sample::new(10, ONE_QUANTIZER);
    let (experts, used, width) = (6, 2, 64);
    let (logits, x) = (s.floats(&[experts, tokens]), s.floats(&[width, 1, tokens]));
    let order = s.apply(Op::ArgSort { descending: true, count: experts }, &[logits]);
    let [ids, other_ids] = [0, used].map(|first| s.slice(order, 0, first, used));
    let layer = |s: &mut Sample, x, bias_ids| {
        let (weights, biases) =
            (s.noise(DType::F16, &[width, width, experts], 0.5), s.floats(&[width, experts]));
        let y = s.apply(Op::MatMulId, &[weights, x, ids]);
        s.apply(Op::AddRows, &[y, biases, bias_ids])
    };
    let (gate, up) = (layer(&mut s, x, ids), layer(&mut s, x, if swaps_ids { other_ids } else { ids }));
    let hidden = s.map(Function::ClampedSwiGlu { sharpness: 1.702, limit: 1.0, offset: 1.0 }, &[gate, up]);
    let y = layer(&mut s, hidden, ids);
    s.output(y);
    s
}

/// A GPU needs more than 64 tokens for these steps, since with fewer gate and up quantize their own input.
fn check_linear_blocks(card: &Subject, [width, hidden, tokens]: [usize; 3]) {
    let (pointwise, matmul, epilogue) = ("formula", "matmul_int8", "matmul_int8_epilogue");
    let attention = [pointwise, matmul, pointwise, pointwise, pointwise, "attention", pointwise, matmul];
    let has_glu = card.name.ends_with("mma") || card.name == "the reference";
    let gate_and_up: &[_] = if has_glu { &["matmul_int8_glu"] } else { &[matmul, matmul] };
    let block = [&attention[..], &[pointwise], gate_and_up, &[pointwise, epilogue, pointwise]].concat();
    assert_eq!(diffusion_block(width, hidden, tokens).check(card, "a diffusion block").0, block);
    assert_eq!(gated_mlp(width, tokens).check(card, "an MLP").0, [pointwise, matmul, pointwise, epilogue]);
    let steps = stages(width, hidden, tokens).map(|stage| stage.check(card, "a stage").0);
    assert_eq!(steps, [&[pointwise][..], &[pointwise, matmul], &[pointwise, epilogue]]);
}

/// Wan's queries, whose norm is over all heads and comes before the permutation of RoPE.
fn norm_over_heads(heads: usize, tokens: usize) -> Sample {
    let mut s = Sample::new(11, 1e-5);
    let (x, table) = (s.floats(&[HEAD * heads, tokens]), s.floats(&[2, 2, HEAD / 2, tokens]));
    let normed = s.norm(x);
    let normed = s.reshape(normed, &[HEAD, heads, tokens]);
    let rotated = s.rotated_by_table(normed, table);
    s.output(rotated);
    s
}

/// A 3-D VAE's way back from channels to pixels, after a norm.
fn channels_to_planes(channels: usize, pixels: usize) -> Sample {
    let mut s = Sample::new(12, 0.0);
    let (x, weights) = (s.floats(&[channels, pixels, 2]), s.floats(&[channels]));
    let scaled = s.map(Function::Mul, &[x, weights]);
    let planes = s.permute(scaled, [1, 2, 0, 3]);
    let planes = s.copy(planes);
    s.output(planes);
    s
}

/// Expert weights that are made in place, and are an output, must not be taken for logits.
fn expert_weights_in_place() -> Sample {
    let mut s = Sample::new(8, 1e-5);
    let logits = s.floats(&[16, 3]);
    let probabilities =
        s.graph.apply_over(Op::Map(Function::Unary(Unary::Sigmoid)), &[logits], logits).unwrap();
    let order = s.apply(Op::ArgSort { descending: true, count: 16 }, &[probabilities]);
    let (ids, table) = (s.slice(order, 0, 0, 4), s.reshape(probabilities, &[1, 16, 3]));
    let picked = s.apply(Op::GetRows, &[table, ids]);
    s.output(picked);
    s
}

#[test]
fn work_that_overwrote_its_input_is_not_done_again() {
    let card = Simulator::new("sm_86");
    let steps = expert_weights_in_place()
        .check(&subjects::simulated(&card, Int8Preference::Tensor), "expert weights in place")
        .0;
    assert_eq!(steps, ["unary", "argsort", "get_rows"]);
}

/// The second update may share the search of the first, and the third finds other indices at the same address.
#[test]
fn updates_share_the_search_for_repeated_rows_until_the_indices_change() {
    let mut s = Sample::new(9, 0.0);
    let [mut indices, others] = [[3, 0, 3, 1], [2, 2, 0, 2]]
        .map(|list: [i32; 4]| s.given(DType::I32, &[4], bytemuck::cast_slice(&list)));
    for update in 0..3 {
        if update == 2 {
            indices = s.graph.apply_over(Op::Copy { to: DType::I32 }, &[others], indices).unwrap();
        }
        let (rows, table) = (s.floats(&[70, 4]), s.floats(&[70, 5]));
        let table = s.apply(Op::SetRows, &[rows, indices, table]);
        s.output(table);
    }
    let steps = s.check(&subjects::simulated(&Simulator::new("sm_86"), Int8Preference::Tensor), "updates").0;
    assert_eq!(steps, ["last_rows", "set_rows", "set_rows", "copy", "last_rows", "set_rows"]);
}

fn check_blocks(card: &Subject, [width, hidden, tokens]: [usize; 3]) {
    check_linear_blocks(card, [width, hidden, tokens.max(65)]);
    for sample in [norm_over_heads(width / HEAD, tokens + 1), channels_to_planes(36, 12 * tokens)] {
        assert_eq!(sample.check(card, "a permutation").0, ["formula"]);
    }
    for (mode, pairs, has_norms) in [(RopeMode::Adjacent, 32, false), (RopeMode::Halves, 12, true)] {
        assert_eq!(
            cache_write(mode, pairs, has_norms, tokens).check(card, "a cache write").0,
            ["last_rows", "rope_cache"][usize::from(tokens == 1)..]
        );
    }
    for (experts, is_sigmoid) in [(128, false), (137, true)] {
        let ops = routed_experts(experts, 8, is_sigmoid, tokens).check(card, "experts").0;
        assert_eq!(ops, ["routing", "matmul_id", "formula"]);
    }
}

/// Of the GPUs, only Ampere and later have a GEMV for fused layers.
fn check_biased_experts(card: &Subject) {
    assert_eq!(biased_experts(5, false).check(card, "biased experts").0, ["argsort", "linear", "linear"]);
    assert!(biased_experts(5, true).check(card, "other biases").0.contains(&"add_rows"));
}

#[test]
fn blocks_fuse_into_few_steps_on_every_cpu_tier() {
    subjects::cpu_tiers().iter().for_each(|tier| check_linear_blocks(tier, [256, 768, 21]));
}

#[test]
fn each_fused_op_means_what_its_parts_mean() {
    let reference = Subject { name: "the reference".into(), device: Arc::new(Scalar::new()) };
    check_blocks(&reference, [256, 768, 5]);
    check_biased_experts(&reference);
}

#[test]
fn blocks_fuse_into_few_steps_on_a_simulated_card() {
    let simulator = Simulator::new("sm_86");
    let card = subjects::simulated(&simulator, Int8Preference::Tensor);
    check_blocks(&card, [256, 768, 5]);
    check_biased_experts(&card);
}

#[test]
fn blocks_fuse_into_few_steps_on_real_cards() {
    for (route, card) in subjects::real_routes().iter().enumerate() {
        check_blocks(card, [256, 768, 133]);
        if route == 0 {
            [[3840, 10240, 1035], [1024, 15360, 1]].into_iter().for_each(|sizes| check_blocks(card, sizes));
            check_biased_experts(card);
        }
    }
}
