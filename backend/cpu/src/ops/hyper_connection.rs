//! The ops of hyper-connections.

use bytemuck::pod_read_unaligned;
use gyre_ops::hyper_connection::{COMB_SCALE, COMB_STREAMS, FIRST_COMB_LOGIT};

use super::kernel::row_range;
use super::*;
use crate::simd::math::exp;

/// Sums take this many columns at a time, which stay in L1.
const CHUNK: usize = 512;

#[derive(Clone, Copy)]
struct Input<'a>(&'a TensorDesc, &'a [u8]);

impl<'a> Input<'a> {
    fn of(signature: &'a Signature, operands: &Operands<'a>, index: usize) -> Self {
        Self(&signature.inputs()[index], operands.inputs[index])
    }

    #[inline]
    fn row(self, row: usize) -> &'a [f32] {
        cast_slice(&self.1[row_range(self.0, row)])
    }

    #[inline]
    fn at(self, column: usize, row: usize) -> f32 {
        pod_read_unaligned(&self.1[self.0.row_offset(row) + column * self.0.strides()[0]..][..4])
    }
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], weight: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += weight * value;
    }
}

pub(super) fn plan_pre(scale: f32, gated: bool, signature: &Signature) -> Kernel {
    let cost = memory_cost(signature.inputs()[0].values()).saturating_mul(1 + usize::from(gated));
    Kernel::new(cost, move |Call { level, signature, cost, operands, threads, .. }: Call| {
        let [streams, weights] = array(|index| Input::of(signature, &operands, index));
        let ([width, count, ..], output) = (streams.0.shape(), cast_slice_mut::<_, f32>(operands.output));
        threads.for_each_row(cost, 0, (output, width), |token, results, _| {
            vectorized!(level, {
                for (first, sums) in (0..).step_by(CHUNK).zip(results.chunks_mut(CHUNK)) {
                    sums.fill(0.0);
                    for stream in 0..count {
                        let values = &streams.row(token * count + stream)[first..];
                        if gated {
                            let gates = &weights.row(token * count + stream)[first..];
                            for ((sum, value), gate) in sums.iter_mut().zip(values).zip(gates) {
                                *sum += value / (1.0 + exp(-gate));
                            }
                        } else {
                            add_scaled(sums, weights.at(stream, token), values);
                        }
                    }
                    for sum in sums {
                        *sum *= scale;
                    }
                }
            });
        })
    })
}

pub(super) fn plan_post(signature: &Signature) -> Kernel {
    Kernel::new(
        memory_cost(signature.output().values()),
        |Call { level, signature, cost, operands, threads, .. }: Call| {
            let [x, streams, weights] = array(|index| Input::of(signature, &operands, index));
            let mixing = (signature.inputs().len() > 3).then(|| Input::of(signature, &operands, 3));
            let ([width, count, ..], output) = (streams.0.shape(), cast_slice_mut::<_, f32>(operands.output));
            threads.for_each_row(cost, 0, (output, width), |row, results, _| {
                let (stream, token) = (row % count, row / count);
                let (weight, sources) = (weights.at(stream, token), token * count..(token + 1) * count);
                vectorized!(level, {
                    for (first, sums) in (0..).step_by(CHUNK).zip(results.chunks_mut(CHUNK)) {
                        for (sum, value) in sums.iter_mut().zip(&x.row(token)[first..]) {
                            *sum = weight * value;
                        }
                        match mixing {
                            None => add_scaled(sums, 1.0, &streams.row(row)[first..]),
                            Some(mixing) => {
                                for source in sources.clone() {
                                    add_scaled(
                                        sums,
                                        mixing.at(stream, source),
                                        &streams.row(source)[first..],
                                    );
                                }
                            }
                        }
                    }
                });
            })
        },
    )
}

pub(super) fn plan_comb(epsilon: f32, iterations: u16, signature: &Signature) -> Kernel {
    const N: usize = COMB_STREAMS;
    let cost = memory_cost(signature.output().values()).saturating_mul(iterations.into());
    Kernel::new(cost, move |Call { level, signature, cost, operands, threads, .. }: Call| {
        let logits = Input::of(signature, &operands, 0);
        let [scales, biases]: [&[f32]; 2] = array(|index| cast_slice(operands.inputs[1 + index]));
        let matrices = cast_slice_mut::<_, [[f32; N]; N]>(operands.output);
        threads.for_each_row(cost, 0, (matrices, 1), |token, result, _| {
            let logits = logits.row(token);
            let logit = |at: usize| {
                logits[FIRST_COMB_LOGIT + at] * scales[COMB_SCALE] + biases[FIRST_COMB_LOGIT + at]
            };
            let logits = array(|row| array(|column| logit(row * N + column)));
            result[0] = vectorized!(level, sinkhorn::<N>(logits, epsilon, iterations));
        })
    })
}

#[inline(always)]
fn sinkhorn<const N: usize>(mut matrix: [[f32; N]; N], epsilon: f32, iterations: u16) -> [[f32; N]; N] {
    for row in &mut matrix {
        let largest = row.iter().copied().fold(f32::MIN, f32::max);
        let powers: [f32; N] = array(|at| exp(row[at] - largest));
        let sum: f32 = powers.iter().sum();
        *row = array(|at| powers[at] / sum + epsilon);
    }
    for iteration in 0..iterations {
        let mut sums = [epsilon; N];
        for row in &mut matrix {
            if iteration > 0 {
                let sum = row.iter().sum::<f32>() + epsilon;
                *row = array(|at| row[at] / sum);
            }
            sums = array(|at| sums[at] + row[at]);
        }
        matrix = array(|row| array(|at| matrix[row][at] / sums[at]));
    }
    matrix
}
