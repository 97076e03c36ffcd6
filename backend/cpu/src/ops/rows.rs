//! Norms, sums, softmax and sorting. One thread does a whole row.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::elementwise::Element;
use gyre_ops::{Op, Reduction, Signature, TensorDesc, sort_key};

use crate::formats::convert;
use crate::ops::elementwise::exp;
use crate::simd::{Tier, vectorized};
use crate::threads::parallel::Workers;
use crate::threads::shared::Shared;

/// Partial results that a reduction keeps. The number is the same on every tier, and so are the bits.
const LANES: usize = 32;

/// The size of the job, as [`Workers`] count it.
pub(crate) fn work(signature: &Signature) -> usize {
    let per_value = match signature.op() {
        Op::ArgSort { .. } => 256,
        Op::Reduce(Reduction::SoftMax(_)) => 24,
        _ => 8,
    };
    signature.inputs()[0].values().saturating_mul(per_value)
}

/// Where the values of a contiguous row are.
pub(crate) fn row_range(desc: &TensorDesc, row: usize) -> Range<usize> {
    let start = desc.row_offset(row);
    start..start + desc.row_bytes()
}

pub(crate) fn reduce(
    tier: Tier,
    workers: &mut Workers,
    reduction: Reduction,
    signature: &Signature,
    memory: &Shared,
) -> Result<(), Error> {
    let (inputs, output, work) = (signature.inputs(), signature.output(), work(signature));
    let [width, queries, heads, _] = inputs[0].shape();
    let [mask, sinks] = reduction.optional_inputs();
    let scratch_bytes = if mask.is_some() { inputs[0].row_bytes() } else { 0 };
    workers.for_each(work, scratch_bytes, workers.ranges(work, output.rows(), 1), |rows, scratch| {
        let biases: &mut [f32] = cast_slice_mut(&mut scratch[..scratch_bytes]);
        for row in rows {
            let (query, head, batch) = (row % queries, row / queries % heads, row / (queries * heads));
            if let Some(mask) = mask {
                let [_, mask_rows, mask_heads, mask_batches] = inputs[mask].shape();
                let mask_row = (batch % mask_batches * mask_heads + head % mask_heads) * mask_rows + query;
                // SAFETY: a mask that is the output has this task's row here, which is not yet written.
                let bytes = unsafe { memory.read(mask, row_range(&inputs[mask], mask_row)) };
                convert::decode(tier, Element::of(inputs[mask].dtype()), bytes, biases);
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
                Reduction::Sum => y[0] = vectorized!(tier, sum(x.unwrap_or(y), |x| x)),
                Reduction::RmsNorm { epsilon } => vectorized!(tier, normalize(y, 0.0, epsilon)),
                Reduction::LayerNorm { epsilon } => {
                    vectorized!(tier, normalize(y, sum(y, |x| x) / width as f32, epsilon));
                }
                Reduction::SoftMax(options) => {
                    let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| cast_slice(memory.input(sinks))[head]);
                    let slope = options.slope(head, heads);
                    vectorized!(tier, softmax(y, options.scale, biases, slope, sink));
                }
            }
        }
    })
}

/// Combines `term` of each value, in a fixed order that vectorizes.
#[inline(always)]
fn fold(values: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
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
    // F32 sums of short stretches, added in F64, keep a long row accurate.
    let mut total = 0.0;
    for stretch in values.chunks(32 * LANES) {
        total += f64::from(fold(stretch, 0.0, &term, |a, b| a + b));
    }
    total as f32
}

#[inline(always)]
fn normalize(values: &mut [f32], centre: f32, epsilon: f32) {
    let variance = sum(values, |x| (x - centre) * (x - centre)) / values.len() as f32;
    let factor = 1.0 / (variance + epsilon).sqrt();
    for value in values {
        *value = (*value - centre) * factor;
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
    let largest = fold(values, sink.max(f32::MIN), |x| x, |a, b| if b > a { b } else { a });
    for value in &mut *values {
        // `exp` never gives zero, which a masked key needs.
        *value = if *value - largest < -86.0 { 0.0 } else { exp(*value - largest) };
    }
    let total = sum(values, |x| x) + (sink - largest).exp();
    let factor = if total == 0.0 { 0.0 } else { 1.0 / total };
    for value in values {
        *value *= factor;
    }
}

pub(crate) fn sort(
    workers: &mut Workers,
    descending: bool,
    signature: &Signature,
    input: &[u8],
    output: &mut [u8],
) -> Result<(), Error> {
    let (desc, count) = (&signature.inputs()[0], signature.output().width());
    let rows = cast_slice_mut::<_, u32>(output).chunks_mut(count).enumerate();
    workers.for_each(work(signature), desc.width() * size_of::<u64>(), rows, |(row, columns), scratch| {
        let values: &[f32] = cast_slice(&input[row_range(desc, row)]);
        // The column in the low half breaks ties.
        let keys = &mut cast_slice_mut::<_, u64>(scratch)[..values.len()];
        for ((column, key), &value) in (0..).zip(&mut *keys).zip(values) {
            *key = u64::from(sort_key(value, descending)) << 32 | column;
        }
        if count < keys.len() {
            keys.select_nth_unstable(count);
        }
        keys[..count].sort_unstable();
        columns.iter_mut().zip(keys).for_each(|(column, key)| *column = *key as u32);
    })
}
