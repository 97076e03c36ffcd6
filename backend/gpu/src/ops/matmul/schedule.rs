//! How blocks cover a product: a warp for a few columns, or tiles, into which experts' rows are sorted first.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;

use super::layout::{Layout, MAX_EXPERTS, MoeTopK, Pass, Product};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::matmul::int8::tiling::GEMV_WARPS;
use crate::ops::{Scratch, WARP, blocks, count};
use crate::runtime::stream::Geometry;

const TILE_THREADS: u32 = 256;
const TILE_COLUMNS: u32 = 128;
const SORT_THREADS: u32 = 1024;
/// Up to this many rows for each expert, reading the weights again for each row beats mostly empty tiles.
const MATVEC_ROWS_PER_EXPERT: u32 = 6;

/// How many rows share one reading of the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Height {
    OneRow,
    FewRows,
    ShortTile,
    TallTile,
}

impl Height {
    pub const ALL: [Self; 4] = [Self::OneRow, Self::FewRows, Self::ShortTile, Self::TallTile];

    pub fn of(layout: &Layout) -> Self {
        let Product { rows, planes, .. } = layout.product;
        match if layout.has_experts { rows.div_ceil(planes.max(1)) } else { rows } {
            ..=MATVEC_ROWS_PER_EXPERT if layout.has_experts => Self::OneRow,
            1 => Self::OneRow,
            ..=16 if !layout.has_experts => Self::FewRows,
            ..=48 => Self::ShortTile,
            _ => Self::TallTile,
        }
    }

    /// For a lane that has the registers for `loads` loads of weights at once, when it has one row.
    pub fn engine(self, loads: u32) -> Engine {
        let matvec =
            |rows, loads: u32| Engine::Matvec { rows, columns: loads.min(4), loads: loads.div_ceil(4) };
        match self {
            Self::OneRow => matvec(1, loads),
            Self::FewRows => matvec(4, (loads / 2).max(2)),
            Self::ShortTile => Engine::Tiled { rows: 32 },
            Self::TallTile => Engine::Tiled { rows: 64 },
        }
    }
}

/// The shape of a product kernel's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// Each warp streams a few columns of weights.
    Matvec {
        /// That share the weights.
        rows: u32,
        /// A warp's share.
        columns: u32,
        /// That a lane has in flight for each column.
        loads: u32,
    },
    /// Each block multiplies tiles in shared memory.
    Tiled {
        /// In a tile.
        rows: u32,
    },
}

pub(super) fn sort_kernel() -> Kernel {
    Kernel::new("expert_tiles", vec![("MAX_EXPERTS", count(MAX_EXPERTS))])
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SortParams {
    routing: MoeTopK,
    tile_experts: u64,
    tile_rows: u64,
    rows: u32,
    experts: u32,
    tiles: u32,
    tile_size: u32,
}

/// The most tiles that any routing needs: each expert, and the rows with none, may end in a partial one.
fn expert_tiles(product: &Product, tile_size: u32) -> u32 {
    product.rows / tile_size + product.rows.min(product.planes + 1)
}

/// An engine, with what it needs to run one layout.
pub(super) struct Schedule {
    engine: Engine,
    /// Where in scratch the sort leaves each tile's expert and rows.
    sorted: Option<[u64; 2]>,
}

impl Schedule {
    pub fn new(engine: Engine, layout: &Layout, scratch: &mut Scratch) -> Self {
        let sorted = match engine {
            Engine::Tiled { rows } if layout.has_experts => {
                let tiles = expert_tiles(&layout.product, rows) as usize;
                Some([scratch.reserve(4 * tiles), scratch.reserve(4 * tiles * rows as usize)])
            }
            _ => None,
        };
        Self { engine, sorted }
    }

    pub fn kernel(&self) -> Option<Kernel> {
        self.sorted.map(|_| sort_kernel())
    }

    /// Starts the sort if there is one, and returns how to launch the product's kernel.
    pub fn start(
        &self,
        stream: &mut dyn Dispatch,
        pass: &Pass,
        scratch: u64,
    ) -> Result<(Geometry, Product), Error> {
        let mut product = pass.product;
        let Product { routing, rows, columns, planes: experts, .. } = product;
        let ([across, down], block) = match self.engine {
            Engine::Matvec { rows: warp_rows, columns: warp_columns, .. } => {
                ([columns.div_ceil(GEMV_WARPS * warp_columns), rows.div_ceil(warp_rows)], GEMV_WARPS * WARP)
            }
            Engine::Tiled { rows: tile_size } => {
                let mut tiles = rows.div_ceil(tile_size);
                if let Some(offsets) = self.sorted {
                    let [tile_experts, tile_rows] = offsets.map(|offset| scratch + offset);
                    product = Product { tile_experts, tile_rows, ..product };
                    tiles = expert_tiles(&product, tile_size);
                    let sort =
                        SortParams { routing, tile_experts, tile_rows, rows, experts, tiles, tile_size };
                    stream.launch(&sort_kernel(), blocks(1, SORT_THREADS), &sort)?;
                }
                ([count(tiles as usize * columns.div_ceil(TILE_COLUMNS) as usize), 1], TILE_THREADS)
            }
        };
        Ok((Geometry { grid: [across, down, pass.groups], block, shared_bytes: 0 }, product))
    }
}
