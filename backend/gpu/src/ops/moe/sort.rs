//! Sorting the rows of an expert matmul into tiles, on the card.

use bytemuck::Zeroable;
use gyre_graph::Error;

use crate::jit::Kernel;
use crate::ops::args::{ExpertIds, MoeSortParams, SortedRows};
use crate::ops::dispatch::Dispatch;
use crate::ops::{Scratch, WARP, blocks};

/// The sort takes a round for each [`MAX_THREADS`] experts. A host's cache of experts has those of many layers.
pub(crate) const MAX_EXPERTS: usize = 1 << 17;
/// Each expert's rows start at a multiple of this.
pub(crate) const ROW_GRANULE: u32 = 8;
const ROW_TILE_BYTES: usize = 16;
const MAX_THREADS: u32 = 1024;
/// As in the kernel.
const ROWS_PER_THREAD: u32 = 4;

pub(crate) fn kernel() -> Kernel {
    Kernel::new("moe_sort", Vec::new())
}

/// A sort, with offsets in place of the addresses in scratch.
#[derive(Clone, Copy)]
pub(crate) struct ExpertSort(MoeSortParams);

impl ExpertSort {
    /// For up to `rows` rows.
    pub fn plan(rows: u32, experts: u32, tile_size: u32, scratch: &mut Scratch) -> Self {
        let mut sort = Self(MoeSortParams { experts, tile_size, has_rows: 1, ..Zeroable::zeroed() });
        sort.0.sorted = SortedRows {
            tiles: scratch.reserve(ROW_TILE_BYTES * sort.max_tiles(rows) as usize),
            tile_count: scratch.reserve(4),
            positions: scratch.reserve(4 * rows as usize),
            rows: scratch.reserve(4 * sort.max_positions(rows) as usize),
        };
        sort
    }

    /// The same for a caller that needs each row's position, but not the row at each position.
    pub fn positions_only(self) -> Self {
        Self(MoeSortParams { has_rows: 0, ..self.0 })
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
        // AMD's widest wave is two warps.
        let threads = rows.div_ceil(ROWS_PER_THREAD).max(params.experts + 1).next_multiple_of(2 * WARP);
        stream.launch(&kernel(), blocks(1, threads.min(MAX_THREADS)), &params).map(|()| sorted)
    }
}
