//! RMS norm, layer norm, softmax and row sums. One thread reduces a whole row.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::elementwise::Element;
use gyre_ops::{Reduction, Signature};

use crate::formats::convert;
use crate::ops::kernel::{Call, Kernel, memory_cost, row_range};
use crate::simd::math::{exp, fold, sum};
use crate::simd::vectorized;
use crate::threads::SharedOperands;

pub(in crate::ops) fn plan(reduction: Reduction, signature: &Signature) -> Kernel {
    let passes = if let Reduction::SoftMax(_) = reduction { 3 } else { 1 };
    let cost = memory_cost(signature.inputs()[0].values()).saturating_mul(passes);
    Kernel::new(cost, move |call| run(reduction, call))
}

fn run(
    reduction: Reduction,
    Call { level, signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let memory = SharedOperands::new(operands.inputs, operands.output);
    let (inputs, output) = (signature.inputs(), signature.output());
    let [width, queries, heads, _] = inputs[0].shape();
    let [mask, sinks] = reduction.optional_inputs();
    let scratch_bytes = if mask.is_some() { inputs[0].row_bytes() } else { 0 };
    threads.for_each(cost, scratch_bytes, threads.ranges(cost, output.rows(), 1), |rows, scratch| {
        let biases: &mut [f32] = cast_slice_mut(&mut scratch[..scratch_bytes]);
        for row in rows {
            let (query, head, batch) = (row % queries, row / queries % heads, row / (queries * heads));
            if let Some(mask) = mask {
                let [_, mask_rows, mask_heads, mask_batches] = inputs[mask].shape();
                let mask_row = (batch % mask_batches * mask_heads + head % mask_heads) * mask_rows + query;
                // SAFETY: a mask that is the output has this task's row here, which is not yet written.
                let bytes = unsafe { memory.read(mask, row_range(&inputs[mask], mask_row)) };
                convert::decode(level, Element::of(inputs[mask].dtype()), bytes, biases);
            }
            // SAFETY: the output's rows share no memory, and this one is this task's.
            let y: &mut [f32] = cast_slice_mut(unsafe { memory.write(row_range(output, row)) });
            let x: Option<&[f32]> = match width {
                0 => Some(&[]),
                _ if memory.is_output(0) => None,
                _ => Some(cast_slice(&memory.input(0)[row_range(&inputs[0], row)])),
            };
            if let Some(x) = x.filter(|_| reduction != Reduction::Sum) {
                y.copy_from_slice(x);
            }
            match reduction {
                Reduction::Sum => y[0] = vectorized!(level, sum(x.unwrap_or(y), |x| x)),
                Reduction::RmsNorm { epsilon } => vectorized!(level, normalize(y, 0.0, epsilon)),
                Reduction::LayerNorm { epsilon } => {
                    vectorized!(level, normalize(y, sum(y, |x| x) / width as f32, epsilon));
                }
                Reduction::L2Norm { epsilon } => vectorized!(level, l2_normalize(y, epsilon)),
                Reduction::SoftMax(options) => {
                    let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| cast_slice(memory.input(sinks))[head]);
                    let slope = options.slope(head, heads);
                    vectorized!(level, softmax(y, options.scale, biases, slope, sink));
                }
            }
        }
    })
}

#[inline(always)]
fn normalize(values: &mut [f32], mean: f32, epsilon: f32) {
    let variance = sum(values, |x| (x - mean) * (x - mean)) / values.len() as f32;
    let factor = 1.0 / (variance + epsilon).sqrt();
    for value in values {
        *value = (*value - mean) * factor;
    }
}

#[inline(always)]
fn l2_normalize(values: &mut [f32], epsilon: f32) {
    let factor = 1.0 / sum(values, |x| x * x).sqrt().max(epsilon);
    for value in values {
        *value *= factor;
    }
}

/// `biases` is empty without a mask.
#[inline(always)]
fn softmax(values: &mut [f32], scale: f32, biases: &[f32], slope: f32, sink: f32) {
    let (biased, plain) = values.split_at_mut(biases.len());
    for (value, bias) in biased.iter_mut().zip(biases) {
        *value = *value * scale + slope * bias;
    }
    for value in plain {
        *value *= scale;
    }
    let max = fold(values, sink.max(f32::MIN), |x| x, |a, b| if b > a { b } else { a });
    for value in &mut *values {
        // `exp` never gives zero, which a masked key needs.
        *value = if *value - max < -86.0 { 0.0 } else { exp(*value - max) };
    }
    let total = sum(values, |x| x) + (sink - max).exp();
    let factor = if total == 0.0 { 0.0 } else { 1.0 / total };
    for value in values {
        *value *= factor;
    }
}
