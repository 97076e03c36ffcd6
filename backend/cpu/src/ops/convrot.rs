//! ConvRot's rotate-and-quantize, in the reference's order of operations so that the bits are the same.

use bytemuck::{bytes_of, cast, cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::convrot::Packed;
use gyre_ops::{Group, TensorDesc};

use crate::formats::quantize::{encode, scale_and_factor};
use crate::simd::{MAX_LANES, Simd};
use crate::threads::parallel::Workers;

/// The work of rotating and quantizing so many values, for [`Workers`].
pub(crate) fn work(values: usize) -> usize {
    values.saturating_mul(8)
}

/// The scratch that [`quantize_row`] needs: the row, padded to four whole vectors.
pub(crate) fn scratch_bytes(inputs: usize) -> usize {
    inputs.next_multiple_of(4 * MAX_LANES) * size_of::<f32>()
}

/// [`gyre_ops::Op::QuantizeConvRot`].
pub(crate) fn pack<S: Simd>(
    simd: S,
    workers: &mut Workers,
    group: Group,
    desc: &TensorDesc,
    input: &[u8],
    output: &mut [u8],
) -> Result<(), Error> {
    let (values, inputs): (&[f32], _) = (cast_slice(input), desc.width());
    let (codes, scales) = output.split_at_mut(Packed { depth: inputs, rows: desc.rows() }.scales_offset());
    let (codes, padding) = cast_slice_mut(codes).split_at_mut(values.len());
    padding.fill(0);
    let scales = &mut scales.as_chunks_mut().0[..desc.rows()];

    let work = work(values.len());
    let rows = scales.len().div_ceil(workers.tasks(work));
    let tasks =
        values.chunks(rows * inputs).zip(codes.chunks_mut(rows * inputs)).zip(scales.chunks_mut(rows));
    workers.for_each(work, scratch_bytes(inputs), tasks, |((values, codes), scales), scratch| {
        for ((values, codes), scale) in values.chunks(inputs).zip(codes.chunks_mut(inputs)).zip(scales) {
            *scale = quantize_row(simd, values, Some(group), codes, scratch).to_ne_bytes();
        }
    })
}

/// Rotates one row if there is a `group`, writes its codes and returns its scale.
pub(crate) fn quantize_row<S: Simd>(
    simd: S,
    values: &[f32],
    group: Option<Group>,
    codes: &mut [i8],
    scratch: &mut [u8],
) -> f32 {
    simd.enter(
        #[inline(always)]
        || {
            let values = match group.filter(|&group| group != Group::ONE) {
                Some(group) => rotate(simd, values, group, &mut scratch[..scratch_bytes(values.len())]),
                None => values,
            };
            let (scale, factor) = scale_and_factor(values);
            encode(values, factor, codes);
            scale
        },
    )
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

    for runs in cast_slice_mut::<f32, [[f32; 4]; 4]>(row).chunks_exact_mut(S::SEGMENTS) {
        rotate_within_16(simd, runs, group >= 16);
    }
    let mut stride = 16;
    while stride < group {
        let vectors: &mut [S::Vector] = cast_slice_mut(&mut row[..values.len()]);
        let apart = stride / S::LANES;
        for block in vectors.chunks_exact_mut(4 * apart) {
            for at in 0..apart {
                let places = [at, at + apart, at + 2 * apart, at + 3 * apart];
                let results =
                    butterfly(simd, [block[at], block[places[1]], block[places[2]], block[places[3]]]);
                for (place, result) in places.into_iter().zip(results) {
                    block[place] = result;
                }
            }
        }
        stride *= 4;
    }
    &row[..values.len()]
}

/// The passes of stride 1 and 4 over runs of 16 values, one run in each segment.
#[inline(always)]
fn rotate_within_16<S: Simd>(simd: S, runs: &mut [[[f32; 4]; 4]], both_passes: bool) {
    let mut quarters = [simd.zero(); 4];
    for (index, quarter) in quarters.iter_mut().enumerate() {
        *quarter = simd.gather_segments(|run| cast(runs[run][index]));
    }
    quarters = simd.transpose(butterfly(simd, simd.transpose(quarters)));
    if both_passes {
        quarters = butterfly(simd, quarters);
    }
    for (index, quarter) in quarters.iter().enumerate() {
        for (run, segment) in runs.iter_mut().zip(bytes_of(quarter).as_chunks::<16>().0) {
            run[index] = cast(*segment);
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
