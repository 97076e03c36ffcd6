//! Joining the splits of the keys.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;

use super::{Needs, Work};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::{Scratch, WARP, count};
use crate::runtime::stream::Geometry;

const WARPS: u32 = 8;
/// With more splits than a warp loads at once, the warps of a block share a row, unless the rows fill the card.
const WARP_SPLITS: usize = 4;
const MAX_SHARED_ROWS: usize = 1024;

pub fn kernel() -> Kernel {
    Kernel::new("attention_merge", Vec::new())
}

/// The kernel's argument. Until [`Self::at`], its addresses are offsets in scratch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Merge {
    pub sums: u64,
    pub statistics: u64,
    /// It lies after the others, so 0 means none as an offset too.
    pub targets: u64,
    results: u64,
    rows: u32,
    splits: u32,
    width: u32,
    shares_rows: u32,
}

impl Merge {
    pub fn plan(work: &Work, needs: Needs, scratch: &mut Scratch) -> Self {
        let (rows, width) = (needs.split_rows.unwrap_or(work.output.rows()), work.sizes.value_width);
        Self {
            sums: scratch.reserve(rows * needs.splits * width * size_of::<f32>()),
            statistics: scratch.reserve(rows * needs.splits * size_of::<[f32; 2]>()),
            targets: needs.split_rows.map_or(0, |rows| scratch.reserve(rows * size_of::<i64>())),
            rows: count(rows),
            splits: count(needs.splits),
            width: count(width),
            shares_rows: (needs.splits > WARP_SPLITS && rows <= MAX_SHARED_ROWS).into(),
            results: 0,
        }
    }

    pub fn at(self, scratch: u64, results: u64) -> Self {
        let targets = if self.targets == 0 { 0 } else { scratch + self.targets };
        Self { sums: scratch + self.sums, statistics: scratch + self.statistics, targets, results, ..self }
    }

    pub fn launch(&self, stream: &mut dyn Dispatch) -> Result<(), Error> {
        let block_rows = if self.shares_rows == 0 { WARPS } else { 1 };
        let grid = [self.rows.div_ceil(block_rows), self.width.div_ceil(4 * WARP), 1];
        stream.launch(&kernel(), Geometry { grid, block: WARPS * WARP, shared_bytes: 0 }, self)
    }
}
