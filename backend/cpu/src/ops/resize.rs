//! Nearest-neighbour resizing and padding.

use bytemuck::pod_read_unaligned;
use gyre_ops::Resize;

use super::*;

pub(super) fn plan(op: Resize, signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.output().values()), move |call| run(&op, call))
}

fn run(op: &Resize, Call { signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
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
