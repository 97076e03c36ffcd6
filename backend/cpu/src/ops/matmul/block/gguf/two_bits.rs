//! Q2_K's own kernel for few rows on 256-bit vectors.
//!
//! The shared kernel sums each half of a block across lanes before it scales it, which for codes this small costs more
//! than the products do. Here the integer factors scale the lanes where they lie, and a row is summed once.

use std::mem::offset_of;

use bytemuck::{bytes_of, cast, cast_slice};
use gyre_ops::formats::BlockQ2K;

use super::Piece;
use crate::ops::matmul::STREAMS;
use crate::ops::matmul::block::Span;
use crate::ops::matmul::prefetch::Ahead;
use crate::simd::{Simd, array};

/// The tier must have two segments and no VNNI, so that its products come as 16-bit sums of pairs.
#[inline(always)]
pub(super) fn dot_rows<S: Simd>(
    simd: S,
    rows: [&[BlockQ2K]; STREAMS],
    spans: &[Span],
    ahead: &mut Ahead,
) -> [f32; STREAMS] {
    debug_assert!(S::SEGMENTS == 2 && !S::VNNI);
    let mut totals = [simd.zero(); STREAMS];
    for (index, spans) in spans.as_chunks().0.iter().enumerate() {
        ahead.advance(simd, size_of::<BlockQ2K>());
        let staged = Staged::new(simd, spans);
        // Written out, so that the totals stay in registers.
        totals[0] = staged.add(totals[0], &rows[0][index]);
        totals[1] = staged.add(totals[1], &rows[1][index]);
        totals[2] = staged.add(totals[2], &rows[2][index]);
        totals[3] = staged.add(totals[3], &rows[3][index]);
    }
    array(|stream| cast_slice::<_, f32>(bytes_of(&totals[stream])).iter().sum())
}

/// The activations of one GGUF block. A step covers two of its eight pieces, one in each segment.
struct Staged<'a, S: Simd> {
    simd: S,
    spans: &'a [Span; 2],
    /// By step. The second segment's codes are left two bits up, so its scale is a quarter.
    scales: [S::Vector; 4],
    /// By half, with a piece in each lane. They are negated, and scaled for minimums that are left in their nibbles.
    sums: [S::Vector; 2],
}

impl<'a, S: Simd> Staged<'a, S> {
    #[inline(always)]
    fn new(simd: S, spans: &'a [Span; 2]) -> Self {
        let (mut scales, mut sums) =
            ([simd.spread(&cast::<_, [i32; 2]>([1.0f32, 0.25])); 4], [simd.zero(); 2]);
        for (step, scales) in scales.iter_mut().enumerate() {
            *scales = simd.mul_f32(*scales, simd.spread(cast_slice(&spans[step / 2].scales[step % 2 * 2..])));
        }
        for (half, unit) in [-1.0 / 16.0, -1.0 / 4096.0].into_iter().enumerate() {
            let of_pieces = simd.gather_segments(|span| cast(spans[span].sums[half]));
            sums[half] = simd.mul_f32(of_pieces, simd.splat_f32(unit));
        }
        Staged { simd, spans, scales, sums }
    }

    #[inline(always)]
    fn add(&self, totals: S::Vector, block: &BlockQ2K) -> S::Vector {
        let simd = self.simd;
        // Each 16 bits belong to a piece.
        let bytes = simd.gather_segments(|_| block.factors);
        let nibble = simd.splat(0x000f_000f);
        let factors = [simd.and(bytes, nibble), simd.and(simd.shift_right(bytes, simd.splat(8)), nibble)];
        let mut sums = simd.mul_f32(self.products(block, factors, 0), self.scales[0]);
        sums = simd.mul_add_f32(self.products(block, factors, 1), self.scales[1], sums);
        sums = simd.mul_add_f32(self.products(block, factors, 2), self.scales[2], sums);
        sums = simd.mul_add_f32(self.products(block, factors, 3), self.scales[3], sums);

        let pairs = simd.shuffle_bytes(bytes, simd.gather(twice));
        let low = simd.mul_f32(simd.i32_to_f32(simd.and(pairs, simd.splat(0xf0))), self.sums[0]);
        let offsets =
            simd.mul_add_f32(simd.i32_to_f32(simd.and(pairs, simd.splat(0xf000))), self.sums[1], low);
        let totals = simd.mul_add_f32(sums, simd.gather_f16(|_| block.scale), totals);
        simd.mul_add_f32(offsets, simd.gather_f16(|_| block.minimum_scale), totals)
    }

    /// A step's products times their factors, as F32.
    #[inline(always)]
    fn products(&self, block: &BlockQ2K, factors: [S::Vector; 2], step: usize) -> S::Vector {
        let (simd, span, at) = (self.simd, step / 2, step % 2 * 2);
        let picks = simd.spread(&[twice(2 * step), twice(2 * step + 1)]);
        let mut sums = simd.zero();
        for (half, factors) in factors.into_iter().enumerate() {
            let offset = offset_of!(BlockQ2K, quants) + 32 * span + 16 * half;
            let bytes = simd.gather_segments(|_| Piece { block, index: 0 }.segment(offset));
            let codes = simd.and(
                simd.shift_right(bytes, simd.splat(2 * at as i32)),
                simd.spread(&[0x0303_0303, 0x0c0c_0c0c]),
            );
            let pairs = simd.dot_nibbles(simd.zero(), codes, simd.load(&self.spans[span].words[half][at..]));
            sums = simd.add_i32(sums, simd.dot_i16(pairs, simd.shuffle_bytes(factors, picks)));
        }
        simd.i32_to_f32(sums)
    }
}

/// The indices that fill both halves of a lane with the 16 bits of `piece`.
#[inline(always)]
fn twice(piece: usize) -> i32 {
    0x0100_0100 + 0x0202_0202 * piece as i32
}
