//! The three IQ2 formats, which have eight values in an entry.

use gyre_ops::formats::{
    BlockIq2S, BlockIq2Xs, BlockIq2Xxs, IQ2_MAGNITUDES, IQ2_S_CODEBOOK, IQ2_XS_CODEBOOK, IQ2_XXS_CODEBOOK,
};

use super::wide::{self, WideIndices, join_indices};
use super::*;

static IQ2_S_PACKED: [i32; 1024] = packed(&IQ2_S_CODEBOOK, 8);

static IQ2_XS_PACKED: [i32; 512] = packed(&IQ2_XS_CODEBOOK, 8);

static IQ2_XXS_PACKED: [i32; 256] = packed(&IQ2_XXS_CODEBOOK, 8);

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
        if const { S::HAS_TABLE_LOOKUP } { None } else { Some(wide::gemv(simd, rows, x_blocks, prefetcher)) }
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        iq2_half_scales(simd, sub_block)
    }
}
