//! col2im along a line.

use super::*;
use crate::ops::args::Col2imParams;
use crate::ops::single::launch_threads;

const THREADS: u32 = 256;
const WARP_RESULTS: usize = 4 * WARP as usize;

pub(super) const KERNEL: Kernel = Kernel::new("col2im", Vec::new());

pub(crate) fn plan(signature: &Signature, stride: usize, padding: usize) -> PlanResult {
    let ([width, places, ..], [length, channels, ..]) =
        (signature.inputs()[0].shape(), signature.output().shape());
    let params = Col2imParams {
        by_channels: Divisor::new(channels),
        by_stride: Divisor::new(stride),
        taps: count(width / channels),
        stride: count(stride),
        padding: count(padding),
        places: count(places),
        channels: count(channels),
        length: count(length),
        dtype: Element::of(signature.output().dtype()) as u32,
        ..Zeroable::zeroed()
    };
    let threads = length.div_ceil(WARP_RESULTS) * channels * WARP as usize;
    launch_threads(KERNEL, threads, THREADS, move |at, first| Col2imParams {
        x: at.inputs[0],
        results: at.outputs[0],
        first,
        ..params
    })
}
