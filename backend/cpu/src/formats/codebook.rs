//! The formats whose nibbles index a codebook of sixteen integers, which are their quants.

use gyre_ops::formats::{BlockIq4Nl, BlockIq4Xs, BlockMxfp4, BlockNvfp4, IQ4_CODEBOOK, MXFP4_CODEBOOK};

use super::quants::{SignedBytes, Symmetric, WithE8m0Scales};
use super::unpack::{Lanes, bits, constant, lanes_of, scaled_by};
use super::*;

/// The codebook entries of the nibbles of `bytes`, the low ones first.
#[inline(always)]
fn look_up<S: Simd>(simd: S, codebook: [i8; 16], bytes: S::Vector) -> [S::Vector; 2] {
    let (table, [low, high]) = (simd.gather_segments(|_| cast(codebook)), simd.nibbles(bytes));
    [simd.shuffle_bytes(table, low), simd.shuffle_bytes(table, high)]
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
    type Kind = WithE8m0Scales;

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

impl BlockFormat for BlockNvfp4 {
    type Kind = Symmetric<5, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let bytes = simd
            .gather_segments(|at| sub_block(at).segment(offset_of!(Self, quants) + 16 * sub_block(at).index));
        let table = constant!(simd, |nibble| MXFP4_CODEBOOK[nibble] + 16);
        let mut quants = [constant!(simd, |byte| byte % 8), constant!(simd, |byte| 8 + byte % 8)];
        for quants in &mut quants {
            let nibbles = simd.shift_right(simd.shuffle_bytes(bytes, *quants), lanes_of(simd, [0, 0, 4, 4]));
            *quants = simd.shuffle_bytes(table, simd.and(nibbles, simd.splat(0x0f0f_0f0f)));
        }
        quants
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let bytes = lanes.shift(lanes.words(0)[0], |index| 16 * index);
        let bytes = simd.xor(bytes, simd.and(bytes, simd.equal_bytes(bytes, simd.splat(0x7f7f))));
        // In an F16's bit fields a scale is 256 times too small, and the quants are doubled.
        let (mut scales, factor) =
            ([simd.shift_left(bytes, 7), simd.shift_right(bytes, simd.splat(1))], simd.splat_f32(128.0));
        for scale in &mut scales {
            *scale = simd.mul_f32(simd.f16_to_f32(simd.and(*scale, simd.splat(0x7f << 7))), factor);
        }
        Scales::of_halves(simd, scales)
    }
}
