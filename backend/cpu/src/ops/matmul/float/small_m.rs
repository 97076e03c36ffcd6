//! The float GEMM for a small M, which reads the weights in place.
//!
//! A K tile of four columns stays in L1 while each block of rows is multiplied by it, and meanwhile the next four
//! columns are prefetched.

use super::*;
use crate::ops::matmul::driver::Tile;
use crate::simd::prefetch_l2;

/// Beyond this many rows, packing the weights pays.
pub(super) const MAX_ROWS: usize = 32;
/// The bytes of one column's weights in a K tile.
const K_TILE_BYTES: usize = 2048;

/// The rows from `top` on, with a K tile of a group of columns.
struct RowBlock<'a, W> {
    top: usize,
    /// In vectors of activations.
    k_tile: Range<usize>,
    weights: [&'a [W]; GEMV_COLUMNS],
    /// For each column, the weights to prefetch, and the bytes by which those advance for each vector.
    next: [*const u8; GEMV_COLUMNS],
    stride: usize,
}

impl<S: Simd, W: Float> FloatMatmul<'_, S, W> {
    const VECTOR_BYTES: usize = Self::PER_VECTOR * size_of::<W>();

    /// For a tile of 2 to [`MAX_ROWS`] rows.
    pub(super) fn gemm_small_m(&self, tile: &mut Tile) {
        vectorized!(self.simd, {
            let (height, last) = (tile.height(), self.operands.n() - 1);
            let mut acc = [[self.simd.zero(); GEMV_COLUMNS]; MAX_ROWS];
            for columns in tile.column_groups() {
                let [weights, next]: [[&[W]; GEMV_COLUMNS]; 2] = array(|set| {
                    array(|at| self.row(tile.matrix(), last.min(columns[at] + set * GEMV_COLUMNS)))
                });
                acc[..height].fill([self.simd.zero(); GEMV_COLUMNS]);
                self.add_whole_vectors(tile, weights, next, &mut acc[..height]);
                for (row, &acc) in acc[..height].iter().enumerate() {
                    let acc = self.add_remainder(acc, weights, cast_slice(tile.activations(row)));
                    tile.store(row, columns, self.reduce(acc));
                }
            }
        });
    }

    #[inline(always)]
    fn add_whole_vectors(
        &self,
        tile: &Tile,
        weights: [&[W]; GEMV_COLUMNS],
        next: [&[W]; GEMV_COLUMNS],
        acc: &mut [[S::Vector; GEMV_COLUMNS]],
    ) {
        // A block's accumulators, its activations and one vector of weights fill the registers.
        let blocks = acc.len().div_ceil((S::REGISTERS - 1) / (GEMV_COLUMNS + 1));
        let (whole, stride) = (weights[0].len() / Self::PER_VECTOR, Self::VECTOR_BYTES.div_ceil(blocks));
        for first in (0..whole).step_by(K_TILE_BYTES / Self::VECTOR_BYTES) {
            let (k_tile, mut top) = (first..whole.min(first + K_TILE_BYTES / Self::VECTOR_BYTES), 0);
            for block in 0..blocks {
                let (height, prefetched) = (
                    (acc.len() - top) / (blocks - block),
                    first * Self::VECTOR_BYTES + block * k_tile.len() * stride,
                );
                let next = array(|at| next[at].as_ptr().cast::<u8>().wrapping_add(prefetched));
                let block = RowBlock { top, k_tile: k_tile.clone(), weights, next, stride };
                match height {
                    2 => self.add_rows::<2>(tile, &block, acc),
                    _ if height == 3 || const { S::REGISTERS < 32 } => self.add_rows::<3>(tile, &block, acc),
                    4 => self.add_rows::<4>(tile, &block, acc),
                    5 => self.add_rows::<5>(tile, &block, acc),
                    _ => self.add_rows::<6>(tile, &block, acc),
                }
                top += height;
            }
        }
    }

    #[inline(always)]
    fn add_rows<const ROWS: usize>(
        &self,
        tile: &Tile,
        block: &RowBlock<W>,
        acc: &mut [[S::Vector; GEMV_COLUMNS]],
    ) {
        let (simd, step, Range { start, end }) = (self.simd, Self::PER_VECTOR, block.k_tile.clone());
        let weights: [&[W]; GEMV_COLUMNS] = array(|at| &block.weights[at][start * step..end * step]);
        let rows: [&[S::Vector]; ROWS] = array(
            #[inline(always)]
            |row| &cast_slice(tile.activations(block.top + row))[start..end],
        );
        let acc = acc[block.top..].first_chunk_mut::<ROWS>().expect("the rows are within the tile");
        let mut registers = *acc;
        for at in 0..end - start {
            // SAFETY: each row of activations was sliced to the K tile.
            let words: [_; ROWS] = array(|row| unsafe { *rows[row].get_unchecked(at) });
            for column in 0..GEMV_COLUMNS {
                prefetch_l2(block.next[column].wrapping_add(at * block.stride));
                // SAFETY: so was each row of weights.
                let weights = unsafe { weights[column].get_unchecked(at * step..at * step + step) };
                let weights = W::load(simd, weights);
                for row in 0..ROWS {
                    registers[row][column] =
                        W::multiply_add(simd, registers[row][column], weights, words[row]);
                }
            }
        }
        *acc = registers;
    }

    /// Adds the end of K that fills no whole vector. The `activations` are padded with zeros.
    #[inline(always)]
    fn add_remainder(
        &self,
        mut acc: [S::Vector; GEMV_COLUMNS],
        weights: [&[W]; GEMV_COLUMNS],
        activations: &[S::Vector],
    ) -> [S::Vector; GEMV_COLUMNS] {
        let whole = weights[0].len() / Self::PER_VECTOR;
        if whole * Self::PER_VECTOR < weights[0].len() {
            for (acc, weights) in acc.iter_mut().zip(weights) {
                let rest = padded::<W, { 2 * MAX_LANES }>(&weights[whole * Self::PER_VECTOR..]);
                *acc = W::multiply_add(self.simd, *acc, W::load(self.simd, &rest), activations[whole]);
            }
        }
        acc
    }
}
