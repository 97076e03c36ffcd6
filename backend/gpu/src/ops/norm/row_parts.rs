//! The host's side of `tile/row_parts.cuh`.

use crate::ops::args::{Divisor, RowParts};
use crate::ops::count;

/// One CTA gets through a row of up to this width in about the time of a second launch.
const MAX_WHOLE_WIDTH: usize = 16384;
/// With more rows than this, whole ones occupy any card.
const MAX_SPLIT_ROWS: usize = 128;
/// Over all rows.
const MAX_PARTS: usize = 1024;
/// A part's width is a multiple of this.
const PART_GRANULE: usize = 2048;

impl RowParts {
    /// Each row is one part.
    pub(crate) fn whole(rows: usize, width: usize) -> Self {
        Self::of_width(rows, width, width)
    }

    /// Splits the rows if that pays.
    pub(crate) fn split(rows: usize, width: usize) -> Self {
        if width <= MAX_WHOLE_WIDTH || rows > MAX_SPLIT_ROWS {
            return Self::whole(rows, width);
        }
        Self::of_width(rows, width, width.div_ceil(MAX_PARTS / rows).next_multiple_of(PART_GRANULE))
    }

    fn of_width(rows: usize, width: usize, part_width: usize) -> Self {
        let parts = width.div_ceil(part_width.max(1)).max(1);
        Self {
            count: (rows * parts) as u64,
            by_parts: Divisor::new(parts),
            parts: count(parts),
            part_width: count(part_width),
            width: count(width),
            is_partial: 0,
        }
    }

    /// The scratch for a result of 8 bytes from each part.
    pub(crate) fn scratch_bytes(&self) -> usize {
        if self.parts > 1 { 8 * self.count as usize } else { 0 }
    }
}
