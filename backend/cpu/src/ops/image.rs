//! Resizing, group norm and the timestep's waves.

use std::iter;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use gyre_graph::Error;
use gyre_ops::{GroupNorm, Resize, TensorDesc, Timesteps};

use crate::ops::elementwise::work;
use crate::ops::rows::sum;
use crate::simd::{Tier, vectorized};
use crate::threads::parallel::Workers;
use crate::threads::shared::Shared;

/// Groups are few and huge, so threads share them in stretches of this many values, which fit the cache.
const STRETCH: usize = 1 << 14;

pub(crate) fn resize(
    workers: &mut Workers,
    op: &Resize,
    (desc, x): (&TensorDesc, &[u8]),
    output: &mut [f32],
) -> Result<(), Error> {
    let (width, work) = (op.shape[0], work(output.len()));
    let columns: Vec<_> =
        (0..width).map(|at| op.source(0, desc.width(), at).map(|at| at * desc.strides()[0])).collect();
    let share = (output.len() / width).div_ceil(workers.tasks(work));
    workers.for_each(work, 0, output.chunks_mut(share * width).enumerate(), |(task, rows), _| {
        for (row, results) in (task * share..).zip(rows.chunks_mut(width)) {
            let start = op.source_row(desc, row);
            for (result, &column) in results.iter_mut().zip(&columns) {
                *result = start.zip(column).map_or(0.0, |(row, at)| pod_read_unaligned(&x[row + at..][..4]));
            }
        }
    })
}

pub(crate) fn embed(op: Timesteps, times: &[u8], output: &mut [f32]) {
    for (row, &time) in output.chunks_mut(op.width as usize).zip(cast_slice(times)) {
        row.iter_mut().enumerate().for_each(|(column, value)| *value = op.value(time, column));
    }
}

/// A part of a group.
struct Stretch {
    group: usize,
    bytes: Range<usize>,
    mean: f32,
    /// The sum of the squared distances from its own mean, and later the factor that normalizes its group.
    spread: f32,
}

pub(crate) fn group_norm(
    tier: Tier,
    workers: &mut Workers,
    op: GroupNorm,
    desc: &TensorDesc,
    memory: &Shared,
) -> Result<(), Error> {
    let group_at = |index| (index < desc.values()).then(|| op.group_of(desc, index));
    let cut = |group: Range<usize>| {
        group.clone().step_by(STRETCH).map(move |start| {
            let bytes = 4 * start..4 * group.end.min(start + STRETCH);
            Stretch { group: group.start, bytes, mean: 0.0, spread: 0.0 }
        })
    };
    let mut stretches: Vec<_> =
        iter::successors(group_at(0), |last| group_at(last.end)).flat_map(cut).collect();
    let work = work(desc.values());
    workers.for_each(work, 0, stretches.iter_mut(), |stretch, _| {
        // SAFETY: nothing is written until every stretch is measured.
        let x: &[f32] = cast_slice(unsafe { memory.read(0, stretch.bytes.clone()) });
        let mean = vectorized!(tier, sum(x, |x| x)) / x.len() as f32;
        (stretch.mean, stretch.spread) = (mean, vectorized!(tier, sum(x, |x| (x - mean) * (x - mean))));
    })?;

    for group in stretches.chunk_by_mut(|a, b| a.group == b.group) {
        let count = |part: &Stretch| (part.bytes.len() / 4) as f64;
        let values: f64 = group.iter().map(count).sum();
        let mean = group.iter().map(|part| count(part) * f64::from(part.mean)).sum::<f64>() / values;
        let squares =
            |part: &Stretch| f64::from(part.spread) + count(part) * (f64::from(part.mean) - mean).powi(2);
        let variance = group.iter().map(squares).sum::<f64>() / values;
        let factor = (variance + f64::from(op.epsilon)).sqrt().recip();
        group.iter_mut().for_each(|part| (part.mean, part.spread) = (mean as f32, factor as f32));
    }

    workers.for_each(work, 0, stretches.into_iter(), |Stretch { bytes, mean, spread, .. }, _| {
        // SAFETY: stretches do not overlap, and this one is this task's.
        let results = unsafe { memory.write(bytes.clone()) };
        if !memory.is_output(0) {
            results.copy_from_slice(&memory.input(0)[bytes]);
        }
        cast_slice_mut::<_, f32>(results).iter_mut().for_each(|x| *x = (*x - mean) * spread);
    })
}
