//! Group norm.

use std::iter;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::{GroupNorm, Signature};

use crate::ops::kernel::{Call, Kernel, memory_cost};
use crate::simd::math::sum;
use crate::simd::vectorized;
use crate::threads::SharedOperands;

/// Groups are few and large, so threads share them in chunks of this many values, which fit the cache.
const CHUNK_VALUES: usize = 1 << 14;

/// A part of a group.
struct Chunk {
    group: usize,
    bytes: Range<usize>,
    /// Its own mean, and later that of its group.
    mean: f32,
    /// Its sum of squared deviations, and later its group's inverse standard deviation.
    spread: f32,
}

pub(in crate::ops) fn plan(op: GroupNorm, signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.output().values()), move |call| run(op, call))
}

fn run(op: GroupNorm, Call { level, signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (desc, memory) = (&signature.inputs()[0], SharedOperands::new(operands.inputs, operands.output));
    let group_at = |index| (index < desc.values()).then(|| op.group_of(desc, index));
    let split = |group: Range<usize>| {
        group.clone().step_by(CHUNK_VALUES).map(move |start| {
            let bytes = 4 * start..4 * group.end.min(start + CHUNK_VALUES);
            Chunk { group: group.start, bytes, mean: 0.0, spread: 0.0 }
        })
    };
    let mut chunks: Vec<_> =
        iter::successors(group_at(0), |last| group_at(last.end)).flat_map(split).collect();
    threads.for_each(cost, 0, chunks.iter_mut(), |chunk, _| {
        // SAFETY: nothing is written until every chunk is measured.
        let x: &[f32] = cast_slice(unsafe { memory.read(0, chunk.bytes.clone()) });
        let mean = vectorized!(level, sum(x, |x| x)) / x.len() as f32;
        (chunk.mean, chunk.spread) = (mean, vectorized!(level, sum(x, |x| (x - mean) * (x - mean))));
    })?;

    for group in chunks.chunk_by_mut(|a, b| a.group == b.group) {
        let count = |chunk: &Chunk| (chunk.bytes.len() / 4) as f64;
        let values: f64 = group.iter().map(count).sum();
        let mean = group.iter().map(|chunk| count(chunk) * f64::from(chunk.mean)).sum::<f64>() / values;
        let squares =
            |chunk: &Chunk| f64::from(chunk.spread) + count(chunk) * (f64::from(chunk.mean) - mean).powi(2);
        let variance = group.iter().map(squares).sum::<f64>() / values;
        let factor = (variance + f64::from(op.epsilon)).sqrt().recip();
        group.iter_mut().for_each(|chunk| (chunk.mean, chunk.spread) = (mean as f32, factor as f32));
    }

    threads.for_each(cost, 0, chunks.into_iter(), |Chunk { bytes, mean, spread, .. }, _| {
        // SAFETY: chunks do not overlap, and this one is this task's.
        let results = unsafe { memory.write(bytes.clone()) };
        if !memory.is_output(0) {
            results.copy_from_slice(&memory.input(0)[bytes]);
        }
        cast_slice_mut::<_, f32>(results).iter_mut().for_each(|x| *x = (*x - mean) * spread);
    })
}
