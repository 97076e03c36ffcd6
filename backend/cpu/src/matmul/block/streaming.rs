//! The block kernel for few rows, which reads each weight once, where it lies.

use std::array::from_fn;

use bytemuck::{bytes_of, cast_slice};

use super::{BlockProduct, SPAN_BLOCKS, Source, Span};
use crate::matmul::{PREFETCH_BYTES, STREAMS, Tile};
use crate::scratch::CACHE_LINE;
use crate::simd::Simd;

impl<S: Simd, F: Source> BlockProduct<S, F> {
    pub(super) fn stream(&self, tile: &mut Tile) {
        self.simd.enter(
            #[inline(always)]
            || {
                let bias = self.source.bias(tile.matrix());
                for columns in tile.column_streams() {
                    let weights = columns.map(|column| self.source.row(tile.matrix(), column));
                    for row in 0..tile.height() {
                        let totals = self.dot_rows(weights, self.spans(tile, row));
                        for (column, total) in columns.into_iter().zip(totals) {
                            tile.output(row, column)[0] = bias.map_or(total, |bias| total + bias[column]);
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn dot_rows(&self, weights: [F::Row; STREAMS], spans: &[Span]) -> [f32; STREAMS] {
        let simd = self.simd;
        let (whole, last) = (self.blocks() / SPAN_BLOCKS, self.blocks() - 1);
        let mut totals = simd.zero();
        for (index, span) in spans[..whole].iter().enumerate() {
            let first = index * SPAN_BLOCKS;
            for row in weights {
                let (start, end) =
                    (self.source.address(row, first), self.source.address(row, first + SPAN_BLOCKS));
                for line in 0..(end.addr() - start.addr()).div_ceil(CACHE_LINE) {
                    simd.prefetch(start.wrapping_add(PREFETCH_BYTES + line * CACHE_LINE));
                }
            }
            totals = self.add_span(totals, weights, span, |at| first + at);
        }
        if let Some(span) = spans.get(whole) {
            // The blocks that pad this span are zero, so any weights serve for them.
            totals = self.add_span(totals, weights, span, |at| last.min(whole * SPAN_BLOCKS + at));
        }
        let segments: &[[f32; STREAMS]] = cast_slice(bytes_of(&totals));
        from_fn(|stream| segments.iter().map(|segment| segment[stream]).sum())
    }

    /// Each segment of `totals` takes one block at a time, with a lane for each row of weights.
    #[inline(always)]
    fn add_span(
        &self,
        mut totals: S::Vector,
        weights: [F::Row; STREAMS],
        span: &Span,
        block: impl Fn(usize) -> usize,
    ) -> S::Vector {
        let simd = self.simd;
        for step in 0..SPAN_BLOCKS / S::SEGMENTS {
            let at = step * S::SEGMENTS;
            let halves = [simd.load(&span.words[0][at..]), simd.load(&span.words[1][at..])];
            let mut sums = [simd.zero(); STREAMS];
            for (sums, row) in sums.iter_mut().zip(weights) {
                let codes = self.codes(|segment| (row, block(at + segment)));
                let first = Self::dot(simd, simd.zero(), codes[0], halves[0]);
                *sums = Self::widen(simd, Self::dot(simd, first, codes[1], halves[1]));
            }
            let in_lane = |lane: usize| (weights[lane % STREAMS], block(at + lane / STREAMS));
            let offsets = simd.spread(&span.offsets[at..]);
            let term = Self::zero_point_term(simd, offsets, self.source.zeros(simd, in_lane));
            let sums = simd.i32_to_f32(simd.add_i32(simd.sum_segments_i32(sums), term));
            let scales = simd.spread(cast_slice(&span.scales[at..]));
            totals = simd.mul_add_f32(sums, simd.mul_f32(self.source.scales(simd, in_lane), scales), totals);
        }
        totals
    }
}
