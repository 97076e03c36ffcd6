//! The mask of sparse attention. A thread hides a whole row, and then copies the picked values.

use bytemuck::Pod;
use gyre_ops::TopKMask;

use super::kernel::row_range;
use super::*;

pub(super) fn plan(op: TopKMask, signature: &Signature) -> Kernel {
    let (output, picks) = (signature.output(), signature.inputs()[1].values());
    Kernel::new(output.span().saturating_add(4 * memory_cost(picks)), move |call: Call| {
        match call.signature.output().dtype() {
            DType::F16 => run(op, f16::NEG_INFINITY, call),
            _ => run(op, f32::NEG_INFINITY, call),
        }
    })
}

fn values<'a, T: Pod>((desc, data): (&TensorDesc, &'a [u8]), row: usize) -> &'a [T] {
    if desc.is_empty() { &[] } else { cast_slice(&data[row_range(desc, row)]) }
}

fn run<T: Pod + Send + Sync>(
    op: TopKMask,
    hidden: T,
    Call { signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let inputs: Vec<_> = signature.inputs().iter().zip(operands.inputs.iter().copied()).collect();
    let (([mask, picks], [scores, blocks, extra]), candidates) =
        (op.inputs(&inputs), op.candidates(signature.inputs()));
    let ([width, a, b, _], [_, mask_a, mask_b, mask_c]) = (signature.output().shape(), mask.0.shape());
    threads.for_each_row(cost, 0, (cast_slice_mut::<_, T>(operands.output), width), |row, results, _| {
        let mask: &[T] =
            values(mask, (row / (a * b) % mask_c * mask_b + row / a % mask_b) * mask_a + row % mask_a);
        let scores = scores.map(|scores| values::<f32>(scores, row));
        results.fill(hidden);
        // A negative number becomes too large.
        let mut keep = |keys: &[i32]| {
            keys.iter()
                .map(|&key| key as usize)
                .filter(|&key| key < width)
                .for_each(|key| results[key] = mask[key]);
        };
        for &pick in values::<i32>(picks, row) {
            let at = pick as usize;
            if at < candidates && scores.is_none_or(|scores| scores[at] > f32::NEG_INFINITY) {
                keep(blocks.map_or(&[pick], |blocks| values(blocks, at)));
            }
        }
        keep(extra.map_or(&[], |extra| values(extra, row)));
    })
}
