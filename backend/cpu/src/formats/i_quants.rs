//! The I-quants of under four bits, whose codebooks are too large for a register.
//!
//! A lookup gives each value's *digit*, which numbers its level. With a sign above it, a digit picks the quant from a
//! segment.

use gyre_ops::formats::{
    BlockIq1M, BlockIq1S, BlockIq2S, BlockIq2Xs, BlockIq2Xxs, BlockIq3S, BlockIq3Xxs, Codebook, IQ1_CODEBOOK,
    IQ2_MAGNITUDES, IQ2_S_CODEBOOK, IQ2_XS_CODEBOOK, IQ2_XXS_CODEBOOK, IQ3_S_CODEBOOK, IQ3_XXS_CODEBOOK,
};

use super::quants::Symmetric;
use super::unpack::{Lanes, bits, by_segment, expand_bits, expand_bytes, scaled_by};
use super::*;

/// A codebook's digits, a byte each, for the ISA levels that load one entry at a time.
const fn digit_bytes<const N: usize, const VALUES: usize>(codebook: &Codebook<N>) -> [[u8; VALUES]; N] {
    let (mut table, mut at) = ([[0; VALUES]; N], 0);
    while at < N * VALUES {
        table[at / VALUES][at % VALUES] = codebook.digit(at / VALUES, at % VALUES);
        at += 1;
    }
    table
}

static IQ1_DIGITS: [[u8; 8]; 2048] = digit_bytes(&IQ1_CODEBOOK);
static IQ2_S_DIGITS: [[u8; 8]; 1024] = digit_bytes(&IQ2_S_CODEBOOK);
static IQ2_XS_DIGITS: [[u8; 8]; 512] = digit_bytes(&IQ2_XS_CODEBOOK);
static IQ2_XXS_DIGITS: [[u8; 8]; 256] = digit_bytes(&IQ2_XXS_CODEBOOK);
static IQ3_XXS_DIGITS: [[u8; 4]; 256] = digit_bytes(&IQ3_XXS_CODEBOOK);

/// Both of IQ3_S's entries whose indices end in a byte: the first in the low nibbles, and the second in the high ones.
static IQ3_S_PAIRS: [u32; 256] = {
    let digits: [[u8; 4]; 512] = digit_bytes(&IQ3_S_CODEBOOK);
    let (mut table, mut index) = ([0; 256], 0);
    while index < table.len() {
        table[index] = u32::from_ne_bytes(digits[index]) | u32::from_ne_bytes(digits[index + 256]) << 4;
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

/// `signs` count by bit 3 of each byte.
#[inline(always)]
fn quants_of<S: Simd>(
    simd: S,
    quants: Segment,
    digits: [S::Vector; 2],
    signs: [S::Vector; 2],
) -> [S::Vector; 2] {
    let (quants, sign_bit) = (simd.gather_segments(|_| quants), simd.splat(0x0808_0808));
    [
        simd.shuffle_bytes(quants, simd.or(digits[0], simd.and(signs[0], sign_bit))),
        simd.shuffle_bytes(quants, simd.or(digits[1], simd.and(signs[1], sign_bit))),
    ]
}

/// The digits of entries of eight values. `entry` takes a segment, and which eight of its sub-block.
#[inline(always)]
fn load_eights<S: Simd, const N: usize>(
    simd: S,
    table: &[[u8; 8]; N],
    entry: impl Fn(usize, usize) -> usize,
) -> [S::Vector; 2] {
    [
        simd.gather_segments(
            #[inline(always)]
            |at| cast([table[entry(at, 0)], table[entry(at, 1)]]),
        ),
        simd.gather_segments(
            #[inline(always)]
            |at| cast([table[entry(at, 2)], table[entry(at, 3)]]),
        ),
    ]
}

/// The same by [`Simd::look_up_nibbles`]. Both halves of a lane have its index.
#[inline(always)]
fn look_up_eights<S: Simd, const N: usize>(
    simd: S,
    codebook: &Codebook<N>,
    indices: S::Vector,
) -> [S::Vector; 2] {
    let [first, second] = simd.look_up_nibbles(&codebook.entries, indices);
    let (shifts, mask) = (simd.gather(|lane| lane as i32 % 2 * 2), simd.splat(0x0303_0303));
    [simd.and(simd.shift_right(first, shifts), mask), simd.and(simd.shift_right(second, shifts), mask)]
}

/// Each of a segment's eight halves of lanes is the byte that `byte_of_half` names.
#[inline(always)]
fn widen_bytes<S: Simd>(simd: S, bytes: S::Vector, byte_of_half: impl Fn(usize) -> usize) -> S::Vector {
    let picks = simd.gather_segments(|_| array(|byte| byte_of_half(byte / 2) as u8));
    simd.and(simd.shuffle_bytes(bytes, picks), simd.splat(0x00ff_00ff))
}

/// A byte of ones for each negative value, from lanes that each have seven signs and nothing else.
#[inline(always)]
fn signs_with_parity<S: Simd>(simd: S, sevens: S::Vector) -> [S::Vector; 2] {
    let folded = simd.and(simd.xor(sevens, simd.shift_right(sevens, simd.splat(4))), simd.splat(15));
    let eighth = simd.gather_segments(|_| array(|nibble| (nibble.count_ones() as u8) << 7));
    let signs = simd.or(sevens, simd.shuffle_bytes(eighth, folded));
    [expand_bytes(simd, signs, [0, 4]), expand_bytes(simd, signs, [8, 12])]
}

/// The same from lanes that all have their sub-block's `SignsAndFactor`.
#[inline(always)]
fn unpack_signs<S: Simd>(simd: S, words: S::Vector) -> [S::Vector; 2] {
    let sevens = simd.shift_right(words, simd.gather(|lane| lane as i32 % 4 * 7));
    signs_with_parity(simd, simd.and(sevens, simd.splat(127)))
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
        let high_bits = simd.gather_segments(|at| sub_block(at).segment(offset_of!(Self, high_bits)));
        let high_bits =
            simd.shuffle_bytes(high_bits, by_segment(simd, |at| sub_block(at).index * 0x0101_0101));
        let mut digits = [simd.zero(); 2];
        if S::HAS_TABLE_LOOKUP {
            let low = simd.gather_segments(|at| sub_block(at).own::<8>(offset_of!(Self, indices)));
            let own_bit = simd.gather_segments(|_| array(|byte| 1 << (byte / 2)));
            let high =
                simd.and(simd.equal_bytes(simd.and(high_bits, own_bit), own_bit), simd.splat(0x0100_0100));
            digits = simd
                .look_up_nibbles(&IQ3_S_CODEBOOK.entries, simd.or(widen_bytes(simd, low, |half| half), high));
        } else {
            // The loads need only the stored bytes. An index that came from a vector would make each wait for it.
            for (half, digits) in digits.iter_mut().enumerate() {
                let pairs = simd.gather(|lane| {
                    let SubBlockRef { block, index } = sub_block(lane / 4);
                    IQ3_S_PAIRS[usize::from(block.indices[8 * index + 4 * half + lane % 4])] as i32
                });
                // The byte is repeated, so shifting by six more puts the lane's bit at bit 2.
                let shifts =
                    simd.shift_right(high_bits, simd.gather(|lane| (6 + 4 * half + lane % 4) as i32));
                *digits = simd
                    .and(simd.shift_right(pairs, simd.and(shifts, simd.splat(4))), simd.splat(0x0707_0707));
            }
        }
        let signs = simd.gather_segments(|at| sub_block(at).own::<4>(offset_of!(Self, signs)));
        let quants = const { signed_quants(IQ3_S_CODEBOOK.levels, 16) };
        quants_of(simd, quants, digits, [expand_bits(simd, signs, 0), expand_bits(simd, signs, 1)])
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
            let indices = simd.gather_segments(|at| sub_block(at).own::<8>(offset_of!(Self, indices)));
            digits = simd.look_up_nibbles(&IQ3_XXS_CODEBOOK.entries, widen_bytes(simd, indices, |half| half));
        } else {
            for (half, digits) in digits.iter_mut().enumerate() {
                *digits = simd.gather(|lane| {
                    let SubBlockRef { block, index } = sub_block(lane / 4);
                    cast(IQ3_XXS_DIGITS[usize::from(block.indices[8 * index + 4 * half + lane % 4])])
                });
            }
        }
        let signs = simd.gather_segments(|at| sub_block(at).own::<4>(offset_of!(Self, signs_and_factors)));
        quants_of(
            simd,
            const { signed_quants(IQ3_XXS_CODEBOOK.levels, 64) },
            digits,
            unpack_signs(simd, signs),
        )
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let words = Lanes { simd, sub_block: &sub_block }.word_at(offset_of!(Self, signs_and_factors), 4);
        Scales::without_offsets(simd, odd_multiple(simd, first_f16(simd, &sub_block, 0.25), words, 28, 15))
    }
}

impl BlockFormat for BlockIq2Xxs {
    type Kind = Symmetric<7>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let groups = simd.gather_segments(|at| sub_block(at).own::<8>(offset_of!(Self, groups)));
        let digits = if S::HAS_TABLE_LOOKUP {
            look_up_eights(simd, &IQ2_XXS_CODEBOOK, widen_bytes(simd, groups, |half| half / 2))
        } else {
            load_eights(simd, &IQ2_XXS_DIGITS, |at, eight| {
                sub_block(at).block.groups[sub_block(at).index][0][eight].into()
            })
        };
        quants_of(
            simd,
            IQ2_QUANTS,
            digits,
            unpack_signs(simd, simd.shuffle_bytes(groups, simd.splat(0x0706_0504))),
        )
    }

    #[inline(always)]
    fn scales<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> Scales<S> {
        let words = Lanes { simd, sub_block: &sub_block }.word_at(offset_of!(Self, groups), 8);
        Scales::without_offsets(simd, odd_multiple(simd, first_f16(simd, &sub_block, 0.125), words, 28, 15))
    }
}

impl BlockFormat for BlockIq2Xs {
    type Kind = Symmetric<7, 2>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let codes = simd.gather_segments(|at| sub_block(at).own::<8>(offset_of!(Self, codes)));
        let twice = simd
            .shuffle_bytes(codes, simd.gather_segments(|_| array(|byte| (byte / 4 * 2 + byte % 2) as u8)));
        let digits = if S::HAS_TABLE_LOOKUP {
            look_up_eights(simd, &IQ2_XS_CODEBOOK, twice)
        } else {
            load_eights(simd, &IQ2_XS_DIGITS, |at, eight| {
                usize::from(sub_block(at).block.codes[4 * sub_block(at).index + eight] & 511)
            })
        };
        quants_of(simd, IQ2_QUANTS, digits, signs_with_parity(simd, simd.shift_right(twice, simd.splat(25))))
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
        let digits = load_eights(
            simd,
            &IQ2_S_DIGITS,
            #[inline(always)]
            |at, eight| sub_block(at).block.entry(4 * sub_block(at).index + eight),
        );
        let signs = simd.gather_segments(|at| sub_block(at).own::<4>(offset_of!(Self, signs)));
        quants_of(simd, IQ2_QUANTS, digits, [expand_bits(simd, signs, 0), expand_bits(simd, signs, 1)])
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
        let digits = load_eights(
            simd,
            &IQ1_DIGITS,
            #[inline(always)]
            |at, eight| sub_block(at).block.entry(4 * sub_block(at).index + eight),
        );
        let groups = simd.gather_segments(|at| sub_block(at).segment(offset_of!(Self, groups)));
        let tops =
            simd.shuffle_bytes(groups, by_segment(simd, |at| (2 * sub_block(at).index + 1) * 0x0101_0101));
        quants_of(simd, IQ1_QUANTS, digits, [simd.shift_right(tops, simd.splat(4)); 2])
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
        let digits = load_eights(
            simd,
            &IQ1_DIGITS,
            #[inline(always)]
            |at, eight| sub_block(at).block.entry(4 * sub_block(at).index + eight),
        );
        let high_bits = simd.gather_segments(|at| sub_block(at).segment(offset_of!(Self, high_bits)));
        let mut signs = [simd.zero(); 2];
        for (half, signs) in signs.iter_mut().enumerate() {
            let own = simd.shuffle_bytes(
                high_bits,
                by_segment(simd, |at| (2 * sub_block(at).index + half) * 0x0101_0101),
            );
            *signs = simd.shift_right(own, simd.gather(|lane| lane as i32 / 2 % 2 * 4));
        }
        quants_of(simd, IQ1_QUANTS, digits, signs)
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
