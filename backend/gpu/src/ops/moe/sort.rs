//! Sorting the rows of an expert matmul into tiles, on the card.

use bytemuck::Zeroable;
use gyre_graph::Error;

use crate::jit::Kernel;
use crate::ops::args::{ExpertIds, MoeSortParams, SortedRows};
use crate::ops::dispatch::Dispatch;
use crate::ops::{Scratch, blocks, count};

/// The sort counts each expert's rows in shared memory.
pub(crate) const MAX_EXPERTS: usize = 4096;
/// Each expert's rows start at a multiple of this.
pub(crate) const ROW_GRANULE: u32 = 8;
const ROW_TILE_BYTES: usize = 16;
const THREADS: u32 = 1024;

pub(crate) fn kernel() -> Kernel {
    Kernel::new("moe_sort", vec![("MAX_EXPERTS", count(MAX_EXPERTS))])
}

/// A sort, with offsets in place of the addresses in scratch.
#[derive(Clone, Copy)]
pub(crate) struct ExpertSort(MoeSortParams);

impl ExpertSort {
    /// For up to `rows` rows.
    pub fn plan(rows: u32, experts: u32, tile_size: u32, scratch: &mut Scratch) -> Self {
        let mut sort = Self(MoeSortParams { experts, tile_size, ..Zeroable::zeroed() });
        sort.0.sorted = SortedRows {
            tiles: scratch.reserve(ROW_TILE_BYTES * sort.max_tiles(rows) as usize),
            tile_count: scratch.reserve(4),
            positions: scratch.reserve(4 * rows as usize),
            rows: scratch.reserve(4 * sort.max_positions(rows) as usize),
        };
        sort
    }

    /// Each expert, and the rows with none, may end in a partial granule and a partial tile.
    fn ends(self, rows: u32) -> u32 {
        rows.min(self.0.experts + 1)
    }

    pub fn max_tiles(self, rows: u32) -> u32 {
        rows / self.0.tile_size + self.ends(rows)
    }

    pub fn max_positions(self, rows: u32) -> u32 {
        (rows + self.ends(rows) * (ROW_GRANULE - 1)) / ROW_GRANULE * ROW_GRANULE
    }

    pub fn launch(
        self,
        stream: &mut dyn Dispatch,
        expert_ids: ExpertIds,
        rows: u32,
        scratch: u64,
    ) -> Result<SortedRows, Error> {
        let sorted =
            bytemuck::cast(bytemuck::cast::<_, [u64; 4]>(self.0.sorted).map(|offset| scratch + offset));
        let params = MoeSortParams { expert_ids, sorted, rows, ..self.0 };
        stream.launch(&kernel(), blocks(1, THREADS), &params).map(|()| sorted)
    }
}
