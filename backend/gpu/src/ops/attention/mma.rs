//! The warp-level MMA kernel, for the decode and prefill that the more specialized kernels do not take.

use super::*;
use crate::ops::args::AttentionMmaParams;

/// Head sizes, each with whether the cache is BF16.
const HEADS: [(usize, bool); 4] = [(64, false), (128, false), (128, true), (256, false)];
const WARP_ROWS: usize = 16;
/// Up to this many keys, a launch costs as much as the work. So decode gets no mask block map, and a cluster merges the
/// splits.
const FEW_KEYS: usize = 2048;

/// The kernel's macros, which its source explains.
#[derive(Clone, Copy)]
struct Tiling {
    head: usize,
    is_bfloat: bool,
    row_warps: usize,
    key_warps: usize,
    stages: usize,
}

impl Tiling {
    /// Those that `target` can run, smallest head first.
    fn all(target: &Target, is_tall: bool) -> Vec<Self> {
        let tiling = |(head, is_bfloat): (usize, bool)| {
            if is_tall {
                Self { head, is_bfloat, row_warps: 4, key_warps: 1, stages: if head > 128 { 2 } else { 3 } }
            } else {
                Self { head, is_bfloat, row_warps: 1, key_warps: if head > 128 { 2 } else { 4 }, stages: 2 }
            }
        };
        let caps = target.caps();
        let fits =
            |it: &Self| it.shared_bytes() <= caps.shared_bytes && (!it.is_bfloat || caps.has_bf16_mma());
        HEADS.into_iter().map(tiling).filter(fits).collect()
    }

    fn rows(self) -> usize {
        self.row_warps * WARP_ROWS
    }

    fn keys(self) -> usize {
        if self.row_warps == 1 { 16 * self.key_warps } else { 32 }
    }

    /// The pipeline's stages and the largest head's queries, or the warps' partials, which reuse that memory.
    fn shared_bytes(self) -> usize {
        let partials = self.rows() * (self.key_warps * (4 * self.head + 40) + 8);
        let queries = if self.head > 128 { self.rows() * self.key_warps * 2 * self.head } else { 0 };
        partials.max(self.stages * self.keys() * 4 * self.head + queries)
    }

    fn kernel(self) -> Kernel {
        let defines = vec![
            ("HEAD", count(self.head)),
            ("BFLOAT", self.is_bfloat.into()),
            ("ROW_WARPS", count(self.row_warps)),
            ("KEY_WARPS", count(self.key_warps)),
            ("STAGES", count(self.stages)),
        ];
        Kernel::new("attention_mma", defines)
    }
}

pub(super) const CANDIDATE: AttentionCandidate = AttentionCandidate {
    requires: |caps| caps.mma.is_some(),
    kernels,
    plan: |props, problem| Ok(plan(props, problem)),
};

fn kernels(target: &Target) -> Vec<Kernel> {
    [true, false].into_iter().flat_map(|is_tall| Tiling::all(target, is_tall)).map(Tiling::kernel).collect()
}

/// Short query tiles read the keys again for every 16 rows, but have the cheapest prologue and epilogue.
pub fn prefers_short_tiles(props: &DeviceProps, problem: &Problem) -> bool {
    const KEYS_PER_SM: usize = 512;
    let keys_read = problem.tiles(WARP_ROWS).saturating_mul(problem.keys().max(128));
    problem.rows() <= WARP_ROWS || keys_read <= KEYS_PER_SM * props.sm_count as usize
}

fn plan(props: &DeviceProps, problem: &Problem) -> Option<MainPlan> {
    let problem = &problem.for_tensor_cores()?;
    let sm_count = props.sm_count as usize;
    let has_few_keys = problem.keys() <= FEW_KEYS;
    let is_short = prefers_short_tiles(props, problem);
    let is_bfloat = problem.inputs.keys.dtype() == DType::BF16;
    let fits = |tiling: &Tiling| tiling.head >= problem.width() && tiling.is_bfloat == is_bfloat;
    let tiling = Tiling::all(&props.target, !is_short).into_iter().find(fits)?;

    let tiles = problem.tiles(tiling.rows());
    let is_cluster = has_few_keys && props.target.caps().clusters;
    // The KV splits fill at most one wave, which also bounds their scratch.
    let (blocks, most) = if is_cluster { (sm_count, MAX_CLUSTER) } else { (2 * sm_count, MAX_SPLITS) };
    let splits = (blocks / tiles).min(problem.keys().div_ceil(64)).clamp(1, most);
    let has_mask_map = (!is_short || problem.sizes.queries > 1 && !has_few_keys)
        && MaskMapPass::is_possible(problem, tiling.rows());
    let is_cluster = is_cluster && splits > 1;
    Some(MainPlan {
        kernel: tiling.kernel(),
        precision: problem.inputs.keys.dtype(),
        problem: *problem,
        tile_rows: tiling.rows(),
        has_mask_map,
        splits: if is_cluster { 1 } else { splits },
        split_rows: None,
        launch: Box::new(move |stream, kernel, common, workspace| {
            let geometry = Geometry {
                grid: [tiles, splits, 1].map(count),
                block: count(tiling.row_warps * tiling.key_warps) * WARP,
                shared_bytes: count(tiling.shared_bytes()),
            };
            let params = AttentionMmaParams {
                common,
                mask_map: workspace.mask_map,
                is_cluster: is_cluster.into(),
                ..Zeroable::zeroed()
            };
            stream.launch_in_clusters(kernel, geometry, is_cluster.then_some([1, count(splits), 1]), &params)
        }),
    })
}
