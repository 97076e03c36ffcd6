//! One layer of each of several real models, as the hosts write it.

use gyre::DType::{BF16, F16, F32, I32, I64, IQ4_XS, MXFP4, Q3_K, Q4_K, Q6_K, Q8_0, U8};
use gyre::{
    Attention, Convolution, DType, Function, Group, GroupNorm, Op, Reduction, Resize, Rope, RopeMode,
};
use gyre::{Sampling, SoftMax, Space, Timesteps, Unary, Unfold, Value, W4a8, Window};

use crate::fusion::{Sample, blocks};

/// A transformer layer with grouped-query attention and a SwiGLU, which may be a mixture of experts.
#[derive(Clone, Copy)]
struct Transformer {
    width: usize,
    hidden: usize,
    head: usize,
    /// Of the queries, and of the cache.
    heads: [usize; 2],
    /// Of most matrices, and of the value and down projections.
    types: [DType; 2],
    cache: DType,
    /// How many there are, and how many each token uses.
    experts: Option<[usize; 2]>,
}

const LLAMA: Transformer = Transformer {
    width: 4096,
    hidden: 14336,
    head: 128,
    heads: [32, 8],
    types: [Q4_K, Q6_K],
    cache: F16,
    experts: None,
};
const QWEN_MOE: Transformer =
    Transformer { width: 2048, hidden: 768, heads: [32, 4], experts: Some([128, 8]), ..LLAMA };
const GPT_OSS: Transformer = Transformer {
    width: 2880,
    hidden: 2880,
    head: 64,
    heads: [64, 8],
    types: [MXFP4; 2],
    experts: Some([32, 4]),
    ..LLAMA
};
const GEMMA: Transformer =
    Transformer { width: 3840, hidden: 15360, head: 256, heads: [16, 8], types: [IQ4_XS, Q3_K], ..LLAMA };

fn input(s: &mut Sample, dtype: DType, shape: &[usize]) -> Value {
    s.noise(dtype, shape, 1.0)
}

fn rms_norm(s: &mut Sample, x: Value) -> Value {
    let normed = s.apply(Op::Reduce(Reduction::RmsNorm { epsilon: 1e-5 }), &[x]);
    let weights = s.floats(&[s.desc(x).width()]);
    s.map(Function::Mul, &[normed, weights])
}

fn matmul(s: &mut Sample, dtype: DType, x: Value, n: usize) -> Value {
    let weights = input(s, dtype, &[s.desc(x).width(), n]);
    s.apply(Op::MatMul, &[weights, x])
}

impl Transformer {
    fn attend(self, s: &mut Sample, x: Value, [tokens, depth]: [usize; 2]) -> Value {
        let Self { head, heads: [heads, cache_heads], types: [usual, finer], .. } = self;
        let x = rms_norm(s, x);
        let [q, k, v] = [(usual, heads), (usual, cache_heads), (finer, cache_heads)]
            .map(|(dtype, heads)| matmul(s, dtype, x, head * heads));
        let (positions, rows) = (input(s, I32, &[tokens]), input(s, I64, &[tokens]));
        let [q, k] = [(q, heads), (k, cache_heads)].map(|(it, heads)| {
            let it = s.reshape(it, &[head, heads, tokens]);
            s.apply(Op::Rope(Rope::new(RopeMode::Adjacent, head as u32 / 2, 5e5)), &[it, positions])
        });
        let [k, v] = [s.reshape(k, &[head * cache_heads, tokens]), v].map(|it| {
            let cache = input(s, self.cache, &[head * cache_heads, depth]);
            let cache = s.apply(Op::SetRows, &[it, rows, cache]);
            let cache = s.reshape(cache, &[head, cache_heads, depth]);
            s.permute(cache, [0, 2, 1, 3])
        });
        let (q, mask) = (s.permute(q, [0, 2, 1, 3]), input(s, F16, &[depth, tokens]));
        let y = s.apply(Op::Attention(Attention { mask: true, ..Attention::new(0.1) }), &[q, k, v, mask]);
        let y = s.reshape(y, &[head * heads, tokens]);
        matmul(s, usual, y, self.width)
    }

    fn mix_experts(self, s: &mut Sample, x: Value, [experts, used]: [usize; 2], tokens: usize) -> Value {
        let logits = matmul(s, F32, x, experts);
        let softmax = SoftMax { scale: 1.0, max_bias: 0.0, mask: false, sinks: false };
        let weights = s.apply(Op::Reduce(Reduction::SoftMax(softmax)), &[logits]);
        let order = s.apply(Op::ArgSort { descending: true, count: experts }, &[weights]);
        let (ids, table) = (s.slice(order, 0, 0, used), s.reshape(weights, &[1, experts, tokens]));
        let weights = s.apply(Op::GetRows, &[table, ids]);
        let matmul_id = |s: &mut Sample, dtype, x, n| {
            let matrices = input(s, dtype, &[s.desc(x).width(), n, experts]);
            s.apply(Op::MatMulId, &[matrices, x, ids])
        };
        let x = s.reshape(x, &[self.width, 1, tokens]);
        let gate_and_up = [(); 2].map(|()| matmul_id(s, self.types[0], x, self.hidden));
        let y = s.map(Function::SWIGLU, &gate_and_up);
        let y = matmul_id(s, self.types[1], y, self.width);
        let y = s.map(Function::Mul, &[y, weights]);
        let parts: Vec<_> = (0..used).map(|expert| s.slice(y, 1, expert, 1)).collect();
        let sum = parts.into_iter().reduce(|sum, part| s.map(Function::Add, &[sum, part])).unwrap();
        s.reshape(sum, &[self.width, tokens])
    }

    fn layer(self, tokens: usize, depth: usize) -> Sample {
        let mut sample = Sample::new(0, 0.0);
        let s = &mut sample;
        let (table, ids) = (input(s, self.types[0], &[self.width, 32000]), input(s, I32, &[tokens]));
        let x = s.apply(Op::GetRows, &[table, ids]);
        let y = self.attend(s, x, [tokens, depth]);
        let x = s.map(Function::Add, &[y, x]);
        let y = rms_norm(s, x);
        let y = if let Some(experts) = self.experts {
            self.mix_experts(s, y, experts, tokens)
        } else {
            let gate_and_up = [(); 2].map(|()| matmul(s, self.types[0], y, self.hidden));
            let y = s.map(Function::SWIGLU, &gate_and_up);
            matmul(s, self.types[1], y, self.width)
        };
        let y = s.map(Function::Add, &[y, x]);
        s.output(y);
        sample
    }
}

/// The ops of a VAE's decoder and of a diffusion model's embeddings.
fn image_ops() -> Sample {
    let mut sample = Sample::new(0, 0.0);
    let (s, window) = (&mut sample, Window { padding: [1, 1, 0], ..Window::new([3, 3, 1]) });
    let x = s.floats(&[256, 256, 256]);
    let x = s.apply(Op::GroupNorm(GroupNorm { groups: 32, epsilon: 1e-6 }), &[x]);
    let x = s.map(Function::Unary(Unary::Silu), &[x]);
    let x = s.apply(Op::Resize(Resize { shape: [512, 512, 256, 1], sampling: Sampling::Nearest }), &[x]);
    let weights = input(s, F16, &[3, 3, 256, 128]);
    let x = s.apply(Op::Convolution(Convolution { window, bias: false }), &[weights, x]);
    let patches = s.apply(Op::Unfold(Unfold { window, space: Space::Plane, to: F16 }), &[x]);
    let steps = s.floats(&[1]);
    let waves = s.apply(Op::Timesteps(Timesteps { width: 256, max_period: 10_000 }), &[steps]);
    [patches, waves].into_iter().for_each(|value| s.output(value));
    sample
}

/// Whisper's attention, whose mask is F32, and a grouped W4A8 layer with and without experts.
fn other_layers(rows: usize) -> Sample {
    let mut sample = Sample::new(0, 0.0);
    let s = &mut sample;
    let (q, cache, mask) =
        (s.floats(&[64, rows, 12]), input(s, F16, &[64, 1536, 12]), s.floats(&[1536, rows]));
    let y = s.apply(Op::Attention(Attention { mask: true, ..Attention::new(0.1) }), &[q, cache, cache, mask]);
    s.output(y);
    for experts in [1, 128] {
        let layer = W4a8 { group: 128, zero_points: false, bias: false, experts: experts > 1 };
        let inputs = [
            input(s, U8, &[1024, 768, experts]),
            s.floats(&[2048, 1, rows]),
            input(s, F16, &[16, 768, experts]),
            input(s, I32, &[8, rows]),
        ];
        let y = s.apply(Op::W4a8(layer), &inputs[..3 + usize::from(layer.experts)]);
        s.output(y);
    }
    sample
}

/// Ops with nothing around them to fuse with.
fn lone_ops() -> Sample {
    let mut sample = Sample::new(0, 0.0);
    let s = &mut sample;
    let softmax = SoftMax { scale: 0.1, max_bias: 0.0, mask: false, sinks: false };
    let (weights, scales) = (input(s, DType::I8, &[1280, 5120]), s.floats(&[5120]));
    let [a, b, c] = [(); 3].map(|()| s.floats(&[1280, 1500]));
    let outputs = [
        s.apply(Op::Reduce(Reduction::SoftMax(softmax)), &[a]),
        s.apply(Op::ArgSort { descending: true, count: 40 }, &[b]),
        s.apply(Op::MatMulInt8 { group: Group::new(256).ok() }, &[weights, b, scales]),
        matmul(s, F16, c, 1280),
    ];
    outputs.into_iter().for_each(|value| s.output(value));
    sample
}

/// Each graph, with its title.
pub fn all() -> Vec<(String, Sample)> {
    let plain = |dtype, cache| Transformer { types: [dtype; 2], cache, ..LLAMA };
    let usual = &[[1, 512], [16, 512], [512, 512]][..];
    let transformers = [
        ("Llama-3-8B Q4_K_M", LLAMA, &[usual, &[[4, 512], [64, 512], [1, 16384], [512, 16384]]].concat()[..]),
        ("Llama-3-8B Q8_0, Q8_0 cache", plain(Q8_0, Q8_0), usual),
        ("Llama-3-8B F16", plain(F16, F16), usual),
        ("Llama-3-8B BF16, BF16 cache", plain(BF16, BF16), &[[1, 512], [512, 512]]),
        ("Qwen3-30B-A3B Q4_K_M", QWEN_MOE, usual),
        ("gpt-oss-20b MXFP4", GPT_OSS, usual),
        ("Gemma-3-12B IQ4_XS and Q3_K", GEMMA, usual),
    ];
    let mut all = Vec::new();
    for (name, model, batches) in transformers {
        let layer = |&[tokens, depth]: &[usize; 2]| {
            (format!("{name}, {tokens} tokens, {depth} in the cache"), model.layer(tokens, depth))
        };
        all.extend(batches.iter().map(layer));
    }
    all.push(("Z-Image INT8, 4128 tokens".into(), blocks::diffusion_block(3840, 10240, 4128)));
    all.extend(
        [1, 77].map(|rows| (format!("Flux's MLP INT8, {rows} tokens"), blocks::gated_mlp(3072, rows))),
    );
    all.push(("Lone ops".into(), lone_ops()));
    all.push(("A VAE at 512 x 512".into(), image_ops()));
    all.extend(
        [1, 448].map(|rows| (format!("Whisper's attention and W4A8, {rows} tokens"), other_layers(rows))),
    );
    all
}
