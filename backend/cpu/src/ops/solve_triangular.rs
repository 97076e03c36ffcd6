//! Forward substitution. A task solves a strip of columns, each in a lane of its own.

use super::*;

/// The vectors across a strip, which are enough to hide the latency of a multiply-add.
const VECTORS: usize = 4;

pub(super) fn plan(signature: &Signature) -> Kernel {
    let output = signature.output();
    Kernel::new(memory_cost(output.values()).saturating_mul(1 + output.shape()[1] / 32), |call: Call| {
        with_simd!(call.level, |simd| run(simd.floats(), call))
    })
}

fn run<S: Simd>(simd: S, Call { signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let ([width, n, planes, volumes], strip) = (signature.output().shape(), VECTORS * S::LANES);
    let [matrices, sides]: [&[f32]; 2] = array(|index| cast_slice(operands.inputs[index]));
    let (shared, strips) = (SharedOperands::new(operands.inputs, operands.output), width.div_ceil(strip));
    threads.for_each(cost, n * VECTORS * S::BYTES, 0..strips * planes * volumes, |task, scratch| {
        let (first_row, first) = (task / strips * n, task % strips * strip);
        let solved = cast_slice_mut::<_, S::Vector>(scratch).as_chunks_mut::<VECTORS>().0;
        vectorized!(simd, {
            for row in 0..n {
                let (start, count) = ((first_row + row) * width + first, strip.min(width - first));
                let factors = &matrices[(first_row + row) * n..][..=row];
                let mut sums = [simd.zero(); VECTORS];
                for (x, &factor) in solved[..row].iter().zip(factors) {
                    for at in 0..VECTORS {
                        sums[at] = simd.mul_add_f32(simd.splat_f32(factor), x[at], sums[at]);
                    }
                }
                for at in 0..VECTORS {
                    let side = simd.load(&sides[start..][..count][count.min(at * S::LANES)..]);
                    solved[row][at] =
                        simd.div_f32(simd.sub_f32(side, sums[at]), simd.splat_f32(factors[row]));
                }
                // SAFETY: no other task has these columns of this matrix.
                let results = unsafe { shared.write(4 * start..4 * (start + count)) };
                results.copy_from_slice(&cast_slice(&solved[row])[..4 * count]);
            }
        });
    })
}
