//! Which tiling a shape gets.

use super::product::{Product, SPLIT_GRANULE, Shape, split_depth};
use super::tiling::{Engine, Tiling};
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::arch::route::Int8Route;

/// Partial sums never take more scratch than this.
const MAX_PARTIAL_BYTES: usize = 32 << 20;
const MAX_SPLITS: usize = 16;
/// What a split costs, in the cycles of [`Candidate::cycles`]: a second kernel, and the trip of the partial sums
/// through the L2 cache.
const FINISH_CYCLES: usize = 4000;
const PARTIAL_BYTES_PER_CYCLE: usize = 600;

/// A shipped tiling, with its speed on Hopper as `cargo run -p gyre-tune` measures it. Only the ratios within a
/// route matter.
#[derive(Clone, Copy)]
struct Candidate {
    tiling: Tiling,
    /// Multiply-adds in a cycle of one multiprocessor.
    rate: usize,
}

const fn candidate(engine: Engine, rows: u32, columns: u32, rate: usize) -> Candidate {
    Candidate { tiling: Tiling { engine, rows, columns }, rate }
}

const fn mma(stages: u32, warp_rows: u32, warp_columns: u32, aligned: bool) -> Engine {
    Engine::Mma { depth: 64, stages, warp_rows, warp_columns, aligned }
}

/// For as many rows as each has, fewest first.
const MATVECS: [Tiling; 2] = [
    Tiling { engine: Engine::Matvec { chunks: 8 }, rows: 1, columns: 4 },
    Tiling { engine: Engine::Matvec { chunks: 2 }, rows: 4, columns: 16 },
];
const WGMMA: &[Candidate] = &[
    candidate(Engine::Wgmma { stages: 5, cluster: 2 }, 128, 192, 3400),
    candidate(Engine::Wgmma { stages: 6, cluster: 2 }, 128, 128, 3280),
    candidate(Engine::Wgmma { stages: 8, cluster: 1 }, 64, 128, 2180),
];
const MMA: &[Candidate] =
    &[candidate(mma(3, 64, 64, true), 128, 128, 2000), candidate(mma(4, 32, 32, true), 32, 128, 1140)];
const MMA_UNALIGNED: &[Candidate] = &[candidate(mma(2, 32, 32, false), 64, 128, 400)];
const DP4A: &[Candidate] = &[
    candidate(Engine::Dp4a { aligned: true }, 128, 128, 250),
    candidate(Engine::Dp4a { aligned: true }, 32, 128, 205),
];
const DP4A_UNALIGNED: &[Candidate] = &[candidate(Engine::Dp4a { aligned: false }, 64, 64, 100)];

/// Tensor copies need aligned rows, so Hopper leaves the others to mma.sync.
fn candidates(route: Int8Route, is_aligned: bool) -> &'static [Candidate] {
    match (route, is_aligned) {
        (Int8Route::Wgmma, true) => WGMMA,
        (Int8Route::Mma, true) => MMA,
        (Int8Route::Wgmma | Int8Route::Mma, false) => MMA_UNALIGNED,
        (Int8Route::Dp4a | Int8Route::Blas, true) => DP4A,
        (Int8Route::Dp4a | Int8Route::Blas, false) => DP4A_UNALIGNED,
    }
}

pub(super) fn shipped(target: &Target) -> impl Iterator<Item = Tiling> {
    let tensor: &[&[Candidate]] = match target.caps().mma {
        _ if target.caps().wgmma => &[WGMMA, MMA_UNALIGNED],
        Some(_) => &[MMA, MMA_UNALIGNED],
        _ => &[],
    };
    let tiled = tensor.iter().chain(&[DP4A, DP4A_UNALIGNED]).copied().flatten();
    tiled.map(|candidate| candidate.tiling).chain(MATVECS)
}

impl Candidate {
    /// A rough time: the busiest multiprocessor's tiles, one after another.
    fn cycles(&self, shape: Shape, splits: usize, sm_count: usize) -> usize {
        let Tiling { rows, columns, .. } = self.tiling;
        let places = (sm_count / self.tiling.cluster() as usize).max(1);
        let waves = (self.tiling.tiles(shape.rows, shape.columns) * splits).div_ceil(places);
        // Starting a tile and storing it costs about as much as one more granule.
        let depth = split_depth(shape.depth, splits) + SPLIT_GRANULE;
        let multiplying = waves * ((rows * columns) as usize * depth / self.rate);
        let finishing = FINISH_CYCLES + 4 * splits * shape.rows * shape.columns / PARTIAL_BYTES_PER_CYCLE;
        multiplying + if splits > 1 { finishing } else { 0 }
    }
}

/// `is_aligned` says that every row of both operands is 16-byte aligned.
pub(super) fn choose(props: &DeviceProps, shape: Shape, is_aligned: bool) -> Product {
    if let Some(&tiling) = MATVECS.iter().find(|tiling| is_aligned && shape.rows <= tiling.rows as usize) {
        return Product::new(tiling, shape.depth, 1);
    }
    let most_splits = (MAX_PARTIAL_BYTES / (4 * shape.rows * shape.columns)).clamp(1, MAX_SPLITS);
    let (best, splits) = candidates(props.own_route, is_aligned)
        .iter()
        .flat_map(|candidate| (1..=most_splits).map(move |splits| (candidate, splits)))
        .min_by_key(|(candidate, splits)| candidate.cycles(shape, *splits, props.sm_count as usize))
        .expect("every route has a tiling");
    Product::new(best.tiling, shape.depth, splits)
}
