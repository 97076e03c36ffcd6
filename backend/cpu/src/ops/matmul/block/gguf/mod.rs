//! GGUF's block types as a source of blocks. A new type is one [`BlockType`].

mod short;
mod superblocks;
mod two_bits;

use std::marker::PhantomData;
use std::ptr;

use bytemuck::{cast, cast_slice};
use gyre_ops::formats::Block;

use super::codes::Codes;
use super::{BLOCK, Factors, Place, SPAN_BLOCKS, Source, Span};
use crate::ops::matmul::STREAMS;
use crate::ops::matmul::batched::Batched;
use crate::ops::matmul::prefetch::Ahead;
use crate::simd::{Segment, Simd};

/// One of the kernels' blocks of 32 weights, within the GGUF block that holds it.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'a, B> {
    block: &'a B,
    index: usize,
}

impl<B: Block> Piece<'_, B> {
    /// The GGUF block's bytes from `offset` on.
    #[inline(always)]
    fn segment(self, offset: usize) -> Segment {
        assert!(offset <= size_of::<B>() - size_of::<Segment>());
        // SAFETY: the bytes lie within the block, which is plain data, and a segment needs no alignment.
        unsafe { *ptr::from_ref(self.block).wrapping_byte_add(offset).cast() }
    }
}

/// How to unpack a GGUF block with vectors.
pub(crate) trait BlockType: Block + Sync {
    type Codes: Codes;

    /// As [`Source::codes`].
    fn codes<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> [S::Vector; 2];

    /// As [`Source::factors`].
    fn factors<'a, S: Simd>(simd: S, piece: impl Fn(usize) -> Piece<'a, Self>) -> Factors<S>;

    /// As [`Source::dot_rows`].
    #[inline(always)]
    fn dot_rows<S: Simd>(
        _simd: S,
        _rows: [&[Self]; STREAMS],
        _spans: &[Span],
        _: &mut Ahead,
    ) -> Option<[f32; STREAMS]> {
        None
    }
}

/// What the nibbles of `bytes` stand for, the low ones first.
#[inline(always)]
fn look_up<S: Simd>(simd: S, levels: [i8; 16], bytes: S::Vector) -> [S::Vector; 2] {
    let (table, [low, high]) = (simd.gather_segments(|_| cast(levels)), simd.nibbles(bytes));
    [simd.shuffle_bytes(table, low), simd.shuffle_bytes(table, high)]
}

/// Operands whose weights are blocks of type `B`.
pub(crate) struct Gguf<'a, B> {
    operands: Batched<'a>,
    block: PhantomData<B>,
}

impl<'a, B: BlockType> Gguf<'a, B> {
    const PIECES: usize = B::VALUES / BLOCK;

    pub(crate) fn new(operands: Batched<'a>) -> Self {
        Gguf { operands, block: PhantomData }
    }

    #[inline(always)]
    fn pick(place: Place<&'a [B]>) -> Piece<'a, B> {
        // SAFETY: `row` gave a slice of all the row's blocks, and a place lies within its row.
        let block = unsafe { place.row.get_unchecked(place.block / Self::PIECES) };
        Piece { block, index: place.block % Self::PIECES }
    }
}

impl<'a, B: BlockType> Source for Gguf<'a, B> {
    type Row = &'a [B];
    type Codes = B::Codes;

    const PAIRED_SPANS: bool = Self::PIECES == 2 * SPAN_BLOCKS;
    const SPAN_BYTES: usize = size_of::<B>() * SPAN_BLOCKS / Self::PIECES;

    #[inline(always)]
    fn blocks(&self) -> usize {
        self.operands.inputs() / B::VALUES * Self::PIECES
    }

    #[inline(always)]
    fn outputs(&self) -> usize {
        self.operands.outputs()
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.operands.matrix(row)
    }

    fn activations(&self, row: usize) -> &[f32] {
        cast_slice(self.operands.activations(row))
    }

    #[inline(always)]
    fn row(&self, matrix: usize, column: usize) -> &'a [B] {
        self.operands.weights(matrix, column, self.operands.inputs() / B::VALUES)
    }

    #[inline(always)]
    fn bytes(&self, row: &'a [B]) -> &[u8] {
        cast_slice(row)
    }

    #[inline(always)]
    fn codes<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<&'a [B]>) -> [S::Vector; 2] {
        B::codes(simd, |at| Self::pick(block(at)))
    }

    #[inline(always)]
    fn factors<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<&'a [B]>) -> Factors<S> {
        B::factors(simd, |at| Self::pick(block(at)))
    }

    #[inline(always)]
    fn dot_rows<S: Simd>(
        simd: S,
        rows: [&'a [B]; STREAMS],
        spans: &[Span],
        ahead: &mut Ahead,
    ) -> Option<[f32; STREAMS]> {
        B::dot_rows(simd, rows, spans, ahead)
    }
}
