//! Matmuls whose weights have a scale per block of 32 inputs, by activations quantized the same way.
//!
//! A [`Source`] says how to read a block, and the two kernels serve every format. Each block's sum is an
//! exact integer, which is scaled and added in F32.

mod codes;
mod gguf;
mod streaming;
mod tiled;
mod w4a8;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use self::codes::Codes;
pub(crate) use self::gguf::Gguf;
pub(crate) use self::w4a8::Grouped;
use super::{Layout, Product, Tile};
use crate::quantize::{encode, scale_and_factor};
use crate::scratch::CACHE_LINE;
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

    /// Where a block's codes would lie, for prefetching. The block may be past the row's end.
    fn address(row: Self::Row, block: usize) -> *const u8;

    /// Segment `i` of each result is one half of the codes of `block(i)`, a byte each.
    fn codes<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Self::Row>) -> [S::Vector; 2];

    /// Lane `i` belongs to `block(i)`. The lanes of a segment have the same position in their rows, and all
    /// positions are in one span.
    fn factors<S: Simd>(&self, simd: S, block: impl Fn(usize) -> Place<Self::Row>) -> Factors<S>;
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
struct Span {
    /// By half and then by block, four codes to a word.
    words: [[[i32; 4]; SPAN_BLOCKS]; 2],
    scales: [f32; SPAN_BLOCKS],
    /// By part and then by block, as [`Codes::staged_sum`] gives them.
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
            panel_scratch_bytes: self.panel_scratch_bytes(),
            panel_columns: Self::PANEL_COLUMNS,
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.source.matrix(row)
    }

    fn stage(&self, row: usize, staged: &mut [u8], _scratch: &mut [u8]) {
        let spans: &mut [Span] = cast_slice_mut(&mut staged[..span_bytes(self.blocks())]);
        quantize(self.simd, self.source.activations(row), self.source.group(), spans);
        set_sums::<S, F::Codes>(self.simd, spans);
    }

    fn multiply_streaming(&self, tile: &mut Tile) {
        self.stream(tile);
    }

    fn multiply_tiled(&self, tile: &mut Tile, scratch: &mut [u8]) {
        self.tile(tile, scratch);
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

/// Fills in the codes and scales.
fn quantize<S: Simd>(simd: S, values: &[f32], group: usize, spans: &mut [Span]) {
    simd.enter(
        #[inline(always)]
        || match group / BLOCK {
            1 => quantize_groups::<BLOCK>(values, spans),
            2 => quantize_groups::<{ 2 * BLOCK }>(values, spans),
            _ => quantize_groups::<{ 4 * BLOCK }>(values, spans),
        },
    );
}

#[inline(always)]
fn quantize_groups<const GROUP: usize>(values: &[f32], spans: &mut [Span]) {
    if let Some(last) = spans.last_mut() {
        *last = Span::zeroed();
    }
    for (index, group) in values.as_chunks::<GROUP>().0.iter().enumerate() {
        let (scale, factor) = scale_and_factor(group);
        for (block, values) in (index * (GROUP / BLOCK)..).zip(group.as_chunks::<BLOCK>().0) {
            let mut codes = [0; BLOCK];
            encode(values, factor, &mut codes);
            let (span, at) = (&mut spans[block / SPAN_BLOCKS], block % SPAN_BLOCKS);
            [span.words[0][at], span.words[1][at]] = bytemuck::cast(codes);
            span.scales[at] = scale;
        }
    }
}

fn set_sums<S: Simd, C: Codes>(simd: S, spans: &mut [Span]) {
    simd.enter(
        #[inline(always)]
        || {
            let ones = simd.splat(0x0101_0101);
            for span in spans {
                for first in (0..SPAN_BLOCKS).step_by(S::SEGMENTS) {
                    let low = simd.dot_nibbles(simd.zero(), ones, simd.load(&span.words[0][first..]));
                    let high = simd.dot_nibbles(simd.zero(), ones, simd.load(&span.words[1][first..]));
                    let (low, high) = (simd.widen_nibble_sums(low), simd.widen_nibble_sums(high));
                    let sums = [simd.sum_segments_i32([low, high, low, high])];
                    for (block, &[low, high, ..]) in (first..).zip(cast_slice::<_, [i32; 4]>(&sums)) {
                        let parts = if C::PARTS == 1 { [low + high, 0] } else { [low, high] };
                        for (sums, sum) in span.sums.iter_mut().zip(parts).take(C::PARTS) {
                            sums[block] = C::staged_sum::<S>(sum, span.scales[block]);
                        }
                    }
                }
            }
        },
    );
}
