//! im2col: a row for each patch of an image.

use gyre_ops::Unfold;
use gyre_ops::convolution::Patches;

use super::*;
use crate::ops::args::{Im2colParams, WindowAxis};
use crate::ops::single::launch_threads;

const THREADS: u32 = 256;
/// A CTA's tile has this many patches, and this many words of each.
const SIDE: usize = 64;
/// Shorter rows, as a depthwise convolution has, would leave most of a tile empty.
const MIN_TILED_VALUES: usize = 24;

pub(crate) const KERNEL: Kernel = Kernel::new("im2col", Vec::new());

pub(crate) fn plan(signature: &Signature, op: Unfold) -> PlanResult {
    let (x, result) = (&signature.inputs()[0], signature.output());
    let patches = Patches::new(op.window, op.space, x)?;
    let has_pairs = [x.dtype(), op.to] == [DType::F32, DType::F16]
        && patches.k().is_multiple_of(2)
        && result.alignment() >= 4;
    let is_narrow = patches.k() < MIN_TILED_VALUES;
    let (row_parts, threads) = if is_narrow {
        (patches.k(), result.values())
    } else {
        let row_tiles = patches.k().div_ceil(if has_pairs { 2 * SIDE } else { SIDE });
        (row_tiles, (result.rows().div_ceil(SIDE) * row_tiles).saturating_mul(THREADS as usize))
    };
    let params = Im2colParams {
        axes: [0, 1, 2].map(|axis| WindowAxis::new(&patches, axis)),
        by_taps: op.window.size.map(|taps| Divisor::new(taps as usize)),
        by_out_sizes: patches.places.map(Divisor::new),
        by_row_parts: Divisor::new(row_parts),
        strides: patches.strides.map(|stride| stride as u64),
        patches: result.rows() as u64,
        k: count(patches.k()),
        row_parts: count(row_parts),
        from: Element::of(x.dtype()) as u32,
        to: Element::of(op.to) as u32,
        has_pairs: has_pairs.into(),
        is_narrow: is_narrow.into(),
        ..Zeroable::zeroed()
    };
    launch_threads(KERNEL, threads, THREADS, move |at, first| Im2colParams {
        x: at.inputs[0],
        results: at.outputs[0],
        first: first / u64::from(THREADS),
        ..params
    })
}
