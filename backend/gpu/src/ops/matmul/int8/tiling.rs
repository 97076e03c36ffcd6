//! The INT8 kernels' configurations, and which one a shape gets.

use super::gemm::{Gemm, SPLIT_GRANULE, Shape, split_k};
use super::*;
use crate::arch::route::Int8Route;
use crate::arch::{Int8Kernel, Int8Tiling};
use crate::ops::matmul::problem::GEMV_WARPS;

/// The K tile of the wgmma kernel.
pub(super) const WGMMA_K: u32 = 128;
/// Each matrix of a layer starts at a multiple of this many columns, which every strip divides.
pub(super) const MATRIX_GRANULE: usize = 32;
/// Split-K partials never take more scratch than this.
const MAX_PARTIAL_BYTES: usize = 32 << 20;
const MAX_SPLITS: usize = 16;

/// Each is for up to its M, the smallest first.
const GEMVS: [Int8Tiling; 2] = [
    Int8Tiling { kernel: Int8Kernel::Gemv { vectors: 8 }, m: 1, n: 4 },
    Int8Tiling { kernel: Int8Kernel::Gemv { vectors: 2 }, m: 4, n: 16 },
];

/// What decides the kernels that a layer can use, apart from its shape.
#[derive(Clone, Copy)]
pub struct Needs {
    /// Whether every row of both operands is 16-byte aligned.
    pub is_aligned: bool,
    /// If not, the route must be on tensor cores.
    pub has_one_matrix: bool,
    pub has_residual: bool,
    /// How many there are. Their route must be on tensor cores too.
    pub experts: Option<usize>,
}

impl Int8Tiling {
    /// Whether `route` uses it for operands whose rows are, or are not, 16-byte aligned. TMA needs them aligned, so
    /// Hopper leaves the others to the MMA atom.
    fn serves(&self, route: Int8Route, is_aligned: bool) -> bool {
        match (self.kernel, route) {
            (Int8Kernel::Wgmma { .. }, Int8Route::Wgmma) => is_aligned,
            (Int8Kernel::Mma { aligned, .. }, Int8Route::Wgmma) => !aligned && !is_aligned,
            (Int8Kernel::Mma { aligned, .. }, Int8Route::Mma)
            | (Int8Kernel::Dp4a { aligned }, Int8Route::Dp4a) => aligned == is_aligned,
            _ => false,
        }
    }

    pub(super) fn configured(&self) -> Kernel {
        let tile = [("TILE_M", self.m), ("TILE_N", self.n)];
        let (file, defines) = match self.kernel {
            Int8Kernel::Gemv { vectors } => {
                ("int8_gemv", vec![("ROWS", self.m), ("COLUMNS", self.n / GEMV_WARPS), ("VECTORS", vectors)])
            }
            Int8Kernel::Dp4a { aligned } => {
                ("int8_dp4a", [&tile[..], &[("ALIGNED", aligned.into())]].concat())
            }
            Int8Kernel::Mma { k, stages, warp_m, warp_n, aligned } => {
                let own = [
                    ("TILE_K", k),
                    ("STAGES", stages),
                    ("WARP_M", warp_m),
                    ("WARP_N", warp_n),
                    ("STRIP", self.strip()),
                ];
                ("int8_mma", [&tile[..], &own, &[("ALIGNED", aligned.into())]].concat())
            }
            Int8Kernel::Wgmma { stages, cluster, cooperative } => {
                let own = [
                    ("STAGES", stages),
                    ("CLUSTER", cluster),
                    ("COOPERATIVE", cooperative.into()),
                    ("STRIP", self.strip()),
                ];
                ("int8_wgmma", [&tile[..], &own].concat())
            }
        };
        Kernel::new(file, defines)
    }

    /// Gate and up alternate in strips of this many columns. A warp of `int8_mma` has only 32.
    pub(super) fn strip(&self) -> u32 {
        if let Int8Kernel::Wgmma { .. } = self.kernel { 32 } else { 16 }
    }

    pub(super) fn threads(&self, wave_size: u32) -> u32 {
        match self.kernel {
            Int8Kernel::Gemv { .. } => GEMV_WARPS * WARP,
            Int8Kernel::Dp4a { .. } => 256,
            Int8Kernel::Mma { warp_m, warp_n, .. } => (self.m / warp_m) * (self.n / warp_n) * wave_size,
            Int8Kernel::Wgmma { .. } if self.m == 64 => 320,
            Int8Kernel::Wgmma { .. } => 384,
        }
    }

    /// Dynamic shared memory.
    pub(super) fn shared_bytes(&self) -> u32 {
        match self.kernel {
            Int8Kernel::Gemv { .. } | Int8Kernel::Dp4a { .. } => 0,
            Int8Kernel::Mma { k, stages, .. } => stages * (self.m + self.n) * k,
            // Each stage has two barriers, and each of two consumers a scale and a bias for each column.
            Int8Kernel::Wgmma { stages, .. } => stages * ((self.m + self.n) * WGMMA_K + 16) + 16 * self.n,
        }
    }

    pub(super) fn is_cooperative(&self) -> bool {
        matches!(self.kernel, Int8Kernel::Wgmma { cooperative: true, .. })
    }

    /// The CTAs of a cluster, whose tiles are neighbours along M.
    fn cluster(&self) -> u32 {
        if let Int8Kernel::Wgmma { cluster, .. } = self.kernel { cluster } else { 1 }
    }

    /// How much more K would cost as much as a tile's prologue and epilogue. The widest tile of `int8_mma` takes all
    /// of an SM's registers, so no other CTA works meanwhile.
    fn overhead_as_k(&self) -> usize {
        let is_alone = matches!(self.kernel, Int8Kernel::Mma { .. }) && self.m * self.n > 128 * 128;
        if is_alone { 2 * SPLIT_GRANULE } else { SPLIT_GRANULE }
    }

    /// How much K it takes to hide an epilogue with a residual. The widest tile of `int8_wgmma` has no registers to load
    /// that in batches.
    fn residual_as_k(&self) -> usize {
        if matches!(self.kernel, Int8Kernel::Wgmma { .. }) && self.n > 128 { 4096 } else { 0 }
    }

    /// How many clusters' tiles cover a result.
    pub(super) fn tiles(&self, shape: Shape) -> usize {
        shape.m.div_ceil((self.m * self.cluster()) as usize) * shape.n.div_ceil(self.n as usize)
    }

    /// How many tiles the busiest SM computes, one after another.
    pub(super) fn waves(&self, props: &DeviceProps, shape: Shape, splits: usize) -> usize {
        (self.tiles(shape) * splits).div_ceil((props.sm_count / self.cluster()).max(1) as usize)
    }
}

pub(super) fn shipped(target: &Target) -> impl Iterator<Item = Int8Tiling> {
    let caps = target.caps();
    let best =
        if caps.wgmma { Int8Route::Wgmma } else { caps.mma.map_or(Int8Route::Dp4a, |_| Int8Route::Mma) };
    let is_used = move |it: &Int8Tiling| {
        [best, Int8Route::Dp4a].iter().any(|&route| it.serves(route, true) || it.serves(route, false))
    };
    fitting(target).map(|(tiling, _)| tiling).filter(is_used).chain(GEMVS)
}

/// The table's entries that the target has the shared memory for.
fn fitting(target: &Target) -> impl Iterator<Item = (Int8Tiling, usize)> + use<> {
    let caps = target.caps();
    let entries = caps.tuning.int8_tilings.iter().copied();
    entries.filter(move |(tiling, _)| tiling.shared_bytes() as usize <= caps.shared_bytes)
}

/// The table's entries for the card's own route.
pub(super) fn usable(props: &DeviceProps, is_aligned: bool) -> impl Iterator<Item = (Int8Tiling, usize)> {
    fitting(&props.target).filter(move |(tiling, _)| tiling.serves(props.own_route, is_aligned))
}

pub(super) fn choose(props: &DeviceProps, shape: Shape, needs: Needs) -> Gemm {
    let Needs { is_aligned, has_one_matrix, has_residual, experts } = needs;
    let (tuning, result_bytes) = (props.target.caps().tuning, 4 * shape.m * shape.n);
    let usable = usable(props, is_aligned)
        .map(|(tiling, rate)| (tiling, props.tuned.int8_rate(tiling).unwrap_or(rate)));
    if let Some(experts) = experts {
        // Neighbouring tiles have other weights, so no cluster can share them. The experts fill the card without split-K.
        let cycles = |&(tiling, rate): &(Int8Tiling, usize)| {
            let rows = shape.m.div_ceil(experts).next_multiple_of(tiling.m as usize);
            rows * shape.n.next_multiple_of(tiling.n as usize) * (shape.k + tiling.overhead_as_k()) / rate
        };
        let best = usable.filter(|(tiling, _)| tiling.cluster() == 1).min_by_key(cycles);
        return Gemm::new(best.expect("every route has a tiling without clusters").0, shape.k, 1);
    }
    let suits = |tiling: &&Int8Tiling| is_aligned && has_one_matrix && shape.m <= tiling.m as usize;
    if let Some(&tiling) = GEMVS.iter().find(suits) {
        return Gemm::new(tiling, shape.k, 1);
    }
    // A rough time: the busiest SM's tiles, one after another.
    let waves = |tiling: Int8Tiling, splits: usize| tiling.waves(props, shape, splits);
    let cycles = |&((tiling, rate), splits): &((Int8Tiling, usize), usize)| {
        let waves = waves(tiling, splits);
        let least_k = if has_residual { tiling.residual_as_k() } else { 0 };
        let k = split_k(shape.k, splits).max(least_k) + tiling.overhead_as_k();
        let reduction = tuning.int8_split_cycles + splits * result_bytes / tuning.int8_split_bytes_per_cycle;
        waves * ((tiling.m * tiling.n) as usize * k / rate) + if splits > 1 { reduction } else { 0 }
    };
    let max_splits = (MAX_PARTIAL_BYTES / result_bytes).clamp(1, MAX_SPLITS);
    let choices = usable.flat_map(|entry| (1..=max_splits).map(move |splits| (entry, splits)));
    // Only ping-pong hides one tile's epilogue behind the next tile.
    let choices =
        choices.filter(|&((tiling, _), splits)| !tiling.is_cooperative() || waves(tiling, splits) == 1);
    let ((tiling, _), splits) = choices.min_by_key(cycles).expect("every route has a tiling");
    Gemm::new(tiling, shape.k, splits)
}
