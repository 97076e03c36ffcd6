//! Asking for the next weights while a kernel works on these.

use std::slice;

use super::STREAMS;
use crate::simd::CACHE_LINE;
use crate::simd::{Simd, prefetch_far};

/// How far beyond the weights in use the kernels for few rows ask for more.
pub(super) const PREFETCH_BYTES: usize = 2048;

/// How much earlier a line is asked into the second-level cache than into the first. On Intel's servers the two stages
/// stream about a tenth faster than either alone.
const LEAD_BYTES: usize = 8192;

/// Asks for the weights of the columns after those that are being read, in the order of their addresses. Memory
/// serves one such run a third faster than it does four side by side.
pub(crate) struct Ahead {
    next: *const u8,
    /// How far it moves for each cache line that is read.
    pace: usize,
}

impl Ahead {
    /// For the columns whose first has these `weights`. Each `row` of the `rows` that meet them asks for its share.
    #[inline(always)]
    pub(super) fn new(weights: &[u8], row: usize, rows: usize) -> Self {
        let pace = (CACHE_LINE as u32).div_ceil(rows as u32) as usize;
        let set_bytes = STREAMS * weights.len();
        Ahead {
            next: weights
                .as_ptr()
                .wrapping_add(set_bytes + PREFETCH_BYTES + row * set_bytes * pace / CACHE_LINE),
            pace,
        }
    }

    /// Keeps pace with a kernel that reads so many `bytes` of each column.
    #[inline(always)]
    pub(super) fn advance<S: Simd>(&mut self, simd: S, bytes: usize) {
        for line in 0..(STREAMS * bytes).div_ceil(CACHE_LINE) {
            let address = self.next.wrapping_add(line * self.pace);
            prefetch_far(address.wrapping_add(LEAD_BYTES));
            simd.prefetch(address);
        }
        self.next = self.next.wrapping_add(STREAMS * bytes * self.pace / CACHE_LINE);
    }
}

/// One call's share of the next round's weights, in pieces of which none is longer than the first.
#[derive(Clone, Copy, Default)]
pub(crate) struct Coming<'a>(pub(super) &'a [&'a [u8]]);

impl<'a> Coming<'a> {
    /// A burst of prefetches stalls Intel's cores until the lines arrive, so a kernel spreads them over its `steps`.
    #[inline(always)]
    pub(super) fn over(self, steps: usize) -> Prefetcher<'a> {
        let lines = self.0.first().map_or(0, |piece| self.0.len() * piece.len().div_ceil(CACHE_LINE));
        Prefetcher { pieces: self.0.iter(), rest: &[], pace: lines.div_ceil(steps.max(1)) }
    }
}

pub(super) struct Prefetcher<'a> {
    pieces: slice::Iter<'a, &'a [u8]>,
    rest: &'a [u8],
    /// Cache lines in a step.
    pace: usize,
}

impl Prefetcher<'_> {
    #[inline(always)]
    pub(super) fn step(&mut self) {
        for _ in 0..self.pace {
            if self.rest.is_empty() {
                let Some(piece) = self.pieces.next() else { return };
                self.rest = piece;
            }
            prefetch_far(self.rest.as_ptr());
            self.rest = self.rest.get(CACHE_LINE..).unwrap_or_default();
        }
    }
}
