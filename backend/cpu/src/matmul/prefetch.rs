//! Asking for the next round's weights while a kernel works on this one's.

use std::slice;

use crate::scratch::CACHE_LINE;
use crate::simd::prefetch_far;

/// One call's share of those weights, in pieces of which none is longer than the first.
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
