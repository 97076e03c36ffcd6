//! IQ1_S and IQ1_M, whose codebook is too large for permutes.

use gyre_ops::formats::{BlockIq1M, BlockIq1S, IQ1_CODEBOOK};

use super::gemv::*;
use super::wide::{WideIndices, join_indices};
use super::*;

static IQ1_PACKED: [i32; 2048] = packed(&IQ1_CODEBOOK, 8);

/// Around 16, where the sign is the delta's.
const IQ1_QUANTS: Segment = [9, 17, 25, 0, 0, 0, 0, 0, 7, 15, 23, 0, 0, 0, 0, 0];

/// The quants with a negative delta.
static IQ1_EXPANDED: Expanded<8, 2048> = expanded(&IQ1_CODEBOOK, 15);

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
        gemv(simd, rows, x_blocks, prefetcher)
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
        gemv(simd, rows, x_blocks, prefetcher)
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

/// Each sub-block's 16 bits of [`BlockIq1S::groups`], twice in a lane and in step order.
#[inline(always)]
fn groups_in_step_order<S: Simd>(simd: S, block: &BlockIq1S) -> S::Vector {
    pick(
        simd,
        block,
        offset_of!(BlockIq1S, groups),
        elements!(simd, u8, |at| 2 * sub_block_of(at / 4) + at % 2),
    )
}

impl Gemv256 for BlockIq1S {
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, half: usize, eights: &mut Eights) {
        let bytes = simd
            .add_i32(elements!(simd, u8, |at| at / 8 * 2 + at % 2), simd.splat(0x0808_0808 * half as i32));
        let groups = pick(simd, self, offset_of!(Self, groups), bytes);
        let high = simd.mul_u16(groups, elements!(simd, u16, |at| 512 >> (at % 4 * 3)))[0];
        let low = widened(simd, self, offset_of!(Self, indices) + 16 * half);
        simd.store(simd.or(low, bits(simd, high, 1, 0x0700_0700)), &mut eights.indices[16 * half..]);
    }

    #[inline(always)]
    unsafe fn entries<S: Int8Dot>(&self, simd: S, eights: &Eights, first: usize) -> S::Vector {
        // SAFETY: a prepared index has eleven bits.
        load_entries(simd, first, |at| unsafe {
            *IQ1_EXPANDED.0.get_unchecked(usize::from(eights.indices[at]))
        })
    }

    #[inline(always)]
    fn scale(&self) -> f16 {
        self.scale
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S) -> [S::Vector; 2] {
        [bits(simd, groups_in_step_order(simd, self), 12, 7); 2]
    }

    #[inline(always)]
    fn operands<S: Int8Dot>(_: S, entries: S::Vector, _signs: S::Vector, x: S::Vector) -> [S::Vector; 2] {
        [entries, x]
    }

    /// A positive delta lowers the zero point from 16 to 14.
    #[inline(always)]
    fn zero_point_ratios<S: Simd>(&self, simd: S) -> Option<S::Vector> {
        let is_negative = simd.i32_to_f32(bits(simd, groups_in_step_order(simd, self), 31, 1));
        Some(simd.mul_add_f32(is_negative, simd.splat_f32(0.125), simd.splat_f32(0.875)))
    }
}

impl Gemv256 for BlockIq1M {
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, half: usize, eights: &mut Eights) {
        let bytes = simd.add_i32(elements!(simd, u8, |at| at / 4), simd.splat(0x0808_0808 * half as i32));
        let nibbles = simd.and(pick(simd, self, offset_of!(Self, high_bits), bytes), simd.splat(0x00f0_000f));
        let high = simd.mul_u16(nibbles, simd.splat(0x0010_0100))[0];
        let low = widened(simd, self, offset_of!(Self, indices) + 16 * half);
        simd.store(simd.or(low, simd.and(high, simd.splat(0x0700_0700))), &mut eights.indices[16 * half..]);
        // Both bytes get what a positive delta adds to the quants.
        let twos = simd.xor(bits(simd, high, 10, 0x0002_0002), simd.splat(0x0002_0002));
        simd.store(simd.or(twos, simd.shift_left(twos, 8)), &mut eights.signs[16 * half..]);
    }

    #[inline(always)]
    unsafe fn entries<S: Int8Dot>(&self, simd: S, eights: &Eights, first: usize) -> S::Vector {
        // SAFETY: a prepared index has eleven bits.
        load_entries(simd, first, |at| unsafe {
            *IQ1_EXPANDED.0.get_unchecked(usize::from(eights.indices[at]))
        })
    }

    #[inline(always)]
    fn scale(&self) -> f16 {
        BlockIq1M::scale(self)
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S) -> [S::Vector; 2] {
        let words =
            pick(simd, self, size_of::<Self>() - 16, elements!(simd, u8, |at| 8 + at / 4 % 4 * 2 + at % 2));
        let words = simd.shift_right(words, simd.splat_segments(&[0, 6]));
        [bits(simd, words, 0, 0x0007_0007), bits(simd, words, 3, 0x0007_0007)]
    }

    #[inline(always)]
    fn operands<S: Int8Dot>(simd: S, entries: S::Vector, twos: S::Vector, x: S::Vector) -> [S::Vector; 2] {
        [simd.add_i32(entries, twos), x]
    }

    #[inline(always)]
    fn zero_point_ratios<S: Simd>(&self, simd: S) -> Option<S::Vector> {
        Some(simd.splat_f32(1.0))
    }
}
