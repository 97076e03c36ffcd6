//! im2col: a row for each patch of an image.

use gyre_ops::Unfold;
use gyre_ops::convolution::Patches;

use super::*;
use crate::ops::args::{Im2colParams, WindowAxis};
use crate::ops::single::launch_threads;

const THREADS: u32 = 256;

pub(crate) const KERNEL: Kernel = Kernel::new("im2col", Vec::new());

pub(crate) fn plan(signature: &Signature, op: Unfold) -> PlanResult {
    let (x, values) = (&signature.inputs()[0], signature.output().values());
    let patches = Patches::new(op.window, op.space, x)?;
    let params = Im2colParams {
        axes: [0, 1, 2].map(|axis| WindowAxis::new(&patches, axis)),
        by_taps: op.window.size.map(|taps| Divisor::new(taps as usize)),
        by_channels: Divisor::new(patches.channels),
        by_out_sizes: patches.places.map(Divisor::new),
        strides: patches.strides.map(|stride| stride as u64),
        count: values as u64,
        channels: count(patches.channels),
        from: Element::of(x.dtype()) as u32,
        to: Element::of(op.to) as u32,
        ..Zeroable::zeroed()
    };
    launch_threads(KERNEL, values, THREADS, move |at, first| Im2colParams {
        x: at.inputs[0],
        results: at.outputs[0],
        first,
        ..params
    })
}
