//! Q8_0 and Q4_0 products err only by rounding each activation to its block's grid, and by F32 sums.

use bytemuck::pod_collect_to_vec;
use fastrand::Rng;
use gyre_ops::blocks::{Block, BlockQ4_0, BlockQ8_0};
use gyre_ops::convrot::quantize;
use gyre_ops::{DType, Op};
use half::f16;
use proptest::prelude::*;

use crate::harness::{Node, Tensor, activations, floats, random_bytes, seeded};

const TYPES: [DType; 2] = [DType::Q8_0, DType::Q4_0];

/// Blocks of both types start with their scale.
fn random_weights(rng: &mut Rng, dtype: DType, shape: [usize; 4]) -> Tensor {
    let mut bytes = random_bytes(rng, shape.iter().product::<usize>() / 32 * dtype.block_bytes());
    for block in bytes.chunks_mut(dtype.block_bytes()) {
        block[..2].copy_from_slice(&f16::from_f32((rng.f32() - 0.5) / 16.0).to_ne_bytes());
    }
    Tensor::new(dtype, &shape, &bytes)
}

fn largest_weight(weights: &Tensor) -> f32 {
    fn largest<B: Block>(bytes: &[u8]) -> f32 {
        let blocks: Vec<B> = pod_collect_to_vec(bytes);
        blocks.iter().flat_map(|block| (0..B::VALUES).map(|at| block.value(at).abs())).fold(0.0, f32::max)
    }
    match weights.desc.dtype() {
        DType::Q8_0 => largest::<BlockQ8_0>(&weights.bytes),
        _ => largest::<BlockQ4_0>(&weights.bytes),
    }
}

/// Each value as its block's nearest code times the block's F32 scale.
fn on_the_grid(values: &[f32]) -> Vec<f32> {
    let round = |block| {
        let mut codes = [0; 32];
        let scale = quantize(block, &mut codes);
        codes.map(|code| f32::from(code) * scale)
    };
    values.chunks(32).flat_map(round).collect()
}

/// The device on `values` must match the F64 reference on their rounded form, to F32's precision.
fn check(weights: Tensor, shape: [usize; 4], values: &[f32], scatter: bool) {
    let (outputs, largest) = (weights.desc.shape()[1], largest_weight(&weights));
    let rounded = Tensor::new(DType::F32, &shape, &on_the_grid(values));
    let expected = floats(&Node::new(Op::MatMul, vec![weights.clone(), rounded]).reference());
    let bounds: Vec<f32> = values
        .chunks(shape[0])
        .map(|row| 1e-6 * largest * row.iter().map(|x| x.abs()).sum::<f32>())
        .collect();

    let inputs = [weights, Tensor::new(DType::F32, &shape, values)];
    let node =
        Node::new(Op::MatMul, inputs.map(|input| if scatter { input.scattered() } else { input }).to_vec());
    for (isa, actual) in node.on_every_tier() {
        for (at, (actual, expected)) in floats(&actual).into_iter().zip(&expected).enumerate() {
            let close = (actual - expected).abs() <= bounds[at / outputs];
            assert!(close, "{isa}: {}[{at}] is {actual}, not {expected}", node.signature);
        }
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn ragged_batched_and_strided_shapes_are_right(
        dtype in prop::sample::select(TYPES.to_vec()),
        rows in prop_oneof![1..5_usize, 1..20_usize],
        blocks in 1..24_usize,
        outputs in prop_oneof![1..20_usize, 1..150_usize],
        [planes, volumes, plane_uses, volume_uses] in prop::array::uniform4(1..3_usize),
        scatter: bool,
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let shape = [32 * blocks, rows, planes * plane_uses, volumes * volume_uses];
        let weights = random_weights(rng, dtype, [32 * blocks, outputs, planes, volumes]);
        check(weights, shape, &activations(rng, shape.iter().product()), scatter);
    }
}

#[test]
fn shapes_that_outgrow_a_pass_or_one_thread_are_right() {
    let rng = &mut Rng::with_seed(1);
    for dtype in TYPES {
        for (rows, depth, outputs) in
            [(7, 2080, 70), (5, 14_336, 35), (1, 1056, 1003), (3, 4128, 301), (200, 1024, 40)]
        {
            let weights = random_weights(rng, dtype, [depth, outputs, 1, 1]);
            check(weights, [depth, rows, 1, 1], &activations(rng, rows * depth), false);
        }
    }
}

#[test]
fn activations_beyond_f16_and_extreme_codes_are_right() {
    let scale = f16::ONE;
    let q8_0 = [-128, 127].map(|code| BlockQ8_0 { scale, codes: [code; 32] });
    let q4_0 = [0x00, 0xff].map(|code| BlockQ4_0 { scale, codes: [code; 16] });
    for weights in [Tensor::new(DType::Q8_0, &[32, 2], &q8_0), Tensor::new(DType::Q4_0, &[32, 2], &q4_0)] {
        let values: Vec<f32> = [2100.0, -1e7, 1e7, 0.0, 1e30, -1e-9].iter().flat_map(|&x| [x; 32]).collect();
        for rows in [3, 6] {
            check(weights.clone(), [32, rows, 1, 1], &values[..32 * rows], false);
        }
    }
}

#[test]
fn tiny_activations_lose_less_than_with_f16_scales() {
    let rng = &mut Rng::with_seed(2);
    // Scales this small lose bits in F16, which is how ggml's CPU backend stores them.
    let values: Vec<f32> = activations(rng, 16 * 512).iter().map(|x| x * 1e-4).collect();
    let round = |block| {
        let mut codes = [0; 32];
        let scale = f16::from_f32(quantize(block, &mut codes)).to_f32();
        codes.map(|code| f32::from(code) * scale)
    };
    let as_ggml: Vec<f32> = values.chunks(32).flat_map(round).collect();
    for dtype in TYPES {
        let weights = random_weights(rng, dtype, [512, 64, 1, 1]);
        let node =
            |x: &[f32]| Node::new(Op::MatMul, vec![weights.clone(), Tensor::new(DType::F32, &[512, 16], x)]);
        let exact = floats(&node(&values).reference());
        let error =
            |bytes: &[u8]| floats(bytes).iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
        let peer = error(&node(&as_ggml).reference());
        for (isa, actual) in node(&values).on_every_tier() {
            assert!(error(&actual) <= peer, "{isa}, {dtype}: {} against {peer}", error(&actual));
        }
    }
}
