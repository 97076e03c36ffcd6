//! The three IQ2 formats, which have eight values in an entry.

use gyre_ops::formats::{
    BlockIq2S, BlockIq2Xs, BlockIq2Xxs, IQ2_MAGNITUDES, IQ2_S_CODEBOOK, IQ2_XS_CODEBOOK, IQ2_XXS_CODEBOOK,
};

use super::gemv::*;
use super::wide::{WideIndices, join_indices};
use super::*;

static IQ2_S_PACKED: [i32; 1024] = packed(&IQ2_S_CODEBOOK, 8);

static IQ2_XS_PACKED: [i32; 512] = packed(&IQ2_XS_CODEBOOK, 8);

static IQ2_XXS_PACKED: [i32; 256] = packed(&IQ2_XXS_CODEBOOK, 8);

static IQ2_S_EXPANDED: Expanded<8, 1024> = expanded(&IQ2_S_CODEBOOK, 0);

static IQ2_XS_EXPANDED: Expanded<8, 512> = expanded(&IQ2_XS_CODEBOOK, 0);

static IQ2_XXS_EXPANDED: Expanded<8, 256> = expanded(&IQ2_XXS_CODEBOOK, 0);

const IQ2_QUANTS: Segment = signed_quants(IQ2_MAGNITUDES, 64);

/// The first half of each segment repeats `N` bytes as [`own_bytes`] does, and the second those of the sub-block four
/// on, for the pair of which the segment's own is one.
#[inline(always)]
fn bytes_of_pair<'a, const N: usize, S: Simd, B: Block>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, B>,
    offset: usize,
) -> S::Vector {
    let member = |at: usize, first: usize| SubBlockRef {
        index: first + sub_block(at).index % SUB_BLOCKS,
        ..sub_block(at)
    };
    let lower = own_bytes::<N, _, _>(simd, &|at| member(at, 0), offset);
    let upper = own_bytes::<N, _, _>(simd, &|at| member(at, SUB_BLOCKS), offset);
    simd.or(simd.and(lower, lanes_of(simd, [-1, -1, 0, 0])), simd.and(upper, lanes_of(simd, [0, 0, -1, -1])))
}

/// The digits of entries of eight values, from the 16-bit indices of [`bytes_of_pair`].
///
/// A lookup has room for a pair. The GEMV unpacks both members in a row, so the compiler lets them share it.
#[inline(always)]
fn look_up_eights<S: Simd, const N: usize>(
    simd: S,
    codebook: &Codebook<N>,
    indices: S::Vector,
    index: usize,
) -> [S::Vector; 2] {
    let [lower, upper] = simd.look_up_nibbles(&codebook.entries, indices);
    let mut digits = [
        constant!(simd, |byte| byte / 8 * 4 + byte % 4),
        constant!(simd, |byte| 8 + byte / 8 * 4 + byte % 4),
    ];
    for digits in &mut digits {
        let twice = simd.shuffle_bytes(if index < SUB_BLOCKS { lower } else { upper }, *digits);
        *digits = simd.and(simd.shift_right(twice, lanes_of(simd, [0, 2, 0, 2])), simd.splat(0x0303_0303));
    }
    digits
}

/// The first four bytes of each half of a segment, twice each.
#[inline(always)]
fn double_bytes<S: Simd>(simd: S, bytes: S::Vector) -> S::Vector {
    simd.shuffle_bytes(bytes, constant!(simd, |byte| byte / 8 * 8 + byte % 8 / 2))
}

/// For blocks that end in four bits for each sixteen values.
#[inline(always)]
fn iq2_half_scales<'a, S: Simd, B: Block>(
    simd: S,
    sub_block: impl Fn(usize) -> SubBlockRef<'a, B>,
) -> Scales<S> {
    let scale = first_f16(simd, &sub_block, 0.125);
    let lanes = Lanes { simd, sub_block };
    let [_, _, lower, upper] = lanes.words(size_of::<B>() - 16);
    let factors = lanes.shift(if lanes.are_upper() { upper } else { lower }, |index| index % 4 * 8);
    Scales::of_halves(
        simd,
        [odd_multiple(simd, scale, factors, 0, 15), odd_multiple(simd, scale, factors, 4, 15)],
    )
}

impl BlockFormat for BlockIq2Xxs {
    type Kind = Symmetric<7>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let signs =
            signs_before_factor(simd, own_bytes::<8, _, _>(simd, &sub_block, offset_of!(Self, groups)));
        if S::HAS_TABLE_LOOKUP {
            let indices =
                double_bytes(simd, bytes_of_pair::<8, _, _>(simd, &sub_block, offset_of!(Self, groups)));
            let digits = look_up_eights(simd, &IQ2_XXS_CODEBOOK, indices, sub_block(0).index);
            return quants_of(simd, IQ2_QUANTS, digits, unpacked(simd, signs));
        }
        let digits = simd.gather(|lane| {
            let SubBlockRef { block, index } = sub_block(lane / 4);
            IQ2_XXS_PACKED[usize::from(reload(&block.groups[index][0][lane % 4]))]
        });
        quants_of_packed(simd, IQ2_QUANTS, digits, signs)
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        if const { S::HAS_TABLE_LOOKUP } { None } else { gemv(simd, rows, x_blocks, prefetcher) }
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let words = Lanes { simd, sub_block: &sub_block }.word_at::<8>(offset_of!(Self, groups));
        Scales::without_offsets(simd, odd_multiple(simd, first_f16(simd, &sub_block, 0.125), words, 28, 15))
    }
}

impl BlockFormat for BlockIq2Xs {
    type Kind = Symmetric<7, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let codes = own_bytes::<8, _, _>(simd, &sub_block, offset_of!(Self, codes));
        let tops = simd.shuffle_bytes(codes, constant!(simd, |byte| byte / 4 * 2 + 1));
        let signs = pack_with_parity(simd, simd.shift_right(tops, simd.splat(25)));
        if S::HAS_TABLE_LOOKUP {
            let indices = bytes_of_pair::<8, _, _>(simd, &sub_block, offset_of!(Self, codes));
            let digits = look_up_eights(simd, &IQ2_XS_CODEBOOK, indices, sub_block(0).index);
            return quants_of(simd, IQ2_QUANTS, digits, unpacked(simd, signs));
        }
        let digits = simd.gather(|lane| {
            let SubBlockRef { block, index } = sub_block(lane / 4);
            IQ2_XS_PACKED[usize::from(reload(&block.codes[4 * index + lane % 4]) & 511)]
        });
        quants_of_packed(simd, IQ2_QUANTS, digits, signs)
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        if const { S::HAS_TABLE_LOOKUP } { None } else { gemv(simd, rows, x_blocks, prefetcher) }
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        iq2_half_scales(simd, sub_block)
    }
}

// SAFETY: `join_indices` is given the table's length, which is a power of two.
unsafe impl WideIndices for BlockIq2S {
    #[inline(always)]
    fn table() -> &'static [i32] {
        &IQ2_S_PACKED
    }

    #[inline(always)]
    fn indices<'a, S: Simd>(simd: S, sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>) -> S::Vector {
        let high = own_bytes::<1, _, _>(simd, sub_block, offset_of!(Self, high_bits));
        let high = simd.shift_right(high, lanes_of(simd, [0, 2, 4, 6]));
        join_indices(simd, sub_block, offset_of!(Self, indices), high, Self::table().len())
    }

    #[inline(always)]
    fn quants_of_digits<'a, S: Simd>(
        simd: S,
        sub_block: &impl Fn(usize) -> SubBlockRef<'a, Self>,
        digits: S::Vector,
    ) -> [S::Vector; 2] {
        let signs = simd.shuffle_bytes(
            own_bytes::<4, _, _>(simd, sub_block, offset_of!(Self, signs)),
            constant!(simd, |byte| byte / 4),
        );
        quants_of_packed(
            simd,
            IQ2_QUANTS,
            digits,
            simd.or(pack_seven(simd, signs), simd.and(signs, simd.splat(i32::MIN))),
        )
    }
}

impl BlockFormat for BlockIq2S {
    type Kind = Symmetric<7, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        if S::HAS_TABLE_LOOKUP {
            let low =
                double_bytes(simd, bytes_of_pair::<4, _, _>(simd, &sub_block, offset_of!(Self, indices)));
            // A product brings an index's two bits to their place.
            let factors = lanes_of(simd, [0x0040_0100, 0x0004_0010, 0x0040_0100, 0x0004_0010]);
            let high = simd.and(
                bytes_of_pair::<1, _, _>(simd, &sub_block, offset_of!(Self, high_bits)),
                simd.splat(0x00ff_00ff),
            );
            let high = simd.and(simd.mul_u16(high, factors)[0], simd.splat(0x0300_0300));
            let digits = look_up_eights(
                simd,
                &IQ2_S_CODEBOOK,
                simd.or(simd.and(low, simd.splat(0x00ff_00ff)), high),
                sub_block(0).index,
            );
            let signs = own_bytes::<4, _, _>(simd, &sub_block, offset_of!(Self, signs));
            return quants_of(simd, IQ2_QUANTS, digits, expand_signs(simd, signs));
        }
        Self::load_quants(simd, &sub_block)
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&[Self]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        // With a codebook this large, loads are faster than permutes.
        gemv(simd, rows, x_blocks, prefetcher)
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        iq2_half_scales(simd, sub_block)
    }
}

/// [`Gemv256::factors`] of the blocks that [`iq2_half_scales`] reads.
#[inline(always)]
fn iq2_half_factors<S: Simd, B: Block>(simd: S, block: &B) -> [S::Vector; 2] {
    let bytes = pick(simd, block, size_of::<B>() - 16, elements!(simd, u8, |at| 8 + sub_block_of(at / 4)));
    [bits(simd, bytes, 0, 0x000f_000f), bits(simd, bytes, 4, 0x000f_000f)]
}

impl Gemv256 for BlockIq2Xxs {
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, half: usize, eights: &mut Eights) {
        let bytes = elements!(simd, u8, |at| at / 8 % 2 * 8 + 4 + FIRST_SIGN_BYTES[at / 2 % 4] + at % 2);
        let signs = spread_fields(simd, simd.shuffle_bytes(simd.load(&self.groups[4 * half..]), bytes));
        simd.store(signs, &mut eights.signs[16 * half..]);
    }

    #[inline(always)]
    unsafe fn entries<S: Int8Dot>(&self, simd: S, _: &Eights, first: usize) -> S::Vector {
        load_entries(simd, first, |at| {
            IQ2_XXS_EXPANDED.0[usize::from(reload(&self.groups[at / 4][0][at % 4]))]
        })
    }

    #[inline(always)]
    fn scale(&self) -> f16 {
        self.scale
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S) -> [S::Vector; 2] {
        let groups = [simd.load(&self.groups), simd.load(&self.groups[4..])];
        [bits(simd, in_step_order(simd, groups, |sub_block| 2 * sub_block + 1), 28, 15); 2]
    }
}

impl Gemv256 for BlockIq2Xs {
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, half: usize, eights: &mut Eights) {
        let codes = simd.load(&self.codes[16 * half..]);
        simd.store(simd.and(codes, simd.splat(0x01ff_01ff)), &mut eights.indices[16 * half..]);
        simd.store(spread_with_parity(simd, codes), &mut eights.signs[16 * half..]);
    }

    #[inline(always)]
    unsafe fn entries<S: Int8Dot>(&self, simd: S, eights: &Eights, first: usize) -> S::Vector {
        // SAFETY: a prepared index has nine bits.
        load_entries(simd, first, |at| unsafe {
            *IQ2_XS_EXPANDED.0.get_unchecked(usize::from(eights.indices[at]))
        })
    }

    #[inline(always)]
    fn scale(&self) -> f16 {
        self.scale
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S) -> [S::Vector; 2] {
        iq2_half_factors(simd, self)
    }
}

impl Gemv256 for BlockIq2S {
    #[inline(always)]
    fn prepare<S: Simd>(&self, simd: S, half: usize, eights: &mut Eights) {
        let bytes = simd.add_i32(elements!(simd, u8, |at| at / 8), simd.splat(0x0404_0404 * half as i32));
        let high = pick(simd, self, offset_of!(Self, high_bits), bytes);
        let high = simd
            .mul_u16(simd.and(high, simd.splat(0x00ff_00ff)), elements!(simd, u16, |at| 256 >> (at % 4 * 2)))
            [0];
        let low = widened(simd, self, offset_of!(Self, indices) + 16 * half);
        simd.store(simd.or(low, simd.and(high, simd.splat(0x0300_0300))), &mut eights.indices[16 * half..]);
        let signs = widened(simd, self, offset_of!(Self, signs) + 16 * half);
        simd.store(spread_signs(simd, signs), &mut eights.signs[16 * half..]);
    }

    #[inline(always)]
    unsafe fn entries<S: Int8Dot>(&self, simd: S, eights: &Eights, first: usize) -> S::Vector {
        // SAFETY: a prepared index has ten bits.
        load_entries(simd, first, |at| unsafe {
            *IQ2_S_EXPANDED.0.get_unchecked(usize::from(eights.indices[at]))
        })
    }

    #[inline(always)]
    fn scale(&self) -> f16 {
        self.scale
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S) -> [S::Vector; 2] {
        iq2_half_factors(simd, self)
    }
}
