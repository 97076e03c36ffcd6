//! The block kernel for few rows, which reads each weight once, where it lies.

use bytemuck::{bytes_of, cast_slice};

use super::codes::Codes;
use super::{BlockProduct, Place, SPAN_BLOCKS, Source, Span};
use crate::matmul::{PREFETCH_BYTES, STREAMS, Tile};
use crate::scratch::CACHE_LINE;
use crate::simd::{Simd, array};

impl<S: Simd, F: Source> BlockProduct<S, F> {
    pub(super) fn stream(&self, tile: &mut Tile) {
        self.simd.enter(
            #[inline(always)]
            || {
                let bias = self.source.bias(tile.matrix());
                for columns in tile.column_streams() {
                    let weights = array(
                        #[inline(always)]
                        |stream| self.source.row(tile.matrix(), columns[stream]),
                    );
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
                let (start, end) = (F::address(row, first), F::address(row, first + SPAN_BLOCKS));
                for line in 0..(end.addr() - start.addr()).div_ceil(CACHE_LINE) {
                    simd.prefetch(start.wrapping_add(PREFETCH_BYTES + line * CACHE_LINE));
                }
            }
            // SAFETY: all of this span's blocks are in the row.
            totals =
                self.add_span(totals, span, |stream, at| unsafe { Place::new(weights[stream], first + at) });
        }
        if let Some(span) = spans.get(whole) {
            // The blocks that pad this span are zero, so any weights serve for them.
            let block = |at| last.min(whole * SPAN_BLOCKS + at);
            // SAFETY: no block is past the last, and there is one, as there is a span.
            totals =
                self.add_span(totals, span, |stream, at| unsafe { Place::new(weights[stream], block(at)) });
        }
        let segments: &[[f32; STREAMS]] = cast_slice(bytes_of(&totals));
        array(|stream| segments.iter().map(|segment| segment[stream]).sum())
    }

    /// Each segment of `totals` takes one block at a time, with a lane for each row of weights.
    /// `place` takes such a row and a block of the span.
    #[inline(always)]
    fn add_span(
        &self,
        mut totals: S::Vector,
        span: &Span,
        place: impl Fn(usize, usize) -> Place<F::Row>,
    ) -> S::Vector {
        let simd = self.simd;
        for step in 0..SPAN_BLOCKS / S::SEGMENTS {
            let at = step * S::SEGMENTS;
            let halves = [simd.load(&span.words[0][at..]), simd.load(&span.words[1][at..])];
            let mut sums = [simd.zero(); STREAMS];
            for (stream, sums) in sums.iter_mut().enumerate() {
                let codes =
                    F::Codes::prepare(simd, self.source.codes(simd, |segment| place(stream, at + segment)));
                let first = F::Codes::dot(simd, simd.zero(), codes[0], halves[0]);
                *sums = F::Codes::widen(simd, F::Codes::dot(simd, first, codes[1], halves[1]));
            }
            let in_lane = |lane: usize| place(lane % STREAMS, at + lane / STREAMS);
            let offsets = simd.spread(&span.offsets[at..]);
            let term = F::Codes::zero_point_term(simd, offsets, self.source.zeros(simd, in_lane));
            let sums = simd.i32_to_f32(simd.add_i32(simd.sum_segments_i32(sums), term));
            let scales = simd.spread(cast_slice(&span.scales[at..]));
            totals = simd.mul_add_f32(sums, simd.mul_f32(self.source.scales(simd, in_lane), scales), totals);
        }
        totals
    }
}
