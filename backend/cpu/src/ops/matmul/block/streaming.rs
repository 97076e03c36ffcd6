//! The block kernel for few rows, which reads each weight once, where it lies.

use bytemuck::{bytes_of, cast_slice};

use super::codes::Codes;
use super::{BlockProduct, Place, SPAN_BLOCKS, Source, Span, spans};
use crate::ops::matmul::prefetch::Ahead;
use crate::ops::matmul::{STREAMS, Tile};
use crate::simd::{Simd, array};

impl<S: Simd, F: Source> BlockProduct<S, F> {
    pub(super) fn stream(&self, tile: &mut Tile) {
        self.simd.enter(
            #[inline(always)]
            || {
                let bias = self.source.bias(tile.matrix());
                for columns in tile.column_sets() {
                    let weights = array(
                        #[inline(always)]
                        |stream| self.source.row(tile.matrix(), columns[stream]),
                    );
                    for row in 0..tile.height() {
                        let ahead = Ahead::new(self.source.bytes(weights[0]), row, tile.height());
                        let totals = self.dot_rows(weights, spans(tile, row, self.blocks()), ahead);
                        let totals = bias.map_or(totals, |bias| array(|at| totals[at] + bias[columns[at]]));
                        tile.put(row, columns, totals);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn dot_rows(&self, weights: [F::Row; STREAMS], spans: &[Span], mut ahead: Ahead) -> [f32; STREAMS] {
        let simd = self.simd;
        if let Some(totals) = F::dot_rows(simd, weights, spans, &mut ahead) {
            return totals;
        }
        let (whole, last) = (self.blocks() / SPAN_BLOCKS, self.blocks() - 1);
        let mut totals = simd.zero();
        let stride = if F::PAIRED_SPANS { 2 } else { 1 };
        for (index, spans) in spans[..whole].chunks_exact(stride).enumerate() {
            let first = index * stride * SPAN_BLOCKS;
            ahead.advance(simd, stride * F::SPAN_BYTES);
            // SAFETY: all of these spans' blocks are in the row.
            let place = |stream: usize, at| unsafe { Place::new(weights[stream], first + at) };
            totals = self.add_span(totals, &spans[0], place);
            // Written out, so that a block's position in its pair is a constant.
            if F::PAIRED_SPANS {
                totals = self.add_span(totals, &spans[1], |stream, at| place(stream, SPAN_BLOCKS + at));
            }
        }
        if const { !F::PAIRED_SPANS }
            && let Some(span) = spans.get(whole)
        {
            ahead.advance(simd, F::SPAN_BYTES);
            // The blocks that pad this span are zero, so any weights serve for them.
            let block = |at| last.min(whole * SPAN_BLOCKS + at);
            // SAFETY: no block is past the last, and there is one, as there is a span.
            totals =
                self.add_span(totals, span, |stream, at| unsafe { Place::new(weights[stream], block(at)) });
        }
        let segments: &[[f32; STREAMS]] = cast_slice(bytes_of(&totals));
        array(|stream| segments.iter().map(|segment| segment[stream]).sum())
    }

    /// `place` takes a row of weights and a block of the span.
    #[inline(always)]
    fn add_span(
        &self,
        mut totals: S::Vector,
        span: &Span,
        place: impl Fn(usize, usize) -> Place<F::Row>,
    ) -> S::Vector {
        if const { F::PAIRED_SPANS && S::SEGMENTS == 2 } {
            return self.add_blocks(self.add_blocks(totals, span, 0, &place), span, 2, &place);
        }
        for step in 0..SPAN_BLOCKS / S::SEGMENTS {
            totals = self.add_blocks(totals, span, step * S::SEGMENTS, &place);
        }
        totals
    }

    /// Each segment of `totals` takes one of the span's blocks from `at` on, with a lane for each row of weights.
    #[inline(always)]
    fn add_blocks(
        &self,
        mut totals: S::Vector,
        span: &Span,
        at: usize,
        place: &impl Fn(usize, usize) -> Place<F::Row>,
    ) -> S::Vector {
        let simd = self.simd;
        let halves = [simd.load(&span.words[0][at..]), simd.load(&span.words[1][at..])];
        let mut sums = [[simd.zero(); STREAMS]; 2];
        for stream in 0..STREAMS {
            let codes =
                F::Codes::prepare(simd, self.source.codes(simd, |segment| place(stream, at + segment)));
            for half in 0..2 {
                let sums = &mut sums[half % F::Codes::PARTS][stream];
                *sums = F::Codes::dot(simd, *sums, codes[half], halves[half]);
            }
            for sums in &mut sums {
                sums[stream] = F::Codes::widen(simd, sums[stream]);
            }
        }
        let factors = self.source.factors(simd, |lane| place(lane % STREAMS, at + lane / STREAMS));
        let scales = simd.spread(cast_slice(&span.scales[at..]));
        for (part, &sums) in sums[..F::Codes::PARTS].iter().enumerate() {
            let (staged_sums, shifts) = (simd.spread(&span.sums[part][at..]), factors.shifts[part]);
            let term = F::Codes::zero_point_term(simd, staged_sums, shifts);
            let sums = simd.i32_to_f32(simd.add_i32(F::Codes::sum_parts(simd, sums), term));
            totals = simd.mul_add_f32(sums, simd.mul_f32(factors.scales[part], scales), totals);
            totals = F::Codes::add_offsets(simd, totals, staged_sums, shifts);
        }
        totals
    }
}
