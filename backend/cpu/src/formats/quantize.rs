//! Quantizes F32 to INT8 with one scale. These are plain loops, which the compiler vectorizes for the ISA level of the
//! kernel that inlines them.

use crate::simd::math::ROUNDER;

/// The largest magnitude, or a NaN if there is one.
#[inline(always)]
pub(crate) fn abs_max(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and an integer maximum may be taken in any order.
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// The scale that maps `values` to -127..=127, and its inverse.
#[inline(always)]
pub(crate) fn scale_and_inverse(values: &[f32]) -> (f32, f32) {
    let scale = abs_max(values) / 127.0;
    (scale, finite_or_zero(1.0 / scale))
}

/// The inverse of a zero or tiny scale is not finite. Zero in its place makes every quant zero.
#[inline(always)]
pub(super) fn finite_or_zero(inverse: f32) -> f32 {
    if inverse.is_finite() { inverse } else { 0.0 }
}

/// Rounds each `value * inverse` to the nearest integer in -127..=127, ties to even.
#[inline(always)]
pub(crate) fn quantize(values: &[f32], inverse: f32, quants: &mut [i8]) {
    for (quant, value) in quants.iter_mut().zip(values) {
        *quant = ((value * inverse).clamp(-127.0, 127.0) + ROUNDER).to_bits() as i8;
    }
}
