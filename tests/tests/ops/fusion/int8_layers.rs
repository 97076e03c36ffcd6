//! The layers of a language model with INT8 ConvRot weights, and the steps that each must fuse into.

use std::sync::Arc;

use gyre::{DType, Function, Group, Int8Preference, Op, Rope, RopeMode, Value};
use gyre_ops::convrot::Scales;
use gyre_ops::four_bit::WeightFormat;
use gyre_tests::sim::Simulator;

use super::Sample;
use super::blocks::{ONE_QUANTIZER, diffusion_block};
use super::scalar::Scalar;
use crate::subjects::{self, Subject};

const WIDTH: usize = 256;
const HEAD: usize = 64;

impl Sample {
    fn biased(&mut self, x: Value) -> Value {
        let bias = self.floats(&[self.desc(x).width()]);
        self.map(Function::Add, &[x, bias])
    }

    fn int8_experts(&mut self, x: Value, ids: Value, columns: usize, experts: usize) -> Value {
        let k = self.desc(x).width();
        let weights = self.noise(DType::I8, &[k, columns, experts], 1.0);
        let scales = self.noise(DType::F32, &[columns * experts], 0.02 / (k as f32).sqrt());
        self.apply(
            Op::MatMulIdInt8 { group: Group::largest_dividing(k).unwrap() },
            &[weights, x, ids, scales],
        )
    }
}

/// The norm, Q, K and V with their biases, RoPE and the writes to the cache.
fn attention_inputs(tokens: usize) -> Sample {
    let mut s = Sample::new(1, ONE_QUANTIZER);
    let numbers: Vec<i32> = (0..tokens as i32).collect();
    let [positions, indices] =
        [(); 2].map(|()| s.given(DType::I32, &[tokens], bytemuck::cast_slice(&numbers)));
    let x = s.floats(&[WIDTH, tokens]);
    let x = s.norm(x);
    let [q, k] = [3, 1].map(|heads| {
        let y = s.int8(x, heads * HEAD);
        let y = s.biased(y);
        let y = s.reshape(y, &[HEAD, heads, tokens]);
        s.apply(Op::Rope(Rope::new(RopeMode::Halves, 32, 1e4)), &[y, positions])
    });
    let v = s.int8(x, HEAD);
    for rows in [s.reshape(k, &[HEAD, tokens]), s.biased(v)] {
        let cache = s.noise(DType::F16, &[HEAD, tokens + 3], 1.0);
        let cache = s.apply(Op::SetRows, &[rows, indices, cache]);
        s.output(cache);
    }
    s.output(q);
    s
}

fn gate_and_up(tokens: usize) -> Sample {
    let mut s = Sample::new(2, ONE_QUANTIZER);
    let x = s.floats(&[WIDTH, tokens]);
    let x = s.norm(x);
    let gate_and_up = [(); 2].map(|()| s.int8(x, 72));
    let y = s.map(Function::SWIGLU, &gate_and_up);
    s.output(y);
    s
}

/// With no norm and no GLU, fusing changes no bit. Each matmul has its bias as an input, as a checkpoint's do.
fn exact_layers(tokens: usize) -> Sample {
    let mut s = Sample::new(3, 0.0);
    let matmul = |s: &mut Sample, x| {
        let (weights, scales) =
            (s.noise(DType::I8, &[WIDTH, WIDTH], 1.0), s.noise(DType::F32, &[WIDTH], 1e-3));
        let bias = s.floats(&[WIDTH]);
        s.apply(Op::MatMulInt8 { group: Group::new(64).ok() }, &[weights, x, scales, bias])
    };
    let x = s.floats(&[WIDTH, tokens]);
    let [first, second] = [(); 2].map(|()| matmul(&mut s, x));
    let y = matmul(&mut s, first);
    let y = s.map(Function::Add, &[y, second]);
    s.output(y);
    s
}

/// A four-bit matmul and an INT8 one of the same activations, which are then added.
fn mixed_widths() -> Sample {
    let mut s = Sample::new(5, 0.0);
    let x = s.floats(&[WIDTH, 5]);
    let results = [WeightFormat::Int4, WeightFormat::Int8].map(|format| {
        let weights = s.noise(DType::I8, &[WIDTH / format.per_byte(), 24], 1.0);
        let scales = s.noise(DType::F32, &[24], 1e-3);
        s.apply(Scales { format, ..Scales::USUAL }.op(Group::new(64).ok()), &[weights, x, scales])
    });
    let y = s.map(Function::Add, &results);
    s.output(y);
    s
}

fn experts(tokens: usize) -> Sample {
    let (mut s, count, used) = (Sample::new(4, 4.0 * ONE_QUANTIZER), 6, 2);
    let ids: Vec<i32> = (0..used * tokens).map(|_| s.rng.i32(-1..count as i32)).collect();
    let (ids, x) =
        (s.given(DType::I32, &[used, tokens], bytemuck::cast_slice(&ids)), s.floats(&[WIDTH, tokens]));
    let x = s.norm(x);
    let x = s.reshape(x, &[WIDTH, 1, tokens]);
    let gate_and_up = [(); 2].map(|()| s.int8_experts(x, ids, 64, count));
    let y = s.map(Function::SWIGLU, &gate_and_up);
    let y = s.int8_experts(y, ids, 40, count);
    s.output(y);
    s
}

fn check_layers(device: &Subject) {
    for tokens in [1, 5, 70] {
        let steps = |sample: Sample| sample.check(device, &format!("{tokens} tokens")).0;
        let (cache, exact): (&[_], &[_]) = match tokens {
            1 => (&["linear", "rope_cache"], &["linear", "linear"]),
            _ => (
                &["linear", "last_rows", "rope_cache"],
                &["linear", "quantize_convrot", "matmul_int8_epilogue"],
            ),
        };
        assert_eq!(steps(attention_inputs(tokens)), cache);
        assert_eq!(steps(gate_and_up(tokens)), ["linear"]);
        assert_eq!(steps(exact_layers(tokens)), exact);
        assert_eq!(steps(experts(tokens)), ["linear", "matmul_id_int8"]);
    }
}

#[test]
fn each_layer_means_what_its_parts_mean() {
    let reference = Subject { name: "the reference".into(), device: Arc::new(Scalar::new()) };
    check_layers(&reference);
    // Only with few rows does a layer take activations from an expression that could have packed them.
    for (tokens, layers) in [(1, 4), (64, 1), (65, 0)] {
        let steps = diffusion_block(256, 256, tokens).check(&reference, "a diffusion block").0;
        assert_eq!(steps.iter().filter(|&&step| step == "linear").count(), layers, "{steps:?}");
    }
}

#[test]
fn layers_fuse_on_a_simulated_card() {
    check_layers(&subjects::simulated(&Simulator::new("sm_86"), Int8Preference::Tensor));
}

#[test]
fn layers_fuse_on_real_cards() {
    subjects::real_routes().iter().take(1).for_each(check_layers);
}

#[test]
fn a_four_bit_matmul_shares_packed_activations_and_takes_an_epilogue() {
    let steps = mixed_widths().check(&subjects::cpu_tiers()[0], "mixed widths").0;
    assert_eq!(steps, ["quantize_convrot", "matmul_int8", "matmul_int4_epilogue"]);
}

#[test]
fn the_cpu_packs_the_activations_of_a_layer_once() {
    let cpu = &subjects::cpu_tiers()[0];
    assert_eq!(gate_and_up(1).check(cpu, "gate and up").0[..3], ["formula", "matmul_int8", "matmul_int8"]);
    assert_eq!(
        experts(5).check(cpu, "experts").0.iter().filter(|&&step| step == "matmul_id_int8").count(),
        3
    );
}
