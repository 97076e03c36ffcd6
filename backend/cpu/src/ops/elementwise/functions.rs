//! Activations and arithmetic, as plain loops that the compiler vectorizes for each ISA level.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use gyre_ops::{Function, Unary};

use super::*;
use crate::simd::math::exp;

/// Fills `results`. A unary function does not read `y`.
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
        Unary::Elu => each!(results, |x| if x > 0.0 { x } else { x.exp_m1() }),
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
    }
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
