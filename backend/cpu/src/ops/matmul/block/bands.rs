//! The block kernel for a few rows, whose panel is one block of one vector of columns and stays in registers.

use super::codes::Codes;
use super::tiled::{PanelBlock, add_part};
use super::{BlockProduct, Place, SPAN_BLOCKS, Source, Span, spans};
use crate::ops::matmul::Tile;
use crate::ops::matmul::prefetch::Coming;
use crate::simd::{MAX_LANES, Simd, array};

/// Beyond this many rows, wider panels repay their way through the cache.
pub(super) const MOST_ROWS: usize = 8;

/// The rows in a band.
const ROWS: usize = 2;

impl<S: Simd, F: Source> BlockProduct<S, F> {
    /// For a tile of at most [`MOST_ROWS`] rows.
    pub(super) fn multiply_in_bands(&self, tile: &mut Tile) {
        self.simd.enter(
            #[inline(always)]
            || {
                let (simd, matrix, blocks) = (self.simd, tile.matrix(), self.blocks());
                let staged: [[&[Span]; ROWS]; MOST_ROWS / ROWS] =
                    array(|band| array(|row| spans(tile, band * ROWS + row, blocks)));
                let bands = &staged[..tile.height().div_ceil(ROWS)];
                let mut totals = [[[simd.zero()]; ROWS]; MOST_ROWS / ROWS];
                for column in tile.columns().step_by(S::LANES) {
                    totals.fill([[simd.zero()]; ROWS]);
                    self.add_columns(matrix, column, bands, &mut totals);
                    let bias =
                        self.source.bias(matrix).map_or(simd.zero(), |bias| simd.load(&bias[column..]));
                    for (row, &[totals]) in totals.as_flattened()[..tile.height()].iter().enumerate() {
                        simd.store(simd.add_f32(totals, bias), tile.output(row, column));
                    }
                }
            },
        );
    }

    /// Adds the products of a vector of columns with each of the `bands` of staged rows.
    #[inline(always)]
    fn add_columns(
        &self,
        matrix: usize,
        column: usize,
        bands: &[[&[Span]; ROWS]],
        totals: &mut [[[S::Vector; 1]; ROWS]],
    ) {
        let [weights, coming] = [column, column + S::LANES].map(|first| self.rows_from(matrix, first));
        let coming: [&[u8]; MAX_LANES] = array(|lane| self.source.bytes(coming[lane]));
        let mut prefetcher = Coming(&coming[..S::LANES]).over(self.blocks());
        for block in 0..self.blocks() {
            prefetcher.step();
            let mut panel: PanelBlock<S, 1> = [[self.simd.zero()]; _];
            // SAFETY: the loop ends with the row.
            self.unpack_block(|lane| unsafe { Place::new(weights[lane], block) }, &mut panel, 0);
            for (band, totals) in bands.iter().zip(&mut *totals) {
                // SAFETY: a staged row has the spans of all blocks.
                let spans = array(|row| unsafe { band[row].get_unchecked(block / SPAN_BLOCKS) });
                for part in 0..F::Codes::PARTS {
                    add_part::<S, F::Codes, ROWS, 1>(
                        self.simd,
                        totals,
                        spans,
                        [block % SPAN_BLOCKS, part],
                        &panel,
                    );
                }
            }
        }
    }
}
