//! The warp-level MMA kernel, for the decode and prefill that the more specialized kernels do not take. On AMD's
//! cards without matrix cores, it multiplies by `dot2`.

use super::*;
use crate::arch::Caps;
use crate::ops::args::AttentionMmaParams;

const ATOM_ROWS: usize = 16;
/// The most columns of the output that a warp accumulates.
const WARP_COLUMNS: usize = 128;
/// Up to this many keys, a launch costs as much as the work. So decode gets no mask block map, and a cluster merges the
/// splits.
const FEW_KEYS: usize = 2048;

/// The kernel's macros, which its source explains.
#[derive(Clone, Copy)]
struct Tiling {
    heads: Heads,
    any_types: bool,
    /// Whether tiles go through registers to padded rows, as without `ldmatrix`, with the values transposed.
    transposes: bool,
    lanes: usize,
    warp_rows: usize,
    row_warps: usize,
    key_warps: usize,
    warp_keys: usize,
    stages: usize,
}

impl Tiling {
    /// The widest heads have one tiling, some of whose warps may have no rows.
    fn new(caps: &Caps, heads: Heads, any_types: bool, is_tall: bool) -> Self {
        let tiling = if caps.has_mma_sync() { Self::for_mma_sync } else { Self::transposing };
        tiling(caps, heads, any_types, is_tall)
    }

    /// In a tall tile, 256 threads share the work of the transpose, and each has 64 accumulators.
    fn transposing(caps: &Caps, heads: Heads, any_types: bool, is_tall: bool) -> Self {
        let (lanes, column_warps) = (caps.wave_size as usize, heads.value.div_ceil(WARP_COLUMNS));
        let (warp_rows, row_warps, key_warps) = if is_tall || heads.is_wide() {
            (lanes / 2, 256 / lanes / column_warps, 1)
        } else {
            // With `dot2`, a row that is not there costs as much as any other. But warps that divide a head exchange
            // their scores four to a lane, which half the rows would not give 64 lanes.
            let halves = caps.mma.is_none() && (column_warps == 1 || lanes == WARP as usize);
            (if halves { ATOM_ROWS / 2 } else { ATOM_ROWS }, 1, 4 / column_warps)
        };
        let warp_keys = if is_tall && column_warps == 1 { 32 } else { 16 };
        Self {
            heads,
            any_types,
            transposes: true,
            lanes,
            warp_rows,
            row_warps,
            key_warps,
            warp_keys,
            stages: 1,
        }
    }

    fn for_mma_sync(caps: &Caps, heads: Heads, any_types: bool, is_tall: bool) -> Self {
        let (row_warps, key_warps, warp_keys, stages) = match heads.value {
            _ if heads.is_wide() => (2, 1, 32, 4),
            _ if is_tall => (4, 1, 32, 3),
            256 => (1, 2, 16, 3),
            _ => (1, 4, 16, 2),
        };
        let stages = if caps.cp_async { 2..=stages } else { 1..=1 };
        let tilings = [warp_keys, 16].into_iter().flat_map(|warp_keys| {
            stages.clone().rev().map(move |stages| Self {
                heads,
                any_types,
                transposes: false,
                lanes: WARP as usize,
                warp_rows: ATOM_ROWS,
                row_warps,
                key_warps,
                warp_keys,
                stages,
            })
        });
        tilings
            .into_iter()
            .find(|it| it.shared_bytes(caps) <= caps.shared_bytes)
            .expect("the last fits every card")
    }

    fn rows(self) -> usize {
        self.row_warps * self.warp_rows
    }

    fn keys(self) -> usize {
        self.key_warps * self.warp_keys
    }

    fn warps(self) -> usize {
        self.row_warps * self.key_warps * self.heads.value.div_ceil(WARP_COLUMNS)
    }

    /// The 16-bit values that a key takes in a stage, with the padding of `amd_tiles.cuh`.
    fn stage_columns(self, caps: &Caps) -> usize {
        if !self.transposes {
            return self.heads.tiles().sum();
        }
        let Heads { key, value, shares_kv } = self.heads;
        let value = if shares_kv { key } else { value };
        key + 8 + value + if caps.mma.is_some() { value / 8 } else { 0 } + 8
    }

    /// The pipeline's stages and a divided head's partial scores, or the warps' partials, which reuse that memory.
    fn shared_bytes(self, caps: &Caps) -> usize {
        let stages = self.stages * self.keys() * self.stage_columns(caps) * size_of::<u16>();
        let is_divided = self.heads.value > WARP_COLUMNS;
        let scores =
            if is_divided { self.warps() * self.warp_rows * self.warp_keys * size_of::<f32>() } else { 0 };
        let partials = self.rows() * (self.key_warps * (4 * self.heads.value + 40) + 8);
        (stages + scores).max(if self.key_warps > 1 || caps.clusters { partials } else { 0 })
    }

    fn kernel(self) -> Kernel {
        let mut defines = self.heads.defines();
        defines.extend([
            ("ANY_TYPES", self.any_types.into()),
            ("ROW_WARPS", count(self.row_warps)),
            ("KEY_WARPS", count(self.key_warps)),
            ("WARP_KEYS", count(self.warp_keys)),
            ("STAGES", count(self.stages)),
        ]);
        defines.extend(self.transposes.then_some(("WARP_ROWS", count(self.warp_rows))));
        Kernel::new("attention_mma", defines)
    }
}

pub(super) const CANDIDATE: AttentionCandidate = AttentionCandidate {
    requires: |caps| caps.mma.is_some() || caps.dot2,
    kernels,
    plan: |props, problem| Ok(plan(props, problem)),
};

fn kernels(target: &Target) -> Vec<Kernel> {
    let for_heads = |heads| {
        [(false, true), (false, false), (true, true), (true, false)]
            .map(|(any_types, is_tall)| Tiling::new(&target.caps(), heads, any_types, is_tall).kernel())
    };
    Heads::ALL.into_iter().rev().flat_map(for_heads).collect()
}

/// Short query tiles read the keys again for every 16 rows, but have the cheapest prologue and epilogue.
pub fn prefers_short_tiles(props: &DeviceProps, problem: &Problem) -> bool {
    const KEYS_PER_SM: usize = 512;
    // A key costs more if warps must share it, or dequantize it.
    let width = problem.sizes.value_width;
    let f16_cost = if width > WARP_COLUMNS { width.div_ceil(64) } else { 1 };
    let cost = if problem.is_f16() { f16_cost } else { 3 * f16_cost };
    let keys_read = problem.tiles(ATOM_ROWS).saturating_mul(problem.keys().max(128)).saturating_mul(cost);
    problem.rows() <= ATOM_ROWS || keys_read <= KEYS_PER_SM * props.sm_count as usize
}

fn plan(props: &DeviceProps, problem: &Problem) -> Option<MainPlan> {
    let (problem, caps) = (problem.for_tensor_cores()?, props.target.caps());
    let has_bfloat = problem.types().contains(&DType::BF16);
    let heads = Heads::of(&problem).filter(|_| !has_bfloat || caps.has_bf16_mma())?;
    let has_few_keys = problem.keys() <= FEW_KEYS;
    let is_short = prefers_short_tiles(props, &problem);
    let tiling_for = move |heads| Tiling::new(&caps, heads, !problem.is_f16(), !is_short);
    let tiling = tiling_for(heads);
    // `dot2` pays for all of a warp's rows, which for wide heads are many. With so few, the F32 kernel takes fewer clocks.
    if caps.mma.is_none() && heads.is_wide() && problem.rows() <= tiling.warp_rows / 8 {
        return None;
    }

    let tiles = problem.tiles(tiling.rows());
    let is_cluster = has_few_keys && caps.clusters;
    // The KV splits fill at most one wave, which also bounds their scratch.
    let fits_twice = 2 * tiling.shared_bytes(&caps) < caps.shared_bytes;
    let is_alone = is_cluster || tiling.warps() > 4 || !fits_twice;
    // RDNA counts a pair of compute units as one SM, and with one tile in flight a CTA does not keep memory busy.
    let resident = if is_alone && !tiling.transposes { 1 } else { 2 };
    let most = if is_cluster { MAX_CLUSTER } else { MAX_SPLITS };
    let split_keys = if is_short { tiling.keys() } else { 64 };
    let splits =
        (resident * props.sm_count as usize / tiles).min(problem.keys().div_ceil(split_keys)).clamp(1, most);
    let has_mask_map = (!is_short || problem.sizes.queries > 1 && !has_few_keys)
        && MaskMapPass::is_possible(&problem, tiling.rows());
    let is_cluster = is_cluster && splits > 1;
    Some(MainPlan {
        kernel: tiling.kernel(),
        precision: if has_bfloat { DType::BF16 } else { DType::F16 },
        problem,
        tile_rows: tiling.rows(),
        mask_map: has_mask_map.then(Zeroable::zeroed),
        splits: if is_cluster { 1 } else { splits },
        split_rows: None,
        launch: Box::new(move |stream, _, common, workspace| {
            let (heads, value_column) = heads.at(&problem, &common);
            let tiling = tiling_for(heads);
            let geometry = Geometry {
                grid: [tiles, splits, 1].map(count),
                block: count(tiling.warps() * tiling.lanes),
                shared_bytes: count(tiling.shared_bytes(&caps)),
            };
            let params = AttentionMmaParams {
                common,
                mask_map: workspace.mask_map,
                is_cluster: is_cluster.into(),
                value_column: count(value_column),
            };
            let cluster = is_cluster.then_some([1, count(splits), 1]);
            stream.launch_in_clusters(&tiling.kernel(), geometry, cluster, &params)
        }),
    })
}
