//! The small F32 matmul behind both the scores and the weighted values.

use super::*;

/// Rows that share each load of the right matrix.
const ROWS: usize = 4;

/// Adds `left * right` to `acc`. Rows of `right` and `acc` are `width` values, which are whole aligned
/// vectors. Rows of `left` are `stride` apart, and as long as `right` is tall.
pub(super) fn add<S: Simd>(
    simd: S,
    left: &[f32],
    stride: usize,
    right: &[f32],
    acc: &mut [f32],
    width: usize,
) {
    let (right, acc, width) = (cast_slice(right), cast_slice_mut(acc), width / S::LANES);
    vectorized!(simd, {
        let whole = acc.len() / width / ROWS * ROWS;
        let (blocks, rest) = acc.split_at_mut(whole * width);
        for (index, acc) in blocks.chunks_exact_mut(ROWS * width).enumerate() {
            add_rows::<S, ROWS>(simd, &left[index * ROWS * stride..], stride, right, acc, width);
        }
        for (index, acc) in rest.chunks_exact_mut(width).enumerate() {
            add_rows::<S, 1>(simd, &left[(whole + index) * stride..], stride, right, acc, width);
        }
    });
}

#[inline(always)]
fn add_rows<S: Simd, const M: usize>(
    simd: S,
    left: &[f32],
    stride: usize,
    right: &[S::Vector],
    acc: &mut [S::Vector],
    width: usize,
) {
    let left: [&[f32]; M] = array(|row| &left[row * stride..]);
    let mut column = 0;
    while column < width {
        column += match width - column {
            4.. if 4 * M <= S::REGISTERS / 2 => add_block::<S, M, 4>(simd, left, right, acc, width, column),
            2.. => add_block::<S, M, 2>(simd, left, right, acc, width, column),
            _ => add_block::<S, M, 1>(simd, left, right, acc, width, column),
        };
    }
}

/// Returns `N`. The block accumulates from zero, which keeps the error of a long row of keys small.
#[inline(always)]
fn add_block<S: Simd, const M: usize, const N: usize>(
    simd: S,
    left: [&[f32]; M],
    right: &[S::Vector],
    acc: &mut [S::Vector],
    width: usize,
    column: usize,
) -> usize {
    let k = right.len() / width;
    let left: [&[f32]; M] = array(|row| &left[row][..k]);
    let mut block = [[simd.zero(); N]; M];
    for (step, vectors) in (0..k).zip(right.chunks_exact(width)) {
        let vectors = &vectors[column..][..N];
        for row in 0..M {
            let factor = simd.splat_f32(left[row][step]);
            for at in 0..N {
                block[row][at] = simd.mul_add_f32(factor, vectors[at], block[row][at]);
            }
        }
    }
    for (row, block) in block.into_iter().enumerate() {
        for (sum, part) in acc[row * width + column..][..N].iter_mut().zip(block) {
            *sum = simd.add_f32(*sum, part);
        }
    }
    N
}
