//! GGUF weights as operands of the quantized kernels.

use std::marker::PhantomData;

use super::*;
use crate::formats::prefetch::GemvPrefetcher;
use crate::formats::{BlockFormat, SUB_BLOCK_LEN, Scales, SubBlockRef};
use crate::ops::matmul::operands::MatmulOperands;

/// Operands whose weights are blocks of type `B`.
pub(in crate::ops::matmul) struct GgufOperands<'a, B> {
    operands: MatmulOperands<'a>,
    block: PhantomData<B>,
}

impl<'a, B: BlockFormat> GgufOperands<'a, B> {
    const SUB_BLOCKS_PER_BLOCK: usize = B::VALUES / SUB_BLOCK_LEN;

    pub(in crate::ops::matmul) fn new(operands: MatmulOperands<'a>) -> Self {
        GgufOperands { operands, block: PhantomData }
    }

    #[inline(always)]
    fn locate(position: SubBlockIndex<&'a [B]>) -> SubBlockRef<'a, B> {
        // SAFETY: `row` gave a slice of all the row's blocks, and a position lies within its row.
        let block = unsafe { position.row.get_unchecked(position.index / Self::SUB_BLOCKS_PER_BLOCK) };
        SubBlockRef { block, index: position.index % Self::SUB_BLOCKS_PER_BLOCK }
    }
}

impl<'a, B: BlockFormat> QuantizedOperands for GgufOperands<'a, B> {
    type Row = &'a [B];
    type Kind = B::Kind;

    const SUPER_BLOCKS: bool = Self::SUB_BLOCKS_PER_BLOCK == 2 * SUB_BLOCKS;
    const BYTES_PER_ACTIVATION_BLOCK: usize = size_of::<B>() * SUB_BLOCKS / Self::SUB_BLOCKS_PER_BLOCK;

    #[inline(always)]
    fn sub_blocks(&self) -> usize {
        self.operands.k() / B::VALUES * Self::SUB_BLOCKS_PER_BLOCK
    }

    #[inline(always)]
    fn n(&self) -> usize {
        self.operands.n()
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.operands.matrix(row)
    }

    fn activations(&self, row: usize) -> &[f32] {
        cast_slice(self.operands.activations(row))
    }

    #[inline(always)]
    fn row(&self, matrix: usize, column: usize) -> &'a [B] {
        self.operands.weights(matrix, column, self.operands.k() / B::VALUES)
    }

    #[inline(always)]
    fn bytes(&self, row: &'a [B]) -> &[u8] {
        cast_slice(row)
    }

    #[inline(always)]
    fn quants<S: Simd>(&self, simd: S, position: impl Fn(usize) -> SubBlockIndex<&'a [B]>) -> [S::Vector; 2] {
        B::quants(simd, |at| Self::locate(position(at)))
    }

    #[inline(always)]
    fn scales<S: Simd>(&self, simd: S, position: impl Fn(usize) -> SubBlockIndex<&'a [B]>) -> Scales<S> {
        B::scales(simd, |at| Self::locate(position(at)))
    }

    #[inline(always)]
    fn gemv<S: Int8Dot>(
        simd: S,
        rows: [&'a [B]; GEMV_COLUMNS],
        x_blocks: &[ActivationBlock],
        prefetcher: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        B::gemv(simd, rows, x_blocks, prefetcher)
    }
}
