//! The K-quants: super-blocks of 256 weights, with an F16 scale that multiplies a small integer for each sub-block.

use gyre_ops::formats::{BlockQ2K, BlockQ3K, BlockQ4K, BlockQ5K, BlockQ6K};

use super::activations::SUB_BLOCKS;
use super::quants::{Affine, Symmetric};
use super::unpack::{Lanes, bits, concat_bits, fields, scaled_by};
use super::*;

/// The scales of Q4_K and Q5_K, whose blocks start alike.
#[inline(always)]
fn six_bit_scales<'a, S: Simd, B: Block>(
    simd: S,
    sub_block: impl Fn(usize) -> SubBlockRef<'a, B>,
) -> Scales<S> {
    let lanes = Lanes { simd, sub_block };
    let [scales, factors, minimums, low_bits] = lanes.words(0);
    let bytes = if lanes.are_upper() {
        let tops = [bits(simd, factors, 6, 0x0303_0303), bits(simd, minimums, 6, 0x0303_0303)];
        concat_bits(simd, simd.nibbles(low_bits), 4, tops)
    } else {
        [factors, minimums]
    };
    let [scale, minimum_scale] = simd.f16_pairs(scales);
    let factor = bits(simd, lanes.shift(bytes[0], |index| index % SUB_BLOCKS * 8), 0, 63);
    let minimum = bits(simd, lanes.shift(bytes[1], |index| index % SUB_BLOCKS * 8), 0, 63);
    Scales::with_offsets(
        scaled_by(simd, scale, factor, 0),
        scaled_by(simd, negated(simd, minimum_scale), minimum, 0),
    )
}

#[inline(always)]
fn negated<S: Simd>(simd: S, floats: S::Vector) -> S::Vector {
    simd.xor(floats, simd.splat_f32(-0.0))
}

impl BlockFormat for BlockQ2K {
    type Kind = Affine<2, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        fields::<2, 32, _, _>(simd, &sub_block, offset_of!(Self, quants))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let pair = lanes.pair_at(offset_of!(Self, factors));
        let [scale, minimum_scale] = simd.f16_pairs(lanes.words(size_of::<Self>() - 16)[3]);
        let offset = negated(simd, minimum_scale);
        Scales {
            scales: [
                scaled_by(simd, scale, bits(simd, pair, 0, 15), 0),
                scaled_by(simd, scale, bits(simd, pair, 8, 15), 0),
            ],
            offsets: [
                scaled_by(simd, offset, bits(simd, pair, 4, 15), 0),
                scaled_by(simd, offset, bits(simd, pair, 12, 15), 0),
            ],
        }
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        if const { S::SEGMENTS == 2 && S::HAS_DOT_PAIRS } {
            Some(q2_k_gemv::gemv(simd, rows, x_blocks, prefetcher))
        } else {
            None
        }
    }
}

impl BlockFormat for BlockQ3K {
    type Kind = Symmetric<3, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let low = fields::<2, 32, _, _>(simd, &sub_block, offset_of!(Self, quants));
        concat_bits(simd, low, 2, fields::<1, 32, _, _>(simd, &sub_block, offset_of!(Self, high_bits)))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let [_, a, b, high] = lanes.words(offset_of!(Self, factors) - 4);
        let low = lanes.shift(lanes.pair([a, b]), |index| index / SUB_BLOCKS * 4);
        let high = lanes.shift(high, |index| index % 2 * 16 + index / 2 * 2);
        let pair = simd.or(bits(simd, low, 0, 0x0f0f), simd.shift_left(bits(simd, high, 0, 0x0303), 4));
        let scale = lanes.last_f16();
        let scales = [
            scaled_by(simd, scale, bits(simd, pair, 0, 63), 32),
            scaled_by(simd, scale, bits(simd, pair, 8, 63), 32),
        ];
        Scales::of_halves(simd, scales)
    }
}

impl BlockFormat for BlockQ4K {
    type Kind = Affine<4>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        fields::<4, 32, _, _>(simd, &sub_block, offset_of!(Self, quants))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        six_bit_scales(simd, sub_block)
    }
}

impl BlockFormat for BlockQ5K {
    type Kind = Affine<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let low = fields::<4, 32, _, _>(simd, &sub_block, offset_of!(Self, quants));
        concat_bits(simd, low, 4, fields::<1, 32, _, _>(simd, &sub_block, offset_of!(Self, high_bits)))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        six_bit_scales(simd, sub_block)
    }
}

impl BlockFormat for BlockQ6K {
    type Kind = Symmetric<6, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let low = fields::<4, 64, _, _>(simd, &sub_block, offset_of!(Self, quants));
        concat_bits(simd, low, 4, fields::<2, 32, _, _>(simd, &sub_block, offset_of!(Self, high_bits)))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        // Flipping the sign bit of a signed byte adds 128 to it.
        let pair = simd.xor(lanes.pair_at(offset_of!(Self, factors)), simd.splat(0x8080));
        let scale = lanes.last_f16();
        let scales = [
            scaled_by(simd, scale, bits(simd, pair, 0, 255), 128),
            scaled_by(simd, scale, bits(simd, pair, 8, 255), 128),
        ];
        Scales::of_halves(simd, scales)
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        if const { S::SEGMENTS == 2 && S::HAS_DOT_PAIRS } {
            Some(q6_k_gemv::gemv(simd, rows, x_blocks, prefetcher))
        } else {
            None
        }
    }
}
