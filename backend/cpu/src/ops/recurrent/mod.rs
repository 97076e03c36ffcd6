//! Recurrences and the causal convolution before them.
//!
//! A task takes a part of the state, and follows it through every token of every sequence. So no result depends on
//! the thread count, and only that part has to be saved when sequences swap their rows of a cache.

mod columns;
mod conv;
mod recurrence;
mod rows;
mod states;
mod tile;
mod token;

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use gyre_graph::Error;
use gyre_ops::{Op, Refusal, Signature};

use super::kernel::{Call, Kernel, memory_cost};
use crate::simd::{CACHE_LINE, Simd, array, prefetch_l2, vectorized, with_simd};
use crate::threads::SharedOperands;

pub(super) fn plan(signature: &Signature) -> Result<Kernel, Refusal> {
    match signature.op() {
        Op::Recurrence(op) => recurrence::plan(op, signature),
        Op::SsmConv(op) => conv::plan(op, signature),
        op => Err(Refusal::Op { name: op.name().into() }),
    }
}

/// The bytes of a range of F32 values.
#[inline(always)]
fn bytes(values: Range<usize>) -> Range<usize> {
    values.start * size_of::<f32>()..values.end * size_of::<f32>()
}

/// Splits `range` into pieces of `length`, of which the last may be shorter.
#[inline(always)]
fn pieces(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let (mut start, end) = (range.start, range.end);
    std::iter::from_fn(move || {
        let piece = start..end.min(start + length);
        start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

/// Prefetches so many `values` from `start` on, which need not be valid memory.
#[inline(always)]
fn prefetch(start: *const f32, values: usize) {
    for line in 0..bytes(0..values).end.div_ceil(CACHE_LINE) {
        prefetch_l2(start.cast::<u8>().wrapping_add(line * CACHE_LINE));
    }
}
