//! ggml's legacy formats: blocks of 32 linear quants with an F16 scale.

use gyre_ops::formats::{BlockQ4_0, BlockQ4_1, BlockQ5_0, BlockQ5_1, BlockQ8_0};

use super::quants::{Affine, SignedBytes, Symmetric};
use super::unpack::expand_bits;
use super::*;

/// For blocks that have four bytes of fifth bits at `offset`, and then their nibbles.
#[inline(always)]
fn five_bits<'a, S: Simd, B: Block>(
    simd: S,
    sub_block: impl Fn(usize) -> SubBlockRef<'a, B>,
    offset: usize,
) -> [S::Vector; 2] {
    let mut quants = simd.nibbles(simd.gather_segments(|at| sub_block(at).segment(offset + 4)));
    let high_bits = simd.gather_segments(|at| sub_block(at).segment(offset));
    for (half, quants) in (0..).zip(&mut quants) {
        let set = expand_bits(simd, high_bits, half);
        *quants = simd.or(*quants, simd.and(set, simd.splat(0x1010_1010)));
    }
    quants
}

impl BlockFormat for BlockQ8_0 {
    type Kind = SignedBytes;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let half = |at: usize, half: usize| sub_block(at).segment(offset_of!(Self, quants) + 16 * half);
        [simd.gather_segments(|at| half(at, 0)), simd.gather_segments(|at| half(at, 1))]
    }
}

impl BlockFormat for BlockQ4_0 {
    type Kind = Symmetric<4>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        simd.nibbles(simd.gather_segments(|at| sub_block(at).block.quants))
    }
}

impl BlockFormat for BlockQ4_1 {
    type Kind = Affine<4>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        simd.nibbles(simd.gather_segments(|at| sub_block(at).block.quants))
    }
}

impl BlockFormat for BlockQ5_0 {
    type Kind = Symmetric<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        five_bits(simd, sub_block, offset_of!(Self, high_bits))
    }
}

impl BlockFormat for BlockQ5_1 {
    type Kind = Affine<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        five_bits(simd, sub_block, offset_of!(Self, high_bits))
    }
}
