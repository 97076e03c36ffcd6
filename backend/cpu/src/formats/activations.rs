//! Quantizes a row of activations to INT8 in sub-blocks. Each segment of a vector works on a sub-block of its own.

use bytemuck::{Pod, Zeroable, cast_slice};

use super::quantize::abs_max;
use super::*;
use crate::simd::math::ROUNDER;
use crate::simd::vectorized;

/// Sub-blocks in an [`ActivationBlock`]: one for each segment of the widest vector.
pub(crate) const SUB_BLOCKS: usize = 4;

const BLOCK_LEN: usize = SUB_BLOCKS * SUB_BLOCK_LEN;

/// Four sub-blocks of quantized activations. Those past the row's end are zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct ActivationBlock {
    /// The quants, four to a word: the first sixteen of each sub-block, and then the last sixteen.
    pub(crate) words: [[[i32; 4]; SUB_BLOCKS]; 2],
    pub(crate) scales: [f32; SUB_BLOCKS],
    /// The sums of the quants as [`Packing`] describes them, by weight scale and then by sub-block.
    pub(crate) sums: [[i32; SUB_BLOCKS]; 2],
}

/// What a kind of weight needs beside the activations' quants.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
    /// How many activations share a scale: 32, 64 or 128.
    pub(crate) group: usize,
    /// Whether each sixteen quants have a sum of their own.
    pub(crate) half_sums: bool,
    /// The integer that multiplies each sum. With none, sums are F32 and scaled.
    pub(crate) sum_factor: Option<i16>,
    /// Whether the bits of [`ROUNDER`] are added to each integer sum.
    pub(crate) with_rounder: bool,
}

pub(crate) fn pack_activations<S: Int8Dot>(
    simd: S,
    values: &[f32],
    packing: Packing,
    blocks: &mut [ActivationBlock],
) {
    let (whole, rest) = values.as_chunks();
    quantize_blocks(simd, whole, packing, blocks);
    if !rest.is_empty() {
        let mut padded = [0.0; BLOCK_LEN];
        padded[..rest.len()].copy_from_slice(rest);
        quantize_blocks(simd, &[padded], packing, &mut blocks[whole.len()..]);
    }
}

fn quantize_blocks<S: Int8Dot>(
    simd: S,
    values: &[[f32; BLOCK_LEN]],
    packing: Packing,
    blocks: &mut [ActivationBlock],
) {
    vectorized!(simd, {
        for (values, block) in values.iter().zip(blocks) {
            for step in 0..SUB_BLOCKS / S::SEGMENTS {
                quantize_sub_blocks(simd, values, step * S::SEGMENTS, packing, block);
            }
        }
    });
}

/// Quantizes a vector's worth of the block's sub-blocks, from `first` on.
#[inline(always)]
fn quantize_sub_blocks<S: Int8Dot>(
    simd: S,
    values: &[f32; BLOCK_LEN],
    first: usize,
    packing: Packing,
    block: &mut ActivationBlock,
) {
    let sub_blocks: &[[Segment; 8]] = cast_slice(values);
    let (mut vectors, mut max) = ([simd.zero(); 8], simd.zero());
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = simd.gather_segments(|at| sub_blocks[first + at][index]);
        // Magnitudes order as their bits do.
        max = simd.max_i32(max, simd.and(*vector, simd.splat(i32::MAX)));
    }
    let [a, b, c, d] = simd.transpose([max; 4]);
    max = simd.max_i32(simd.max_i32(a, b), simd.max_i32(c, d));
    if packing.group > SUB_BLOCK_LEN {
        let mut maxima = [0; SUB_BLOCKS];
        for (group, sub_blocks) in
            values.chunks(packing.group).zip(maxima.chunks_mut(packing.group / SUB_BLOCK_LEN))
        {
            sub_blocks.fill(cast(abs_max(group)));
        }
        max = simd.splat_segments(&maxima[first..]);
    }
    let scales = simd.div_f32(max, simd.splat_f32(127.0));
    let inverses = simd.div_f32(simd.splat_f32(1.0), scales);
    // Only an inverse that is not finite carries into the sign bit. It becomes zero.
    let carry = simd.shift_right(simd.add_i32(inverses, simd.splat(1 << 23)), simd.splat(31));
    let inverses = simd.and(inverses, simd.add_i32(carry, simd.splat(-1)));

    for vector in &mut vectors {
        let rounded = simd.add_f32(simd.mul_f32(*vector, inverses), simd.splat_f32(ROUNDER));
        *vector = simd.add_i32(rounded, simd.splat(-cast::<_, i32>(ROUNDER)));
    }
    let mut sums = [simd.zero(); 2];
    for half in 0..2 {
        let quants = simd.pack_i8(array(|index| vectors[4 * half + index]));
        simd.store(quants, &mut block.words[half][first..]);
        sums[half] = simd.widen_unsigned(simd.dot_unsigned(simd.zero(), simd.splat(0x0101_0101), quants));
    }
    let [low, high] = sums;
    let sums = simd.sum_segments_i32([
        if packing.half_sums { low } else { simd.add_i32(low, high) },
        high,
        low,
        high,
    ]);
    let sums = match packing.sum_factor {
        // A sum fits 16 bits.
        Some(factor) => simd.add_i32(
            simd.dot_i16(sums, simd.splat(factor.cast_unsigned().into())),
            simd.splat_f32(if packing.with_rounder { ROUNDER } else { 0.0 }),
        ),
        None => simd.mul_f32(simd.i32_to_f32(sums), scales),
    };
    let (scales, sums): (&[[f32; 4]], &[[i32; 4]]) =
        (cast_slice(bytes_of(&scales)), cast_slice(bytes_of(&sums)));
    for at in 0..S::SEGMENTS {
        block.scales[first + at] = scales[at][0];
        [block.sums[0][first + at], block.sums[1][first + at]] = [sums[at][0], sums[at][1]];
    }
}
