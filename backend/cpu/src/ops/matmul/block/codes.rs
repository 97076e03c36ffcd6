//! The kinds of weight code. A weight is its code, less a zero point, times a scale, plus an offset.
//!
//! The tiled kernel is compiled once for each kind, however many formats unpack to it.

use crate::simd::Simd;

/// What moves a kind's codes off centre.
#[derive(Clone, Copy)]
pub(crate) enum Shift {
    /// One zero point for all blocks.
    Zero(i32),
    /// Each block has an integer zero point.
    Zeros,
    /// Each scale comes with an F32 offset.
    Offsets,
}

pub(crate) trait Codes {
    /// The width of unsigned codes, at most 6. With 8 they are signed bytes.
    const BITS: u32;
    const SHIFT: Shift;
    /// How many scales a block has: one, or one for each half.
    const PARTS: usize = 1;

    const SIGNED: bool = Self::BITS == 8;
    const OFFSETS: bool = matches!(Self::SHIFT, Shift::Offsets);
    /// How often [`Codes::dot`] may add to a sum before [`Codes::widen`].
    const DOTS: usize = if Self::SIGNED || Self::BITS <= 4 { 8 } else { 128 >> Self::BITS };

    /// The zero point of every block's prepared codes, where there is only one.
    #[inline(always)]
    fn zero<S: Simd>() -> Option<i32> {
        let Shift::Zero(zero) = Self::SHIFT else { return None };
        Some(if Self::SIGNED { zero + S::WEIGHT_BIAS } else { zero })
    }

    /// Codes as [`Codes::dot`] wants them.
    #[inline(always)]
    fn prepare<S: Simd>(simd: S, [first, second]: [S::Vector; 2]) -> [S::Vector; 2] {
        if Self::SIGNED { [simd.bias_weights(first), simd.bias_weights(second)] } else { [first, second] }
    }

    /// Adds each lane's four products.
    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Vector, weights: S::Vector, codes: S::Vector) -> S::Vector {
        if Self::SIGNED {
            simd.dot_bytes(sums, weights, codes)
        } else {
            simd.dot_nibbles(sums, weights, codes)
        }
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, sums: S::Vector) -> S::Vector {
        if Self::SIGNED { sums } else { simd.widen_nibble_sums(sums) }
    }

    /// [`Simd::sum_segments_i32`] of widened sums, in which each lane has its share of one part.
    #[inline(always)]
    fn sum_parts<S: Simd>(simd: S, [a, b, c, d]: [S::Vector; 4]) -> S::Vector {
        // How many times over such a lane fits 16 bits.
        match if Self::SIGNED { 0 } else { Self::DOTS * Self::PARTS / 4 } {
            0 => simd.sum_segments_i32([a, b, c, d]),
            1 => simd.add_pairs(simd.add_small_pairs(a, b), simd.add_small_pairs(c, d)),
            _ => simd.add_small_pairs(simd.add_small_pairs(a, b), simd.add_small_pairs(c, d)),
        }
    }

    /// What the zero points add to the integer sums.
    #[inline(always)]
    fn zero_point_term<S: Simd>(simd: S, staged_sums: S::Vector, shifts: S::Vector) -> S::Vector {
        match Self::SHIFT {
            // Both factors fit 16 bits, and the upper half of a zero point is empty.
            Shift::Zeros => simd.dot_i16(staged_sums, shifts),
            Shift::Zero(_) if Self::zero::<S>() != Some(0) => staged_sums,
            Shift::Zero(_) | Shift::Offsets => simd.zero(),
        }
    }

    /// Adds the offsets' share to F32 totals.
    #[inline(always)]
    fn add_offsets<S: Simd>(
        simd: S,
        totals: S::Vector,
        staged_sums: S::Vector,
        shifts: S::Vector,
    ) -> S::Vector {
        if Self::OFFSETS { simd.mul_add_f32(staged_sums, shifts, totals) } else { totals }
    }
}

pub(crate) struct SignedBytes;

impl Codes for SignedBytes {
    const BITS: u32 = 8;
    const SHIFT: Shift = Shift::Zero(0);
}

/// Unsigned codes whose zero point is the middle of their range.
pub(crate) struct Centred<const BITS: u32, const PARTS: usize = 1>;

impl<const BITS: u32, const PARTS: usize> Codes for Centred<BITS, PARTS> {
    const BITS: u32 = BITS;
    const SHIFT: Shift = Shift::Zero(1 << (BITS - 1));
    const PARTS: usize = PARTS;
}

pub(crate) struct WithOffsets<const BITS: u32, const PARTS: usize = 1>;

impl<const BITS: u32, const PARTS: usize> Codes for WithOffsets<BITS, PARTS> {
    const BITS: u32 = BITS;
    const SHIFT: Shift = Shift::Offsets;
    const PARTS: usize = PARTS;
}

pub(crate) struct NibblesWithZeros;

impl Codes for NibblesWithZeros {
    const BITS: u32 = 4;
    const SHIFT: Shift = Shift::Zeros;
}
