//! Matmuls whose weights have a scale per block of 32 inputs, by activations quantized the same way.
//!
//! A [`Source`] says how to read a block, and the three kernels serve every format, unless it brings its own for
//! few rows. Each block's sum is an exact integer, which is scaled and added in F32.

mod bands;
mod codes;
mod gguf;
mod stage;
mod streaming;
mod tiled;
pub(in crate::ops) mod w4a8;

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use self::codes::Codes;
pub(crate) use self::gguf::{BlockType, Gguf};
use self::stage::{Needs, stage};

use super::prefetch::{Ahead, Coming};
use super::tiled::Patch;
use super::{FEW_ROWS, Layout, Product, STREAMS, Tile};
use crate::simd::CACHE_LINE;
use crate::simd::Simd;

/// Inputs in a block.
const BLOCK: usize = 32;

/// Blocks in a [`Span`]: one for each segment of the widest vector.
const SPAN_BLOCKS: usize = 4;

/// A block of a row of weights. It is known to lie within the row, so it is read without a check: checks
/// would cost a kernel for few rows more than its arithmetic does.
#[derive(Clone, Copy)]
pub(crate) struct Place<R> {
    row: R,
    block: usize,
}

impl<R> Place<R> {
    /// # Safety
    ///
    /// `row` must come from [`Source::row`], and `block` must be less than that source's [`Source::blocks`].
    #[inline(always)]
    unsafe fn new(row: R, block: usize) -> Self {
        Place { row, block }
    }
}

/// A product's operands. The vector methods gather from whichever blocks the kernel names, so that it can
/// read along a row or across rows.
pub(crate) trait Source: Sync {
    /// One output's weights.
    type Row: Copy;
    type Codes: Codes;

    /// Whether the format stores two spans together, so that a row has an even number of whole ones.
    const PAIRED_SPANS: bool = false;

    /// What a span takes of [`Source::bytes`], on average.
    const SPAN_BYTES: usize;

    /// The blocks in each row, a whole number of groups.
    fn blocks(&self) -> usize;

    /// The rows in each matrix.
    fn outputs(&self) -> usize;

    /// How many inputs share an activation scale: 32, 64 or 128.
    fn group(&self) -> usize {
        BLOCK
    }

    /// As [`Product::matrix`].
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

    /// Segment `i` of each result is one half of the codes of `block(i)`, a byte each.
    fn codes<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Self::Row>) -> [S::Vector; 2];

    /// Lane `i` belongs to `block(i)`. The lanes of a segment have the same position in their rows, and all
    /// positions are in one span.
    fn factors<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Self::Row>) -> Factors<S>;

    /// The products of rows of weights with one row of activations, if the format has a faster way on this tier than
    /// the shared kernel for few rows.
    #[inline(always)]
    fn dot_rows<S: Simd>(
        _simd: S,
        _rows: [Self::Row; STREAMS],
        _spans: &[Span],
        _: &mut Ahead,
    ) -> Option<[f32; STREAMS]> {
        None
    }
}

/// What turns blocks' codes into weights, for each of the [`Codes::PARTS`].
pub(crate) struct Factors<S: Simd> {
    /// F32.
    scales: [S::Vector; 2],
    /// Zero points or offsets, if the [`Codes::SHIFT`] calls for them.
    shifts: [S::Vector; 2],
}

impl<S: Simd> Factors<S> {
    #[inline(always)]
    fn scaled(simd: S, scales: S::Vector) -> Self {
        Self::shifted(scales, simd.zero())
    }

    #[inline(always)]
    fn shifted(scales: S::Vector, shifts: S::Vector) -> Self {
        Factors { scales: [scales; 2], shifts: [shifts; 2] }
    }
}

/// Four blocks of staged activations. Those past the row's end are zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Span {
    /// By half and then by block, four codes to a word.
    words: [[[i32; 4]; SPAN_BLOCKS]; 2],
    scales: [f32; SPAN_BLOCKS],
    /// By part and then by block, the sums of the codes as the [`Needs`] have them.
    sums: [[i32; SPAN_BLOCKS]; 2],
}

/// The product of a source's operands.
pub(crate) struct BlockProduct<S, F> {
    pub(crate) simd: S,
    pub(crate) source: F,
}

impl<S: Simd, F: Source> Product for BlockProduct<S, F> {
    fn layout(&self) -> Layout {
        Layout {
            inputs: self.blocks() * BLOCK,
            outputs: self.source.outputs(),
            staged_bytes: span_bytes(self.blocks()).next_multiple_of(CACHE_LINE),
            stage_scratch_bytes: 0,
            few_rows: bands::MOST_ROWS,
            panels: tiled::panels::<S, F::Codes>(self.blocks()),
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.source.matrix(row)
    }

    fn stage(&self, row: usize, staged: &mut [u8], _scratch: &mut [u8]) {
        let spans: &mut [Span] = cast_slice_mut(&mut staged[..span_bytes(self.blocks())]);
        let sum_factor = (!F::Codes::OFFSETS).then(|| -F::Codes::zero::<S>().unwrap_or(1) as i16);
        let needs = Needs { group: self.source.group(), halves: F::Codes::PARTS == 2, sum_factor };
        stage(self.simd, self.source.activations(row), needs, spans);
    }

    fn multiply_streaming(&self, tile: &mut Tile) {
        let most_streamed = if S::VNNI { 2 } else { FEW_ROWS };
        if tile.height() > most_streamed { self.multiply_in_bands(tile) } else { self.stream(tile) }
    }

    fn weights(&self, matrix: usize, column: usize) -> &[u8] {
        self.source.bytes(self.source.row(matrix, column))
    }

    fn pack(&self, matrix: usize, column: usize, pass: Range<usize>, panel: &mut [u8], coming: Coming) {
        self.unpack(matrix, column, pass.start, cast_slice_mut(panel), coming);
    }

    fn multiply_patch(&self, tile: &mut Tile, patch: &Patch) {
        tiled::multiply::<S, F::Codes>(self.simd, tile, patch, self.source.bias(tile.matrix()));
    }
}

impl<S: Simd, F: Source> BlockProduct<S, F> {
    #[inline(always)]
    fn blocks(&self) -> usize {
        self.source.blocks()
    }
}

/// The size of a staged row of so many blocks.
#[inline(always)]
fn span_bytes(blocks: usize) -> usize {
    blocks.div_ceil(SPAN_BLOCKS) * size_of::<Span>()
}

#[inline(always)]
fn spans<'t>(tile: &Tile<'t>, row: usize, blocks: usize) -> &'t [Span] {
    cast_slice(&tile.staged(row)[..span_bytes(blocks)])
}
