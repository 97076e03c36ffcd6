//! Scalar math in forms that the compiler vectorizes, for the ISA level of the kernel that inlines them.

use std::f32::consts::LOG2_E;

/// F32 has no fraction bits at this size, so adding it rounds a small value to an integer, ties to even, and
/// leaves that integer in the low bits.
pub(crate) const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// The accumulators of a reduction. Their number is the same on every ISA level, so the result is too.
const LANES: usize = 32;

/// Combines `term` of each value, in a fixed order that vectorizes.
#[inline(always)]
pub(crate) fn fold(
    values: &[f32],
    start: f32,
    term: impl Fn(f32) -> f32,
    combine: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in whole {
        for (lane, &value) in lanes.iter_mut().zip(chunk) {
            *lane = combine(*lane, term(value));
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    rest.iter().fold(lanes[0], |total, &value| combine(total, term(value)))
}

#[inline(always)]
pub(crate) fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    // Adding the F32 sums of short chunks in F64 keeps a long row accurate.
    let mut total = 0.0;
    for chunk in values.chunks(32 * LANES) {
        total += f64::from(fold(chunk, 0.0, &term, |a, b| a + b));
    }
    total as f32
}

/// `e^x` to about one unit in the last place, in a form that vectorizes. Results under 2^-125 are raised to
/// about that, and those over 2^127.5 are infinite.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    exp_with(x, |a, b, c| a * b + c)
}

/// The same with a multiply-add of the caller's choice.
#[inline(always)]
pub(crate) fn exp_with(x: f32, mul_add: impl Fn(f32, f32, f32) -> f32) -> f32 {
    // ln 2 in two parts. The first has nine bits, so its product with the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = x.clamp(-86.5, 89.0);
    let rounded = mul_add(x, LOG2_E, ROUNDER);
    let exponent = rounded - ROUNDER;
    let rest = mul_add(exponent, -LN_2_LOW, mul_add(exponent, -LN_2_HIGH, x));
    let series = TAYLOR.into_iter().fold(1.0 / 5040.0, |sum, coefficient| mul_add(sum, rest, coefficient));
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}
