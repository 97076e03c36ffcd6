//! Argsort and top-k. One thread sorts a whole row.

use gyre_ops::sort_key;

use super::kernel::row_range;
use super::*;

pub(super) fn plan(descending: bool, signature: &Signature) -> Kernel {
    let cost = memory_cost(signature.inputs()[0].values()).saturating_mul(32);
    Kernel::new(cost, move |call| run(descending, call))
}

fn run(descending: bool, Call { signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (desc, input, count) = (&signature.inputs()[0], operands.inputs[0], signature.output().width());
    let rows = cast_slice_mut::<_, u32>(operands.output).chunks_mut(count).enumerate();
    threads.for_each(cost, desc.width() * size_of::<u64>(), rows, |(row, columns), scratch| {
        let values: &[f32] = cast_slice(&input[row_range(desc, row)]);
        // The column in the low 32 bits breaks ties.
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
