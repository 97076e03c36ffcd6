//! Matmuls with float and GGUF weights err only by F32 accumulation and by their kernel's rounding of the activations.

use fastrand::Rng;
use gyre_conformance::Problem;
use gyre_cpu::Isa;
use gyre_ops::convrot::quantize;
use gyre_ops::formats::{BlockIq1M, BlockMxfp4, BlockQ8_0};
use gyre_ops::{DType, Op};
use half::{bf16, f16};
use proptest::prelude::*;

use crate::harness::{Node, Tensor, activations, floats, seeded};

fn types() -> Vec<DType> {
    [DType::FLOATS, DType::BLOCKS].concat()
}

fn random_weights(rng: &mut Rng, dtype: DType, shape: [usize; 4]) -> Tensor {
    Tensor::new(dtype, &shape, &Problem::get_rows(rng, dtype, shape, 1).unwrap().inputs[0])
}

fn largest_weight(weights: &Tensor) -> f32 {
    let mut values = vec![0.0; weights.desc.values()];
    weights.desc.dtype().decode(&weights.bytes, &mut values);
    values.into_iter().map(f32::abs).fold(0.0, f32::max)
}

/// Each value as its nearest quant times its block's F32 scale.
fn requantized(values: &[f32]) -> Vec<f32> {
    let round = |block| {
        let mut quants = [0; 32];
        let scale = quantize(block, &mut quants);
        quants.map(|quant| f32::from(quant) * scale)
    };
    values.chunks(32).flat_map(round).collect()
}

/// Whether an ISA level multiplies BF16 weights by BF16 activations on this processor.
fn pairs_bf16(isa: Isa) -> bool {
    #[cfg(target_arch = "x86_64")]
    let is_able = is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    let is_able = false;
    is_able && isa == Isa::Avx512Vnni
}

/// The device on `values` must match the F64 reference on their rounded form, to F32's precision.
fn check(weights: Tensor, shape: [usize; 4], values: &[f32], scatter: bool) {
    let (n, largest) = (weights.desc.shape()[1], largest_weight(&weights));
    let rounded = if weights.desc.dtype().is_block() { &requantized(values) } else { values };
    let reference = |values: &[f32]| {
        floats(
            &Node::new(Op::MatMul, vec![weights.clone(), Tensor::new(DType::F32, &shape, values)])
                .reference(),
        )
    };
    let expected = reference(rounded);
    let of_pairs = (weights.desc.dtype() == DType::BF16)
        .then(|| reference(&values.iter().map(|&x| bf16::from_f32(x).to_f32()).collect::<Vec<_>>()));
    let bounds: Vec<f32> = values
        .chunks(shape[0])
        .map(|row| 1e-6 * largest * row.iter().map(|x| x.abs()).sum::<f32>())
        .collect();

    let inputs = [weights, Tensor::new(DType::F32, &shape, values)];
    let node =
        Node::new(Op::MatMul, inputs.map(|input| if scatter { input.scattered() } else { input }).to_vec());
    for (isa, actual) in node.on_every_level() {
        let expected = of_pairs.as_ref().filter(|_| pairs_bf16(isa)).unwrap_or(&expected);
        for (at, (actual, expected)) in floats(&actual).into_iter().zip(expected).enumerate() {
            let close = (actual - expected).abs() <= bounds[at / n];
            assert!(close, "{isa}: {}[{at}] is {actual}, not {expected}", node.signature);
        }
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn ragged_batched_and_strided_shapes_are_right(
        dtype in prop::sample::select(types()),
        rows in prop_oneof![1..5_usize, 1..20_usize],
        k in 1..768_usize,
        n in prop_oneof![1..20_usize, 1..150_usize],
        [planes, volumes, plane_uses, volume_uses] in prop::array::uniform4(1..3_usize),
        scatter: bool,
        seed: u64,
    ) {
        let rng = &mut Rng::with_seed(seed);
        let k = k.next_multiple_of(dtype.block_values());
        let shape = [k, rows, planes * plane_uses, volumes * volume_uses];
        let weights = random_weights(rng, dtype, [k, n, planes, volumes]);
        check(weights, shape, &activations(rng, shape.iter().product()), scatter);
    }
}

#[test]
fn shapes_that_outgrow_a_k_tile_or_one_thread_are_right() {
    let rng = &mut Rng::with_seed(1);
    for dtype in types() {
        for (rows, k, n) in [(7, 2080, 70), (5, 14_336, 35), (1, 1056, 1003), (3, 4128, 301), (200, 1024, 40)]
        {
            let k = usize::next_multiple_of(k, dtype.block_values());
            let weights = random_weights(rng, dtype, [k, n, 1, 1]);
            check(weights, [k, rows, 1, 1], &activations(rng, rows * k), false);
        }
    }
}

#[test]
fn activations_beyond_f16_and_extreme_quants_are_right() {
    let scale = f16::ONE;
    let q8_0 = [-128, 127].map(|quant| BlockQ8_0 { scale, quants: [quant; 32] });
    let mut all =
        vec![Tensor::new(DType::Q8_0, &[32, 2], &q8_0), Tensor::new(DType::F16, &[32, 2], &[scale; 64])];
    for &dtype in DType::BLOCKS.iter().filter(|&&dtype| dtype != DType::MXFP4) {
        let (k, size) = (dtype.block_values(), dtype.block_bytes());
        let mut bytes = [vec![0x00; size], vec![0xff; size]].concat();
        for at in dtype.f16_scales().iter().flat_map(|&at| [at, size + at]) {
            bytes[at..][..2].copy_from_slice(&scale.to_ne_bytes());
        }
        if dtype == DType::IQ1_M {
            bytemuck::cast_slice_mut::<_, BlockIq1M>(&mut bytes)
                .iter_mut()
                .for_each(|block| block.set_scale(scale));
        }
        all.push(Tensor::new(dtype, &[k, 2], &bytes));
    }
    for weights in all {
        let k = weights.desc.width();
        let values = [2100.0, -1e7, 1e7, 0.0, 1e28, -1e-9].map(|x| vec![x; k]).concat();
        for rows in [3, 6] {
            check(weights.clone(), [k, rows, 1, 1], &values[..k * rows], false);
        }
    }
}

#[test]
fn the_smallest_and_the_largest_mxfp4_scales_are_right() {
    for (exponent, value) in [(0, 1e30), (1, 1e30), (2, 1e30), (240, 1e-20)] {
        let weights = Tensor::new(DType::MXFP4, &[32, 1], &[BlockMxfp4 { exponent, quants: [0x77; 16] }]);
        for rows in [1, 6] {
            check(weights.clone(), [32, rows, 1, 1], &vec![value; 32 * rows], false);
        }
    }
}

#[test]
fn tiny_activations_lose_less_than_with_f16_scales() {
    let rng = &mut Rng::with_seed(2);
    // Scales this small lose bits in F16, which is how ggml's CPU backend stores them.
    let values: Vec<f32> = activations(rng, 16 * 512).iter().map(|x| x * 1e-4).collect();
    let round = |block| {
        let mut quants = [0; 32];
        let scale = f16::from_f32(quantize(block, &mut quants)).to_f32();
        quants.map(|quant| f32::from(quant) * scale)
    };
    let as_ggml: Vec<f32> = values.chunks(32).flat_map(round).collect();
    for dtype in [DType::Q8_0, DType::Q4_0] {
        let weights = random_weights(rng, dtype, [512, 64, 1, 1]);
        let node =
            |x: &[f32]| Node::new(Op::MatMul, vec![weights.clone(), Tensor::new(DType::F32, &[512, 16], x)]);
        let exact = floats(&node(&values).reference());
        let error =
            |bytes: &[u8]| floats(bytes).iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum::<f32>();
        let peer = error(&node(&as_ggml).reference());
        for (isa, actual) in node(&values).on_every_level() {
            assert!(error(&actual) <= peer, "{isa}, {dtype}: {} against {peer}", error(&actual));
        }
    }
}
