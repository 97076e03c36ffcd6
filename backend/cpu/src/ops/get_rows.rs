//! Gathers rows of a table, and decodes them to F32.

use gyre_ops::matmul::table_row;

use super::kernel::row_range;
use super::*;
use crate::formats::convert::decode_row;

pub(super) fn plan(signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.output().values()), run).named("get-rows")
}

fn run(Call { signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (table, indices, inputs) = (&signature.inputs()[0], &signature.inputs()[1], operands.inputs);
    threads.for_each_row(cost, 0, (cast_slice_mut(operands.output), table.width()), |row, values, _| {
        match table_row(table, indices, inputs[1], row) {
            Some(row) => decode_row(table.dtype(), &inputs[0][row_range(table, row)], values),
            None => values.fill(0.0),
        }
    })
}
