//! Matmuls whose weights have a scale for each sub-block of 32, by activations that are quantized the same way.
//!
//! [`QuantizedOperands`] says how to read a sub-block, and the three kernels serve every format, unless it brings its
//! own GEMV. Each sub-block's dot product is an exact integer, which is scaled and accumulated in F32.

mod gemm;
mod gemv;
mod gguf;
mod small_m;
pub(in crate::ops) mod w4a8;

pub(super) use self::gguf::GgufOperands;
use super::driver::{GEMV_ROWS, Layout, Matmul, Tile};
use super::gemm::{MicroTile, PanelSource};
use super::*;
use crate::formats::activations::{Packing, pack_activations};
use crate::formats::prefetch::GemvPrefetcher;
use crate::formats::quants::QuantKind;
use crate::formats::{SUB_BLOCK_LEN, Scales};
use crate::simd::CACHE_LINE;

/// A sub-block of a row of weights. It is known to lie within the row, so it is read without a bounds check, which
/// would cost a GEMV more than its arithmetic does.
#[derive(Clone, Copy)]
pub(super) struct SubBlockIndex<R> {
    row: R,
    index: usize,
}

impl<R> SubBlockIndex<R> {
    /// # Safety
    ///
    /// `row` must come from [`QuantizedOperands::row`], and `index` must be less than
    /// [`QuantizedOperands::sub_blocks`].
    #[inline(always)]
    unsafe fn new(row: R, index: usize) -> Self {
        SubBlockIndex { row, index }
    }
}

/// A matmul's operands. The vector methods gather from whichever sub-blocks the kernel names, so that it can read along
/// a row or across rows.
pub(super) trait QuantizedOperands: Sync {
    /// The weights of one output column.
    type Row: Copy;
    type Kind: QuantKind;

    /// Whether the format has super-blocks of 256, so that a row has an even number of whole activation blocks.
    const SUPER_BLOCKS: bool = false;

    /// How many of [`QuantizedOperands::bytes`] one activation block is multiplied by, on average.
    const BYTES_PER_ACTIVATION_BLOCK: usize;

    /// The sub-blocks in each row, a whole number of groups.
    fn sub_blocks(&self) -> usize;

    /// The rows in each matrix.
    fn n(&self) -> usize;

    /// How many activations share a scale: 32, 64 or 128.
    fn group(&self) -> usize {
        SUB_BLOCK_LEN
    }

    /// As [`Matmul::matrix`].
    fn matrix(&self, row: usize) -> Option<usize>;

    /// The activations of an output row.
    fn activations(&self, row: usize) -> &[f32];

    /// What each of a matrix's outputs starts from.
    #[inline(always)]
    fn bias(&self, _matrix: usize) -> Option<&[f32]> {
        None
    }

    fn row(&self, matrix: usize, column: usize) -> Self::Row;

    /// The bulk of a row's weights, for prefetching.
    fn bytes(&self, row: Self::Row) -> &[u8];

    /// As [`crate::formats::BlockFormat::quants`].
    fn quants<S: Simd>(
        &self,
        simd: S,
        position: impl Fn(usize) -> SubBlockIndex<Self::Row>,
    ) -> [S::Vector; 2];

    /// As [`crate::formats::BlockFormat::scales`].
    fn scales<S: Simd>(&self, simd: S, position: impl Fn(usize) -> SubBlockIndex<Self::Row>) -> Scales<S>;

    /// As [`crate::formats::BlockFormat::gemv`].
    #[inline(always)]
    fn gemv<S: Int8Dot>(
        _simd: S,
        _rows: [Self::Row; GEMV_COLUMNS],
        _x_blocks: &[ActivationBlock],
        _: &mut GemvPrefetcher,
    ) -> Option<[f32; GEMV_COLUMNS]> {
        None
    }
}

/// A matmul of quantized operands.
pub(super) struct QuantizedMatmul<S, F> {
    pub(super) simd: S,
    pub(super) operands: F,
}

impl<S: Int8Dot, F: QuantizedOperands> Matmul for QuantizedMatmul<S, F> {
    fn layout(&self) -> Layout {
        Layout {
            k: self.sub_blocks() * SUB_BLOCK_LEN,
            n: self.operands.n(),
            packed_row_bytes: row_bytes(self.sub_blocks()).next_multiple_of(CACHE_LINE),
            pack_scratch_bytes: 0,
            max_gemv_rows: small_m::MAX_ROWS,
            panels: gemm::panels::<S, F::Kind>(self.sub_blocks()),
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.operands.matrix(row)
    }

    fn pack_activations(&self, row: usize, packed: &mut [u8], _scratch: &mut [u8]) {
        let x_blocks: &mut [ActivationBlock] = cast_slice_mut(&mut packed[..row_bytes(self.sub_blocks())]);
        let sum_factor = (!F::Kind::HAS_OFFSETS).then(|| -F::Kind::zero_point::<S>().unwrap_or(1) as i16);
        let packing = Packing {
            group: self.operands.group(),
            half_sums: F::Kind::SCALES == 2,
            sum_factor,
            with_rounder: F::Kind::sums_carry_rounder::<S>(),
        };
        pack_activations(self.simd, self.operands.activations(row), packing, x_blocks);
    }

    fn gemv(&self, tile: &mut Tile) {
        let gemv_rows = if S::HAS_DOT_INSTRUCTION { 2 } else { GEMV_ROWS };
        if tile.height() > gemv_rows { self.gemm_small_m(tile) } else { self.gemv_by_row(tile) }
    }

    fn weight_bytes(&self, matrix: usize, column: usize) -> &[u8] {
        self.operands.bytes(self.operands.row(matrix, column))
    }

    fn pack_weights(&self, source: PanelSource, panel: &mut [u8]) {
        let panel = cast_slice_mut(panel);
        vectorized!(self.simd, self.pack_panel(source, panel));
    }

    fn microkernel(&self, tile: &mut Tile, micro: &MicroTile) {
        gemm::multiply::<S, F::Kind>(self.simd, tile, micro, self.operands.bias(tile.matrix()));
    }
}

impl<S: Int8Dot, F: QuantizedOperands> QuantizedMatmul<S, F> {
    #[inline(always)]
    fn sub_blocks(&self) -> usize {
        self.operands.sub_blocks()
    }
}

/// The size of a packed row of so many sub-blocks.
#[inline(always)]
fn row_bytes(sub_blocks: usize) -> usize {
    sub_blocks.div_ceil(SUB_BLOCKS) * size_of::<ActivationBlock>()
}

#[inline(always)]
fn activation_blocks<'t>(tile: &Tile<'t>, row: usize, sub_blocks: usize) -> &'t [ActivationBlock] {
    cast_slice(&tile.activations(row)[..row_bytes(sub_blocks)])
}
