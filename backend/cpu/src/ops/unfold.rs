//! Unfolds images into patches.

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use gyre_graph::Error;
use gyre_ops::DType;
use gyre_ops::convolution::Patches;
use gyre_ops::elementwise::Element;
use half::f16;

use crate::formats::convert;
use crate::ops::elementwise;
use crate::simd::Tier;
use crate::threads::parallel::Workers;

pub(crate) fn run(
    tier: Tier,
    workers: &mut Workers,
    patches: &Patches,
    (from, x): (DType, &[u8]),
    (to, output): (DType, &mut [u8]),
) -> Result<(), Error> {
    let (depth, taps, step) = (patches.depth(), patches.taps(), patches.strides[3]);
    let (row_bytes, work) = (depth * to.block_bytes(), elementwise::work(output.len()));
    let share = (output.len() / row_bytes).div_ceil(workers.tasks(work));
    let tasks = output.chunks_mut(share * row_bytes).enumerate();
    workers.for_each(work, depth * size_of::<f32>(), tasks, |(task, rows), scratch| {
        let values = &mut cast_slice_mut::<_, f32>(scratch)[..depth];
        for (patch, row) in (task * share..).zip(rows.chunks_mut(row_bytes)) {
            for (tap, offset) in patches.tap_offsets(patch).enumerate() {
                for (channel, value) in values[tap..].iter_mut().step_by(taps).enumerate() {
                    *value = match offset.map(|offset| &x[offset + channel * step..]) {
                        None => 0.0,
                        Some(bytes) if from == DType::F32 => pod_read_unaligned(&bytes[..4]),
                        Some(bytes) => pod_read_unaligned::<f16>(&bytes[..2]).to_f32(),
                    };
                }
            }
            convert::encode(tier, Element::of(to), values, row);
        }
    })
}
