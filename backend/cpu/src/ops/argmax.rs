//! Argmax. One thread searches a whole row.

use super::kernel::row_range;
use super::*;

/// The search keeps the maximum of each tile, and then looks for the column in one tile.
const TILE: usize = 512;

pub(super) fn plan(signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.inputs()[0].values()), run)
}

fn run(Call { signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (desc, input) = (&signature.inputs()[0], operands.inputs[0]);
    let rows = cast_slice_mut::<_, u32>(operands.output).iter_mut().enumerate();
    threads.for_each(cost, 0, rows, |(row, column), _| {
        *column = if desc.is_empty() { 0 } else { argmax(cast_slice(&input[row_range(desc, row)])) as u32 };
    })
}

fn argmax(values: &[f32]) -> usize {
    let (mut largest, mut end) = (f32::NEG_INFINITY, 0);
    for (index, tile) in values.chunks(TILE).enumerate() {
        // Independent lanes vectorize. A NaN is never greater.
        let mut lanes = [f32::NEG_INFINITY; MAX_LANES];
        for vector in tile.chunks(MAX_LANES) {
            lanes
                .iter_mut()
                .zip(vector)
                .for_each(|(lane, &value)| *lane = if value > *lane { value } else { *lane });
        }
        let maximum = lanes.into_iter().fold(f32::NEG_INFINITY, f32::max);
        if maximum >= largest {
            (largest, end) = (maximum, index * TILE + tile.len());
        }
    }
    values[..end].iter().rposition(|&value| value == largest).unwrap_or(0)
}
