//! The formats whose stored bits index a codebook: the I-quants and MXFP4. Their quants are the codebook's integers.

use gyre_ops::formats::{BlockIq3S, BlockIq4Nl, BlockIq4Xs, BlockMxfp4, IQ4_CODEBOOK, MXFP4_CODEBOOK};

use super::quants::{SignedBytes, Symmetric};
use super::unpack::{Lanes, bits, expand_bits, scaled_by};
use super::*;

/// The codebook entries of the nibbles of `bytes`, the low ones first.
#[inline(always)]
fn look_up<S: Simd>(simd: S, codebook: [i8; 16], bytes: S::Vector) -> [S::Vector; 2] {
    let (table, [low, high]) = (simd.gather_segments(|_| cast(codebook)), simd.nibbles(bytes));
    [simd.shuffle_bytes(table, low), simd.shuffle_bytes(table, high)]
}

impl BlockFormat for BlockIq3S {
    type Kind = SignedBytes;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let signs = simd.gather_segments(|at| {
            let SubBlockRef { block, index } = sub_block(at);
            cast([block.signs.as_chunks::<4>().0[index]; 4])
        });
        let mut quants = [simd.zero(); 2];
        for (half, quants) in quants.iter_mut().enumerate() {
            let magnitudes = simd.gather(|lane| {
                let SubBlockRef { block, index } = sub_block(lane / 4);
                block.magnitudes(8 * index + 4 * half + lane % 4) as i32
            });
            // A magnitude is odd, so flipping all its other bits negates it.
            *quants = simd
                .xor(magnitudes, simd.and(expand_bits(simd, signs, half as u8), simd.splat(!0x0101_0101)));
        }
        quants
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let factor =
            bits(simd, lanes.shift(lanes.words(size_of::<Self>() - 16)[3], |index| 4 * index), 0, 15);
        let scale = simd.f16_to_f32(lanes.words(0)[0]);
        Scales::without_offsets(simd, scaled_by(simd, scale, simd.add_i32(factor, factor), -1))
    }
}

impl BlockFormat for BlockIq4Nl {
    type Kind = SignedBytes;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        look_up(simd, IQ4_CODEBOOK, simd.gather_segments(|at| sub_block(at).block.quants))
    }
}

impl BlockFormat for BlockIq4Xs {
    type Kind = SignedBytes;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let bytes = simd
            .gather_segments(|at| sub_block(at).segment(offset_of!(Self, quants) + 16 * sub_block(at).index));
        look_up(simd, IQ4_CODEBOOK, bytes)
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let [scale_and_high, low, ..] = lanes.words(0);
        let low = bits(simd, lanes.shift(low, |index| 4 * index), 0, 0x0f);
        let high = bits(simd, lanes.shift(scale_and_high, |index| 12 + 2 * index), 0, 0x30);
        Scales::without_offsets(
            simd,
            scaled_by(simd, simd.f16_to_f32(scale_and_high), simd.or(low, high), 32),
        )
    }
}

impl BlockFormat for BlockMxfp4 {
    type Kind = Symmetric<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        look_up(
            simd,
            array(|index| MXFP4_CODEBOOK[index] + 16),
            simd.gather_segments(|at| sub_block(at).block.quants),
        )
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let exponents = simd.gather(|at| sub_block(at).block.exponent.into());
        let normal = simd.shift_left(simd.add_i32(exponents, simd.splat(-1)), 23);
        // Exponents 0 and 1 give subnormal scales, whose bits exceed what the line above makes of them.
        let subnormal =
            simd.shift_left(simd.min_i32(simd.add_i32(exponents, simd.splat(1)), simd.splat(2)), 21);
        Scales::without_offsets(simd, simd.max_i32(normal, subnormal))
    }
}
