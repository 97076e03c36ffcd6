//! Padding, rolling and resampling.

use bytemuck::pod_read_unaligned;
use gyre_ops::Resize;

use super::*;

pub(super) fn plan(op: Resize, signature: &Signature) -> Kernel {
    let cost = memory_cost(signature.output().values());
    if op.sampling.interpolates() {
        let cost = cost.saturating_add(memory_cost(signature.inputs()[0].values())).saturating_mul(4);
        return Kernel::new(cost, move |call| interpolate(&op, call));
    }
    Kernel::new(cost, move |call| copy(&op, call))
}

/// For each row of the result, blends rows of the input into one, and then the columns of that.
fn interpolate(
    op: &Resize,
    Call { level, signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let (desc, x) = (&signature.inputs()[0], cast_slice::<_, f32>(operands.inputs[0]));
    let ([width, height, ..], [step, row_step, ..]) =
        (desc.shape(), desc.strides().map(|bytes| bytes / size_of::<f32>()));
    let (mut taps, mut ends) = (Vec::new(), vec![0]);
    for column in 0..op.shape[0] {
        taps.extend(op.taps(0, width, column));
        ends.push(taps.len());
    }
    let output = (cast_slice_mut::<_, f32>(operands.output), op.shape[0]);
    threads.for_each_row(cost, width * size_of::<f32>(), output, |row, results, scratch| {
        let (blended, image) =
            (&mut cast_slice_mut(scratch)[..width], op.source_image(desc, row) / size_of::<f32>());
        blended.fill(0.0);
        for (y, weight) in op.taps(1, height, row % op.shape[1]) {
            vectorized!(level, add_scaled(blended, &x[image + y * row_step..], step, weight));
        }
        for (result, range) in results.iter_mut().zip(ends.windows(2)) {
            *result = taps[range[0]..range[1]].iter().map(|&(at, weight)| weight * blended[at]).sum();
        }
    })
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], values: &[f32], step: usize, weight: f32) {
    if step == 1 {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += weight * value;
        }
    } else {
        for (at, sum) in sums.iter_mut().enumerate() {
            *sum += weight * values[at * step];
        }
    }
}

fn copy(op: &Resize, Call { signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (desc, x, width) = (&signature.inputs()[0], operands.inputs[0], op.shape[0]);
    let columns: Vec<_> =
        (0..width).map(|at| op.source(0, desc.width(), at).map(|at| at * desc.strides()[0])).collect();
    threads.for_each_row(cost, 0, (cast_slice_mut::<_, f32>(operands.output), width), |row, results, _| {
        let start = op.source_row(desc, row);
        for (result, &column) in results.iter_mut().zip(&columns) {
            *result = start.zip(column).map_or(0.0, |(row, at)| pod_read_unaligned(&x[row + at..][..4]));
        }
    })
}
