//! Rotary position embedding. A token's sines and cosines are computed once for all its heads.

use std::f64::consts::TAU;

use gyre_ops::{Rope, RopeMode};

use super::kernel::row_range;
use super::*;

pub(super) fn plan(rope: Rope, signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.inputs()[0].values()), move |call| run(&rope, call))
}

fn run(rope: &Rope, Call { level, signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let memory = SharedOperands::new(operands.inputs, operands.output);
    let (input, output) = (&signature.inputs()[0], signature.output());
    let ([width, heads, tokens, _], pairs) = (input.shape(), rope.pairs as usize);
    let element = Element::of(input.dtype());
    let positions: &[i32] = cast_slice(memory.input(1));
    let divisors = (signature.inputs().len() > 2).then(|| cast_slice(memory.input(2)));
    let rotated = rope.first as usize..rope.first as usize + 2 * pairs;

    let scratch_bytes = 24 * pairs + 4 * width;
    threads.for_each(cost, scratch_bytes, threads.ranges(cost, input.rows(), heads), |rows, scratch| {
        let (doubles, floats) = scratch.split_at_mut(16 * pairs);
        let (frequencies, turns) = cast_slice_mut(doubles).split_at_mut(pairs);
        let (cosines, floats) = cast_slice_mut(floats).split_at_mut(pairs);
        let (sines, floats) = floats.split_at_mut(pairs);
        compute_frequencies(rope, divisors, turns, frequencies);
        for first in rows.step_by(heads) {
            let token = first / heads % tokens;
            for (pair, (turns, frequency)) in turns.iter_mut().zip(&*frequencies).enumerate() {
                *turns = f64::from(positions[rope.mode.place(pair).0 * tokens + token]) * frequency;
            }
            vectorized!(level, compute_sin_cos(turns, rope.magnitude, cosines, sines));
            let (x, y) = (row_range(input, first), row_range(output, first));
            for head in 0..heads {
                let [x_offset, y_offset] = [input, output].map(|desc| head * desc.strides()[1]);
                // SAFETY: the output's rows share no memory, and this one is this task's.
                let y = unsafe { memory.write(y.start + y_offset..y.end + y_offset) };
                if !memory.is_output(0) {
                    y.copy_from_slice(&memory.input(0)[x.start + x_offset..x.end + x_offset]);
                }
                let y = &mut y[rotated.start * element.bytes()..rotated.end * element.bytes()];
                if element == Element::F32 {
                    vectorized!(level, rotate(rope.mode, cosines, sines, cast_slice_mut(y)));
                } else {
                    let values = &mut floats[..rotated.len()];
                    convert::decode(level, element, y, values);
                    vectorized!(level, rotate(rope.mode, cosines, sines, values));
                    convert::encode(level, element, values, y);
                }
            }
        }
    })
}

/// The frequency of each pair, in revolutions per position. `powers` is scratch.
fn compute_frequencies(rope: &Rope, divisors: Option<&[f32]>, powers: &mut [f64], frequencies: &mut [f64]) {
    let (ratio, mut power) = (rope.ratio(), 1.0);
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        powers[pair] = power;
        power *= ratio;
        let plain = powers[rope.mode.place(pair).1] * rope.turn_scale(pair);
        *frequency = divisors.map_or(plain, |divisors| plain / f64::from(divisors[pair]));
    }
}

#[inline(always)]
fn compute_sin_cos(turns: &[f64], magnitude: f32, cosines: &mut [f32], sines: &mut [f32]) {
    /// F64 has no fraction bits at this size.
    const ROUNDER: f64 = 1.5 * (1_u64 << 52) as f64;
    /// Taylor series, highest power first. They are accurate to one ulp for angles up to 45 degrees.
    const SINE: [f32; 5] = [1.0 / 362_880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    const COSINE: [f32; 5] = [1.0 / 40320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0];

    for ((&turns, cosine), sine) in turns.iter().zip(cosines).zip(sines) {
        let rounded = 4.0 * turns + ROUNDER;
        let quadrant = rounded.to_bits() as u32;
        let angle = ((turns - 0.25 * (rounded - ROUNDER)) * TAU) as f32;
        let (mut near_sine, mut near_cosine) = (0.0, 0.0);
        for (odd, even) in SINE.into_iter().zip(COSINE) {
            near_sine = near_sine * (angle * angle) + odd;
            near_cosine = near_cosine * (angle * angle) + even;
        }
        near_sine *= angle;
        let (x, y) = if quadrant & 1 == 0 { (near_cosine, near_sine) } else { (-near_sine, near_cosine) };
        let factor = if quadrant & 2 == 0 { magnitude } else { -magnitude };
        (*cosine, *sine) = (x * factor, y * factor);
    }
}

#[inline(always)]
fn rotate(mode: RopeMode, cosines: &[f32], sines: &[f32], values: &mut [f32]) {
    let rotations = cosines.iter().zip(sines);
    if mode == RopeMode::Adjacent {
        for ([a, b], (cosine, sine)) in values.as_chunks_mut().0.iter_mut().zip(rotations) {
            (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
        }
    } else {
        let (first, second) = values.split_at_mut(cosines.len());
        for ((a, b), (cosine, sine)) in first.iter_mut().zip(second).zip(rotations) {
            (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
        }
    }
}
