//! ConvRot's Hadamard rotation and quantization, in the reference's order of operations so that the bits are the same.

use bytemuck::{bytes_of, cast};
use gyre_ops::Group;
use gyre_ops::convrot::Packed;

use super::*;
use crate::formats::quantize::{quantize, scale_and_inverse};

pub(super) fn plan(group: Group, signature: &Signature) -> Kernel {
    let run = move |call: Call| with_simd!(call.level, |simd| run(simd.floats(), group, call));
    Kernel::new(memory_cost(signature.inputs()[0].values()), run).named("rotate-quantize")
}

/// The scratch that [`quantize_row`] needs: the row, padded to four whole vectors.
pub(super) fn scratch_bytes(k: usize) -> usize {
    k.next_multiple_of(4 * MAX_LANES) * size_of::<f32>()
}

fn run<S: Simd>(
    simd: S,
    group: Group,
    Call { signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let (desc, output) = (&signature.inputs()[0], operands.output);
    let (values, k): (&[f32], _) = (cast_slice(operands.inputs[0]), desc.width());
    let (quants, scales) = output.split_at_mut(Packed { depth: k, rows: desc.rows() }.scales_offset());
    let (quants, padding) = cast_slice_mut(quants).split_at_mut(values.len());
    padding.fill(0);
    let scales = &mut scales.as_chunks_mut().0[..desc.rows()];

    let rows = scales.len().div_ceil(threads.task_count(cost));
    let tasks = values.chunks(rows * k).zip(quants.chunks_mut(rows * k)).zip(scales.chunks_mut(rows));
    threads.for_each(cost, scratch_bytes(k), tasks, |((values, quants), scales), scratch| {
        for ((values, quants), scale) in values.chunks(k).zip(quants.chunks_mut(k)).zip(scales) {
            *scale = quantize_row(simd, values, Some(group), quants, scratch).to_ne_bytes();
        }
    })
}

/// Rotates one row if there is a `group`, writes its quants and returns its scale.
pub(super) fn quantize_row<S: Simd>(
    simd: S,
    values: &[f32],
    group: Option<Group>,
    quants: &mut [i8],
    scratch: &mut [u8],
) -> f32 {
    vectorized!(simd, {
        let values = match group.filter(|&group| group != Group::ONE) {
            Some(group) => rotate(simd, values, group, &mut scratch[..scratch_bytes(values.len())]),
            None => values,
        };
        let (scale, inverse) = scale_and_inverse(values);
        quantize(values, inverse, quants);
        scale
    })
}

/// `group` divides the row, so the padding never mixes with it.
#[inline(always)]
fn rotate<'a, S: Simd>(simd: S, values: &[f32], group: Group, scratch: &'a mut [u8]) -> &'a [f32] {
    let row: &mut [f32] = cast_slice_mut(scratch);
    let (used, padding) = row.split_at_mut(values.len());
    let (factor, group) = (group.normalizer(), group.size());
    for (scaled, value) in used.iter_mut().zip(values) {
        *scaled = value * factor;
    }
    padding.fill(0.0);

    for blocks in cast_slice_mut::<f32, [[f32; 4]; 4]>(row).chunks_exact_mut(S::SEGMENTS) {
        rotate_within_16(simd, blocks, group >= 16);
    }
    let mut stride = 16;
    while stride < group {
        let vectors: &mut [S::Vector] = cast_slice_mut(&mut row[..values.len()]);
        let distance = stride / S::LANES;
        for block in vectors.chunks_exact_mut(4 * distance) {
            for at in 0..distance {
                let indices = [at, at + distance, at + 2 * distance, at + 3 * distance];
                let results =
                    butterfly(simd, [block[at], block[indices[1]], block[indices[2]], block[indices[3]]]);
                for (index, result) in indices.into_iter().zip(results) {
                    block[index] = result;
                }
            }
        }
        stride *= 4;
    }
    &row[..values.len()]
}

/// The radix-4 passes of stride 1 and 4 over blocks of 16 values, one block in each segment.
#[inline(always)]
fn rotate_within_16<S: Simd>(simd: S, blocks: &mut [[[f32; 4]; 4]], both_passes: bool) {
    let mut quarters = [simd.zero(); 4];
    for (index, quarter) in quarters.iter_mut().enumerate() {
        *quarter = simd.gather_segments(|block| cast(blocks[block][index]));
    }
    quarters = simd.transpose(butterfly(simd, simd.transpose(quarters)));
    if both_passes {
        quarters = butterfly(simd, quarters);
    }
    for (index, quarter) in quarters.iter().enumerate() {
        for (block, segment) in blocks.iter_mut().zip(bytes_of(quarter).as_chunks::<16>().0) {
            block[index] = cast(*segment);
        }
    }
}

#[inline(always)]
fn butterfly<S: Simd>(simd: S, [a, b, c, d]: [S::Vector; 4]) -> [S::Vector; 4] {
    let sum = simd.add_f32(a, b);
    [
        simd.sub_f32(simd.add_f32(sum, c), d),
        simd.add_f32(simd.sub_f32(sum, c), d),
        simd.add_f32(simd.add_f32(simd.sub_f32(a, b), c), d),
        simd.add_f32(simd.add_f32(simd.sub_f32(b, a), c), d),
    ]
}
