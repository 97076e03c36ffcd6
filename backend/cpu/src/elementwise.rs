//! Ops that work value by value, as plain loops that the compiler vectorizes for each tier.

use std::f32::consts::LOG2_E;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::TensorDesc;

use crate::quantize::ROUNDER;
use crate::simd::{Simd, array};
use crate::workers::Workers;

/// Values done at a time. In place they are copied first, and this many stay in the first-level cache.
const PIECE: usize = 1024;

/// The work of so many values, for [`Workers`].
pub(crate) fn work(values: usize) -> usize {
    values.saturating_mul(8)
}

/// Applies `function` to `N` F32 inputs of the output's shape. An empty input stands for the output itself.
pub(crate) fn map<S: Simd, const N: usize>(
    simd: S,
    workers: &mut Workers,
    descs: &[TensorDesc],
    inputs: &[&[u8]],
    output: &mut [u8],
    function: impl Fn([f32; N]) -> f32 + Sync,
) -> Result<(), Error> {
    let output: &mut [f32] = cast_slice_mut(output);
    let width = if descs.iter().all(TensorDesc::is_contiguous) { output.len() } else { descs[0].width() };
    let in_place = inputs.iter().any(|input| input.is_empty());
    let work = work(output.len());
    let share = output.len().div_ceil(workers.tasks(work)).next_multiple_of(PIECE);
    let tasks = (0..).step_by(share).zip(output.chunks_mut(share));
    workers.for_each(work, PIECE * size_of::<f32>(), tasks, |(mut position, mut rest), scratch| {
        let copy: &mut [f32] = cast_slice_mut(scratch);
        while !rest.is_empty() {
            let (row, column) = (position / width, position % width);
            let piece;
            (piece, rest) = rest.split_at_mut(rest.len().min(width - column).min(PIECE));
            position += piece.len();
            if in_place {
                copy[..piece.len()].copy_from_slice(piece);
            }
            let sources: [&[f32]; N] = array(|index| match inputs[index] {
                [] => &*copy,
                bytes => &cast_slice(&bytes[descs[index].row_offset(row)..])[column..],
            });
            simd.enter(
                #[inline(always)]
                || map_piece(sources, piece, &function),
            );
        }
    })
}

#[inline(always)]
fn map_piece<const N: usize>(sources: [&[f32]; N], results: &mut [f32], function: &impl Fn([f32; N]) -> f32) {
    let sources: [&[f32]; N] = array(|index| &sources[index][..results.len()]);
    for (at, result) in results.iter_mut().enumerate() {
        *result = function(array(|index| sources[index][at]));
    }
}

#[inline(always)]
pub(crate) fn swiglu([gate, up]: [f32; 2]) -> f32 {
    gate / (1.0 + exp(-gate)) * up
}

/// `e^x` to about one unit in the last place, in a form that vectorizes. Results under 2^-125 are raised to
/// about that, and those over 2^127.5 are infinite.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // ln 2 in two parts. The first has nine bits, so its product with the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = x.clamp(-86.5, 89.0);
    let rounded = x * LOG2_E + ROUNDER;
    let exponent = rounded - ROUNDER;
    let rest = x - exponent * LN_2_HIGH - exponent * LN_2_LOW;
    let series = TAYLOR.into_iter().fold(1.0 / 5040.0, |sum, coefficient| sum * rest + coefficient);
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}
