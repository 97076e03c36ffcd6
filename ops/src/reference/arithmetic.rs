//! Maps, reductions and rotations, one row at a time and in F64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, TAU};

use super::Tensor;
use super::moves::{coordinates, row_number, row_values, tiled_row};
use crate::{Function, Op, Reduction, Rope, RopeMode, Unary};

pub(super) fn row(op: Op, inputs: &[Tensor<'_>], row: usize) -> Vec<f32> {
    let place = coordinates(inputs[0].desc, row);
    let x = row_values(inputs[0], row);
    let map = |function, x: &[f32], y: &[f32]| {
        x.iter().zip(y.iter().cycle()).map(|(&x, &y)| apply(function, x, y)).collect()
    };
    match op {
        Op::Map(function) => {
            let last = inputs[inputs.len() - 1];
            map(function, &x, &row_values(last, tiled_row(last.desc, place)))
        }
        Op::MapHalves { function, swapped } => {
            let (first, second) = x[..x.len() / 2 * 2].split_at(x.len() / 2);
            if swapped { map(function, second, first) } else { map(function, first, second) }
        }
        Op::AddRows => {
            let number = row_number(inputs[2], [place[0], place[1], 0], inputs[1].desc.rows());
            map(Function::Add, &x, &number.map_or(vec![0.0], |number| row_values(inputs[1], number)))
        }
        Op::Reduce(reduction) => reduce(reduction, inputs, &x, place).into_iter().map(|y| y as f32).collect(),
        Op::Rope(rope) => rotate(&rope, inputs, x, place[1]),
        _ => panic!("{} is checked whole, not by rows", op.name()),
    }
}

pub(super) fn apply(function: Function, x: f32, y: f32) -> f32 {
    match function {
        Function::Unary(function) => unary(function, x.into()) as f32,
        Function::Scale { factor, offset } => x * factor + offset,
        Function::Clamp { low, high } => x.min(high).max(low),
        Function::Fill(value) => value,
        Function::Add => x + y,
        Function::Sub => x - y,
        Function::Mul => x * y,
        Function::Div => x / y,
        Function::Gated(function) => (unary(function, x.into()) * f64::from(y)) as f32,
        Function::ClampedSwiGlu { sharpness, limit, offset } => {
            let (gate, up) = (f64::from(x.min(limit)), f64::from(y.min(limit).max(-limit)));
            (gate * sigmoid(f64::from(sharpness) * gate) * (up + f64::from(offset))) as f32
        }
        Function::Situ { gate_cap, cap } => {
            let softcap = |value: f32, cap: f32| f64::from(cap) * (f64::from(value) / f64::from(cap)).tanh();
            (softcap(x, gate_cap) * sigmoid(x.into()) * softcap(y, cap)) as f32
        }
    }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// By the series whose terms all have one sign. Past 6 the function is 1 in F64.
fn erf(x: f64) -> f64 {
    let x = x.clamp(-6.0, 6.0);
    let terms = (1..150).scan(x, |term, n| {
        *term *= 2.0 * x * x / f64::from(2 * n + 1);
        Some(*term)
    });
    FRAC_2_SQRT_PI * (-x * x).exp() * (x + terms.sum::<f64>())
}

fn unary(function: Unary, x: f64) -> f64 {
    let above_zero_or = |above, otherwise| if x > 0.0 { above } else { otherwise };
    match function {
        Unary::Identity => x,
        Unary::Abs => x.abs(),
        Unary::Sign => above_zero_or(1.0, if x < 0.0 { -1.0 } else { 0.0 }),
        Unary::Negate => -x,
        Unary::Step => above_zero_or(1.0, 0.0),
        Unary::Relu => above_zero_or(x, 0.0),
        Unary::Elu => above_zero_or(x, x.exp_m1()),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => sigmoid(x),
        Unary::Silu => x * sigmoid(x),
        Unary::Gelu => 0.5 * x * (1.0 + (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x)).tanh()),
        Unary::GeluQuick => x * sigmoid(1.702 * x),
        Unary::GeluErf => 0.5 * x * (1.0 + erf(x * FRAC_1_SQRT_2)),
        Unary::HardSigmoid => ((x + 3.0) / 6.0).clamp(0.0, 1.0),
        Unary::HardSwish => x * unary(Unary::HardSigmoid, x),
        Unary::Exp => x.exp(),
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Log => x.ln(),
        Unary::Square => x * x,
        Unary::Sqrt => x.sqrt(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round(),
        Unary::Trunc => x.trunc(),
    }
}

fn reduce(reduction: Reduction, inputs: &[Tensor<'_>], x: &[f32], place: [usize; 3]) -> Vec<f64> {
    let mut values: Vec<f64> = x.iter().map(|&x| x.into()).collect();
    let (sum, count) = (values.iter().sum::<f64>(), x.len() as f64);
    let normalize = |centre: f64, epsilon: f32| {
        let variance = values.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / count;
        values.iter().map(|x| (x - centre) / (variance + f64::from(epsilon)).sqrt()).collect()
    };
    let options = match reduction {
        Reduction::RmsNorm { epsilon } => return normalize(0.0, epsilon),
        Reduction::LayerNorm { epsilon } => return normalize(sum / count, epsilon),
        Reduction::Sum => return vec![sum],
        Reduction::SoftMax(options) => options,
    };
    let [mask, sinks] = reduction.optional_inputs().map(|index| index.map(|index| inputs[index]));
    let slope = f64::from(options.slope(place[1], inputs[0].desc.shape()[2]));
    let mask = mask.map_or(vec![0.0; x.len()], |mask| row_values(mask, tiled_row(mask.desc, place)));
    for (value, bias) in values.iter_mut().zip(mask) {
        *value = *value * f64::from(options.scale) + slope * f64::from(bias);
    }
    values.extend(sinks.map(|sinks| f64::from(sinks.at::<f32>(place[1]))));
    let largest = values.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    if largest == f64::NEG_INFINITY {
        return vec![0.0; x.len()];
    }
    let total: f64 = values.iter().map(|value| (value - largest).exp()).sum();
    values[..x.len()].iter().map(|value| (value - largest).exp() / total).collect()
}

fn rotate(rope: &Rope, inputs: &[Tensor<'_>], mut x: Vec<f32>, token: usize) -> Vec<f32> {
    let (pairs, tokens) = (rope.pairs as usize, inputs[0].desc.shape()[2]);
    let turning = &mut x[rope.first as usize..];
    for pair in 0..pairs {
        let (section, power) = rope.mode.place(pair);
        let position = f64::from(inputs[1].at::<i32>(section * tokens + token));
        let divisor = inputs.get(2).map_or(1.0, |divisors| f64::from(divisors.at::<f32>(pair)));
        let turns = position * rope.ratio().powf(power as f64) * rope.turn_scale(pair) / divisor;
        let (sine, cosine) = (TAU * turns).sin_cos();
        let at =
            if rope.mode == RopeMode::Adjacent { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] };
        let [a, b] = at.map(|at| f64::from(turning[at]) * f64::from(rope.magnitude));
        turning[at[0]] = (a * cosine - b * sine) as f32;
        turning[at[1]] = (a * sine + b * cosine) as f32;
    }
    x
}
