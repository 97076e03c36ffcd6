//! The types with 256 weights in a block. Their small factors are unpacked with a row of weights in each lane.

use std::mem::offset_of;

use gyre_ops::formats::{Block, BlockIq4Xs, BlockQ2K, BlockQ3K, BlockQ4K, BlockQ5K, BlockQ6K, IQ4_CODEBOOK};

use super::{BlockType, Piece, look_up, two_bits};
use crate::ops::matmul::STREAMS;
use crate::ops::matmul::block::codes::{Centred, SignedBytes, WithOffsets};
use crate::ops::matmul::block::{BLOCK, Factors, SPAN_BLOCKS, Span};
use crate::ops::matmul::prefetch::Ahead;
use crate::simd::{Simd, array};

/// Both halves of each segment's piece, from fields of `BITS` bits that lie in runs of `RUN` bytes from `offset` on.
#[inline(always)]
fn fields<'a, const BITS: usize, const RUN: usize, S: Simd, B: Block>(
    simd: S,
    piece: &impl Fn(usize) -> Piece<'a, B>,
    offset: usize,
) -> [S::Vector; 2] {
    let layer = |index: usize| index * BLOCK / RUN;
    let start = |index: usize| offset + layer(index) / (8 / BITS) * RUN + index * BLOCK % RUN;
    let shifts = by_segment(simd, |at| layer(piece(at).index) * BITS % 8);
    let mask = simd.splat(((1 << BITS) - 1) * 0x0101_0101);
    let first = simd.gather_segments(|at| piece(at).segment(start(piece(at).index)));
    let second = simd.gather_segments(|at| piece(at).segment(start(piece(at).index) + 16));
    [simd.and(simd.shift_right(first, shifts), mask), simd.and(simd.shift_right(second, shifts), mask)]
}

/// Puts `high` above the `bits` bits of `low`.
#[inline(always)]
fn join<S: Simd>(simd: S, low: [S::Vector; 2], bits: i32, high: [S::Vector; 2]) -> [S::Vector; 2] {
    [simd.or(low[0], simd.shift_left(high[0], bits)), simd.or(low[1], simd.shift_left(high[1], bits))]
}

/// Every lane of segment `i` is `value(i)`.
#[inline(always)]
fn by_segment<S: Simd>(simd: S, value: impl Fn(usize) -> usize) -> S::Vector {
    simd.spread(&array::<_, 4>(|at| value(at % S::SEGMENTS) as i32))
}

/// The piece of each lane.
struct Lanes<S, P> {
    simd: S,
    piece: P,
}

impl<'a, S: Simd, B: Block, P: Fn(usize) -> Piece<'a, B>> Lanes<S, P> {
    /// The four words from `offset` on of each lane's block.
    #[inline(always)]
    fn words(&self, offset: usize) -> [S::Vector; 4] {
        let mut rows = [self.simd.zero(); 4];
        for (lane, row) in rows.iter_mut().enumerate() {
            *row = self.simd.gather_segments(|at| (self.piece)(4 * at + lane).segment(offset));
        }
        self.simd.transpose(rows)
    }

    /// The F16 scale that ends a block.
    #[inline(always)]
    fn last_f16(&self) -> S::Vector {
        self.simd.f16_pairs(self.words(size_of::<B>() - 16)[3])[1]
    }

    /// Whether the pieces are in the second half of their blocks.
    #[inline(always)]
    fn are_upper(&self) -> bool {
        (self.piece)(0).index >= SPAN_BLOCKS
    }

    /// Shifts each lane right by `count` of its piece's index.
    #[inline(always)]
    fn shift(&self, words: S::Vector, count: impl Fn(usize) -> usize) -> S::Vector {
        self.simd.shift_right(words, by_segment(self.simd, |at| count((self.piece)(4 * at).index)))
    }

    /// Of eight bytes for a span, each piece's two, in the low bits.
    #[inline(always)]
    fn pair(&self, [low, high]: [S::Vector; 2]) -> S::Vector {
        // One of the two counts is 32 or more, which leaves nothing of that word.
        let low = self.shift(low, |index| index % SPAN_BLOCKS * 16);
        self.simd.or(low, self.shift(high, |index| (index % SPAN_BLOCKS * 16) ^ 32))
    }

    /// Of the sixteen bytes at `offset`, each piece's two.
    #[inline(always)]
    fn pair_at(&self, offset: usize) -> S::Vector {
        let [a, b, c, d] = self.words(offset);
        self.pair(if self.are_upper() { [c, d] } else { [a, b] })
    }

    /// The factors of Q4_K and Q5_K, whose blocks start alike.
    #[inline(always)]
    fn six_bit_factors(&self) -> Factors<S> {
        let (simd, [scales, factors, minimums, low_bits]) = (self.simd, self.words(0));
        let bytes = if self.are_upper() {
            let tops = [bits(simd, factors, 6, 0x0303_0303), bits(simd, minimums, 6, 0x0303_0303)];
            join(simd, simd.nibbles(low_bits), 4, tops)
        } else {
            [factors, minimums]
        };
        let [scale, minimum_scale] = simd.f16_pairs(scales);
        let factor = bits(simd, self.shift(bytes[0], |index| index % SPAN_BLOCKS * 8), 0, 63);
        let minimum = bits(simd, self.shift(bytes[1], |index| index % SPAN_BLOCKS * 8), 0, 63);
        Factors::shifted(times(simd, scale, factor, 0), times(simd, negated(simd, minimum_scale), minimum, 0))
    }
}

#[inline(always)]
fn bits<S: Simd>(simd: S, words: S::Vector, first: i32, mask: i32) -> S::Vector {
    simd.and(simd.shift_right(words, simd.splat(first)), simd.splat(mask))
}

/// `scale * (factor - zero)`, of integer factors.
#[inline(always)]
fn times<S: Simd>(simd: S, scale: S::Vector, factor: S::Vector, zero: i32) -> S::Vector {
    simd.mul_f32(scale, simd.i32_to_f32(simd.add_i32(factor, simd.splat(-zero))))
}

#[inline(always)]
fn negated<S: Simd>(simd: S, floats: S::Vector) -> S::Vector {
    simd.xor(floats, simd.splat_f32(-0.0))
}

impl BlockType for BlockQ2K {
    type Codes = WithOffsets<2, 2>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        fields::<2, 32, _, _>(simd, &piece, offset_of!(Self, quants))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        let lanes = Lanes { simd, piece };
        let pair = lanes.pair_at(offset_of!(Self, factors));
        let [scale, minimum_scale] = simd.f16_pairs(lanes.words(size_of::<Self>() - 16)[3]);
        let offset = negated(simd, minimum_scale);
        Factors {
            scales: [
                times(simd, scale, bits(simd, pair, 0, 15), 0),
                times(simd, scale, bits(simd, pair, 8, 15), 0),
            ],
            shifts: [
                times(simd, offset, bits(simd, pair, 4, 15), 0),
                times(simd, offset, bits(simd, pair, 12, 15), 0),
            ],
        }
    }

    #[inline(always)]
    fn dot_rows<S: Simd>(
        simd: S,
        rows: [&[Self]; STREAMS],
        spans: &[Span],
        ahead: &mut Ahead,
    ) -> Option<[f32; STREAMS]> {
        // Both 256-bit tiers have plain AVX2 as their `floats`.
        if S::SEGMENTS == 2 { Some(two_bits::dot_rows(simd.floats(), rows, spans, ahead)) } else { None }
    }
}

impl BlockType for BlockQ3K {
    type Codes = Centred<3, 2>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        let low = fields::<2, 32, _, _>(simd, &piece, offset_of!(Self, quants));
        join(simd, low, 2, fields::<1, 32, _, _>(simd, &piece, offset_of!(Self, high_bits)))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        let lanes = Lanes { simd, piece };
        let [_, a, b, high] = lanes.words(offset_of!(Self, factors) - 4);
        let low = lanes.shift(lanes.pair([a, b]), |index| index / SPAN_BLOCKS * 4);
        let high = lanes.shift(high, |index| index % 2 * 16 + index / 2 * 2);
        let pair = simd.or(bits(simd, low, 0, 0x0f0f), simd.shift_left(bits(simd, high, 0, 0x0303), 4));
        let scale = lanes.last_f16();
        let scales = [
            times(simd, scale, bits(simd, pair, 0, 63), 32),
            times(simd, scale, bits(simd, pair, 8, 63), 32),
        ];
        Factors { scales, shifts: [simd.zero(); 2] }
    }
}

impl BlockType for BlockQ4K {
    type Codes = WithOffsets<4>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        fields::<4, 32, _, _>(simd, &piece, offset_of!(Self, quants))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        Lanes { simd, piece }.six_bit_factors()
    }
}

impl BlockType for BlockQ5K {
    type Codes = WithOffsets<5>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        let low = fields::<4, 32, _, _>(simd, &piece, offset_of!(Self, quants));
        join(simd, low, 4, fields::<1, 32, _, _>(simd, &piece, offset_of!(Self, high_bits)))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        Lanes { simd, piece }.six_bit_factors()
    }
}

impl BlockType for BlockQ6K {
    type Codes = Centred<6, 2>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        let low = fields::<4, 64, _, _>(simd, &piece, offset_of!(Self, quants));
        join(simd, low, 4, fields::<2, 32, _, _>(simd, &piece, offset_of!(Self, high_bits)))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        let lanes = Lanes { simd, piece };
        // Flipping the sign bit of a signed byte adds 128 to it.
        let pair = simd.xor(lanes.pair_at(offset_of!(Self, factors)), simd.splat(0x8080));
        let scale = lanes.last_f16();
        let scales = [
            times(simd, scale, bits(simd, pair, 0, 255), 128),
            times(simd, scale, bits(simd, pair, 8, 255), 128),
        ];
        Factors { scales, shifts: [simd.zero(); 2] }
    }
}

impl BlockType for BlockIq4Xs {
    type Codes = SignedBytes;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        let bytes =
            simd.gather_segments(|at| piece(at).segment(offset_of!(Self, quants) + 16 * piece(at).index));
        look_up(simd, IQ4_CODEBOOK, bytes)
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        let lanes = Lanes { simd, piece };
        let [scale_and_high, low, ..] = lanes.words(0);
        let low = bits(simd, lanes.shift(low, |index| 4 * index), 0, 0x0f);
        let high = bits(simd, lanes.shift(scale_and_high, |index| 12 + 2 * index), 0, 0x30);
        Factors::scaled(simd, times(simd, simd.f16_to_f32(scale_and_high), simd.or(low, high), 32))
    }
}
