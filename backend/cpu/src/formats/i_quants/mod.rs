//! The I-quants of under four bits, whose codebooks are too large for a register.
//!
//! A lookup gives each value's *digit*, which numbers its level. With a sign as its bit 3, a digit picks the quant from a
//! segment. Eight of either are *packed* in a lane if byte `j` has that of value `j` low and that of value `j + 4` high.

mod gemv;
mod iq1;
mod iq2;
mod iq3;
mod wide;

use gyre_ops::formats::Codebook;
use half::f16;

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

/// The quant of each digit, and from byte 8 on of each digit with a sign: `zero + level`, and `zero - level`.
const fn signed_quants(levels: &[i8], zero: i8) -> Segment {
    let (mut quants, mut digit) = ([0; 16], 0);
    while digit < levels.len() {
        (quants[digit], quants[8 + digit]) = ((zero + levels[digit]) as u8, (zero - levels[digit]) as u8);
        digit += 1;
    }
    quants
}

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
