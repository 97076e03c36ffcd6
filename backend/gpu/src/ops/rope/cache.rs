//! RoPE of queries and keys with the writes to a KV cache, in one launch.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::elementwise::Element;
use gyre_ops::{DType, Refusal, RopeCache, Signature, TensorDesc};

use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::rope::Angles;
use crate::ops::{Addresses, Launcher, MAX_WIDTH, WARP, blocks, check_limits, count};

const THREADS: u32 = 128;
const MAX_WARP_HEADS: usize = 4;
const WARP_VALUES: usize = 8 * WARP as usize;
/// A warp takes several heads only while this many warps are left, enough to fill a large card.
const ENOUGH_WARPS: usize = 4096;
/// Keeps the grid within both vendors' limits.
const MAX_WARPS: usize = 1 << 26;

pub(crate) const KERNEL: Kernel = Kernel::new("rope_cache", Vec::new());

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Cache {
    rows: u64,
    numbers: u64,
    height: u64,
    stride: u64,
    element: u32,
    has_long_numbers: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Heads {
    data: u64,
    norm_weights: u64,
    head_stride: u64,
    token_stride: u64,
    count: u32,
    warps: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    angles: Angles,
    /// Queries, then keys.
    heads: [Heads; 2],
    /// Keys, then values.
    caches: [Cache; 2],
    values: u64,
    value_stride: u64,
    results: u64,
    width: u32,
    value_width: u32,
    warps: u32,
    warp_heads: u32,
    chunks: u32,
    epsilon: f32,
}

pub(crate) struct Caching {
    op: RopeCache,
    /// Complete but for its addresses.
    params: Params,
    blocks: usize,
}

impl Caching {
    pub fn plan(signature: &Signature, op: RopeCache) -> Result<Self, Refusal> {
        let named = op.inputs(signature.inputs())?;
        let ([width, query_heads, tokens, _], key_heads) = (named.queries.shape(), named.keys.shape()[1]);
        let chunks = (width - op.rope.pairs as usize).div_ceil(WARP as usize);
        let warp_heads =
            ((query_heads + key_heads) * chunks * tokens / ENOUGH_WARPS).clamp(1, MAX_WARP_HEADS);
        // A wave may be two warps, which then need one role.
        let warps_for = |heads: usize| (heads.div_ceil(warp_heads) * chunks).next_multiple_of(2);
        let warps = warps_for(query_heads)
            + warps_for(key_heads)
            + named.values.width().div_ceil(WARP_VALUES).next_multiple_of(2);
        check_limits([
            (
                "the width of a token's heads",
                (width * query_heads.max(key_heads)).max(named.values.width()),
                MAX_WIDTH,
            ),
            ("the number of heads in all", warps.saturating_mul(tokens), MAX_WARPS),
        ])?;
        let heads = |desc: TensorDesc| Heads {
            head_stride: desc.strides()[1] as u64,
            token_stride: desc.strides()[2] as u64,
            count: count(desc.shape()[1]),
            warps: count(warps_for(desc.shape()[1])),
            ..Heads::zeroed()
        };
        let cache = |index: usize| Cache {
            height: named.caches[index].shape()[1] as u64,
            stride: named.caches[index].strides()[1] as u64,
            element: Element::of(named.caches[index].dtype()) as u32,
            has_long_numbers: (named.row_numbers[index].dtype() == DType::I64).into(),
            ..Cache::zeroed()
        };
        let params = Params {
            angles: Angles::new(&op.rope, tokens),
            heads: [named.queries, named.keys].map(heads),
            caches: [0, 1].map(cache),
            value_stride: named.values.strides()[1] as u64,
            width: count(width),
            value_width: count(named.values.width()),
            warps: count(warps),
            warp_heads: count(warp_heads),
            chunks: count(chunks),
            epsilon: op.norm.unwrap_or_default(),
            ..Params::zeroed()
        };
        Ok(Self { op, params, blocks: (warps * tokens).div_ceil((THREADS / WARP) as usize) })
    }
}

impl Launcher for Caching {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let named = self.op.inputs(at.inputs)?;
        let angles = self.params.angles.at(named.positions, named.divisors);
        let mut params = Params { angles, values: named.values, results: at.outputs[0], ..self.params };
        for (index, data) in [named.queries, named.keys].into_iter().enumerate() {
            let (heads, cache) = (&mut params.heads[index], &mut params.caches[index]);
            (heads.data, heads.norm_weights) = (data, named.norm_weights.map_or(0, |weights| weights[index]));
            (cache.rows, cache.numbers) = (named.caches[index], named.row_numbers[index]);
        }
        stream.launch(&KERNEL, blocks(self.blocks, THREADS), &params)
    }
}
