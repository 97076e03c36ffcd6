//! The wgmma kernel, for prefill and for image models.

use super::mask_map::MASK_BLOCK_KEYS;
use super::mma::prefers_short_tiles;
use super::*;
use crate::ops::args::AttentionWgmmaParams;
use crate::ops::dispatch::{TensorMap, TmaLayout};

const HEADS: [usize; 2] = [64, 128];
const STAGES: usize = 3;
const THREADS: u32 = 384;
const TILE_ROWS: usize = 128;
/// Splitting fewer keys than the first number, or into fewer than the second, saves less than the merge costs.
const SPLITTABLE_KEYS: usize = 1024;
const SPLIT_KEYS: usize = 256;
/// The most KV heads in use at once, so that their tiles still hit in the L2 cache.
const MAX_SWIZZLE_HEADS: usize = 8;

fn kernel(head: usize, has_row_list: bool) -> Kernel {
    let defines = vec![("HEAD", count(head)), ("STAGES", count(STAGES)), ("ROW_LIST", has_row_list.into())];
    Kernel::new("attention_wgmma", defines)
}

pub(super) const CANDIDATE: AttentionCandidate = AttentionCandidate {
    requires: |caps| caps.wgmma && caps.tma,
    kernels: |_| HEADS.into_iter().flat_map(|head| [false, true].map(|lists| kernel(head, lists))).collect(),
    plan: |props, problem| Ok(plan(props, problem)),
};

fn takes(problem: &Problem) -> bool {
    let Problem { op, inputs, .. } = problem;
    // TMA cannot take a stride of zero.
    let is_mappable = |cache: &TensorDesc| {
        cache.shape().into_iter().zip(cache.strides()).all(|(size, stride)| size == 1 || stride > 0)
    };
    inputs.keys.dtype() == DType::F16
        && is_mappable(&inputs.keys)
        && is_mappable(&inputs.values)
        && (problem.is_plain()
            || problem.is_plain_but_for_row_list() && MaskMapPass::includes_row_lists(problem))
        && (!op.mask || !op.causal && MaskMapPass::is_possible(problem, TILE_ROWS))
}

fn plan(props: &DeviceProps, problem: &Problem) -> Option<MainPlan> {
    let problem = &problem.for_tensor_cores()?;
    let head = HEADS.into_iter().find(|&head| head >= problem.width())?;
    let (tiles, sm_count) = (problem.tiles(TILE_ROWS), props.sm_count as usize);
    if prefers_short_tiles(props, problem) || !takes(problem) {
        return None;
    }

    // Tiles of equal cost run on a persistent grid. Otherwise the hardware schedules a CTA for each, longest first.
    let is_uniform = !problem.op.mask && !problem.op.causal;
    // The tiles of a partial last wave are split along the keys to fill it.
    let last_wave = if is_uniform || tiles < sm_count { tiles % sm_count } else { 0 };
    let room = sm_count.checked_div(last_wave).filter(|_| problem.keys() >= SPLITTABLE_KEYS).unwrap_or(1);
    let splits = room.min(problem.keys() / SPLIT_KEYS).clamp(1, MAX_SPLITS);
    let split_tiles = if splits > 1 { last_wave } else { 0 };
    let items = tiles + split_tiles * (splits - 1);
    let kv_heads = problem.sizes.cache_heads * problem.sizes.sequences;
    let swizzle_heads =
        (1..=MAX_SWIZZLE_HEADS).rfind(|&heads| !is_uniform && kv_heads.is_multiple_of(heads)).unwrap_or(1);
    let params = AttentionWgmmaParams {
        tiles: u32::try_from(tiles).ok()?,
        split_tiles: count(split_tiles),
        splits: count(splits),
        swizzle_heads: count(swizzle_heads),
        ..Zeroable::zeroed()
    };
    let grid = if is_uniform { items.min(sm_count) } else { items };
    // A stage holds a tile of K and a tile of V, each with two mbarriers.
    let shared_bytes = count(STAGES * 2 * (MASK_BLOCK_KEYS * head * 2 + 16));
    let (keys, values) = (problem.inputs.keys, problem.inputs.values);
    Some(MainPlan {
        kernel: kernel(head, problem.has_row_list()),
        precision: DType::F16,
        problem: *problem,
        tile_rows: TILE_ROWS,
        has_mask_map: problem.op.mask,
        splits,
        split_rows: Some(split_tiles * TILE_ROWS),
        launch: Box::new(move |stream, kernel, common, workspace| {
            let params = AttentionWgmmaParams {
                keys: tma_descriptor(stream, common.keys.data, &keys)?,
                values: tma_descriptor(stream, common.values.data, &values)?,
                common,
                mask_map: workspace.mask_map,
                targets: workspace.targets,
                ..params
            };
            stream.launch(kernel, Geometry { shared_bytes, ..blocks(grid, THREADS) }, &params)
        }),
    })
}

fn tma_descriptor(stream: &mut dyn Dispatch, address: u64, cache: &TensorDesc) -> Result<TensorMap, Error> {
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
        box_extents: &[128, count(MASK_BLOCK_KEYS), 1, 1],
        is_swizzled: true,
    })
}
