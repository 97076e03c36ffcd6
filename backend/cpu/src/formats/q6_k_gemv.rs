//! Q6_K's own GEMV for 256-bit vectors. As in Q2_K's, the integer scales multiply the lanes in place, and a row has one
//! horizontal sum.

use bytemuck::cast_slice;
use gyre_ops::formats::BlockQ6K;

use super::q2_k_gemv::broadcast_indices;
use super::*;

type Kind = <BlockQ6K as BlockFormat>::Kind;

/// The ISA level must have two segments and [`Int8Dot::dot_pairs`].
#[inline(always)]
pub(super) fn gemv<S: Int8Dot>(
    simd: S,
    rows: [&[BlockQ6K]; GEMV_COLUMNS],
    x_blocks: &[ActivationBlock],
    prefetcher: &mut GemvPrefetcher,
) -> [f32; GEMV_COLUMNS] {
    debug_assert!(S::SEGMENTS == 2 && S::HAS_DOT_PAIRS);
    let mut acc = [simd.zero(); GEMV_COLUMNS];
    for (index, x_blocks) in x_blocks.as_chunks().0.iter().enumerate() {
        prefetcher.advance(size_of::<BlockQ6K>());
        let activations = Activations::new(simd, x_blocks);
        // Unrolled by hand, so that the accumulators stay in registers.
        acc[0] = activations.add(acc[0], &rows[0][index]);
        acc[1] = activations.add(acc[1], &rows[1][index]);
        acc[2] = activations.add(acc[2], &rows[2][index]);
        acc[3] = activations.add(acc[3], &rows[3][index]);
    }
    array(|column| cast_slice::<_, f32>(bytes_of(&acc[column])).iter().sum())
}

/// The activations of one super-block. A step covers two of its eight sub-blocks, one in each segment.
///
/// The weights' signed scales are moved to the top of a word or a lane, which needs no arithmetic shift. The fields are
/// divided to make up for that.
struct Activations<'a, S: Int8Dot> {
    simd: S,
    x_blocks: &'a [ActivationBlock; 2],
    /// By step.
    scales: [S::Vector; 4],
    /// The scaled sums of the first and last sixteen, with a sub-block in each lane, times the negated zero point.
    sums: [S::Vector; 2],
}

impl<'a, S: Int8Dot> Activations<'a, S> {
    #[inline(always)]
    fn new(simd: S, x_blocks: &'a [ActivationBlock; 2]) -> Self {
        let (mut scales, mut sums) = ([simd.zero(); 4], [simd.zero(); 2]);
        for (step, scales) in scales.iter_mut().enumerate() {
            let of_step = simd.splat_segments(cast_slice(&x_blocks[step / 2].scales[step % 2 * 2..]));
            *scales = simd.mul_f32(of_step, simd.splat_f32(1.0 / 256.0));
        }
        let all_scales = simd.gather_segments(|x_block| cast(x_blocks[x_block].scales));
        for (half, sums) in sums.iter_mut().enumerate() {
            let of_sub_blocks = simd.gather_segments(|x_block| cast(x_blocks[x_block].sums[half]));
            let divided =
                simd.mul_f32(Kind::sums_to_f32(simd, of_sub_blocks), simd.splat_f32(1.0 / (1 << 24) as f32));
            *sums = simd.mul_f32(divided, all_scales);
        }
        Activations { simd, x_blocks, scales, sums }
    }

    #[inline(always)]
    fn add(&self, acc: S::Vector, block: &BlockQ6K) -> S::Vector {
        let simd = self.simd;
        // Each 16 bits belong to a sub-block.
        let bytes = simd.gather_segments(|_| cast(block.factors));
        let pairs = simd.shuffle_bytes(bytes, simd.gather(broadcast_indices));
        let tops = [simd.shift_left(pairs, 24), simd.and(pairs, simd.splat(0xff << 24))];
        let first = simd.mul_f32(simd.i32_to_f32(tops[0]), self.sums[0]);
        let offsets = simd.mul_add_f32(simd.i32_to_f32(tops[1]), self.sums[1], first);

        let high_bytes = simd.splat(0xff00_ff00_u32.cast_signed());
        let factors = [simd.and(simd.shift_left(bytes, 8), high_bytes), simd.and(bytes, high_bytes)];
        let sums = self.add_products(self.add_products(offsets, block, factors, 0), block, factors, 1);
        simd.mul_add_f32(sums, simd.gather_f16(|_| block.scale), acc)
    }

    /// Adds the scaled dot products of the two steps of an activation block, which share their bytes.
    #[inline(always)]
    fn add_products(
        &self,
        acc: S::Vector,
        block: &BlockQ6K,
        factors: [S::Vector; 2],
        x_block: usize,
    ) -> S::Vector {
        let (simd, block) = (self.simd, SubBlockRef { block, index: 0 });
        let mut sums = [simd.zero(); 2];
        for (half, factors) in factors.into_iter().enumerate() {
            let low = offset_of!(BlockQ6K, quants) + 64 * x_block + 16 * half;
            let low = simd.nibbles(simd.gather_segments(|segment| block.segment(low + 32 * segment)));
            let high = offset_of!(BlockQ6K, high_bits) + 32 * x_block + 16 * half;
            let high =
                simd.shift_right(simd.gather_segments(|_| block.segment(high)), simd.splat_segments(&[0, 2]));
            for (step, high) in [simd.shift_left(high, 4), high].into_iter().enumerate() {
                let quants = simd.or(low[step], simd.and(high, simd.splat(0x3030_3030)));
                let pairs =
                    simd.dot_pairs(quants, simd.load(&self.x_blocks[x_block].words[half][2 * step..]));
                let sub_block = 4 * x_block + 2 * step;
                let indices =
                    simd.splat_segments(&[broadcast_indices(sub_block), broadcast_indices(sub_block + 1)]);
                // Both halves add up to at most 8 x 63 x 127 x 2^15, which fits a lane.
                sums[step] =
                    simd.add_i32(sums[step], simd.dot_i16(pairs, simd.shuffle_bytes(factors, indices)));
            }
        }
        let acc = simd.mul_add_f32(simd.i32_to_f32(sums[0]), self.scales[2 * x_block], acc);
        simd.mul_add_f32(simd.i32_to_f32(sums[1]), self.scales[2 * x_block + 1], acc)
    }
}
