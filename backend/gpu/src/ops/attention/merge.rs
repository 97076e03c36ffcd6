//! The merge of split-KV partials.

use super::*;
use crate::ops::args::AttentionMergeParams;

const WARPS: u32 = 8;
/// With more splits than a warp loads at once, a CTA's warps share one row, unless the rows alone fill the card.
const WARP_SPLITS: usize = 4;
const MAX_SHARED_ROWS: usize = 1024;

pub const KERNEL: Kernel = Kernel::new("attention_merge", Vec::new());

impl AttentionMergeParams {
    /// Until [`Self::at`], the addresses are offsets in scratch. `targets` comes last, so 0 means none there too.
    pub(super) fn plan(main: &MainPlan, scratch: &mut Scratch) -> Self {
        let (rows, width) =
            (main.split_rows.unwrap_or(main.problem.output.rows()), main.problem.sizes.value_width);
        let is_cta_per_row = main.splits > WARP_SPLITS && rows <= MAX_SHARED_ROWS;
        // Narrower groups of lanes let a CTA load more splits at once.
        let rounds =
            if is_cta_per_row { count(main.splits.div_ceil(WARP_SPLITS)).div_ceil(WARPS) } else { 1 };
        Self {
            acc: scratch.reserve(rows * main.splits * width * size_of::<f32>()),
            statistics: scratch.reserve(rows * main.splits * size_of::<[f32; 2]>()),
            targets: main.split_rows.map_or(0, |rows| scratch.reserve(rows * size_of::<i64>())),
            rows: count(rows),
            splits: count(main.splits),
            width: count(width),
            is_cta_per_row: is_cta_per_row.into(),
            lanes: WARP / rounds.next_power_of_two(),
            ..Self::zeroed()
        }
    }

    pub(super) fn at(self, scratch: u64, results: u64) -> Self {
        let targets = if self.targets == 0 { 0 } else { scratch + self.targets };
        Self { acc: scratch + self.acc, statistics: scratch + self.statistics, targets, results, ..self }
    }

    pub(super) fn launch(&self, stream: &mut dyn Dispatch) -> Result<(), Error> {
        let block_rows = if self.is_cta_per_row == 0 { WARPS } else { 1 };
        let grid = [self.rows.div_ceil(block_rows), self.width.div_ceil(4 * self.lanes), 1];
        stream.launch(&KERNEL, Geometry { grid, block: WARPS * WARP, shared_bytes: 0 }, self)
    }
}
