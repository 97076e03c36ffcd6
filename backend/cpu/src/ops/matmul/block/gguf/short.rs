//! The types with 32 weights in a block.

use std::mem::offset_of;

use bytemuck::{bytes_of, cast, pod_read_unaligned};
use gyre_ops::formats::{
    Block, BlockIq4Nl, BlockMxfp4, BlockQ4_0, BlockQ4_1, BlockQ5_0, BlockQ5_1, BlockQ8_0, IQ4_CODEBOOK,
    MXFP4_CODEBOOK,
};

use super::{BlockType, Piece, look_up};
use crate::ops::matmul::block::Factors;
use crate::ops::matmul::block::codes::{Centred, SignedBytes, WithOffsets};
use crate::simd::{Simd, array};

/// For blocks that start with an F16 scale and an F16 offset.
#[inline(always)]
fn scales_and_offsets<'a, S: Simd, B: Block>(simd: S, piece: impl Fn(usize) -> Piece<'a, B>) -> Factors<S> {
    let [scales, offsets] =
        simd.f16_pairs(simd.gather(|at| pod_read_unaligned(&bytes_of(piece(at).block)[..4])));
    Factors::shifted(scales, offsets)
}

/// For blocks that have four bytes of fifth bits at `offset`, and then their nibbles.
#[inline(always)]
fn five_bits<'a, S: Simd, B: Block>(
    simd: S,
    piece: impl Fn(usize) -> Piece<'a, B>,
    offset: usize,
) -> [S::Vector; 2] {
    let mut codes = simd.nibbles(simd.gather_segments(|at| piece(at).segment(offset + 4)));
    let high_bits = simd.gather_segments(|at| piece(at).segment(offset));
    let own_bit = simd.gather_segments(|_| [1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128]);
    for (half, codes) in (0..).zip(&mut codes) {
        let own_byte = simd.gather_segments(|_| cast([[2 * half; 8], [2 * half + 1_u8; 8]]));
        let set = simd.equal_bytes(simd.and(simd.shuffle_bytes(high_bits, own_byte), own_bit), own_bit);
        *codes = simd.or(*codes, simd.and(set, simd.splat(0x1010_1010)));
    }
    codes
}

impl BlockType for BlockQ8_0 {
    type Codes = SignedBytes;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        let half = |at: usize, half: usize| piece(at).segment(offset_of!(Self, quants) + 16 * half);
        [simd.gather_segments(|at| half(at, 0)), simd.gather_segments(|at| half(at, 1))]
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        Factors::scaled(simd, simd.gather_f16(|at| piece(at).block.scale))
    }
}

impl BlockType for BlockQ4_0 {
    type Codes = Centred<4>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        simd.nibbles(simd.gather_segments(|at| piece(at).block.quants))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        Factors::scaled(simd, simd.gather_f16(|at| piece(at).block.scale))
    }
}

impl BlockType for BlockQ4_1 {
    type Codes = WithOffsets<4>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        simd.nibbles(simd.gather_segments(|at| piece(at).block.quants))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        scales_and_offsets(simd, piece)
    }
}

impl BlockType for BlockQ5_0 {
    type Codes = Centred<5>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        five_bits(simd, piece, offset_of!(Self, high_bits))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        Factors::scaled(simd, simd.gather_f16(|at| piece(at).block.scale))
    }
}

impl BlockType for BlockQ5_1 {
    type Codes = WithOffsets<5>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        five_bits(simd, piece, offset_of!(Self, high_bits))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        scales_and_offsets(simd, piece)
    }
}

impl BlockType for BlockIq4Nl {
    type Codes = SignedBytes;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        look_up(simd, IQ4_CODEBOOK, simd.gather_segments(|at| piece(at).block.quants))
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        Factors::scaled(simd, simd.gather_f16(|at| piece(at).block.scale))
    }
}

impl BlockType for BlockMxfp4 {
    type Codes = Centred<5>;

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2] {
        look_up(
            simd,
            array(|code| MXFP4_CODEBOOK[code] + 16),
            simd.gather_segments(|at| piece(at).block.quants),
        )
    }

    #[inline(always)]
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S> {
        let exponents = simd.gather(|at| piece(at).block.exponent.into());
        let normal = simd.shift_left(simd.add_i32(exponents, simd.splat(-1)), 23);
        // Exponents 0 and 1 give subnormal scales, whose bits exceed what the line above makes of them.
        let subnormal =
            simd.shift_left(simd.min_i32(simd.add_i32(exponents, simd.splat(1)), simd.splat(2)), 21);
        Factors::scaled(simd, simd.max_i32(normal, subnormal))
    }
}
