//! Counting equal values.

use std::sync::atomic::{AtomicU64, Ordering};

use super::*;

pub(super) fn plan(signature: &Signature) -> Kernel {
    Kernel::new(memory_cost(signature.inputs()[0].values()), run)
}

fn run(Call { level, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let part = |input: usize, range: Range<usize>| &cast_slice::<_, i32>(operands.inputs[input])[range];
    let (total, tasks) = (AtomicU64::new(0), threads.ranges(cost, operands.inputs[0].len() / 4, MAX_LANES));
    threads.for_each(cost, 0, tasks, |range, _| {
        let pairs = part(0, range.clone()).iter().zip(part(1, range));
        total.fetch_add(vectorized!(level, pairs.filter(|(a, b)| a == b).count()) as u64, Ordering::Relaxed);
    })?;
    operands.output.copy_from_slice(&total.into_inner().to_le_bytes());
    Ok(())
}
