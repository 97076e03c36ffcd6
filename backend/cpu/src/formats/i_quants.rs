//! The I-quants of under four bits, whose codebooks are too large for a register.
//!
//! A lookup gives each value's *digit*, which numbers its level. With a sign as its bit 3, a digit picks the quant from a
//! segment. Eight of either are *packed* in a lane if byte `j` has that of value `j` low and that of value `j + 4` high.

use bytemuck::cast_slice;
use gyre_ops::formats::{
    BlockIq1M, BlockIq1S, BlockIq2S, BlockIq2Xs, BlockIq2Xxs, BlockIq3S, BlockIq3Xxs, Codebook, IQ1_CODEBOOK,
    IQ2_MAGNITUDES, IQ2_S_CODEBOOK, IQ2_XS_CODEBOOK, IQ2_XXS_CODEBOOK, IQ3_S_CODEBOOK, IQ3_XXS_CODEBOOK,
};

use super::activations::SUB_BLOCKS;
use super::quants::Symmetric;
use super::unpack::{Lanes, bits, constant, expand_bits, lanes_of, own_bytes, scaled_by};
use super::*;

/// The digits of a codebook whose entries have so many `values`, packed, for kernels that load one entry at a time.
const fn packed<const N: usize>(codebook: &Codebook<N>, values: usize) -> [i32; N] {
    let (mut table, mut at) = ([0; N], 0);
    while at < N * values {
        let (entry, value) = (at / values, at % values);
        table[entry] |= (codebook.digit(entry, value) as i32) << (value % 4 * 8 + value / 4 * 4);
        at += 1;
    }
    table
}

static IQ1_PACKED: [i32; 2048] = packed(&IQ1_CODEBOOK, 8);
static IQ2_S_PACKED: [i32; 1024] = packed(&IQ2_S_CODEBOOK, 8);
static IQ2_XS_PACKED: [i32; 512] = packed(&IQ2_XS_CODEBOOK, 8);
static IQ2_XXS_PACKED: [i32; 256] = packed(&IQ2_XXS_CODEBOOK, 8);
static IQ3_XXS_PACKED: [i32; 256] = packed(&IQ3_XXS_CODEBOOK, 4);

/// Both of IQ3_S's entries whose indices end in a byte: the first in the low nibbles, and the second in the high ones.
static IQ3_S_PAIRS: [i32; 256] = {
    let (singles, mut table, mut index) = (packed(&IQ3_S_CODEBOOK, 4), [0; 256], 0);
    while index < table.len() {
        table[index] = singles[index] | singles[index + 256] << 4;
        index += 1;
    }
    table
};

/// The quant of each digit, and from byte 8 on of each digit with a sign: `zero + level`, and `zero - level`.
const fn signed_quants(levels: &[i8], zero: i8) -> Segment {
    let (mut quants, mut digit) = ([0; 16], 0);
    while digit < levels.len() {
        (quants[digit], quants[8 + digit]) = ((zero + levels[digit]) as u8, (zero - levels[digit]) as u8);
        digit += 1;
    }
    quants
}

const IQ2_QUANTS: Segment = signed_quants(IQ2_MAGNITUDES, 64);
/// Around 16, where the sign is the delta's.
const IQ1_QUANTS: Segment = [9, 17, 25, 0, 0, 0, 0, 0, 7, 15, 23, 0, 0, 0, 0, 0];

/// The bits of packed signs.
const SIGNS: i32 = 0x8888_8888_u32.cast_signed();

#[inline(always)]
fn quants_of<S: Simd>(
    simd: S,
    quants: Segment,
    digits: [S::Vector; 2],
    signs: [S::Vector; 2],
) -> [S::Vector; 2] {
    let quants = simd.gather_segments(|_| quants);
    [
        simd.shuffle_bytes(quants, simd.or(digits[0], signs[0])),
        simd.shuffle_bytes(quants, simd.or(digits[1], signs[1])),
    ]
}

/// The first and the last sixteen of a segment of packed lanes, a byte each.
#[inline(always)]
fn unpacked<S: Simd>(simd: S, lanes: S::Vector) -> [S::Vector; 2] {
    simd.interleave(simd.nibbles(lanes))
}

/// [`quants_of`] packed digits and signs.
#[inline(always)]
fn quants_of_packed<S: Simd>(
    simd: S,
    quants: Segment,
    digits: S::Vector,
    signs: S::Vector,
) -> [S::Vector; 2] {
    quants_of(simd, quants, unpacked(simd, simd.or(digits, signs)), [simd.zero(); 2])
}

/// A byte for each of the 32 signs that start each segment.
#[inline(always)]
fn expand_signs<S: Simd>(simd: S, signs: S::Vector) -> [S::Vector; 2] {
    let bit = simd.splat(0x0808_0808);
    [simd.and(expand_bits(simd, signs, 0), bit), simd.and(expand_bits(simd, signs, 1), bit)]
}

/// Packs the seven signs that start each lane.
#[inline(always)]
fn pack_seven<S: Simd>(simd: S, lanes: S::Vector) -> S::Vector {
    simd.and(simd.mul_i32(simd.and(lanes, simd.splat(127)), simd.splat(0x0020_4081 << 3)), simd.splat(SIGNS))
}

/// The same with the eighth, which makes their parity even. The product's top bit is the lowest of their sum.
#[inline(always)]
fn pack_with_parity<S: Simd>(simd: S, lanes: S::Vector) -> S::Vector {
    let seven = pack_seven(simd, lanes);
    simd.or(seven, simd.and(simd.mul_i32(seven, simd.splat(0x1111_1111)), simd.splat(i32::MIN)))
}

/// The packed signs of the `SignsAndFactor` that ends each segment.
#[inline(always)]
fn signs_before_factor<S: Simd>(simd: S, bytes: S::Vector) -> S::Vector {
    let words = simd.shuffle_bytes(bytes, simd.splat(0x0f0e_0d0c));
    pack_with_parity(simd, simd.shift_right(words, lanes_of(simd, [0, 7, 14, 21])))
}

/// A load of its own. The compiler would extract the value from a vector that holds it, which is slower.
#[inline(always)]
fn reload<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid for reads.
    unsafe { ptr::read_volatile(value) }
}

/// Packed digits, of indices whose low bytes are in an array at `low`, and whose high bits start the lanes of `high`.
#[inline(always)]
fn load_wide<'a, const N: usize, S: Simd, B: Block>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, B>,
    table: &[i32; N],
    low: usize,
    high: S::Vector,
) -> S::Vector {
    let low =
        simd.shuffle_bytes(own_bytes::<4, _, _>(simd, sub_block, low), constant!(simd, |byte| byte / 4));
    let indices = simd
        .or(simd.and(low, simd.splat(0xff)), simd.and(simd.shift_left(high, 8), simd.splat(N as i32 - 256)));
    let indices: &[u32] = cast_slice(bytes_of(&indices));
    // SAFETY: each index was masked to less than the table's length.
    simd.gather(|lane| unsafe { *table.get_unchecked(reload(&indices[lane]) as usize) })
}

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

/// The first eight bytes of each segment, as 16 bits each.
#[inline(always)]
fn widen_bytes<S: Simd>(simd: S, bytes: S::Vector) -> S::Vector {
    simd.and(simd.shuffle_bytes(bytes, constant!(simd, |byte| byte / 2)), simd.splat(0x00ff_00ff))
}

/// `scale * (2 * factor + 1)`, of the factor at bit `first` whose bits are `mask`.
#[inline(always)]
fn odd_multiple<S: Simd>(simd: S, scale: S::Vector, words: S::Vector, first: i32, mask: i32) -> S::Vector {
    let factor = bits(simd, words, first, mask);
    scaled_by(simd, scale, simd.add_i32(factor, factor), -1)
}

/// The F16 scale that starts each lane's block, times `fraction`.
#[inline(always)]
fn first_f16<'a, S: Simd, B: Block>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, B>,
    fraction: f32,
) -> S::Vector {
    simd.mul_f32(simd.f16_to_f32(Lanes { simd, sub_block }.words(0)[0]), simd.splat_f32(fraction))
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

impl BlockFormat for BlockIq3S {
    type Kind = Symmetric<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let high_bits = own_bytes::<1, _, _>(simd, &sub_block, offset_of!(Self, high_bits));
        let mut digits = [simd.zero(); 2];
        if S::HAS_TABLE_LOOKUP {
            let low = own_bytes::<8, _, _>(simd, &sub_block, offset_of!(Self, indices));
            let own_bit = constant!(simd, |byte| 1 << (byte / 2));
            let high =
                simd.and(simd.equal_bytes(simd.and(high_bits, own_bit), own_bit), simd.splat(0x0100_0100));
            digits = simd.look_up_nibbles(&IQ3_S_CODEBOOK.entries, simd.or(widen_bytes(simd, low), high));
        } else {
            // The loads need only the stored bytes. An index that came from a vector would make each wait for it.
            for (half, digits) in digits.iter_mut().enumerate() {
                let pairs = simd.gather(|lane| {
                    let SubBlockRef { block, index } = sub_block(lane / 4);
                    IQ3_S_PAIRS[usize::from(block.indices[8 * index + 4 * half + lane % 4])]
                });
                // The byte is repeated, so shifting by six more puts the lane's bit at bit 2.
                let shifts =
                    simd.shift_right(high_bits, simd.gather(|lane| (6 + 4 * half + lane % 4) as i32));
                *digits = simd
                    .and(simd.shift_right(pairs, simd.and(shifts, simd.splat(4))), simd.splat(0x0707_0707));
            }
        }
        let signs = own_bytes::<4, _, _>(simd, &sub_block, offset_of!(Self, signs));
        let quants = const { signed_quants(IQ3_S_CODEBOOK.levels, 16) };
        quants_of(simd, quants, digits, expand_signs(simd, signs))
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let lanes = Lanes { simd, sub_block };
        let factors = lanes.shift(lanes.words(size_of::<Self>() - 16)[3], |index| 4 * index);
        Scales::without_offsets(simd, odd_multiple(simd, simd.f16_to_f32(lanes.words(0)[0]), factors, 0, 15))
    }
}

impl BlockFormat for BlockIq3Xxs {
    type Kind = Symmetric<7>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let mut digits = [simd.zero(); 2];
        if S::HAS_TABLE_LOOKUP {
            let indices = own_bytes::<8, _, _>(simd, &sub_block, offset_of!(Self, indices));
            digits = simd.look_up_nibbles(&IQ3_XXS_CODEBOOK.entries, widen_bytes(simd, indices));
        } else {
            for (half, digits) in digits.iter_mut().enumerate() {
                *digits = simd.gather(|lane| {
                    let SubBlockRef { block, index } = sub_block(lane / 4);
                    IQ3_XXS_PACKED[usize::from(block.indices[8 * index + 4 * half + lane % 4])]
                });
            }
        }
        let signs = own_bytes::<4, _, _>(simd, &sub_block, offset_of!(Self, signs_and_factors));
        let signs = unpacked(simd, signs_before_factor(simd, signs));
        quants_of(simd, const { signed_quants(IQ3_XXS_CODEBOOK.levels, 64) }, digits, signs)
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let words = Lanes { simd, sub_block: &sub_block }.word_at::<4>(offset_of!(Self, signs_and_factors));
        Scales::without_offsets(simd, odd_multiple(simd, first_f16(simd, &sub_block, 0.25), words, 28, 15))
    }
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

impl BlockFormat for BlockIq2S {
    type Kind = Symmetric<7, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let signs = own_bytes::<4, _, _>(simd, &sub_block, offset_of!(Self, signs));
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
            return quants_of(simd, IQ2_QUANTS, digits, expand_signs(simd, signs));
        }
        let signs = simd.shuffle_bytes(signs, constant!(simd, |byte| byte / 4));
        let signs = simd.or(pack_seven(simd, signs), simd.and(signs, simd.splat(i32::MIN)));
        let digits = simd.gather(
            #[inline(always)]
            |lane| {
                let SubBlockRef { block, index } = sub_block(lane / 4);
                IQ2_S_PACKED[usize::from(reload(&block.indices[4 * index + lane % 4]))
                    | (usize::from(block.high_bits[index]) >> (lane % 4 * 2) & 3) << 8]
            },
        );
        quants_of_packed(simd, IQ2_QUANTS, digits, signs)
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        iq2_half_scales(simd, sub_block)
    }
}

impl BlockFormat for BlockIq1S {
    type Kind = Symmetric<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let groups = own_bytes::<2, _, _>(simd, &sub_block, offset_of!(Self, groups));
        let digits = load_wide(
            simd,
            &sub_block,
            &IQ1_PACKED,
            offset_of!(Self, indices),
            simd.shift_right(groups, lanes_of(simd, [0, 3, 6, 9])),
        );
        quants_of_packed(
            simd,
            IQ1_QUANTS,
            digits,
            simd.mul_i32(simd.shift_right(groups, simd.splat(31)), simd.splat(SIGNS)),
        )
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let groups = Lanes { simd, sub_block: &sub_block }.pair_at(offset_of!(Self, groups));
        Scales::without_offsets(simd, odd_multiple(simd, first_f16(simd, &sub_block, 0.125), groups, 12, 7))
    }
}

impl BlockFormat for BlockIq1M {
    type Kind = Symmetric<5, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let high = own_bytes::<2, _, _>(simd, &sub_block, offset_of!(Self, high_bits));
        let high = simd.shift_right(high, lanes_of(simd, [0, 4, 8, 12]));
        let digits = load_wide(simd, &sub_block, &IQ1_PACKED, offset_of!(Self, indices), high);
        quants_of_packed(
            simd,
            IQ1_QUANTS,
            digits,
            simd.mul_i32(simd.and(high, simd.splat(8)), simd.splat(0x1111_1111)),
        )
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
