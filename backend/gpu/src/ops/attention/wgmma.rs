//! The wgmma kernel, for prefill, for image models and for MLA's decode over a long cache.

use super::mma::prefers_short_tiles;
use super::*;
use crate::ops::args::AttentionWgmmaParams;
use crate::ops::dispatch::{TensorMap, TmaLayout};

const THREADS: u32 = 384;
/// Splitting a prompt's keys if they are fewer than this saves less than the merge costs.
const SPLITTABLE_KEYS: usize = 1024;
/// So does splitting into fewer keys than this, for each row of a query tile.
const SPLIT_KEYS_PER_ROW: usize = 2;
/// With this many keys to a query, a prompt is deep in its cache.
const DEEP: usize = 4;
/// The most KV heads in use at once, so that their tiles still hit in the L2 cache.
const MAX_SWIZZLE_HEADS: usize = 8;

/// The keys of each KV split that the memory delivers while the mask block map is built.
const PREFETCHED_KEYS: u32 = 128;

/// The kernel's macros, which its source explains.
#[derive(Clone, Copy)]
struct Tiling {
    heads: Heads,
    keys: usize,
    stages: usize,
    staged_tiles: usize,
    row_list: bool,
}

impl Tiling {
    /// Only the narrow F16 kernels gain from a configuration without row lists.
    fn new(heads: Heads, is_quantized: bool, has_row_list: bool) -> Self {
        // The keys of a tile, and the most stages that fit: without staged tiles, and with so many.
        let (keys, stages, quantized) = match heads.value {
            _ if heads.shares_kv => (32, 4, (3, 2)),
            512 => (32, 2, (2, 1)),
            256 => (64, 2, (2, 1)),
            128 => (128, 3, (2, 2)),
            _ => (128, 3, (3, 2)),
        };
        let (stages, staged_tiles) = if is_quantized { quantized } else { (stages, 0) };
        Self {
            heads,
            keys,
            stages,
            staged_tiles,
            row_list: has_row_list || is_quantized || heads.value > 128,
        }
    }

    fn rows(self) -> usize {
        if self.heads.is_wide() { 64 } else { 128 }
    }

    /// Whether a CTA can take several work items.
    fn is_persistent(self) -> bool {
        self.heads.value <= 128 && self.staged_tiles == 0
    }

    /// The size of the kernel's `Shared`.
    fn shared_bytes(self) -> usize {
        let row =
            |width| self.stages * width * size_of::<u16>() + self.staged_tiles * staged_row_bytes(width);
        // What the registers cannot hold of Q, and a divided head's partial scores.
        let consumers = if self.heads.value > 128 { 48 << 10 } else { 0 };
        // The mbarriers, and the eight of `StagedCache`.
        let words = 4 * self.stages + if self.staged_tiles > 0 { 8 * 4 } else { 0 };
        self.keys * self.heads.tiles().map(row).sum::<usize>() + consumers + words * size_of::<u64>()
    }

    fn kernel(self) -> Kernel {
        let mut defines = self.heads.defines();
        defines.extend([
            ("TILE_KEYS", count(self.keys)),
            ("STAGES", count(self.stages)),
            ("STAGED_TILES", count(self.staged_tiles)),
            ("ROW_LIST", self.row_list.into()),
        ]);
        Kernel::new("attention_wgmma", defines)
    }
}

pub(super) const CANDIDATE: AttentionCandidate = AttentionCandidate {
    requires: |caps| caps.wgmma && caps.tma,
    kernels,
    plan: |props, problem| Ok(plan(props, problem)),
};

fn kernels(_: &Target) -> Vec<Kernel> {
    let for_heads = |heads| {
        [(false, false), (false, true), (true, true)]
            .map(|(is_quantized, has_row_list)| Tiling::new(heads, is_quantized, has_row_list).kernel())
    };
    Heads::ALL.into_iter().rev().flat_map(for_heads).collect()
}

fn takes(problem: &Problem, tile_rows: usize) -> bool {
    let Problem { op, inputs, .. } = problem;
    // TMA cannot take a stride of zero.
    let is_mappable = |cache: &TensorDesc| {
        cache.shape().into_iter().zip(cache.strides()).all(|(size, stride)| size == 1 || stride > 0)
    };
    !problem.types().contains(&DType::BF16)
        && is_mappable(&inputs.keys)
        && is_mappable(&inputs.values)
        && (problem.is_plain()
            || problem.is_plain_but_for_row_list() && MaskMapPass::includes_row_lists(problem))
        && (!op.mask || !op.causal && MaskMapPass::is_possible(problem, tile_rows))
}

fn plan(props: &DeviceProps, problem: &Problem) -> Option<MainPlan> {
    let problem = problem.for_tensor_cores()?;
    let heads = Heads::of(&problem)?;
    let tiling_for = move |heads| Tiling::new(heads, !problem.is_f16(), problem.has_row_list());
    let tile_rows = tiling_for(heads).rows();
    let (tiles, sm_count) = (problem.tiles(tile_rows), props.sm_count as usize);
    if prefers_short_tiles(props, &problem) || !takes(&problem, tile_rows) {
        return None;
    }

    // Tiles of equal cost run on a persistent grid. Otherwise the hardware schedules a CTA for each, longest first.
    let is_uniform = !problem.op.mask && !problem.op.causal;
    // The tiles of a partial last wave are split along the keys to fill it. Deep in a cache, causal tiles cost about the same.
    let has_waves = is_uniform || tiles < sm_count || problem.keys() >= DEEP * problem.sizes.queries;
    let last_wave = if has_waves { tiles % sm_count } else { 0 };
    let is_splittable = problem.keys() >= SPLITTABLE_KEYS || problem.rows() <= tile_rows;
    let room = sm_count.checked_div(last_wave).filter(|_| is_splittable).unwrap_or(1);
    let splits = room.min(problem.keys() / (SPLIT_KEYS_PER_ROW * tile_rows)).clamp(1, MAX_SPLITS);
    let split_tiles = if splits > 1 { last_wave } else { 0 };
    let slot_rows = tile_rows.min(problem.rows());
    let items = tiles + split_tiles * (splits - 1);
    let kv_heads = problem.sizes.cache_heads * problem.sizes.sequences;
    let swizzle_heads =
        (1..=MAX_SWIZZLE_HEADS).rfind(|&heads| !is_uniform && kv_heads.is_multiple_of(heads)).unwrap_or(1);
    let params = AttentionWgmmaParams {
        tiles: u32::try_from(tiles).ok()?,
        split_tiles: count(split_tiles),
        splits: count(splits),
        slot_rows: count(slot_rows),
        swizzle_heads: count(swizzle_heads),
        ..Zeroable::zeroed()
    };
    let grid = if is_uniform && tiling_for(heads).is_persistent() { items.min(sm_count) } else { items };
    let is_long_decode = heads.is_wide() && problem.rows() <= tile_rows && !problem.has_row_list();
    let key_prefetch = KeyPrefetch {
        heads: if is_long_decode && split_tiles == tiles { count(tiles) } else { 0 },
        splits: count(splits),
        tile_keys: count(tiling_for(heads).keys),
        keys: PREFETCHED_KEYS,
        has_values: (!heads.shares_kv).into(),
    };
    Some(MainPlan {
        kernel: tiling_for(heads).kernel(),
        precision: DType::F16,
        problem,
        tile_rows,
        mask_map: problem.op.mask.then_some(key_prefetch),
        splits,
        split_rows: Some(split_tiles * slot_rows),
        launch: Box::new(move |stream, _, common, workspace| {
            let (heads, value_column) = heads.at(&problem, &common);
            let tiling = tiling_for(heads);
            let mut params = AttentionWgmmaParams {
                common,
                mask_map: workspace.mask_map,
                targets: workspace.targets,
                value_column: count(value_column),
                ..params
            };
            if problem.is_f16() {
                params.keys = tma_descriptor(stream, common.keys.data, &problem.inputs.keys, tiling.keys)?;
                params.values =
                    tma_descriptor(stream, common.values.data, &problem.inputs.values, tiling.keys)?;
            } else if !heads.is_wide() {
                let caches =
                    [(common.keys.data, problem.inputs.keys), (common.values.data, problem.inputs.values)];
                let maps = [&mut params.keys, &mut params.values].into_iter().zip(&mut params.is_mapped);
                for ((address, cache), (map, is_mapped)) in caches.into_iter().zip(maps) {
                    if can_stage_by_tma(&cache, heads.key) {
                        (*map, *is_mapped) = (staging_descriptor(stream, address, &cache, tiling.keys)?, 1);
                    }
                }
            }
            let geometry = Geometry { shared_bytes: count(tiling.shared_bytes()), ..blocks(grid, THREADS) };
            stream.launch(&tiling.kernel(), geometry, &params)
        }),
    })
}

fn tma_descriptor(
    stream: &mut dyn Dispatch,
    address: u64,
    cache: &TensorDesc,
    tile_keys: usize,
) -> Result<TensorMap, Error> {
    let [_, rows, planes, volumes] = cache.shape();
    let extents = [cache.row_bytes(), rows, planes, volumes];
    // An axis of one entry may have any stride, but the driver still checks it.
    let strides =
        [1, 2, 3].map(|axis| if extents[axis] > 1 { cache.strides()[axis] } else { cache.row_bytes() });
    let (extents, strides) = (extents.map(|size| size as u64), strides.map(|stride| stride as u64));
    stream.encode_map(&TmaLayout {
        address,
        extents: &extents,
        strides: &strides,
        box_extents: &[128, count(tile_keys), 1, 1],
        is_swizzled: true,
        has_wide_promotion: true,
    })
}

/// The size of the kernel's `StagedRow`.
fn staged_row_bytes(width: usize) -> usize {
    let vectors = (width / 32 * DType::Q8_0.block_bytes() + 14).div_ceil(16);
    16 * (vectors.next_multiple_of(2) + 1)
}

/// The bytes of a token's rows in all heads.
fn token_bytes(cache: &TensorDesc) -> usize {
    (cache.shape()[2] - 1) * cache.strides()[2] + cache.row_bytes()
}

/// TMA needs strides that are multiples of 16 bytes, which a quantized head seldom is. But hosts keep a token's heads
/// together, and those often are. A box runs on into the next head, so the kernel's head must be no wider than the cache's.
fn can_stage_by_tma(cache: &TensorDesc, head: usize) -> bool {
    let ([_, _, _, volumes], [_, row_stride, _, volume_stride]) = (cache.shape(), cache.strides());
    cache.dtype() != DType::F16
        && cache.width() == head
        && cache.alignment() >= 16
        && row_stride.is_multiple_of(16)
        && row_stride >= token_bytes(cache)
        && (volumes == 1 || volume_stride.is_multiple_of(16))
}

/// Its elements are 16 bits, and a box fills the staging buffers of one of the producer's four warps.
fn staging_descriptor(
    stream: &mut dyn Dispatch,
    address: u64,
    cache: &TensorDesc,
    tile_keys: usize,
) -> Result<TensorMap, Error> {
    let ([width, rows, _, volumes], [_, row_stride, _, volume_stride]) = (cache.shape(), cache.strides());
    let volume_stride = if volumes > 1 { volume_stride } else { row_stride };
    stream.encode_map(&TmaLayout {
        address,
        extents: &[token_bytes(cache) / 2, rows, 1, volumes].map(|size| size as u64),
        strides: &[row_stride, row_stride, volume_stride].map(|stride| stride as u64),
        box_extents: &[staged_row_bytes(width) / 2, tile_keys / 4, 1, 1].map(count),
        is_swizzled: false,
        has_wide_promotion: true,
    })
}
