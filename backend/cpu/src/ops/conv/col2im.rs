//! col2im along a line. A task sums a tile of channels and results, so that it uses all of each cache line it reads.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::elementwise::Element;
use gyre_ops::{DType, Signature};
use half::{bf16, f16};

use crate::formats::convert;
use crate::ops::kernel::{Call, Kernel, memory_cost};
use crate::threads::SharedOperands;

const TILE_CHANNELS: usize = 16;
/// No power of two, so that the channels' sums lie in different cache sets.
const TILE_RESULTS: usize = 496;

pub(in crate::ops) fn plan(stride: usize, padding: usize, signature: &Signature) -> Kernel {
    let run = match signature.output().dtype() {
        DType::F16 => run::<f16>,
        DType::BF16 => run::<bf16>,
        _ => run::<f32>,
    };
    let values = signature.inputs()[0].values().max(signature.output().values());
    Kernel::new(memory_cost(values), move |call| run(stride, padding, call))
}

fn run<T: Pod + Into<f32> + Sync>(
    stride: usize,
    padding: usize,
    Call { level, signature, cost, operands, threads, .. }: Call,
) -> Result<(), Error> {
    let ([width, places, ..], [length, channels, ..]) =
        (signature.inputs()[0].shape(), signature.output().shape());
    let (x, taps, element) =
        (cast_slice::<_, T>(operands.inputs[0]), width / channels, Element::of(signature.output().dtype()));
    let (shared, across) =
        (SharedOperands::new(operands.inputs, operands.output), channels.div_ceil(TILE_CHANNELS));
    let tasks = threads.ranges(cost, across * length.div_ceil(TILE_RESULTS), 1);
    threads.for_each(cost, TILE_CHANNELS * TILE_RESULTS * size_of::<f32>(), tasks, |tiles, scratch| {
        for tile in tiles {
            let (first_channel, first) = (tile % across * TILE_CHANNELS, tile / across * TILE_RESULTS);
            let sums = cast_slice_mut::<_, f32>(scratch).as_chunks_mut::<TILE_RESULTS>().0;
            let sums = &mut sums[..TILE_CHANNELS.min(channels - first_channel)];
            sums.as_flattened_mut().fill(0.0);
            let (start, end) = (padding + first, padding + length.min(first + TILE_RESULTS));
            for place in (start + 1).saturating_sub(taps).div_ceil(stride)..places.min(end.div_ceil(stride)) {
                let (from, to) = (start.max(place * stride), end.min(place * stride + taps));
                let patches = x[place * width + first_channel * taps..].chunks_exact(taps);
                for (sums, patch) in sums.iter_mut().zip(patches) {
                    for (sum, &value) in
                        sums[from - start..to - start].iter_mut().zip(&patch[from - place * stride..])
                    {
                        *sum += value.into();
                    }
                }
            }
            for (channel, sums) in (first_channel..).zip(sums) {
                let offset = (channel * length + first) * size_of::<T>();
                // SAFETY: no other tile has these results of this channel.
                let results = unsafe { shared.write(offset..offset + (end - start) * size_of::<T>()) };
                convert::encode(level, element, &sums[..end - start], results);
            }
        }
    })
}
