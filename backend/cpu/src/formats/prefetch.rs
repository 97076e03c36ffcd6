//! Software prefetch of the next weights while a kernel multiplies the present ones.

use std::slice;

use super::*;
use crate::simd::{CACHE_LINE, prefetch_l1, prefetch_l2};

/// How far beyond the weights in use a GEMV prefetches.
pub(crate) const PREFETCH_BYTES: usize = 2048;

/// How much earlier a line is prefetched into L2 than into L1. On Intel's servers the two stages stream about a tenth
/// faster than either alone.
const LEAD_BYTES: usize = 8192;

/// Prefetches the weights of the columns after those that are being read, in address order. Memory serves one such
/// stream a third faster than four side by side.
pub(crate) struct GemvPrefetcher {
    next: *const u8,
    /// How far it moves for each cache line that is read.
    stride: usize,
}

impl GemvPrefetcher {
    /// For the group of columns whose first has these `weights`. Each `row` of the `rows` of activations prefetches its
    /// share.
    #[inline(always)]
    pub(crate) fn new(weights: &[u8], row: usize, rows: usize) -> Self {
        let stride = (CACHE_LINE as u32).div_ceil(rows as u32) as usize;
        let group_bytes = GEMV_COLUMNS * weights.len();
        GemvPrefetcher {
            next: weights
                .as_ptr()
                .wrapping_add(group_bytes + PREFETCH_BYTES + row * group_bytes * stride / CACHE_LINE),
            stride,
        }
    }

    /// Keeps pace with a kernel that reads so many `bytes` of each column.
    #[inline(always)]
    pub(crate) fn advance(&mut self, bytes: usize) {
        for line in 0..(GEMV_COLUMNS * bytes).div_ceil(CACHE_LINE) {
            let address = self.next.wrapping_add(line * self.stride);
            prefetch_l2(address.wrapping_add(LEAD_BYTES));
            prefetch_l1(address);
        }
        self.next = self.next.wrapping_add(GEMV_COLUMNS * bytes * self.stride / CACHE_LINE);
    }
}

/// One call's share of the weights that a GEMM packs next, in slices of which none is longer than the first.
#[derive(Clone, Copy, Default)]
pub(crate) struct NextWeights<'a>(pub(crate) &'a [&'a [u8]]);

impl<'a> NextWeights<'a> {
    /// A burst of prefetches stalls Intel's cores until the lines arrive, so a kernel spreads them over its `steps`.
    #[inline(always)]
    pub(crate) fn spread_over(self, steps: usize) -> GemmPrefetcher<'a> {
        let lines = self.0.first().map_or(0, |slice| self.0.len() * slice.len().div_ceil(CACHE_LINE));
        GemmPrefetcher { slices: self.0.iter(), rest: &[], lines_per_step: lines.div_ceil(steps.max(1)) }
    }
}

pub(crate) struct GemmPrefetcher<'a> {
    slices: slice::Iter<'a, &'a [u8]>,
    rest: &'a [u8],
    lines_per_step: usize,
}

impl GemmPrefetcher<'_> {
    #[inline(always)]
    pub(crate) fn step(&mut self) {
        for _ in 0..self.lines_per_step {
            if self.rest.is_empty() {
                let Some(slice) = self.slices.next() else { return };
                self.rest = slice;
            }
            prefetch_l2(self.rest.as_ptr());
            self.rest = self.rest.get(CACHE_LINE..).unwrap_or_default();
        }
    }
}
