//! IQ1_S and IQ1_M, whose codebook is too large for permutes.

use gyre_ops::formats::{BlockIq1M, BlockIq1S, IQ1_CODEBOOK};

use super::wide::{self, WideIndices, join_indices};
use super::*;

static IQ1_PACKED: [i32; 2048] = packed(&IQ1_CODEBOOK, 8);

/// Around 16, where the sign is the delta's.
const IQ1_QUANTS: Segment = [9, 17, 25, 0, 0, 0, 0, 0, 7, 15, 23, 0, 0, 0, 0, 0];

// SAFETY: `join_indices` is given the table's length, which is a power of two.
unsafe impl WideIndices for BlockIq1S {
    #[inline(always)]
    fn table() -> &'static [i32] {
        &IQ1_PACKED
    }

    #[inline(always)]
    fn indices<'a, S: Simd>(simd: S, sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>) -> S::Vector {
        let high = own_bytes::<2, _, _>(simd, sub_block, offset_of!(Self, groups));
        let high = simd.shift_right(high, lanes_of(simd, [0, 3, 6, 9]));
        join_indices(simd, sub_block, offset_of!(Self, indices), high, Self::table().len())
    }

    #[inline(always)]
    fn quants_of_digits<'a, S: Simd>(
        simd: S,
        sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>,
        digits: S::Vector,
    ) -> [S::Vector; 2] {
        let sign =
            simd.shift_right(own_bytes::<2, _, _>(simd, sub_block, offset_of!(Self, groups)), simd.splat(31));
        quants_of_packed(simd, IQ1_QUANTS, digits, simd.mul_i32(sign, simd.splat(SIGNS)))
    }
}

impl BlockFormat for BlockIq1S {
    type Kind = Symmetric<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        Self::load_quants(simd, &sub_block)
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        Some(wide::gemv(simd, rows, x_blocks, prefetcher))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let groups = Lanes { simd, sub_block: &sub_block }.pair_at(offset_of!(Self, groups));
        Scales::without_offsets(simd, odd_multiple(simd, first_f16(simd, &sub_block, 0.125), groups, 12, 7))
    }
}

// SAFETY: `join_indices` is given the table's length, which is a power of two.
unsafe impl WideIndices for BlockIq1M {
    #[inline(always)]
    fn table() -> &'static [i32] {
        &IQ1_PACKED
    }

    #[inline(always)]
    fn indices<'a, S: Simd>(simd: S, sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>) -> S::Vector {
        let high = own_bytes::<2, _, _>(simd, sub_block, offset_of!(Self, high_bits));
        let high = simd.shift_right(high, lanes_of(simd, [0, 4, 8, 12]));
        join_indices(simd, sub_block, offset_of!(Self, indices), high, Self::table().len())
    }

    #[inline(always)]
    fn quants_of_digits<'a, S: Simd>(
        simd: S,
        sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>,
        digits: S::Vector,
    ) -> [S::Vector; 2] {
        let high = own_bytes::<2, _, _>(simd, sub_block, offset_of!(Self, high_bits));
        let sign = simd.and(simd.shift_right(high, lanes_of(simd, [0, 4, 8, 12])), simd.splat(8));
        quants_of_packed(simd, IQ1_QUANTS, digits, simd.mul_i32(sign, simd.splat(0x1111_1111)))
    }
}

impl BlockFormat for BlockIq1M {
    type Kind = Symmetric<5, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        Self::load_quants(simd, &sub_block)
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        Some(wide::gemv(simd, rows, x_blocks, prefetcher))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let [_, _, lower, upper] = lanes.words(size_of::<Self>() - 16);
        let low = simd.or(bits(simd, lower, 12, 0x000f), bits(simd, lower, 24, 0x00f0));
        let high = simd.or(bits(simd, upper, 4, 0x0f00), bits(simd, upper, 16, 0xf000));
        let scale = simd.mul_f32(simd.f16_to_f32(simd.or(low, high)), simd.splat_f32(0.125));
        let factors = lanes
            .shift(if lanes.are_upper() { upper } else { lower }, |index| index % 4 / 2 * 16 + index % 2 * 6);
        Scales::of_halves(
            simd,
            [odd_multiple(simd, scale, factors, 0, 7), odd_multiple(simd, scale, factors, 3, 7)],
        )
    }
}
