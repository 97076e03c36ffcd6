//! RoPE of queries and keys with the writes to a KV cache, in one launch.

use gyre_ops::RopeCache;

use super::*;
use crate::ops::args::{KvCache, RopeAngles, RopeCacheParams, RopeHeads};
use crate::ops::single::launch_with;

const THREADS: u32 = 128;
const MAX_WARP_HEADS: usize = 8;
const WARP_VALUES: usize = 8 * WARP as usize;
/// A warp takes several heads only if that leaves this many warps, enough to fill a large card.
const ENOUGH_WARPS: usize = 2048;
/// Keeps the grid within both vendors' limits.
const MAX_WARPS: usize = 1 << 26;

pub(crate) const KERNEL: Kernel = Kernel::new("rope_cache", Vec::new());

pub(crate) fn plan(signature: &Signature, op: RopeCache) -> PlanResult {
    let named = op.inputs(signature.inputs())?;
    let ([width, query_heads, tokens, _], key_heads) = (named.queries.shape(), named.keys.shape()[1]);
    let chunks = (width - op.rope.pairs as usize).div_ceil(WARP as usize);
    let warp_heads =
        1 << ((query_heads + key_heads) * chunks * tokens / ENOUGH_WARPS).clamp(1, MAX_WARP_HEADS).ilog2();
    // A 64-lane wave is two warps, which must have the same role.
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
    let heads = |desc: TensorDesc| RopeHeads {
        head_stride: desc.strides()[1] as u64,
        token_stride: desc.strides()[2] as u64,
        count: count(desc.shape()[1]),
        warps: count(warps_for(desc.shape()[1])),
        ..RopeHeads::zeroed()
    };
    let cache = |index: usize| KvCache {
        height: named.caches[index].shape()[1] as u64,
        stride: named.caches[index].strides()[1] as u64,
        dtype: Element::of(named.caches[index].dtype()) as u32,
        has_i64_indices: (named.row_indices[index].dtype() == DType::I64).into(),
        ..KvCache::zeroed()
    };
    let params = RopeCacheParams {
        angles: RopeAngles::new(&op.rope, tokens),
        queries: heads(named.queries),
        keys: heads(named.keys),
        key_cache: cache(0),
        value_cache: cache(1),
        value_stride: named.values.strides()[1] as u64,
        width: count(width),
        value_width: count(named.values.width()),
        warps: count(warps),
        warp_heads: count(warp_heads),
        chunks: count(chunks),
        epsilon: op.norm.unwrap_or_default(),
        ..RopeCacheParams::zeroed()
    };
    let geometry = blocks((warps * tokens).div_ceil((THREADS / WARP) as usize), THREADS);
    launch_with(KERNEL, 0, move |stream, kernel, at| {
        let named = op.inputs(at.inputs)?;
        let [query_norm, key_norm] = named.norm_weights.unwrap_or_default();
        let cache = |index: usize, cache| KvCache {
            rows: named.caches[index],
            indices: named.row_indices[index],
            ..cache
        };
        let params = RopeCacheParams {
            angles: params.angles.at(named.positions, named.divisors),
            queries: RopeHeads { data: named.queries, norm_weights: query_norm, ..params.queries },
            keys: RopeHeads { data: named.keys, norm_weights: key_norm, ..params.keys },
            key_cache: cache(0, params.key_cache),
            value_cache: cache(1, params.value_cache),
            values: named.values,
            results: at.outputs[0],
            ..params
        };
        stream.launch(kernel, geometry, &params)
    })
}
