//! The `mma.sync` kernel: decoding on Turing and later, and the prompts that Hopper's own kernel does not take.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::DType;

use super::{Aids, Engine, Layer, MAX_CLUSTER, MAX_SPLITS, Needs, Survey, Work};
use crate::arch::DeviceProps;
use crate::arch::{Mma, Target};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::{WARP, count};
use crate::runtime::stream::Geometry;

const WARP_ROWS: usize = 16;
/// Up to this many keys, a launch costs as much as the work. So there is no survey, and a cluster joins the splits.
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
    /// The narrowest head first. Turing has no BF16, and too little shared memory for the widest.
    fn all(target: &Target, is_tall: bool) -> Vec<Self> {
        let heads: &[_] = match target.caps().mma {
            None => &[],
            Some(Mma::Turing) => &[(64, false), (128, false)],
            Some(Mma::Ampere) => &[(64, false), (128, false), (128, true), (256, false)],
        };
        let tiling = |&(head, is_bfloat)| {
            if is_tall {
                Self { head, is_bfloat, row_warps: 4, key_warps: 1, stages: if head > 128 { 2 } else { 3 } }
            } else {
                Self { head, is_bfloat, row_warps: 1, key_warps: if head > 128 { 2 } else { 4 }, stages: 2 }
            }
        };
        heads.iter().map(tiling).collect()
    }

    fn rows(self) -> usize {
        self.row_warps * WARP_ROWS
    }

    fn keys(self) -> usize {
        if self.row_warps == 1 { 16 * self.key_warps } else { 32 }
    }

    /// The ring and the widest head's queries, or the outcome that takes their place.
    fn shared_bytes(self) -> usize {
        let outcome = self.rows() * (self.key_warps * (4 * self.head + 40) + 8);
        let queries = if self.head > 128 { self.rows() * self.key_warps * 2 * self.head } else { 0 };
        outcome.max(self.stages * self.keys() * 4 * self.head + queries)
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

pub fn catalog(target: &Target) -> Vec<Kernel> {
    [true, false].into_iter().flat_map(|is_tall| Tiling::all(target, is_tall)).map(Tiling::kernel).collect()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    layer: Layer,
    survey: [u64; 2],
    is_cluster: u32,
    unused: u32,
}

/// Short tiles read the keys once for each 16 rows, and have the least to do before and after.
pub fn prefers_short_tiles(props: &DeviceProps, work: &Work) -> bool {
    const KEYS_FOR_EACH_MULTIPROCESSOR: usize = 512;
    let keys_read = work.tiles(WARP_ROWS).saturating_mul(work.keys().max(128));
    work.rows() <= WARP_ROWS || keys_read <= KEYS_FOR_EACH_MULTIPROCESSOR * props.sm_count as usize
}

pub struct Warps {
    tiling: Tiling,
    tiles: usize,
    splits: usize,
    is_cluster: bool,
    has_survey: bool,
}

impl Warps {
    pub fn plan(props: &DeviceProps, work: &Work) -> Option<Self> {
        let sm_count = props.sm_count as usize;
        let has_few_keys = work.keys() <= FEW_KEYS;
        let is_short = prefers_short_tiles(props, work);
        let is_bfloat = work.inputs.keys.dtype() == DType::BF16;
        let fits = |tiling: &Tiling| tiling.head >= work.width() && tiling.is_bfloat == is_bfloat;
        let tiling = Tiling::all(&props.target, !is_short).into_iter().find(fits)?;

        let tiles = work.tiles(tiling.rows());
        let is_cluster = has_few_keys && props.target.caps().wgmma;
        // Splits fill the card once. That also bounds their scratch.
        let (blocks, most) = if is_cluster { (sm_count, MAX_CLUSTER) } else { (2 * sm_count, MAX_SPLITS) };
        let splits = (blocks / tiles).min(work.keys().div_ceil(64)).clamp(1, most);
        let has_survey = (!is_short || work.sizes.queries > 1 && !has_few_keys)
            && Survey::is_possible(work, tiling.rows());
        Some(Self { tiling, tiles, splits, is_cluster: is_cluster && splits > 1, has_survey })
    }
}

impl Engine for Warps {
    fn kernel(&self) -> Kernel {
        self.tiling.kernel()
    }

    fn needs(&self) -> Needs {
        let splits = if self.is_cluster { 1 } else { self.splits };
        Needs { tile_rows: self.tiling.rows(), has_survey: self.has_survey, splits, split_rows: None }
    }

    fn launch(&self, stream: &mut dyn Dispatch, layer: Layer, aids: Aids) -> Result<(), Error> {
        let geometry = Geometry {
            grid: [self.tiles, self.splits, 1].map(count),
            block: count(self.tiling.row_warps * self.tiling.key_warps) * WARP,
            shared_bytes: count(self.tiling.shared_bytes()),
        };
        let params = Params { layer, survey: aids.survey, is_cluster: self.is_cluster.into(), unused: 0 };
        let cluster = self.is_cluster.then_some([1, count(self.splits), 1]);
        stream.launch_in_clusters(&self.kernel(), geometry, cluster, &params)
    }
}
