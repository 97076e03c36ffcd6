//! The low-latency kernel for decode over a short cache.

use super::*;

const HEADS: [usize; 4] = [64, 128, 256, 512];
/// MLA's keys and values.
const LATENT: [usize; 2] = [576, 512];
/// The most columns that a warp takes.
const WARP_COLUMNS: usize = 128;
const TILE_ROWS: usize = 8;
const WARP_KEYS: usize = 16;
const MAX_WARPS: usize = 16;
/// With more warps per SM than this, or half as many if they divide a head, the MMA kernel is faster, which pipelines its
/// keys through shared memory. That does not hold while each CTA has an SM to itself.
const MAX_SM_WARPS: usize = 16;

fn kernel(head: usize, has_row_list: bool) -> Kernel {
    Kernel::new("attention_decode", vec![("HEAD", count(head)), ("ROW_LIST", has_row_list.into())])
}

pub(super) const CANDIDATE: AttentionCandidate = AttentionCandidate {
    requires: |caps| caps.mma.is_some() && caps.clusters && caps.tma,
    kernels: |_| HEADS.into_iter().flat_map(|head| [false, true].map(|lists| kernel(head, lists))).collect(),
    plan: |props, problem| Ok(plan(props, problem)),
};

fn plan(props: &DeviceProps, problem: &Problem) -> Option<MainPlan> {
    let problem = problem.for_tensor_cores()?;
    let Problem { op, inputs, sizes, .. } = problem;
    let widths = [sizes.key_width, sizes.value_width];
    let head =
        HEADS.into_iter().find(|&head| widths == [head; 2] || widths == LATENT && head == LATENT[1])?;
    // The kernel's PARTS and BATCH.
    let parts = head.div_ceil(WARP_COLUMNS);
    let batch = if parts > 1 { 2 } else { 4 };
    let (tiles, all_warps) = (problem.tiles(TILE_ROWS), sizes.positions.div_ceil(WARP_KEYS) * parts);
    let sm_count = props.sm_count as usize;
    let warps = all_warps.div_ceil((sm_count / tiles).clamp(2, MAX_CLUSTER)).next_multiple_of(batch * parts);
    let takes = problem.is_f16()
        && has_aligned_rows(&inputs.queries, 16)
        && problem.is_plain_but_for_row_list()
        && !op.causal
        && warps <= MAX_WARPS
        && (tiles * all_warps <= sm_count * MAX_SM_WARPS / parts.min(2) || 2 * tiles <= sm_count);
    // A store to distributed shared memory needs a cluster of two CTAs, even if one has no keys.
    let cluster = all_warps.div_ceil(warps).max(2);
    // Two mbarriers, each row's sink and destinations, a divided head's scores, and the partials from the CTAs and from
    // the warps.
    let scores = if parts > 1 { 16 * MAX_WARPS * WARP as usize } else { 0 };
    let partials = (TILE_ROWS * parts + MAX_CLUSTER + warps * TILE_ROWS) * (4 * head / parts + 16);
    let shared_bytes = 16 + (4 + 16 * parts) * TILE_ROWS + scores + partials;
    takes.then(|| MainPlan {
        kernel: kernel(head, problem.has_row_list()),
        precision: DType::F16,
        problem,
        tile_rows: TILE_ROWS,
        mask_map: None,
        splits: 1,
        split_rows: None,
        launch: Box::new(move |stream, kernel, params, _| {
            let grid = [tiles, cluster, 1].map(count);
            let geometry = Geometry { grid, block: count(warps) * WARP, shared_bytes: count(shared_bytes) };
            stream.launch_in_clusters(kernel, geometry, Some([1, count(cluster), 1]), &params)
        }),
    })
}
