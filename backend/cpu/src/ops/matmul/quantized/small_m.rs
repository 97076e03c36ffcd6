//! The quantized GEMM for a small M. Its panel is one sub-block of one vector of columns, and stays in registers.

use super::gemm::{PanelSubtile, add_part};
use super::*;
use crate::formats::prefetch::NextWeights;
use crate::formats::quants::QuantKind;
use crate::ops::matmul::driver::Tile;

/// Beyond this many rows, wider panels pay for their trip through the cache.
pub(super) const MAX_ROWS: usize = 8;

/// Rows are multiplied in pairs.
const ROWS: usize = 2;

impl<S: Int8Dot, F: QuantizedOperands> QuantizedMatmul<S, F> {
    /// For a tile of at most [`MAX_ROWS`] rows.
    pub(super) fn gemm_small_m(&self, tile: &mut Tile) {
        vectorized!(self.simd, {
            let (simd, matrix, sub_blocks) = (self.simd, tile.matrix(), self.sub_blocks());
            let packed: [[&[ActivationBlock]; ROWS]; MAX_ROWS / ROWS] =
                array(|pair| array(|row| activation_blocks(tile, pair * ROWS + row, sub_blocks)));
            let pairs = &packed[..tile.height().div_ceil(ROWS)];
            let mut acc = [[[simd.zero()]; ROWS]; MAX_ROWS / ROWS];
            for column in tile.columns().step_by(S::LANES) {
                acc.fill([[simd.zero()]; ROWS]);
                self.add_columns(matrix, column, pairs, &mut acc);
                let bias = self.operands.bias(matrix).map_or(simd.zero(), |bias| simd.load(&bias[column..]));
                for (row, &[acc]) in acc.as_flattened()[..tile.height()].iter().enumerate() {
                    simd.store(simd.add_f32(acc, bias), tile.output(row, column));
                }
            }
        });
    }

    /// Adds the products of a vector of columns with each of the `pairs` of packed rows.
    #[inline(always)]
    fn add_columns(
        &self,
        matrix: usize,
        column: usize,
        pairs: &[[&[ActivationBlock]; ROWS]],
        acc: &mut [[[S::Vector; 1]; ROWS]],
    ) {
        let [weights, next] = [column, column + S::LANES].map(|first| self.rows_from(matrix, first));
        let next: [&[u8]; MAX_LANES] = array(|lane| self.operands.bytes(next[lane]));
        let mut prefetcher = NextWeights(&next[..S::LANES]).spread_over(self.sub_blocks());
        for index in 0..self.sub_blocks() {
            prefetcher.step();
            let mut panel: PanelSubtile<S, 1> = [[self.simd.zero()]; _];
            // SAFETY: the loop ends with the row.
            self.pack_subtile(|lane| unsafe { SubBlockIndex::new(weights[lane], index) }, &mut panel, 0);
            for (pair, acc) in pairs.iter().zip(&mut *acc) {
                // SAFETY: a packed row has an activation block for every sub-block.
                let x_blocks = array(|row| unsafe { pair[row].get_unchecked(index / SUB_BLOCKS) });
                for part in 0..F::Kind::SCALES {
                    add_part::<S, F::Kind, ROWS, 1>(
                        self.simd,
                        acc,
                        x_blocks,
                        [index % SUB_BLOCKS, part],
                        &panel,
                    );
                }
            }
        }
    }
}
