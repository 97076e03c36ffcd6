//! The kinds of quant. A weight is `(quant - zero_point) * scale + offset`.
//!
//! The GEMM microkernel is compiled once for each kind, however many formats unpack to it.

use super::*;
use crate::simd::math::ROUNDER;

/// How a kind's quants are centred.
#[derive(Clone, Copy)]
pub(crate) enum Centering {
    /// One zero point for all sub-blocks.
    FixedZeroPoint(i32),
    /// Each sub-block has an integer zero point.
    ZeroPoints,
    /// Each scale comes with an F32 offset.
    Offsets,
}

pub(crate) trait QuantKind {
    /// The width of unsigned quants, at most 7. With 8 they are signed bytes.
    const BITS: u32;
    const CENTERING: Centering;
    /// How many scales a sub-block has: one, or one for each sixteen quants.
    const SCALES: usize = 1;
    /// Whether a scale times [`ROUNDER`] is exact and finite, as it is for an F16 times a byte.
    const HAS_SHORT_SCALES: bool = true;

    const SIGNED: bool = Self::BITS == 8;
    const HAS_OFFSETS: bool = matches!(Self::CENTERING, Centering::Offsets);
    /// Whether accumulators have 32 bits on every level, since two dot products could overflow 16.
    const IS_WIDE: bool = Self::BITS > 6;
    /// How often [`QuantKind::dot`] may add to a 16-bit accumulator before [`QuantKind::widen`].
    const MAX_DOTS: usize = if Self::IS_WIDE || Self::BITS <= 4 { 8 } else { 128 >> Self::BITS };

    /// The zero point of the prepared quants, if all sub-blocks have the same.
    #[inline(always)]
    fn zero_point<S: Int8Dot>() -> Option<i32> {
        let Centering::FixedZeroPoint(zero) = Self::CENTERING else { return None };
        Some(if Self::SIGNED { zero + S::WEIGHT_BIAS } else { zero })
    }

    /// Whether the activations' sums carry the bits of [`ROUNDER`]. A dot product that starts from such a sum is already
    /// the F32 `ROUNDER + dot`, and the GEMM removes the excess in the FMA that applies the weights' scale. That is exact
    /// only if the product is not rounded first.
    #[inline(always)]
    fn sums_carry_rounder<S: Int8Dot>() -> bool {
        S::HAS_FMA && Self::HAS_SHORT_SCALES && Self::zero_point::<S>().is_some_and(|zero| zero != 0)
    }

    /// The value of the activations' sums, or of a dot product that includes them.
    #[inline(always)]
    fn sums_to_f32<S: Int8Dot>(simd: S, sums: S::Vector) -> S::Vector {
        match Self::sums_carry_rounder::<S>() {
            true => simd.sub_f32(sums, simd.splat_f32(ROUNDER)),
            false => simd.i32_to_f32(sums),
        }
    }

    /// Quants as [`QuantKind::dot`] takes them.
    #[inline(always)]
    fn prepare<S: Int8Dot>(simd: S, [first, second]: [S::Vector; 2]) -> [S::Vector; 2] {
        if Self::SIGNED { [simd.bias_weights(first), simd.bias_weights(second)] } else { [first, second] }
    }

    /// Adds each lane's four products.
    #[inline(always)]
    fn dot<S: Int8Dot>(simd: S, acc: S::Vector, weights: S::Vector, activations: S::Vector) -> S::Vector {
        if Self::SIGNED {
            simd.dot_signed(acc, weights, activations)
        } else if Self::IS_WIDE && S::I16_ACCUMULATORS {
            let mut sum = simd.add_i32(acc, simd.widen_unsigned(simd.dot_pairs(weights, activations)));
            simd.black_box(&mut sum);
            sum
        } else {
            simd.dot_unsigned(acc, weights, activations)
        }
    }

    #[inline(always)]
    fn widen<S: Int8Dot>(simd: S, acc: S::Vector) -> S::Vector {
        if Self::IS_WIDE { acc } else { simd.widen_unsigned(acc) }
    }

    /// [`crate::simd::Simd::sum_segments_i32`] of widened accumulators, each of which covers the quants of one scale.
    #[inline(always)]
    fn reduce<S: Int8Dot>(simd: S, [a, b, c, d]: [S::Vector; 4]) -> S::Vector {
        // How many times over such a lane fits 16 bits.
        match if Self::IS_WIDE { 0 } else { Self::MAX_DOTS * Self::SCALES / 4 } {
            0 => simd.sum_segments_i32([a, b, c, d]),
            1 => simd.add_pairs(simd.add_small_pairs(a, b), simd.add_small_pairs(c, d)),
            _ => simd.add_small_pairs(simd.add_small_pairs(a, b), simd.add_small_pairs(c, d)),
        }
    }

    /// What the zero points add to the integer dot products. `x_sums` are the activations' sums.
    #[inline(always)]
    fn zero_point_term<S: Int8Dot>(simd: S, x_sums: S::Vector, offsets: S::Vector) -> S::Vector {
        match Self::CENTERING {
            // Both factors fit 16 bits, and the upper half of a zero point is empty.
            Centering::ZeroPoints => simd.dot_i16(x_sums, offsets),
            Centering::FixedZeroPoint(_) if Self::zero_point::<S>() != Some(0) => x_sums,
            Centering::FixedZeroPoint(_) | Centering::Offsets => simd.zero(),
        }
    }

    /// Adds the offsets' term to F32 accumulators.
    #[inline(always)]
    fn add_offsets<S: Int8Dot>(simd: S, acc: S::Vector, x_sums: S::Vector, offsets: S::Vector) -> S::Vector {
        if Self::HAS_OFFSETS { simd.mul_add_f32(x_sums, offsets, acc) } else { acc }
    }

    /// For a GEMV: the widened dot products, for each scale, of a column's sub-blocks with those of `x_block` from `at` on.
    #[inline(always)]
    fn dot_sub_blocks<S: Int8Dot>(
        simd: S,
        quants: [S::Vector; 2],
        x_block: &ActivationBlock,
        at: usize,
    ) -> [S::Vector; 2] {
        let (quants, mut dots) = (Self::prepare(simd, quants), [simd.zero(); 2]);
        for half in 0..2 {
            let dots = &mut dots[half % Self::SCALES];
            *dots = Self::dot(simd, *dots, quants[half], simd.load(&x_block.words[half][at..]));
        }
        [Self::widen(simd, dots[0]), Self::widen(simd, dots[1])]
    }

    /// Scales those of all `columns`, and adds them to `acc`, which has a segment for each sub-block.
    #[inline(always)]
    fn add_scaled<S: Int8Dot>(
        simd: S,
        mut acc: S::Vector,
        columns: [[S::Vector; 2]; GEMV_COLUMNS],
        scales: &Scales<S>,
        x_block: &ActivationBlock,
        at: usize,
    ) -> S::Vector {
        let x_scales = simd.splat_segments(cast_slice(&x_block.scales[at..]));
        for (part, &scale) in scales.scales[..Self::SCALES].iter().enumerate() {
            let (x_sums, offsets) = (simd.splat_segments(&x_block.sums[part][at..]), scales.offsets[part]);
            let dots = Self::reduce(simd, array(|column| columns[column][part]));
            let dots =
                Self::sums_to_f32(simd, simd.add_i32(dots, Self::zero_point_term(simd, x_sums, offsets)));
            acc = simd.mul_add_f32(dots, simd.mul_f32(scale, x_scales), acc);
            acc = Self::add_offsets(simd, acc, x_sums, offsets);
        }
        acc
    }
}

pub(crate) struct SignedBytes;

impl QuantKind for SignedBytes {
    const BITS: u32 = 8;
    const CENTERING: Centering = Centering::FixedZeroPoint(0);
}

/// Unsigned quants whose zero point is the middle of their range.
pub(crate) struct Symmetric<const BITS: u32, const SCALES: usize = 1>;

impl<const BITS: u32, const SCALES: usize> QuantKind for Symmetric<BITS, SCALES> {
    const BITS: u32 = BITS;
    const CENTERING: Centering = Centering::FixedZeroPoint(1 << (BITS - 1));
    const SCALES: usize = SCALES;
}

/// Five-bit quants like [`Symmetric`]'s, whose scale can be any power of two.
pub(crate) struct WithE8m0Scales;

impl QuantKind for WithE8m0Scales {
    const BITS: u32 = 5;
    const CENTERING: Centering = Centering::FixedZeroPoint(16);
    const HAS_SHORT_SCALES: bool = false;
}

/// Unsigned quants with an offset for each scale.
pub(crate) struct Affine<const BITS: u32, const SCALES: usize = 1>;

impl<const BITS: u32, const SCALES: usize> QuantKind for Affine<BITS, SCALES> {
    const BITS: u32 = BITS;
    const CENTERING: Centering = Centering::Offsets;
    const SCALES: usize = SCALES;
}

/// Quants of two bits, of which 1 stands for zero.
pub(crate) struct Ternary;

impl QuantKind for Ternary {
    const BITS: u32 = 2;
    const CENTERING: Centering = Centering::FixedZeroPoint(1);
}

pub(crate) struct NibblesWithZeroPoints;

impl QuantKind for NibblesWithZeroPoints {
    const BITS: u32 = 4;
    const CENTERING: Centering = Centering::ZeroPoints;
}
