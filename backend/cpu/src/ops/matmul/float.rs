//! Matmuls with float weights. Both operands are widened to F32, so only the sums round, unless the processor
//! multiplies pairs of BF16.
//!
//! A *word* is one lane of staged activations. A step is one segment of a row of weights.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice, cast_slice_mut};
use gyre_ops::DType;
use half::{bf16, f16};

use super::batched::Batched;
use super::prefetch::{Coming, PREFETCH_BYTES};
use super::tiled::{Dot, Panels, Patch, dot_panel, settle, vectors};
use super::{BAND_ROWS, FEW_ROWS, Layout, Product, STREAMS, Tile, float_bands};
use crate::formats::convert::decode_row;
use crate::simd::CACHE_LINE;
use crate::simd::{MAX_LANES, Segment, Simd, array, prefetch_far};

/// The words that one pass covers. Each pass sums from zero, which keeps rounding errors small.
pub(crate) const PASS_WORDS: usize = 512;

/// Without panels, each result ends in a sum across lanes. So it takes this many inputs to make one more row worth it.
const INPUTS_FOR_EACH_STREAMED_ROW: usize = 16;

/// A type of weight.
pub(crate) trait Float: Pod + Sync {
    type Dot: Dot;

    /// How many inputs make a word.
    const IN_WORD: usize = 1;
    /// The words that a lane of weights stands for.
    const IN_LANE: usize = 4 / size_of::<Self>() / Self::IN_WORD;

    /// The weights for the first vector of words.
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector;

    /// The weights in each lane, a word at a time. Only the first [`Float::IN_LANE`] results count.
    fn split<S: Simd>(simd: S, lanes: S::Vector) -> [S::Vector; 2];
}

pub(crate) struct Single;

impl Dot for Single {
    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        simd.mul_add_f32(weights, words, sums)
    }
}

impl Float for f32 {
    type Dot = Single;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.load(values)
    }

    #[inline(always)]
    fn split<S: Simd>(_: S, lanes: S::Vector) -> [S::Vector; 2] {
        [lanes; 2]
    }
}

impl Float for f16 {
    type Dot = Single;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.load_f16(values)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector) -> [S::Vector; 2] {
        simd.f16_pairs(lanes)
    }
}

impl Float for bf16 {
    type Dot = Single;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.shift_left(simd.gather(|lane| values[lane].to_bits().into()), 16)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector) -> [S::Vector; 2] {
        [simd.shift_left(lanes, 16), simd.and(lanes, simd.splat(-1 << 16))]
    }
}

/// BF16 weights by activations that are rounded to BF16, as in ggml's CPU backend. That doubles the rate.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct PairedBf16(bf16);

impl Dot for PairedBf16 {
    #[inline(always)]
    fn dot<S: Simd>(simd: S, sums: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        // SAFETY: `FloatProduct::new` saw to that.
        unsafe { simd.dot_bf16(sums, weights, words) }
    }
}

impl Float for PairedBf16 {
    type Dot = Self;

    const IN_WORD: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.load(values)
    }

    #[inline(always)]
    fn split<S: Simd>(_: S, lanes: S::Vector) -> [S::Vector; 2] {
        [lanes; 2]
    }
}

/// The product of operands whose weights have the type `W`.
pub(super) struct FloatProduct<'a, S, W> {
    pub(crate) simd: S,
    pub(super) operands: Batched<'a>,
    weight: PhantomData<W>,
}

impl<S: Simd, W: Float> Product for FloatProduct<'_, S, W> {
    fn layout(&self) -> Layout {
        let inputs = self.operands.inputs();
        let words = inputs.div_ceil(W::IN_WORD);
        Layout {
            inputs,
            outputs: self.operands.outputs(),
            // With an odd number of lines, rows do not compete for the same sets of the cache.
            staged_bytes: ((words * 4).div_ceil(CACHE_LINE) | 1) * CACHE_LINE,
            stage_scratch_bytes: if W::IN_WORD == 1 { 0 } else { inputs * size_of::<f32>() },
            few_rows: (inputs / INPUTS_FOR_EACH_STREAMED_ROW).clamp(FEW_ROWS, float_bands::MOST_ROWS),
            panels: Panels {
                columns: Self::VECTORS * S::LANES,
                steps: words.div_ceil(Self::STEP_WORDS),
                pass_steps: PASS_WORDS / Self::STEP_WORDS,
                step_bytes: Self::STEP_WORDS * Self::VECTORS * S::BYTES,
                band_rows: BAND_ROWS,
                packing_prefetches: false,
            },
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.operands.matrix(row)
    }

    fn stage(&self, row: usize, staged: &mut [u8], scratch: &mut [u8]) {
        let (inputs, dtype) = (self.operands.inputs(), self.operands.activation_type());
        let (words, padding) = staged.split_at_mut(inputs * 4 / W::IN_WORD);
        padding.fill(0);
        let mut values = self.operands.activations(row);
        if W::IN_WORD == 1 {
            return decode_row(dtype, values, cast_slice_mut(words));
        }
        if dtype != DType::F32 {
            let wide = &mut scratch[..inputs * size_of::<f32>()];
            decode_row(dtype, values, cast_slice_mut(wide));
            values = wide;
        }
        self.simd.enter(
            #[inline(always)]
            || {
                for (narrow, &value) in cast_slice_mut(words).iter_mut().zip(cast_slice(values)) {
                    *narrow = bf16::from_f32(value);
                }
            },
        );
    }

    fn multiply_streaming(&self, tile: &mut Tile) {
        if tile.height() > 1 {
            return self.multiply_in_bands(tile);
        }
        self.simd.enter(
            #[inline(always)]
            || {
                for columns in tile.column_sets() {
                    let mut sums = [self.simd.zero(); STREAMS];
                    for (sum, column) in sums.iter_mut().zip(columns) {
                        *sum = self.dot_row(self.row(tile.matrix(), column), cast_slice(tile.staged(0)));
                    }
                    tile.put(0, columns, self.totals(sums));
                }
            },
        );
    }

    fn weights(&self, matrix: usize, column: usize) -> &[u8] {
        cast_slice(self.row(matrix, column))
    }

    fn pack(&self, matrix: usize, column: usize, pass: Range<usize>, panel: &mut [u8], _: Coming) {
        let (last, panel) = (self.operands.outputs() - 1, cast_slice_mut::<u8, S::Vector>(panel));
        for vector in 0..Self::VECTORS {
            let rows: [&[u8]; MAX_LANES] = array(|lane| {
                let row = self.weights(matrix, (column + vector * S::LANES + lane).min(last));
                &row[pass.start * size_of::<Segment>()..row.len().min(pass.end * size_of::<Segment>())]
            });
            let whole = rows[0].len() / size_of::<Segment>();
            let (panel, rest) = panel.split_at_mut(whole * Self::STEP_WORDS * Self::VECTORS);
            self.pack_segments(array(|lane| rows[lane].as_chunks().0), vector, panel);
            if !rest.is_empty() {
                let ends: [[Segment; 1]; MAX_LANES] = array(|lane| [padded(rows[lane].as_chunks::<16>().1)]);
                self.pack_segments(array(|lane| &ends[lane][..]), vector, rest);
            }
        }
    }

    fn multiply_patch(&self, tile: &mut Tile, patch: &Patch) {
        let sums = dot_panel::<S, W::Dot>(self.simd, tile, patch, patch.pass.start * Self::STEP_WORDS);
        settle(self.simd, tile, patch, None, &sums, Self::VECTORS);
    }
}

impl<'a, S: Simd, W: Float> FloatProduct<'a, S, W> {
    const VECTORS: usize = vectors::<S>();
    const STEP_WORDS: usize = 4 * W::IN_LANE;
    pub(crate) const VECTOR_INPUTS: usize = S::LANES * W::IN_WORD;

    pub(crate) fn new(simd: S, operands: Batched<'a>) -> Self {
        assert!(W::IN_WORD == 1 || simd.dots_bf16());
        FloatProduct { simd, operands, weight: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn row(&self, matrix: usize, column: usize) -> &'a [W] {
        self.operands.weights(matrix, column, self.operands.inputs())
    }

    /// The sum across the lanes of each.
    #[inline(always)]
    pub(crate) fn totals(&self, sums: [S::Vector; STREAMS]) -> [f32; STREAMS] {
        let simd = self.simd;
        let [a, b, c, d] = simd.transpose(sums);
        let totals = simd.add_f32(simd.add_f32(a, b), simd.add_f32(c, d));
        let segments: &[[f32; STREAMS]] = cast_slice(bytes_of(&totals));
        array(|stream| segments.iter().map(|segment| segment[stream]).sum())
    }

    /// Reads one row from end to end, which is how memory is fastest. The `activations` are padded with zeros to a
    /// whole vector.
    #[inline(always)]
    fn dot_row(&self, weights: &[W], activations: &[S::Vector]) -> S::Vector {
        let (simd, step) = (self.simd, Self::VECTOR_INPUTS);
        let (mut sums, strides) = ([simd.zero(); 4], weights.chunks_exact(4 * step));
        let (done, mut rest) = (strides.len() * 4, strides.remainder());
        for (weights, words) in strides.zip(activations.as_chunks::<4>().0) {
            for line in (0..size_of_val(weights)).step_by(CACHE_LINE) {
                prefetch_far(weights.as_ptr().cast::<u8>().wrapping_add(4 * PREFETCH_BYTES + line));
            }
            for at in 0..4 {
                sums[at] = W::Dot::dot(simd, sums[at], W::load(simd, &weights[at * step..]), words[at]);
            }
        }
        let mut total = simd.add_f32(simd.add_f32(sums[0], sums[1]), simd.add_f32(sums[2], sums[3]));
        for &words in &activations[done..][..rest.len().div_ceil(step)] {
            let weights = match rest.split_off(..step) {
                Some(whole) => W::load(simd, whole),
                None => W::load(simd, &padded::<W, { 2 * MAX_LANES }>(rest)),
            };
            total = W::Dot::dot(simd, total, weights, words);
        }
        total
    }

    /// Turns each lane's segments into one vector of each of a panel's words.
    fn pack_segments(&self, rows: [&[Segment]; MAX_LANES], vector: usize, panel: &mut [S::Vector]) {
        let simd = self.simd;
        simd.enter(
            #[inline(always)]
            || {
                let steps = panel.chunks_exact_mut(Self::STEP_WORDS * Self::VECTORS);
                let count = steps.len();
                let rows: [_; MAX_LANES] = array(|lane| &rows[lane][..count]);
                for (step, packed) in (0..count).zip(steps) {
                    let mut gathered = [simd.zero(); 4];
                    for (lane, gathered) in gathered.iter_mut().enumerate() {
                        *gathered = simd.gather_segments(|at| rows[4 * at + lane][step]);
                    }
                    let transposed = simd.transpose(gathered);
                    for lane in 0..4 {
                        let words = W::split(simd, transposed[lane]);
                        for word in 0..W::IN_LANE {
                            packed[(lane * W::IN_LANE + word) * Self::VECTORS + vector % Self::VECTORS] =
                                words[word];
                        }
                    }
                }
            },
        );
    }
}

/// `values`, followed by zeros.
#[inline(always)]
pub(crate) fn padded<T: Pod, const N: usize>(values: &[T]) -> [T; N] {
    let mut all = [T::zeroed(); N];
    all[..values.len()].copy_from_slice(values);
    all
}
