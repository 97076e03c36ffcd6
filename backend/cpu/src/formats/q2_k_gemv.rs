//! Q2_K's own GEMV for 256-bit vectors.
//!
//! The shared GEMV sums each sixteen products across lanes before it scales them, which for quants this small costs
//! more than the products do. Here the integer scales multiply the lanes in place, and a row has one horizontal sum.

use bytemuck::cast_slice;
use gyre_ops::formats::BlockQ2K;

use super::*;

/// The ISA level must have two segments and [`Int8Dot::dot_pairs`].
#[inline(always)]
pub(super) fn gemv<S: Int8Dot>(
    simd: S,
    rows: [&[BlockQ2K]; GEMV_COLUMNS],
    x_blocks: &[ActivationBlock],
    prefetcher: &mut GemvPrefetcher,
) -> [f32; GEMV_COLUMNS] {
    debug_assert!(S::SEGMENTS == 2 && S::HAS_DOT_PAIRS);
    let mut acc = [simd.zero(); GEMV_COLUMNS];
    for (index, x_blocks) in x_blocks.as_chunks().0.iter().enumerate() {
        prefetcher.advance(size_of::<BlockQ2K>());
        let activations = Activations::new(simd, x_blocks);
        // Unrolled by hand, so that the accumulators stay in registers.
        acc[0] = activations.add(acc[0], &rows[0][index]);
        acc[1] = activations.add(acc[1], &rows[1][index]);
        acc[2] = activations.add(acc[2], &rows[2][index]);
        acc[3] = activations.add(acc[3], &rows[3][index]);
    }
    lane_totals(simd, acc)
}

/// The activations of one super-block. A step covers two of its eight sub-blocks, one in each segment.
struct Activations<'a, S: Int8Dot> {
    simd: S,
    x_blocks: &'a [ActivationBlock; 2],
    /// By step. The second segment's quants are not shifted down their last two bits, so its scale is divided by four.
    scales: [S::Vector; 4],
    /// The sums of the first and last sixteen, with a sub-block in each lane. They are negated, and divided to make up
    /// for minimums that are not shifted down.
    sums: [S::Vector; 2],
}

impl<'a, S: Int8Dot> Activations<'a, S> {
    #[inline(always)]
    fn new(simd: S, x_blocks: &'a [ActivationBlock; 2]) -> Self {
        let (mut scales, mut sums) =
            ([simd.splat_segments(&cast::<_, [i32; 2]>([1.0f32, 0.25])); 4], [simd.zero(); 2]);
        for (step, scales) in scales.iter_mut().enumerate() {
            *scales = simd.mul_f32(
                *scales,
                simd.splat_segments(cast_slice(&x_blocks[step / 2].scales[step % 2 * 2..])),
            );
        }
        for (half, factor) in [-1.0 / 16.0, -1.0 / 4096.0].into_iter().enumerate() {
            let of_sub_blocks = simd.gather_segments(|x_block| cast(x_blocks[x_block].sums[half]));
            sums[half] = simd.mul_f32(of_sub_blocks, simd.splat_f32(factor));
        }
        Activations { simd, x_blocks, scales, sums }
    }

    #[inline(always)]
    fn add(&self, acc: S::Vector, block: &BlockQ2K) -> S::Vector {
        let simd = self.simd;
        // Each 16 bits belong to a sub-block.
        let bytes = simd.gather_segments(|_| block.factors);
        let nibble = simd.splat(0x000f_000f);
        let factors = [simd.and(bytes, nibble), simd.and(simd.shift_right(bytes, simd.splat(8)), nibble)];
        let mut sums = simd.mul_f32(self.products(block, factors, 0), self.scales[0]);
        sums = simd.mul_add_f32(self.products(block, factors, 1), self.scales[1], sums);
        sums = simd.mul_add_f32(self.products(block, factors, 2), self.scales[2], sums);
        sums = simd.mul_add_f32(self.products(block, factors, 3), self.scales[3], sums);

        let pairs = simd.shuffle_bytes(bytes, simd.gather(broadcast_indices));
        let low = simd.mul_f32(simd.i32_to_f32(simd.and(pairs, simd.splat(0xf0))), self.sums[0]);
        let offsets =
            simd.mul_add_f32(simd.i32_to_f32(simd.and(pairs, simd.splat(0xf000))), self.sums[1], low);
        let acc = simd.mul_add_f32(sums, simd.gather_f16(|_| block.scale), acc);
        simd.mul_add_f32(offsets, simd.gather_f16(|_| block.minimum_scale), acc)
    }

    /// A step's dot products times their integer scales, as F32.
    #[inline(always)]
    fn products(&self, block: &BlockQ2K, factors: [S::Vector; 2], step: usize) -> S::Vector {
        let (simd, x_block, at) = (self.simd, step / 2, step % 2 * 2);
        let indices = simd.splat_segments(&[broadcast_indices(2 * step), broadcast_indices(2 * step + 1)]);
        let mut sums = simd.zero();
        for (half, factors) in factors.into_iter().enumerate() {
            let offset = offset_of!(BlockQ2K, quants) + 32 * x_block + 16 * half;
            let bytes = simd.gather_segments(|_| SubBlockRef { block, index: 0 }.segment(offset));
            let quants = simd.and(
                simd.shift_right(bytes, simd.splat(2 * at as i32)),
                simd.splat_segments(&[0x0303_0303, 0x0c0c_0c0c]),
            );
            let pairs = simd.dot_pairs(quants, simd.load(&self.x_blocks[x_block].words[half][at..]));
            sums = simd.add_i32(sums, simd.dot_i16(pairs, simd.shuffle_bytes(factors, indices)));
        }
        simd.i32_to_f32(sums)
    }
}

/// The shuffle indices that fill both halves of a lane with the 16 bits of `sub_block`.
#[inline(always)]
pub(super) fn broadcast_indices(sub_block: usize) -> i32 {
    0x0100_0100 + 0x0202_0202 * sub_block as i32
}
