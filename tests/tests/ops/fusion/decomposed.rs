//! Convolution and attention as the hosts decompose them into simpler ops.

use gyre::{DType, Function, Int8Preference, Op, Reduction, SoftMax, Space, Unfold, Value, Window};
use gyre_tests::sim::Simulator;

use super::Sample;
use crate::subjects::{self, Subject};

/// Three units in the last place of F16.
const ROUNDED: f32 = 3e-3;

fn cpu() -> Subject {
    subjects::cpu_tiers().pop().unwrap()
}

fn simulated(target: &str) -> Subject {
    subjects::simulated(&Simulator::new(target), Int8Preference::Auto)
}

fn has(sample: &Sample, subject: &Subject, op: &str) -> bool {
    sample.check(subject, op).0.contains(&op)
}

/// With `patches` as the type that the images are rounded to.
fn convolution([width, height, channels, images]: [usize; 4], outputs: usize, patches: DType) -> Sample {
    let mut s = Sample::new(1, ROUNDED);
    let window = Window { padding: [1, 1, 0], ..Window::new([3, 3, 1]) };
    let x = s.floats(&[width, height, channels, images]);
    let rows = s.apply(Op::Unfold(Unfold { window, space: Space::Plane, to: patches }), &[x]);
    let rows = s.reshape(rows, &[9 * channels, width * height * images]);
    let weights = s.noise(DType::F16, &[9 * channels, outputs], 0.2);
    let planes = s.apply(Op::MatMul, &[rows, weights]);
    let planes = s.reshape(planes, &[width, height, images, outputs]);
    let planes = s.permute(planes, [0, 1, 3, 2]);
    let (y, bias) = (s.copy(planes), s.floats(&[1, 1, outputs]));
    let y = s.graph.apply_over(Op::Map(Function::Add), &[y, bias], y).unwrap();
    s.output(y);
    s
}

#[test]
fn im2col_a_matmul_a_copy_and_a_bias_become_one_convolution() {
    for subject in [cpu(), simulated("sm_86")] {
        for images in [1, 2] {
            assert_eq!(
                convolution([15, 9, 5, images], 7, DType::F16).check(&subject, "images").0,
                ["convolution"]
            );
        }
        assert!(!has(&convolution([15, 9, 5, 1], 7, DType::F32), &subject, "convolution"));
    }
}

#[test]
fn a_convolution_stays_a_matmul_where_that_is_faster() {
    assert!(!has(&convolution([4, 4, 5, 1], 7, DType::F16), &simulated("sm_86"), "convolution"));
    assert!(!has(&convolution([15, 9, 5, 1], 7, DType::F16), &simulated("gfx1030"), "convolution"));
}

#[derive(Clone, Copy)]
struct Heads {
    width: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    cache_heads: usize,
    batch: usize,
}

const SMALL: Heads = Heads { width: 16, queries: 19, keys: 40, heads: 4, cache_heads: 2, batch: 1 };

impl Sample {
    /// Hides a third of the keys from each query, and all from the second by a number that is still finite.
    fn hiding(&mut self, keys: usize, rows: usize) -> Value {
        let hide = |at: usize| match (at / keys, (at + at / keys) % 3) {
            (1, _) => -1e9,
            (_, 1) => f32::NEG_INFINITY,
            _ => 0.0,
        };
        let mask: Vec<f32> = (0..keys * rows).map(hide).collect();
        self.given(DType::F32, &[keys, rows], bytemuck::cast_slice(&mask))
    }

    fn mixed_by_token(
        &mut self,
        values: Value,
        probabilities: Value,
        Heads { width, queries, heads, batch, .. }: Heads,
    ) {
        let mixed = self.apply(Op::MatMul, &[values, probabilities]);
        let mixed = self.reshape(mixed, &[width, queries, heads, batch]);
        let mixed = self.permute(mixed, [0, 2, 1, 3]);
        let mixed = self.copy(mixed);
        self.output(mixed);
    }
}

/// As stable-diffusion.cpp writes it, with keys and values up to `size`, and a mask of so many rows and planes.
fn diffusion(sizes: Heads, size: f32, mask: Option<[usize; 2]>) -> Sample {
    let Heads { width, queries, keys, heads, cache_heads, batch } = sizes;
    let mut s = Sample::new(2, ROUNDED);
    let q = s.noise(DType::F32, &[width, queries, heads * batch], 4.0 / size);
    let k = s.noise(DType::F32, &[width, keys, cache_heads * batch], size);
    let v = s.noise(DType::F32, &[width, cache_heads, keys, batch], size);
    let v = s.permute(v, [2, 0, 1, 3]);
    let v = s.copy(v);
    let v = s.reshape(v, &[keys, width, cache_heads * batch]);
    let scores = s.apply(Op::MatMul, &[k, q]);
    let mut scores = s.map(Function::Scale { factor: (width as f32).sqrt().recip(), offset: 0.0 }, &[scores]);
    if let Some([rows, planes]) = mask {
        let mask = if planes == 1 { s.hiding(keys, rows) } else { s.floats(&[keys, rows, planes]) };
        scores = s.map(Function::Add, &[scores, mask]);
    }
    let softmax = SoftMax { scale: 1.0, max_bias: 0.0, mask: false, sinks: false };
    let probabilities = s.apply(Op::Reduce(Reduction::SoftMax(softmax)), &[scores]);
    s.mixed_by_token(v, probabilities, sizes);
    s
}

/// As llama.cpp writes it without flash attention, over a part of an F16 cache whose values are transposed.
fn language(sizes: Heads) -> Sample {
    let Heads { width, queries, keys, heads, cache_heads, .. } = sizes;
    let mut s = Sample::new(3, ROUNDED);
    let q = s.floats(&[width, heads, queries]);
    let k = s.noise(DType::F16, &[width, cache_heads, keys], 2.0);
    let v = s.noise(DType::F16, &[keys + 8, width, cache_heads], 1.0);
    let ([q, k], v) = ([q, k].map(|it| s.permute(it, [0, 2, 1, 3])), s.slice(v, 0, 0, keys));
    let (scores, mask, sinks) =
        (s.apply(Op::MatMul, &[k, q]), s.hiding(keys, queries + 3), s.floats(&[heads]));
    let softmax = SoftMax { scale: 0.3, max_bias: 0.0, mask: true, sinks: true };
    let probabilities = s.apply(Op::Reduce(Reduction::SoftMax(softmax)), &[scores, mask, sinks]);
    s.mixed_by_token(v, probabilities, sizes);
    s
}

#[test]
fn attention_in_f32_is_fused_as_it_is_on_the_cpu() {
    let cpu = cpu();
    assert_eq!(diffusion(SMALL, 1.0, None).check(&cpu, "unmasked").0, ["attention"]);
    for (sizes, mask) in [
        (SMALL, Some([SMALL.queries, 1])),
        (Heads { batch: 2, ..SMALL }, Some([1, 1])),
        (Heads { width: 512, heads: 1, cache_heads: 1, ..SMALL }, None),
    ] {
        assert!(has(&diffusion(sizes, 1e7, mask), &cpu, "attention"));
    }
    assert!(
        !has(&diffusion(SMALL, 1.0, Some([SMALL.queries, SMALL.heads])), &cpu, "attention"),
        "a bias was rounded"
    );
}

#[test]
fn attention_reads_permuted_queries_without_their_copy() {
    let mut s = Sample::new(4, 0.0);
    let q = s.floats(&[16, 3, 5]);
    let q = s.permute(q, [0, 2, 1, 3]);
    let (q, cache) = (s.copy(q), s.noise(DType::F16, &[16, 7, 3], 1.0));
    let y = s.apply(Op::Attention(gyre::Attention::new(0.25)), &[q, cache, cache]);
    s.output(y);
    assert_eq!(s.check(&cpu(), "permuted queries").0, ["attention"]);
}

#[test]
fn prefill_over_a_transposed_cache_is_fused_and_decode_is_not() {
    for subject in [cpu(), simulated("sm_86")] {
        assert!(has(&language(SMALL), &subject, "attention"));
        assert!(!has(&language(Heads { queries: 1, ..SMALL }), &subject, "attention"));
    }
}

fn check_downcast(card: &Subject, sizes: Heads) {
    assert!(has(&diffusion(sizes, 1e7, None), card, "attention"));
    assert!(!has(&diffusion(SMALL, 1.0, None), card, "attention"));
}

#[test]
fn large_f32_keys_and_values_are_downcast_without_overflow_on_a_simulated_card() {
    check_downcast(&simulated("sm_86"), Heads { width: 8, queries: 512, keys: 256, batch: 2, ..SMALL });
}

#[test]
fn convolution_and_attention_are_fused_on_real_cards() {
    for card in subjects::real_routes().iter().take(1) {
        let sizes = Heads { width: 128, queries: 1035, keys: 1035, heads: 8, cache_heads: 8, batch: 1 };
        check_downcast(card, sizes);
        assert!(has(&diffusion(sizes, 1e-7, Some([1, 1])), card, "attention"));
        assert!(has(&language(Heads { keys: 1280, cache_heads: 2, ..sizes }), card, "attention"));
        assert!(has(&convolution([130, 100, 128, 2], 256, DType::F16), card, "convolution"));
    }
}
