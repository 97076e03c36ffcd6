//! Picks rows of a table, and decodes them.

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::matmul::table_row;
use gyre_ops::{DType, TensorDesc};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::ops::elementwise;
use crate::threads::parallel::Workers;

/// Decodes one aligned row into as many `values`. I32 keeps its bits.
pub(crate) fn decode_row(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    match dtype {
        DType::F32 | DType::I32 => values.copy_from_slice(cast_slice(bytes)),
        DType::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(values),
        _ => dtype.decode(bytes, values),
    }
}

pub(crate) fn run(
    workers: &mut Workers,
    descs: &[TensorDesc],
    inputs: &[&[u8]],
    output: &mut [u8],
) -> Result<(), Error> {
    let (table, width) = (&descs[0], descs[0].width());
    let output: &mut [f32] = cast_slice_mut(output);
    let work = elementwise::work(output.len());
    let share = (output.len() / width).div_ceil(workers.tasks(work));
    let tasks = (0..).step_by(share).zip(output.chunks_mut(share * width));
    workers.for_each(work, 0, tasks, |(first, rows), _| {
        for (row, values) in (first..).zip(rows.chunks_exact_mut(width)) {
            match table_row(table, &descs[1], inputs[1], row) {
                Some(row) => decode_row(
                    table.dtype(),
                    &inputs[0][table.row_offset(row)..][..table.row_bytes()],
                    values,
                ),
                None => values.fill(0.0),
            }
        }
    })
}
