//! F32 to INT8 codes with one scale. These are plain loops, which the compiler vectorizes for the tier
//! whose kernel inlines them.

/// F32 has no fraction bits at this size, so adding it rounds a small value to an integer, ties to even, and
/// leaves that integer in the low bits.
pub(crate) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The largest magnitude, or a NaN if there is one.
#[inline(always)]
pub(crate) fn largest_magnitude(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and an integer maximum may be taken in any order.
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// The scale that takes `values` to -127..=127, and the factor to multiply them by.
#[inline(always)]
pub(crate) fn scale_and_factor(values: &[f32]) -> (f32, f32) {
    let scale = largest_magnitude(values) / 127.0;
    let factor = 1.0 / scale;
    (scale, if factor.is_finite() { factor } else { 0.0 })
}

/// Rounds each `value * factor` to the nearest code in -127..=127, ties to even.
#[inline(always)]
pub(crate) fn encode(values: &[f32], factor: f32, codes: &mut [i8]) {
    for (code, value) in codes.iter_mut().zip(values) {
        *code = ((value * factor).clamp(-127.0, 127.0) + ROUNDER).to_bits() as i8;
    }
}
