//! GGUF's block types, and the batched product over them. A new type is one [`BlockType`].

use std::marker::PhantomData;

use bytemuck::{cast, cast_slice};
use gyre_ops::TensorDesc;
use gyre_ops::blocks::{BlockQ4_0, BlockQ8_0};
use half::f16;

use super::codes::{Codes, Nibbles, SignedBytes};
use super::{BLOCK, Place, Source};
use crate::simd::Simd;

/// A block of 32 weights that holds its own scale.
pub(crate) trait BlockType: bytemuck::Pod + Sync {
    type Codes: Codes;

    fn scale(&self) -> f16;

    /// As [`Source::codes`].
    fn codes<'a, S: Simd>(simd: S, block: impl Fn(usize) -> &'a Self) -> [S::Vector; 2];
}

impl BlockType for BlockQ8_0 {
    type Codes = SignedBytes;

    #[inline(always)]
    fn scale(&self) -> f16 {
        self.scale
    }

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, block: impl Fn(usize) -> &'a Self) -> [S::Vector; 2] {
        let half = |at: usize, half: usize| cast(block(at).codes.as_chunks::<16>().0[half]);
        [simd.gather_segments(|at| half(at, 0)), simd.gather_segments(|at| half(at, 1))]
    }
}

impl BlockType for BlockQ4_0 {
    type Codes = Nibbles<8>;

    #[inline(always)]
    fn scale(&self) -> f16 {
        self.scale
    }

    #[inline(always)]
    fn codes<'a, S: Simd>(simd: S, block: impl Fn(usize) -> &'a Self) -> [S::Vector; 2] {
        simd.nibbles(simd.gather_segments(|at| block(at).codes))
    }
}

/// The operands of [`gyre_ops::Op::MatMul`].
pub(crate) struct Batched<'a, B> {
    weights: (&'a TensorDesc, &'a [u8]),
    activations: (&'a TensorDesc, &'a [u8]),
    block: PhantomData<B>,
}

impl<'a, B> Batched<'a, B> {
    pub(crate) fn new(descs: &'a [TensorDesc], inputs: &[&'a [u8]]) -> Self {
        Batched { weights: (&descs[0], inputs[0]), activations: (&descs[1], inputs[1]), block: PhantomData }
    }
}

impl<'a, B: BlockType> Source for Batched<'a, B> {
    type Row = &'a [B];
    type Codes = B::Codes;

    #[inline(always)]
    fn blocks(&self) -> usize {
        self.weights.0.width() / BLOCK
    }

    #[inline(always)]
    fn outputs(&self) -> usize {
        self.weights.0.shape()[1]
    }

    /// A matrix goes by its offset, so that finding a row takes no division.
    fn matrix(&self, row: usize) -> Option<usize> {
        let (weights, activations) = (self.weights.0, self.activations.0);
        let [_, rows, planes, volumes] = activations.shape();
        let plane = row / rows % planes / (planes / weights.shape()[2]);
        let volume = row / (rows * planes) / (volumes / weights.shape()[3]);
        Some(plane * weights.strides()[2] + volume * weights.strides()[3])
    }

    fn activations(&self, row: usize) -> &[f32] {
        let (desc, bytes) = self.activations;
        cast_slice(&bytes[desc.row_offset(row)..][..desc.row_bytes()])
    }

    #[inline(always)]
    fn row(&self, matrix: usize, column: usize) -> &'a [B] {
        let (desc, bytes) = self.weights;
        cast_slice(&bytes[matrix + column * desc.strides()[1]..][..self.blocks() * size_of::<B>()])
    }

    #[inline(always)]
    fn address(row: &'a [B], block: usize) -> *const u8 {
        row.as_ptr().wrapping_add(block).cast()
    }

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<&'a [B]>) -> [S::Vector; 2] {
        B::codes(simd, |at| pick(block(at)))
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<&'a [B]>) -> S::Vector {
        simd.gather_f16(|at| pick(block(at)).scale())
    }
}

#[inline(always)]
fn pick<B>(place: Place<&[B]>) -> &B {
    // SAFETY: `row` gave a slice of all the row's blocks, and a place lies within its row.
    unsafe { place.row.get_unchecked(place.block) }
}
