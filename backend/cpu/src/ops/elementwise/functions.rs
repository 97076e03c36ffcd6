//! Activations and arithmetic, as plain loops that the compiler vectorizes for each ISA level.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::f64::consts::{FRAC_1_PI, PI};

use gyre_ops::{Function, Unary};

use super::*;
use crate::simd::math::exp;

/// Fills `results` for a pointwise `function`. A unary function does not read `y`.
pub(crate) fn apply(level: IsaLevel, function: Function, x: &[f32], y: &[f32], results: &mut [f32]) {
    vectorized!(level, apply_inlined(function, x, y, results));
}

/// A macro, because a closure that is not inlined would lack the ISA level's target features.
macro_rules! each {
    ($results:ident, |$x:ident| $value:expr) => {
        for (result, &$x) in $results.iter_mut().zip($x) {
            *result = $value;
        }
    };
    ($results:ident, |$x:ident, $y:ident| $value:expr) => {
        for ((result, &$x), &$y) in $results.iter_mut().zip($x).zip($y) {
            *result = $value;
        }
    };
}

#[inline(always)]
fn apply_inlined(function: Function, x: &[f32], y: &[f32], results: &mut [f32]) {
    match function {
        Function::Unary(unary) | Function::Gated(unary) => {
            activate(unary, x, results);
            if let Function::Gated(_) = function {
                results.iter_mut().zip(y).for_each(|(result, y)| *result *= y);
            }
        }
        Function::Scale { factor, offset } => each!(results, |x| x * factor + offset),
        Function::Clamp { low, high } => each!(results, |x| x.min(high).max(low)),
        Function::Fill(value) => results.fill(value),
        Function::Add => each!(results, |x, y| x + y),
        Function::Sub => each!(results, |x, y| x - y),
        Function::Mul => each!(results, |x, y| x * y),
        Function::Div => each!(results, |x, y| x / y),
        Function::ClampedSwiGlu { sharpness, limit, offset } => each!(results, |x, y| {
            let gate = x.min(limit);
            times_sigmoid(gate, sharpness * gate) * (y.min(limit).max(-limit) + offset)
        }),
        Function::Situ { gate_cap, cap } => {
            each!(results, |x, y| times_sigmoid(gate_cap * tanh(x / gate_cap), x) * (cap * tanh(y / cap)))
        }
        Function::LeakyRelu { slope } => each!(results, |x| x * if x > 0.0 { 1.0 } else { slope }),
        Function::Xielu { alpha_n, alpha_p, beta, epsilon } => each!(results, |x| {
            let negative = alpha_n * (exp_m1(x.min(epsilon)) - x);
            beta * x + if x > 0.0 { alpha_p * x * x } else { negative }
        }),
        _ => unreachable!("{function:?} is not pointwise"),
    }
}

/// Fills `results` with the values of `op` from `index` on, for any function.
pub(super) fn apply_at(
    level: IsaLevel,
    op: &Elementwise,
    index: usize,
    x: &[f32],
    y: &[f32],
    results: &mut [f32],
) {
    if let Function::Arange { start, step, .. } = op.function {
        return (index..).zip(results).for_each(|(at, result)| *result = at as f32 * step + start);
    }
    let Some(band) = op.function.band() else { return apply(level, op.function, x, y, results) };
    results.fill(0.0);
    let end = index + results.len();
    for row in index / op.width..end.div_ceil(op.width) {
        let [first, last] = [i64::from(*band.start()), i64::from(*band.end()) + 1].map(|distance| {
            let column = ((row % op.width) as i64 + distance).clamp(0, op.width as i64);
            (row * op.width + column as usize).clamp(index, end) - index
        });
        results[first..last].copy_from_slice(&x[first..last]);
    }
}

#[inline(always)]
fn activate(function: Unary, x: &[f32], results: &mut [f32]) {
    match function {
        Unary::Identity => each!(results, |x| x),
        Unary::Abs => each!(results, |x| x.abs()),
        Unary::Sign => each!(results, |x| f32::from(x > 0.0) - f32::from(x < 0.0)),
        Unary::Negate => each!(results, |x| -x),
        Unary::Step => each!(results, |x| f32::from(x > 0.0)),
        Unary::Relu => each!(results, |x| if x > 0.0 { x } else { 0.0 }),
        Unary::Elu => each!(results, |x| if x > 0.0 { x } else { exp_m1(x) }),
        Unary::Tanh => each!(results, |x| tanh(x)),
        Unary::Sigmoid => each!(results, |x| times_sigmoid(1.0, x)),
        Unary::Silu => each!(results, |x| times_sigmoid(x, x)),
        // (1 + tanh(z)) / 2 is sigmoid(2 z).
        Unary::Gelu => {
            each!(results, |x| times_sigmoid(
                x,
                2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (1.0 + 0.044715 * x * x)
            ))
        }
        Unary::GeluQuick => each!(results, |x| times_sigmoid(x, 1.702 * x)),
        Unary::GeluErf => each!(results, |x| x * normal_cdf(x)),
        Unary::HardSigmoid => each!(results, |x| ((x + 3.0) / 6.0).clamp(0.0, 1.0)),
        Unary::HardSwish => each!(results, |x| x * ((x + 3.0) / 6.0).clamp(0.0, 1.0)),
        Unary::Exp => each!(results, |x| x.exp()),
        Unary::Softplus => each!(results, |x| if x > 20.0 { x } else { x.exp().ln_1p() }),
        Unary::Log => each!(results, |x| x.ln()),
        Unary::Square => each!(results, |x| x * x),
        Unary::Sqrt => each!(results, |x| x.sqrt()),
        Unary::Floor => each!(results, |x| x.floor()),
        Unary::Ceil => each!(results, |x| x.ceil()),
        Unary::Round => each!(results, |x| x.round()),
        Unary::Trunc => each!(results, |x| x.trunc()),
        Unary::Sin | Unary::Cos if x.iter().fold(false, |any, x| any | (x.abs() > MAX_ANGLE)) => {
            each!(results, |x| if function == Unary::Sin { x.sin() } else { x.cos() })
        }
        Unary::Sin => each!(results, |x| sine(x, 0.0)),
        Unary::Cos => each!(results, |x| sine(x, 0.5)),
        Unary::Expm1 => each!(results, |x| exp_m1(x)),
    }
}

/// Up to here, F64 reduces an angle to within the rounding of F32.
const MAX_ANGLE: f32 = 1e7;

/// `sin(x + phase * pi)`.
#[inline(always)]
fn sine(x: f32, phase: f64) -> f32 {
    const ROUNDER: f64 = 1.5 * (1_u64 << 52) as f64;
    const TAYLOR: [f32; 6] =
        [-1.0 / 39_916_800.0, 1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    // The low bit counts half turns, each of which changes the sign.
    let rounded = f64::from(x) * FRAC_1_PI + phase + ROUNDER;
    let rest = (f64::from(x) - (rounded - ROUNDER - phase) * PI) as f32;
    let series =
        TAYLOR.into_iter().fold(1.0 / 6_227_020_800.0, |sum, coefficient| sum * (rest * rest) + coefficient);
    f32::from_bits((rest * series).to_bits() ^ (rounded.to_bits() as u32) << 31)
}

#[inline(always)]
fn exp_m1(x: f32) -> f32 {
    const TAYLOR: [f32; 8] =
        [1.0 / 40320.0, 1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    let series = x * TAYLOR.into_iter().fold(1.0 / 362_880.0, |sum, coefficient| sum * x + coefficient);
    // `exp` overflows a little before F32 does, and that of the half does not.
    let root = exp(0.5 * x);
    if x.abs() < 0.75 { series } else { (root - 1.0) * (root + 1.0) }
}

/// `value * sigmoid(logit)`.
#[inline(always)]
fn times_sigmoid(value: f32, logit: f32) -> f32 {
    value / (1.0 + exp(-logit))
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    // Near zero the exponential form cancels, and the Taylor series is accurate to one ulp.
    const TAYLOR: [f32; 4] = [-17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let series = x * TAYLOR.into_iter().fold(62.0 / 2835.0, |sum, coefficient| sum * (x * x) + coefficient);
    let quotient = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.3 { series } else { quotient }
}

/// The standard normal CDF, to about 1e-7: formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    const COEFFICIENTS: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let tail = 0.5
        * COEFFICIENTS.into_iter().fold(0.0, |sum, coefficient| (sum + coefficient) * t)
        * exp(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}
