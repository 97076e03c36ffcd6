//! Matmuls with float weights. Both operands are widened to F32, so only the accumulation rounds, unless the processor
//! has a BF16 dot product.
//!
//! A *word* is one 32-bit lane of packed activations. A K subtile is one segment of a row of weights.

mod small_m;

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable, bytes_of};
use gyre_ops::formats::{E4m3, E5m2};
use half::bf16;

use super::driver::{GEMV_ROWS, Layout, Matmul, Tile};
use super::gemm::{Dot, MicroTile, PanelSource, Panels, dot_panel, vectors, write_back};
use super::operands::MatmulOperands;
use super::*;
use crate::formats::convert::decode_row;
use crate::formats::prefetch::PREFETCH_BYTES;
use crate::simd::{CACHE_LINE, Segment, prefetch_l2};

/// The words in a K tile. Each tile accumulates from zero, which keeps rounding errors small.
pub(crate) const K_TILE_WORDS: usize = 512;

/// Without panels, each result ends in a horizontal sum. So the small-M kernel takes one more row for each so much of
/// K.
const K_PER_GEMV_ROW: usize = 16;

/// A float type of weight. The defaults suit F32.
pub(crate) trait Float: Pod + Sync {
    /// Activations in a word.
    const PER_WORD: usize = 1;
    /// The words of activations that one lane of stored weights is multiplied by.
    const WORDS_PER_LANE: usize = 4 / size_of::<Self>() / Self::PER_WORD;

    /// The weights for the first vector of words.
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.load(values)
    }

    /// The weights in each lane for one of its [`Float::WORDS_PER_LANE`].
    #[inline(always)]
    fn split<S: Simd>(_simd: S, lanes: S::Vector, _word: usize) -> S::Vector {
        lanes
    }

    /// Adds each lane's products of weights and activations.
    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, acc: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        simd.mul_add_f32(weights, words, acc)
    }
}

impl<S: Simd, W: Float> Dot<S> for W {
    #[inline(always)]
    fn dot(simd: S, acc: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        W::multiply_add(simd, acc, weights, words)
    }
}

impl Float for f32 {}

impl Float for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.load_f16(values)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector, word: usize) -> S::Vector {
        simd.f16_pairs(lanes)[word]
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.shift_left(simd.gather(|lane| values[lane].to_bits().into()), 16)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector, word: usize) -> S::Vector {
        if word == 0 { simd.shift_left(lanes, 16) } else { simd.and(lanes, simd.splat(-1 << 16)) }
    }
}

impl Float for E4m3 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        let mut small = [f16::ZERO; MAX_LANES];
        for (small, value) in small.iter_mut().zip(&values[..S::LANES]) {
            *small = value.to_small_f16();
        }
        simd.mul_f32(simd.load_f16(&small), simd.splat_f32(256.0))
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector, word: usize) -> S::Vector {
        let top = simd.shift_left(lanes, 24 - 8 * word as i32);
        let fields = simd.and(simd.shift_right(top, simd.splat(17)), simd.splat(0x3f80));
        // Only the fields of a NaN carry into the exponent's top bit.
        let nan = simd.and(simd.add_i32(fields, simd.splat(0x80)), simd.splat(0x4000));
        let magnitude = simd.mul_f32(simd.f16_to_f32(simd.or(fields, nan)), simd.splat_f32(256.0));
        simd.or(magnitude, simd.and(top, simd.splat(i32::MIN)))
    }
}

impl Float for E5m2 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        let mut halves = [f16::ZERO; MAX_LANES];
        for (half, value) in halves.iter_mut().zip(&values[..S::LANES]) {
            *half = f16::from_bits(u16::from(value.0) << 8);
        }
        simd.load_f16(&halves)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector, word: usize) -> S::Vector {
        let lowest = simd.shift_right(lanes, simd.splat(8 * word as i32));
        simd.f16_to_f32(simd.and(simd.shift_left(lowest, 8), simd.splat(0xff00)))
    }
}

/// BF16 weights by activations that are rounded to BF16, as in ggml's CPU backend. That doubles the rate.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct PairedBf16(bf16);

impl Float for PairedBf16 {
    const PER_WORD: usize = 2;

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, acc: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        // SAFETY: `FloatMatmul::new` checked for the instruction.
        unsafe { simd.dot_bf16(acc, weights, words) }
    }
}

/// The same for FP8 weights, which are widened to BF16.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct PairedFp8<W>(W);

impl<W: Float> Float for PairedFp8<W> {
    const PER_WORD: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        let pairs = &cast_slice::<_, u8>(values).as_chunks().0[..S::LANES];
        Self::split(simd, simd.gather(|lane| u16::from_le_bytes(pairs[lane]).into()), 0)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector, word: usize) -> S::Vector {
        // As F32, an FP8 value has no bits in the lower half.
        let low = simd.shift_right(W::split(simd, lanes, 2 * word), simd.splat(16));
        simd.or(low, W::split(simd, lanes, 2 * word + 1))
    }

    #[inline(always)]
    fn multiply_add<S: Simd>(simd: S, acc: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector {
        PairedBf16::multiply_add(simd, acc, weights, words)
    }
}

/// A matmul whose weights have the type `W`.
pub(super) struct FloatMatmul<'a, S, W> {
    simd: S,
    operands: MatmulOperands<'a>,
    weight: PhantomData<W>,
}

impl<S: Simd, W: Float> Matmul for FloatMatmul<'_, S, W> {
    fn layout(&self) -> Layout {
        let k = self.operands.k();
        let words = k.div_ceil(W::PER_WORD);
        Layout {
            k,
            n: self.operands.n(),
            packed_row_bytes: packed_row_bytes(words),
            pack_scratch_bytes: if W::PER_WORD == 1 { 0 } else { k * size_of::<f32>() },
            max_gemv_rows: (k / K_PER_GEMV_ROW).clamp(GEMV_ROWS, small_m::MAX_ROWS),
            panels: Panels::of_words::<S>(words, Self::SUBTILE_WORDS, K_TILE_WORDS),
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.operands.matrix(row)
    }

    fn pack_activations(&self, row: usize, packed: &mut [u8], scratch: &mut [u8]) {
        let (k, dtype) = (self.operands.k(), self.operands.activation_type());
        let (words, padding) = packed.split_at_mut(k * 4 / W::PER_WORD);
        padding.fill(0);
        let mut values = self.operands.activations(row);
        if W::PER_WORD == 1 {
            return decode_row(dtype, values, cast_slice_mut(words));
        }
        if dtype != DType::F32 {
            let decoded = &mut scratch[..k * size_of::<f32>()];
            decode_row(dtype, values, cast_slice_mut(decoded));
            values = decoded;
        }
        vectorized!(self.simd, {
            for (rounded, &value) in cast_slice_mut(words).iter_mut().zip(cast_slice(values)) {
                *rounded = bf16::from_f32(value);
            }
        });
    }

    fn gemv(&self, tile: &mut Tile) {
        if tile.height() > 1 {
            return self.gemm_small_m(tile);
        }
        vectorized!(self.simd, {
            for columns in tile.column_groups() {
                let mut acc = [self.simd.zero(); GEMV_COLUMNS];
                for (acc, column) in acc.iter_mut().zip(columns) {
                    *acc = self.dot_row(self.row(tile.matrix(), column), cast_slice(tile.activations(0)));
                }
                tile.store(0, columns, self.reduce(acc));
            }
        });
    }

    fn weight_bytes(&self, matrix: usize, column: usize) -> &[u8] {
        cast_slice(self.row(matrix, column))
    }

    fn pack_weights(&self, PanelSource { matrix, column, k_tile, .. }: PanelSource, panel: &mut [u8]) {
        let (last, panel) = (self.operands.n() - 1, cast_slice_mut::<u8, S::Vector>(panel));
        for vector in 0..Self::VECTORS {
            let rows: [&[u8]; MAX_LANES] = array(|lane| {
                let row = self.weight_bytes(matrix, (column + vector * S::LANES + lane).min(last));
                &row[k_tile.start * size_of::<Segment>()..row.len().min(k_tile.end * size_of::<Segment>())]
            });
            let whole = rows[0].len() / size_of::<Segment>();
            let (panel, rest) = panel.split_at_mut(whole * Self::SUBTILE_WORDS * Self::VECTORS);
            self.pack_segments(array(|lane| rows[lane].as_chunks().0), vector, panel);
            if !rest.is_empty() {
                let ends: [[Segment; 1]; MAX_LANES] = array(|lane| [padded(rows[lane].as_chunks::<16>().1)]);
                self.pack_segments(array(|lane| &ends[lane][..]), vector, rest);
            }
        }
    }

    fn microkernel(&self, tile: &mut Tile, micro: &MicroTile) {
        let first_word = micro.k_tile.start * Self::SUBTILE_WORDS;
        // The types that are widened to F32 share one copy of the microkernel, and the paired ones another.
        let acc = if const { W::PER_WORD == 1 } {
            dot_panel::<S, f32>(self.simd, tile, micro, first_word)
        } else {
            dot_panel::<S, PairedBf16>(self.simd, tile, micro, first_word)
        };
        write_back(self.simd, tile, micro, None, &acc, Self::VECTORS);
    }
}

impl<'a, S: Simd, W: Float> FloatMatmul<'a, S, W> {
    const VECTORS: usize = vectors::<S>();
    const SUBTILE_WORDS: usize = 4 * W::WORDS_PER_LANE;
    const PER_VECTOR: usize = S::LANES * W::PER_WORD;

    pub(super) fn new(simd: S, operands: MatmulOperands<'a>) -> Self {
        assert!(W::PER_WORD == 1 || simd.has_bf16_dot());
        FloatMatmul { simd, operands, weight: PhantomData }
    }

    #[inline(always)]
    fn row(&self, matrix: usize, column: usize) -> &'a [W] {
        self.operands.weights(matrix, column, self.operands.k())
    }

    /// The horizontal sum of each accumulator.
    #[inline(always)]
    fn reduce(&self, acc: [S::Vector; GEMV_COLUMNS]) -> [f32; GEMV_COLUMNS] {
        let simd = self.simd;
        let [a, b, c, d] = simd.transpose(acc);
        let sums = simd.add_f32(simd.add_f32(a, b), simd.add_f32(c, d));
        let segments: &[[f32; GEMV_COLUMNS]] = cast_slice(bytes_of(&sums));
        array(|column| segments.iter().map(|segment| segment[column]).sum())
    }

    /// Reads one row from end to end, which is the fastest order for memory. The `activations` are padded with zeros to
    /// a whole vector.
    #[inline(always)]
    fn dot_row(&self, weights: &[W], activations: &[S::Vector]) -> S::Vector {
        let (simd, step) = (self.simd, Self::PER_VECTOR);
        let (mut acc, chunks) = ([simd.zero(); 4], weights.chunks_exact(4 * step));
        let (done, mut rest) = (chunks.len() * 4, chunks.remainder());
        for (weights, words) in chunks.zip(activations.as_chunks::<4>().0) {
            for line in (0..size_of_val(weights)).step_by(CACHE_LINE) {
                prefetch_l2(weights.as_ptr().cast::<u8>().wrapping_add(4 * PREFETCH_BYTES + line));
            }
            for at in 0..4 {
                acc[at] = W::multiply_add(simd, acc[at], W::load(simd, &weights[at * step..]), words[at]);
            }
        }
        let mut total = simd.add_f32(simd.add_f32(acc[0], acc[1]), simd.add_f32(acc[2], acc[3]));
        for &words in &activations[done..][..rest.len().div_ceil(step)] {
            let weights = match rest.split_off(..step) {
                Some(whole) => W::load(simd, whole),
                None => W::load(simd, &padded::<W, { 2 * MAX_LANES }>(rest)),
            };
            total = W::multiply_add(simd, total, weights, words);
        }
        total
    }

    /// Transposes each lane's segments into one vector of each of a panel's words.
    fn pack_segments(&self, rows: [&[Segment]; MAX_LANES], vector: usize, panel: &mut [S::Vector]) {
        let simd = self.simd;
        vectorized!(simd, {
            let subtiles = panel.chunks_exact_mut(Self::SUBTILE_WORDS * Self::VECTORS);
            let count = subtiles.len();
            let rows: [_; MAX_LANES] = array(|lane| &rows[lane][..count]);
            for (step, packed) in (0..count).zip(subtiles) {
                let mut gathered = [simd.zero(); 4];
                for (lane, gathered) in gathered.iter_mut().enumerate() {
                    *gathered = simd.gather_segments(|at| rows[4 * at + lane][step]);
                }
                let transposed = simd.transpose(gathered);
                for lane in 0..4 {
                    for word in 0..W::WORDS_PER_LANE {
                        packed[(lane * W::WORDS_PER_LANE + word) * Self::VECTORS + vector % Self::VECTORS] =
                            W::split(simd, transposed[lane], word);
                    }
                }
            }
        });
    }
}

/// With an odd number of cache lines each, packed rows do not compete for the same cache sets.
pub(crate) fn packed_row_bytes(words: usize) -> usize {
    ((words * 4).div_ceil(CACHE_LINE) | 1) * CACHE_LINE
}

/// `values`, followed by zeros.
#[inline(always)]
fn padded<T: Pod, const N: usize>(values: &[T]) -> [T; N] {
    let mut all = [T::zeroed(); N];
    all[..values.len()].copy_from_slice(values);
    all
}
