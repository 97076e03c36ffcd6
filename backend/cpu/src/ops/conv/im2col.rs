//! im2col: writes each patch of an image as a row.

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use gyre_graph::Error;
use gyre_ops::convolution::Patches;
use gyre_ops::elementwise::Element;
use gyre_ops::{DType, Refusal, Signature, Unfold};
use half::f16;

use crate::formats::convert;
use crate::ops::kernel::{Call, Kernel, memory_cost};

pub(in crate::ops) fn plan(op: Unfold, signature: &Signature) -> Result<Kernel, Refusal> {
    let patches = Patches::new(op.window, op.space, &signature.inputs()[0])?;
    Ok(Kernel::new(memory_cost(signature.output().span()), move |call| run(&patches, call)))
}

fn run(patches: &Patches, Call { level, signature, cost, operands, threads, .. }: Call) -> Result<(), Error> {
    let (x, from, to) = (operands.inputs[0], signature.inputs()[0].dtype(), signature.output().dtype());
    let (k, taps, channel_stride) = (patches.k(), patches.taps(), patches.strides[3]);
    let rows = (operands.output, k * to.block_bytes());
    threads.for_each_row(cost, k * size_of::<f32>(), rows, |patch, row, scratch| {
        let values = &mut cast_slice_mut::<_, f32>(scratch)[..k];
        for (tap, offset) in patches.tap_offsets(patch).enumerate() {
            for (channel, value) in values[tap..].iter_mut().step_by(taps).enumerate() {
                *value = match offset.map(|offset| &x[offset + channel * channel_stride..]) {
                    None => 0.0,
                    Some(bytes) if from == DType::F32 => pod_read_unaligned(&bytes[..4]),
                    Some(bytes) => pod_read_unaligned::<f16>(&bytes[..2]).to_f32(),
                };
            }
        }
        convert::encode(level, Element::of(to), values, row);
    })
}
