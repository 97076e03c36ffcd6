//! Rounds a row of activations to INT8 in blocks. Each segment of a vector works on a block of its own.

use bytemuck::{bytes_of, cast, cast_slice};

use super::{BLOCK, SPAN_BLOCKS, Span};
use crate::formats::quantize::abs_max;
use crate::simd::math::ROUNDER;
use crate::simd::{Segment, Simd, array};

const SPAN_VALUES: usize = SPAN_BLOCKS * BLOCK;

/// What a kind of weight code needs beside the activations' codes.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// How many inputs share a scale: 32, 64 or 128.
    pub(super) group: usize,
    /// Whether each half of a block has a sum of its own.
    pub(super) halves: bool,
    /// The integer that multiplies each sum. With none, sums are F32 and scaled.
    pub(super) sum_factor: Option<i16>,
}

pub(super) fn stage<S: Simd>(simd: S, values: &[f32], needs: Needs, spans: &mut [Span]) {
    let (whole, rest) = values.as_chunks();
    fill(simd, whole, needs, spans);
    if !rest.is_empty() {
        let mut padded = [0.0; SPAN_VALUES];
        padded[..rest.len()].copy_from_slice(rest);
        fill(simd, &[padded], needs, &mut spans[whole.len()..]);
    }
}

fn fill<S: Simd>(simd: S, values: &[[f32; SPAN_VALUES]], needs: Needs, spans: &mut [Span]) {
    simd.enter(
        #[inline(always)]
        || {
            for (values, span) in values.iter().zip(spans) {
                for step in 0..SPAN_BLOCKS / S::SEGMENTS {
                    fill_blocks(simd, values, step * S::SEGMENTS, needs, span);
                }
            }
        },
    );
}

/// Does a vector's worth of the span's blocks, from `first` on.
#[inline(always)]
fn fill_blocks<S: Simd>(simd: S, values: &[f32; SPAN_VALUES], first: usize, needs: Needs, span: &mut Span) {
    let blocks: &[[Segment; 8]] = cast_slice(values);
    let (mut quads, mut largest) = ([simd.zero(); 8], simd.zero());
    for (index, quad) in quads.iter_mut().enumerate() {
        *quad = simd.gather_segments(|at| blocks[first + at][index]);
        // Magnitudes order as their bits do.
        largest = simd.max_i32(largest, simd.and(*quad, simd.splat(i32::MAX)));
    }
    let [a, b, c, d] = simd.transpose([largest; 4]);
    largest = simd.max_i32(simd.max_i32(a, b), simd.max_i32(c, d));
    if needs.group > BLOCK {
        let mut of_blocks = [0; SPAN_BLOCKS];
        for (group, blocks) in values.chunks(needs.group).zip(of_blocks.chunks_mut(needs.group / BLOCK)) {
            blocks.fill(cast(abs_max(group)));
        }
        largest = simd.spread(&of_blocks[first..]);
    }
    let scales = simd.div_f32(largest, simd.splat_f32(127.0));
    let factors = simd.div_f32(simd.splat_f32(1.0), scales);
    // Only a factor that is not finite carries into the sign bit. It becomes zero.
    let carry = simd.shift_right(simd.add_i32(factors, simd.splat(1 << 23)), simd.splat(31));
    let factors = simd.and(factors, simd.add_i32(carry, simd.splat(-1)));

    for quad in &mut quads {
        let rounded = simd.add_f32(simd.mul_f32(*quad, factors), simd.splat_f32(ROUNDER));
        *quad = simd.add_i32(rounded, simd.splat(-cast::<_, i32>(ROUNDER)));
    }
    let mut sums = [simd.zero(); 2];
    for half in 0..2 {
        let codes = simd.narrow(array(|index| quads[4 * half + index]));
        simd.store(codes, &mut span.words[half][first..]);
        sums[half] = simd.widen_nibble_sums(simd.dot_nibbles(simd.zero(), simd.splat(0x0101_0101), codes));
    }
    let [low, high] = sums;
    let sums =
        simd.sum_segments_i32([if needs.halves { low } else { simd.add_i32(low, high) }, high, low, high]);
    let sums = match needs.sum_factor {
        // A sum fits 16 bits.
        Some(factor) => simd.dot_i16(sums, simd.splat(factor.cast_unsigned().into())),
        None => simd.mul_f32(simd.i32_to_f32(sums), scales),
    };
    let (scales, sums): (&[[f32; 4]], &[[i32; 4]]) =
        (cast_slice(bytes_of(&scales)), cast_slice(bytes_of(&sums)));
    for at in 0..S::SEGMENTS {
        span.scales[first + at] = scales[at][0];
        [span.sums[0][first + at], span.sums[1][first + at]] = [sums[at][0], sums[at][1]];
    }
}
