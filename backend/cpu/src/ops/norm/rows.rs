//! Norms, softmax and sums. One thread reduces a whole row, but threads share the sum of a whole tensor.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::elementwise::Element;
use gyre_ops::{DType, Reduction, Signature};

use crate::formats::convert;
use crate::ops::kernel::{Call, Kernel, memory_cost, row_range};
use crate::simd::math::{exp, fold, sum};
use crate::simd::vectorized;
use crate::threads::SharedOperands;

pub(in crate::ops) fn plan(reduction: Reduction, signature: &Signature) -> Kernel {
    let passes = if let Reduction::SoftMax(_) = reduction { 3 } else { 1 };
    let cost = memory_cost(signature.inputs()[0].values()).saturating_mul(passes);
    match reduction {
        Reduction::Total => Kernel::new(cost, total),
        _ => Kernel::new(cost, move |call| run(reduction, call)),
    }
}

fn total(Call { level, signature, cost, operands, threads, workspace }: Call) -> Result<(), Error> {
    /// The parts do not depend on the number of threads, and so nor does the result.
    const PART: usize = 1 << 14;
    let (count, input) = (signature.inputs()[0].values(), operands.inputs[0]);
    if input.is_empty() && count > 0 {
        // The input is the output, and its one value is the sum.
        return Ok(());
    }
    workspace.buffer.reserve(count.div_ceil(PART) * size_of::<f32>())?;
    let partials = &mut cast_slice_mut::<_, f32>(workspace.buffer.bytes())[..count.div_ceil(PART)];
    let parts = input[..count * size_of::<f32>()].chunks(PART * size_of::<f32>()).zip(&mut *partials);
    threads.for_each(cost, 0, parts, |(part, partial), _| {
        *partial = vectorized!(level, sum(cast_slice(part), |x| x))
    })?;
    cast_slice_mut(operands.output)[0] =
        partials.iter().fold(0.0, |total, &partial| total + f64::from(partial)) as f32;
    Ok(())
}

fn run(
    reduction: Reduction,
    Call { level, signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let memory = SharedOperands::new(operands.inputs, operands.output);
    let (inputs, output) = (signature.inputs(), signature.output());
    let [width, queries, heads, _] = inputs[0].shape();
    let [mask, sinks] = reduction.optional_inputs();
    let is_f32 = output.dtype() == DType::F32;
    let scratch_bytes = if mask.is_some() || !is_f32 { width * size_of::<f32>() } else { 0 };
    threads.for_each(cost, scratch_bytes, threads.ranges(cost, output.rows(), 1), |rows, scratch| {
        let biases: &mut [f32] = cast_slice_mut(&mut scratch[..scratch_bytes]);
        for row in rows {
            if !is_f32 {
                // Only a norm takes such rows. It has no mask, so the scratch is free.
                let (element, values) = (Element::of(output.dtype()), &mut *biases);
                // SAFETY: this row is this task's, and is read before it is written.
                convert::decode(
                    level,
                    element,
                    unsafe { memory.read(0, row_range(&inputs[0], row)) },
                    values,
                );
                vectorized!(level, norm(reduction, values));
                // SAFETY: likewise.
                convert::encode(level, element, values, unsafe { memory.write(row_range(output, row)) });
                continue;
            }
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
            if let Some(x) = x.filter(|_| !matches!(reduction, Reduction::Sum | Reduction::Mean)) {
                y.copy_from_slice(x);
            }
            match reduction {
                Reduction::Sum => y[0] = vectorized!(level, sum(x.unwrap_or(y), |x| x)),
                Reduction::Mean => y[0] = vectorized!(level, sum(x.unwrap_or(y), |x| x)) / width as f32,
                Reduction::CumSum => vectorized!(level, accumulate(y)),
                Reduction::SoftMax(options) => {
                    let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| cast_slice(memory.input(sinks))[head]);
                    let slope = options.slope(head, heads);
                    vectorized!(level, softmax(y, options.scale, biases, slope, sink));
                }
                _ => vectorized!(level, norm(reduction, y)),
            }
        }
    })
}

#[inline(always)]
fn norm(reduction: Reduction, values: &mut [f32]) {
    let width = values.len() as f32;
    let mean = if let Reduction::LayerNorm { .. } = reduction { sum(values, |x| x) / width } else { 0.0 };
    let squares = sum(values, |x| (x - mean) * (x - mean));
    let factor = 1.0
        / match reduction {
            Reduction::RmsNorm { epsilon } | Reduction::LayerNorm { epsilon } => {
                (squares / width + epsilon).sqrt()
            }
            Reduction::L2Norm { epsilon } => squares.sqrt().max(epsilon),
            _ => unreachable!("{reduction:?} is no norm"),
        };
    for value in values {
        *value = (*value - mean) * factor;
    }
}

/// The running sum, in F64 so that it stays accurate over a vocabulary. Only one addition of each group waits for the
/// group before.
#[inline(always)]
fn accumulate(values: &mut [f32]) {
    let (groups, rest) = values.as_chunks_mut::<4>();
    let mut total = 0.0;
    for group in groups {
        let [a, b, c, d] = group.map(f64::from);
        let sums = [total + a, total + (a + b), total + (a + b + c), total + (a + b + c + d)];
        (*group, total) = (sums.map(|sum| sum as f32), sums[3]);
    }
    for value in rest {
        total += f64::from(*value);
        *value = total as f32;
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
