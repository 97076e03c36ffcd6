//! TQ2_0's own GEMV for 256-bit vectors. As Q2_K's, it scales the lanes in place, and a row has one horizontal sum.

use gyre_ops::formats::BlockTq2_0;

use super::quants::Ternary;
use super::*;

/// The ISA level must have two segments.
#[inline(always)]
pub(super) fn gemv<S: Int8Dot>(
    simd: S,
    rows: [&[BlockTq2_0]; GEMV_COLUMNS],
    x_blocks: &[ActivationBlock],
    prefetcher: &mut GemvPrefetcher,
) -> [f32; GEMV_COLUMNS] {
    debug_assert!(S::SEGMENTS == 2);
    let mut acc = [simd.zero(); GEMV_COLUMNS];
    for (index, x_blocks) in x_blocks.as_chunks::<2>().0.iter().enumerate() {
        prefetcher.advance(size_of::<BlockTq2_0>());
        let blocks: [&BlockTq2_0; GEMV_COLUMNS] = array(|column| &rows[column][index]);
        let x_sums = Ternary::sums_to_f32(simd, simd.gather_segments(|at| cast(x_blocks[at].sums[0])));
        let zero_point_term = simd.mul_f32(x_sums, simd.gather_segments(|at| cast(x_blocks[at].scales)));
        let mut sums = [zero_point_term; GEMV_COLUMNS];
        // Unrolled by hand, so that the accumulators stay in registers.
        add_half(simd, &mut sums, blocks, &x_blocks[0], 0);
        add_half(simd, &mut sums, blocks, &x_blocks[1], 1);
        for ((acc, sum), block) in acc.iter_mut().zip(sums).zip(blocks) {
            *acc = simd.mul_add_f32(sum, simd.gather_f16(|_| block.scale), *acc);
        }
    }
    lane_totals(simd, acc)
}

/// Adds the scaled products of one `half` of each block. A step covers two sub-blocks, one in each segment. The second
/// segment's quants are not shifted down their last two bits, so its scale is divided by four.
#[inline(always)]
fn add_half<S: Int8Dot>(
    simd: S,
    sums: &mut [S::Vector; GEMV_COLUMNS],
    blocks: [&BlockTq2_0; GEMV_COLUMNS],
    x_block: &ActivationBlock,
    half: usize,
) {
    let mask = simd.splat_segments(&[0x0303_0303, 0x0c0c_0c0c]);
    let mut scales = [simd.splat_segments(&cast::<_, [i32; 2]>([1.0f32, 0.25])); 2];
    let mut x = [[simd.zero(); 2]; 2];
    for (step, (x, scales)) in x.iter_mut().zip(&mut scales).enumerate() {
        *scales = simd.mul_f32(*scales, simd.splat_segments(cast_slice(&x_block.scales[2 * step..])));
        for (x, words) in x.iter_mut().zip(&x_block.words) {
            *x = simd.load(&words[2 * step..]);
            // Or each column would load it again, and loads would limit the speed.
            simd.black_box(x);
        }
    }
    for (sum, block) in sums.iter_mut().zip(blocks) {
        let offset = offset_of!(BlockTq2_0, quants) + 32 * half;
        let first = simd.gather_segments(|_| SubBlockRef { block, index: 0 }.segment(offset));
        let second = simd.gather_segments(|_| SubBlockRef { block, index: 0 }.segment(offset + 16));
        for (step, (x, scales)) in x.into_iter().zip(scales).enumerate() {
            let (mut dots, shift) = (simd.zero(), simd.splat(4 * step as i32));
            dots = simd.dot_unsigned(dots, simd.and(simd.shift_right(first, shift), mask), x[0]);
            dots = simd.dot_unsigned(dots, simd.and(simd.shift_right(second, shift), mask), x[1]);
            *sum = simd.mul_add_f32(simd.i32_to_f32(simd.widen_unsigned(dots)), scales, *sum);
        }
        simd.black_box(sum);
    }
}
