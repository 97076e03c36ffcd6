//! Matmuls whose weights have a scale per block of 32 inputs, by activations quantized the same way.
//!
//! A [`Source`] says how to read a block, and the two kernels serve every format. Each block's sum is an
//! exact integer, which is scaled and added in F32.

pub(crate) mod gguf;
mod streaming;
mod tiled;
pub(crate) mod w4a8;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::{Layout, Product, Tile};
use crate::quantize::{encode, scale_and_factor};
use crate::scratch::CACHE_LINE;
use crate::simd::Simd;

/// Inputs in a block.
const BLOCK: usize = 32;

/// Blocks in a [`Span`]: one for each segment of the widest vector.
const SPAN_BLOCKS: usize = 4;

/// What a format's codes are. A weight is its code, less the zero point, times the scale.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Codes {
    /// Signed bytes.
    Bytes,
    /// Values in 0..16, with this zero point.
    Nibbles(i32),
    /// Values in 0..16, with the zero points of [`Source::zeros`].
    NibblesWithZeros,
}

/// A product's operands. The vector methods gather from whichever blocks the kernel names, so that it can
/// read along a row or across rows.
pub(crate) trait Source: Sync {
    /// One output's weights.
    type Row: Copy;

    const CODES: Codes;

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
    fn address(&self, row: Self::Row, block: usize) -> *const u8;

    /// Segment `i` of each result is one half of the codes of `block(i)`, a byte each.
    fn codes<S: Simd>(&self, simd: S, block: impl Fn(usize) -> (Self::Row, usize)) -> [S::Vector; 2];

    /// Lane `i` is the F32 scale of `block(i)`.
    fn scales<S: Simd>(&self, simd: S, block: impl Fn(usize) -> (Self::Row, usize)) -> S::Vector;

    /// Lane `i` is the zero point of `block(i)`. Asked only for [`Codes::NibblesWithZeros`].
    #[inline(always)]
    fn zeros<S: Simd>(&self, simd: S, _block: impl Fn(usize) -> (Self::Row, usize)) -> S::Vector {
        simd.zero()
    }
}

/// Four blocks of staged activations. Those past the row's end are zero.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Span {
    /// By half and then by block, four codes to a word.
    words: [[[i32; 4]; SPAN_BLOCKS]; 2],
    scales: [f32; SPAN_BLOCKS],
    /// Minus the sum of the block's codes, times the zero point where the format has only one.
    offsets: [i32; SPAN_BLOCKS],
}

/// Rows of activations times matrices of `outputs` rows of `inputs` weights.
pub(crate) struct BlockProduct<S, F> {
    simd: S,
    source: F,
    /// A multiple of the source's group.
    inputs: usize,
    outputs: usize,
}

impl<S: Simd, F: Source> Product for BlockProduct<S, F> {
    fn layout(&self) -> Layout {
        Layout {
            inputs: self.inputs,
            outputs: self.outputs,
            staged_bytes: self.span_bytes().next_multiple_of(CACHE_LINE),
            stage_scratch_bytes: 0,
            panel_scratch_bytes: self.panel_scratch_bytes(),
            panel_columns: Self::PANEL_COLUMNS,
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.source.matrix(row)
    }

    fn stage(&self, row: usize, staged: &mut [u8], _scratch: &mut [u8]) {
        let values = self.source.activations(row);
        let spans: &mut [Span] = cast_slice_mut(&mut staged[..self.span_bytes()]);
        self.simd.enter(
            #[inline(always)]
            || match self.source.group() / BLOCK {
                1 => Self::quantize::<BLOCK>(values, spans),
                2 => Self::quantize::<{ 2 * BLOCK }>(values, spans),
                _ => Self::quantize::<{ 4 * BLOCK }>(values, spans),
            },
        );
    }

    fn multiply_streaming(&self, tile: &mut Tile) {
        self.stream(tile);
    }

    fn multiply_tiled(&self, tile: &mut Tile, scratch: &mut [u8]) {
        self.tile(tile, scratch);
    }
}

impl<S: Simd, F: Source> BlockProduct<S, F> {
    /// What a block's sum of activation codes is multiplied by when it is staged.
    const STAGED_ZERO: i32 = match F::CODES {
        Codes::Bytes => S::WEIGHT_BIAS,
        Codes::Nibbles(zero) => zero,
        Codes::NibblesWithZeros => 1,
    };

    #[inline(always)]
    fn blocks(&self) -> usize {
        self.inputs / BLOCK
    }

    #[inline(always)]
    fn span_bytes(&self) -> usize {
        self.blocks().div_ceil(SPAN_BLOCKS) * size_of::<Span>()
    }

    #[inline(always)]
    fn spans<'t>(&self, tile: &Tile<'t>, row: usize) -> &'t [Span] {
        cast_slice(&tile.staged(row)[..self.span_bytes()])
    }

    #[inline(always)]
    fn quantize<const GROUP: usize>(values: &[f32], spans: &mut [Span]) {
        if let Some(last) = spans.last_mut() {
            *last = Span::zeroed();
        }
        for (index, group) in values.as_chunks::<GROUP>().0.iter().enumerate() {
            let (scale, factor) = scale_and_factor(group);
            for (block, values) in (index * (GROUP / BLOCK)..).zip(group.as_chunks::<BLOCK>().0) {
                let mut codes = [0; BLOCK];
                encode(values, factor, &mut codes);
                let sum: i32 = codes.iter().map(|&code| i32::from(code)).fold(0, i32::wrapping_add);
                let (span, at) = (&mut spans[block / SPAN_BLOCKS], block % SPAN_BLOCKS);
                [span.words[0][at], span.words[1][at]] = bytemuck::cast(codes);
                span.scales[at] = scale;
                span.offsets[at] = -sum * Self::STAGED_ZERO;
            }
        }
    }

    /// [`Source::codes`], as [`Self::dot`] wants them.
    #[inline(always)]
    fn codes(&self, block: impl Fn(usize) -> (F::Row, usize)) -> [S::Vector; 2] {
        let [first, second] = self.source.codes(self.simd, block);
        match F::CODES {
            Codes::Bytes => [self.simd.bias_weights(first), self.simd.bias_weights(second)],
            _ => [first, second],
        }
    }

    /// Adds to sums that start at zero, at most eight times before [`Self::widen`].
    #[inline(always)]
    fn dot(simd: S, sums: S::Vector, weights: S::Vector, codes: S::Vector) -> S::Vector {
        match F::CODES {
            Codes::Bytes => simd.dot_bytes(sums, weights, codes),
            _ => simd.dot_nibbles(sums, weights, codes),
        }
    }

    #[inline(always)]
    fn widen(simd: S, sums: S::Vector) -> S::Vector {
        match F::CODES {
            Codes::Bytes => sums,
            _ => simd.widen_nibble_sums(sums),
        }
    }

    /// What the zero points add to blocks' sums, given the blocks' [`Span::offsets`].
    #[inline(always)]
    fn zero_point_term(simd: S, offsets: S::Vector, zeros: S::Vector) -> S::Vector {
        match F::CODES {
            // Both factors fit 16 bits, and the upper half of a zero point is empty.
            Codes::NibblesWithZeros => simd.dot_i16(offsets, zeros),
            _ if Self::STAGED_ZERO == 0 => simd.zero(),
            _ => offsets,
        }
    }
}
