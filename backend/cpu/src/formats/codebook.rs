//! The formats whose stored bits index a codebook: the I-quants and MXFP4. Their quants are the codebook's integers.

use gyre_ops::formats::{
    BlockIq3S, BlockIq4Nl, BlockIq4Xs, BlockMxfp4, IQ3_S_CODEBOOK, IQ4_CODEBOOK, MXFP4_CODEBOOK,
};

use super::quants::{SignedBytes, Symmetric};
use super::unpack::{Lanes, bits, by_segment, expand_bits, scaled_by};
use super::*;

/// The codebook entries of the nibbles of `bytes`, the low ones first.
#[inline(always)]
fn look_up<S: Simd>(simd: S, codebook: [i8; 16], bytes: S::Vector) -> [S::Vector; 2] {
    let (table, [low, high]) = (simd.gather_segments(|_| cast(codebook)), simd.nibbles(bytes));
    [simd.shuffle_bytes(table, low), simd.shuffle_bytes(table, high)]
}

/// A table that starts a cache line.
#[repr(align(64))]
struct Aligned<T>(T);

/// IQ3_S's magnitudes in 16 bits: the first two in the low nibbles, and the last two in the high ones.
static IQ3_S_NIBBLES: Aligned<[u16; 512]> = {
    let (mut table, mut index) = ([0; 512], 0);
    while index < table.len() {
        table[index] = (IQ3_S_CODEBOOK[index] | IQ3_S_CODEBOOK[index] >> 12) as u16;
        index += 1;
    }
    Aligned(table)
};

/// Both of IQ3_S's entries whose indices end in a byte: the first in the low nibbles, and the second in the high ones.
static IQ3_S_PAIRS: [u32; 256] = {
    let (mut table, mut index) = ([0; 256], 0);
    while index < table.len() {
        table[index] = IQ3_S_CODEBOOK[index] | IQ3_S_CODEBOOK[index + 256] << 4;
        index += 1;
    }
    table
};

/// As [`BlockFormat::quants`], without the signs.
#[inline(always)]
fn iq3_s_magnitudes<'a, S: Simd>(
    simd: S,
    sub_block: &impl Fn(usize) -> SubBlockRef<'a, BlockIq3S>,
) -> [S::Vector; 2] {
    let high_bits = simd.gather_segments(|at| sub_block(at).segment(offset_of!(BlockIq3S, high_bits)));
    let high_bits = simd.shuffle_bytes(high_bits, by_segment(simd, |at| sub_block(at).index * 0x0101_0101));
    if S::HAS_TABLE_LOOKUP {
        let low = simd.gather_segments(|at| {
            sub_block(at).segment(offset_of!(BlockIq3S, indices) + 8 * sub_block(at).index)
        });
        let low = simd.shuffle_bytes(low, simd.gather_segments(|_| array(|byte| byte as u8 / 2)));
        let own_bit = simd.gather_segments(|_| array(|byte| 1 << (byte / 2)));
        let high = simd.equal_bytes(simd.and(high_bits, own_bit), own_bit);
        let indices =
            simd.or(simd.and(low, simd.splat(0x00ff_00ff)), simd.and(high, simd.splat(0x0100_0100)));
        return simd.look_up_nibbles(&IQ3_S_NIBBLES.0, indices);
    }
    // The loads need only the stored bytes. An index that came from a vector would make each wait for it.
    let mut magnitudes = [simd.zero(); 2];
    for (half, magnitudes) in magnitudes.iter_mut().enumerate() {
        let pairs = simd.gather(|lane| {
            let SubBlockRef { block, index } = sub_block(lane / 4);
            IQ3_S_PAIRS[usize::from(block.indices[8 * index + 4 * half + lane % 4])] as i32
        });
        // The byte is repeated, so shifting by six more puts the lane's bit at bit 2.
        let shifts = simd.and(
            simd.shift_right(high_bits, simd.gather(|lane| (6 + 4 * half + lane % 4) as i32)),
            simd.splat(4),
        );
        *magnitudes = simd.and(simd.shift_right(pairs, shifts), simd.splat(0x0f0f_0f0f));
    }
    magnitudes
}

impl BlockFormat for BlockIq3S {
    type Kind = Symmetric<5>;

    #[inline(always)]
    fn quants<'a, S: Simd>(simd: S, sub_block: impl Fn(usize) -> SubBlockRef<'a, Self>) -> [S::Vector; 2] {
        let signs = simd.gather_segments(|at| {
            cast([sub_block(at).block.signs.as_chunks::<4>().0[sub_block(at).index]; 4])
        });
        let mut quants = iq3_s_magnitudes(simd, &sub_block);
        for (half, quants) in quants.iter_mut().enumerate() {
            // A magnitude is odd, so flipping the four bits above its lowest turns `16 + m` into `16 - m`.
            let flips = simd.and(expand_bits(simd, signs, half as u8), simd.splat(0x1e1e_1e1e));
            *quants = simd.xor(simd.or(*quants, simd.splat(0x1010_1010)), flips);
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
