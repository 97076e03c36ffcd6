//! The float kernel for a few rows, which reads the weights where they lie.
//!
//! A stretch of four columns stays in the first-level cache while each band of rows meets it, and meanwhile the next
//! four columns are fetched.

use std::ops::Range;

use bytemuck::cast_slice;

use super::float::{Float, FloatProduct, padded};
use super::tiled::Dot;
use super::{STREAMS, Tile};
use crate::simd::{MAX_LANES, Simd, array, prefetch_far};

/// Beyond this many rows, panels repay their packing.
pub(super) const MOST_ROWS: usize = 32;
/// The bytes of a column in a stretch.
const STRETCH_BYTES: usize = 2048;

/// Rows from `top` on, against a stretch of a set of columns.
struct Band<'a, W> {
    top: usize,
    /// In vectors of activations.
    stretch: Range<usize>,
    weights: [&'a [W]; STREAMS],
    /// For each column, weights to prefetch, and by how many bytes that moves on for each vector.
    coming: [*const u8; STREAMS],
    pace: usize,
}

impl<S: Simd, W: Float> FloatProduct<'_, S, W> {
    const VECTOR_BYTES: usize = Self::VECTOR_INPUTS * size_of::<W>();

    /// For a tile of 2 to [`MOST_ROWS`] rows.
    pub(super) fn multiply_in_bands(&self, tile: &mut Tile) {
        self.simd.enter(
            #[inline(always)]
            || {
                let (height, last) = (tile.height(), self.operands.outputs() - 1);
                let mut sums = [[self.simd.zero(); STREAMS]; MOST_ROWS];
                for columns in tile.column_sets() {
                    let [weights, coming]: [[&[W]; STREAMS]; 2] = array(|set| {
                        array(|at| self.row(tile.matrix(), last.min(columns[at] + set * STREAMS)))
                    });
                    sums[..height].fill([self.simd.zero(); STREAMS]);
                    self.add_whole_vectors(tile, weights, coming, &mut sums[..height]);
                    for (row, &sums) in sums[..height].iter().enumerate() {
                        let sums = self.add_rest(sums, weights, cast_slice(tile.staged(row)));
                        tile.put(row, columns, self.totals(sums));
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn add_whole_vectors(
        &self,
        tile: &Tile,
        weights: [&[W]; STREAMS],
        coming: [&[W]; STREAMS],
        sums: &mut [[S::Vector; STREAMS]],
    ) {
        // The sums of a band, its activations and one vector of weights fill the registers.
        let bands = sums.len().div_ceil((S::REGISTERS - 1) / (STREAMS + 1));
        let (whole, pace) = (weights[0].len() / Self::VECTOR_INPUTS, Self::VECTOR_BYTES.div_ceil(bands));
        for first in (0..whole).step_by(STRETCH_BYTES / Self::VECTOR_BYTES) {
            let (stretch, mut top) = (first..whole.min(first + STRETCH_BYTES / Self::VECTOR_BYTES), 0);
            for band in 0..bands {
                let (height, asked) = (
                    (sums.len() - top) / (bands - band),
                    first * Self::VECTOR_BYTES + band * stretch.len() * pace,
                );
                let coming = array(|at| coming[at].as_ptr().cast::<u8>().wrapping_add(asked));
                let band = Band { top, stretch: stretch.clone(), weights, coming, pace };
                match height {
                    2 => self.add_band::<2>(tile, &band, sums),
                    _ if height == 3 || const { S::REGISTERS < 32 } => self.add_band::<3>(tile, &band, sums),
                    4 => self.add_band::<4>(tile, &band, sums),
                    5 => self.add_band::<5>(tile, &band, sums),
                    _ => self.add_band::<6>(tile, &band, sums),
                }
                top += height;
            }
        }
    }

    #[inline(always)]
    fn add_band<const ROWS: usize>(&self, tile: &Tile, band: &Band<W>, sums: &mut [[S::Vector; STREAMS]]) {
        let (simd, step, Range { start, end }) = (self.simd, Self::VECTOR_INPUTS, band.stretch.clone());
        let weights: [&[W]; STREAMS] = array(|at| &band.weights[at][start * step..end * step]);
        let rows: [&[S::Vector]; ROWS] = array(
            #[inline(always)]
            |row| &cast_slice(tile.staged(band.top + row))[start..end],
        );
        let sums = sums[band.top..].first_chunk_mut::<ROWS>().expect("the band is within the tile");
        let mut held = *sums;
        for at in 0..end - start {
            // SAFETY: each row of activations was cut to the stretch.
            let words: [_; ROWS] = array(|row| unsafe { *rows[row].get_unchecked(at) });
            for stream in 0..STREAMS {
                prefetch_far(band.coming[stream].wrapping_add(at * band.pace));
                // SAFETY: so was each row of weights.
                let weights = unsafe { weights[stream].get_unchecked(at * step..at * step + step) };
                let weights = W::load(simd, weights);
                for row in 0..ROWS {
                    held[row][stream] = W::Dot::dot(simd, held[row][stream], weights, words[row]);
                }
            }
        }
        *sums = held;
    }

    /// Adds the inputs that make no whole vector. The `activations` are padded with zeros.
    #[inline(always)]
    fn add_rest(
        &self,
        mut sums: [S::Vector; STREAMS],
        weights: [&[W]; STREAMS],
        activations: &[S::Vector],
    ) -> [S::Vector; STREAMS] {
        let whole = weights[0].len() / Self::VECTOR_INPUTS;
        if whole * Self::VECTOR_INPUTS < weights[0].len() {
            for (sum, weights) in sums.iter_mut().zip(weights) {
                let rest = padded::<W, { 2 * MAX_LANES }>(&weights[whole * Self::VECTOR_INPUTS..]);
                *sum = W::Dot::dot(self.simd, *sum, W::load(self.simd, &rest), activations[whole]);
            }
        }
        sums
    }
}
