//! The block kernel for many rows, which unpacks weights into panels that have a column in each lane.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::{BlockProduct, Codes, SPAN_BLOCKS, Source, Span};
use crate::matmul::{TILE_COLUMNS, TILE_ROWS, Tile};
use crate::simd::{MAX_LANES, Simd};

/// The blocks that one pass over a tile covers. Their panels take 160 KB, to stay in the second-level
/// cache. Between passes the totals rest in the output.
const PASS_BLOCKS: usize = 64;

/// Vectors across a panel.
const VECTORS: usize = 2;

/// One block of a panel: eight words of codes, then the scales and the zero points.
type PanelBlock<S> = [[<S as Simd>::Vector; VECTORS]; 10];
const WORDS: usize = 8;
const SCALES: usize = WORDS;
const ZEROS: usize = WORDS + 1;

impl<S: Simd, F: Source> BlockProduct<S, F> {
    pub(super) const PANEL_COLUMNS: usize = VECTORS * S::LANES;

    /// Without VNNI, a product of bytes needs registers of its own.
    const ROWS: usize = if !S::VNNI && matches!(F::CODES, Codes::Bytes) { 3 } else { TILE_ROWS };

    pub(super) fn panel_scratch_bytes(&self) -> usize {
        self.blocks().min(PASS_BLOCKS) * size_of::<PanelBlock<S>>() * (TILE_COLUMNS / Self::PANEL_COLUMNS)
    }

    pub(super) fn tile(&self, tile: &mut Tile, scratch: &mut [u8]) {
        let blocks = self.blocks();
        let pass_blocks = blocks.div_ceil(blocks.div_ceil(PASS_BLOCKS)).next_multiple_of(SPAN_BLOCKS);
        let panels: &mut [PanelBlock<S>] = cast_slice_mut(&mut scratch[..self.panel_scratch_bytes()]);
        let columns = tile.columns().step_by(Self::PANEL_COLUMNS);
        for first_block in (0..blocks).step_by(pass_blocks) {
            let pass = first_block..blocks.min(first_block + pass_blocks);
            for (column, panel) in columns.clone().zip(panels.chunks_exact_mut(pass.len())) {
                self.simd.enter(
                    #[inline(always)]
                    || self.pack(tile.matrix(), column, first_block, panel),
                );
            }
            for row in (0..tile.height()).step_by(Self::ROWS) {
                for (column, panel) in columns.clone().zip(panels.chunks_exact(pass.len())) {
                    match Self::ROWS.min(tile.height() - row) {
                        ..=2 => self.multiply_panel::<2>(tile, row, column, &pass, panel),
                        3 => self.multiply_panel::<3>(tile, row, column, &pass, panel),
                        4 => self.multiply_panel::<4>(tile, row, column, &pass, panel),
                        _ => self.multiply_panel::<TILE_ROWS>(tile, row, column, &pass, panel),
                    }
                }
            }
        }
    }

    /// Fills `panel` with the weights from `column` and `first_block` on. Columns past the end repeat the last.
    #[inline(always)]
    fn pack(&self, matrix: usize, column: usize, first_block: usize, panel: &mut [PanelBlock<S>]) {
        let simd = self.simd;
        for vector in 0..VECTORS {
            let rows: [F::Row; MAX_LANES] = from_fn(|lane| {
                self.source.row(matrix, (column + vector * S::LANES + lane).min(self.outputs - 1))
            });
            for (block, packed) in (first_block..).zip(panel.iter_mut()) {
                let mut halves = [[simd.zero(); 4]; 2];
                for lane in 0..4 {
                    [halves[0][lane], halves[1][lane]] =
                        self.codes(|segment| (rows[4 * segment + lane], block));
                }
                for (half, codes) in halves.into_iter().enumerate() {
                    for (word, codes) in simd.transpose(codes).into_iter().enumerate() {
                        packed[4 * half + word][vector] = codes;
                    }
                }
                packed[SCALES][vector] = self.source.scales(simd, |lane| (rows[lane], block));
                if F::CODES == Codes::NibblesWithZeros {
                    packed[ZEROS][vector] = self.source.zeros(simd, |lane| (rows[lane], block));
                }
            }
        }
    }

    /// Adds one pass to `ROWS` rows of one panel.
    fn multiply_panel<const ROWS: usize>(
        &self,
        tile: &mut Tile,
        row: usize,
        column: usize,
        pass: &Range<usize>,
        panel: &[PanelBlock<S>],
    ) {
        let simd = self.simd;
        let rows = from_fn(|at| &self.spans(tile, row + at)[pass.start / SPAN_BLOCKS..]);
        let height = ROWS.min(tile.height() - row);
        let mut totals = [[simd.zero(); VECTORS]; ROWS];
        for (row, totals) in (row..row + height).zip(&mut totals) {
            if pass.start > 0 {
                copy_shorter(tile.output(row, column), cast_slice_mut(totals));
            } else if let Some(bias) = self.source.bias(tile.matrix()) {
                copy_shorter(&bias[column..], cast_slice_mut(totals));
            }
        }
        simd.enter(
            #[inline(always)]
            || Self::dot_panel::<ROWS>(simd, rows, panel, &mut totals),
        );
        for (row, totals) in (row..row + height).zip(&totals) {
            copy_shorter(bytemuck::cast_slice(totals), tile.output(row, column));
        }
    }

    #[inline(always)]
    fn dot_panel<const ROWS: usize>(
        simd: S,
        rows: [&[Span]; ROWS],
        panel: &[PanelBlock<S>],
        totals: &mut [[S::Vector; VECTORS]; ROWS],
    ) {
        let rows = rows.map(|row| &row[..panel.len().div_ceil(SPAN_BLOCKS)]);
        for (index, blocks) in (0..rows[0].len()).zip(panel.chunks(SPAN_BLOCKS)) {
            for (at, block) in (0..SPAN_BLOCKS).zip(blocks) {
                let mut sums = [[simd.zero(); VECTORS]; ROWS];
                for (word, weights) in block[..WORDS].iter().enumerate() {
                    for row in 0..ROWS {
                        let codes = simd.splat(rows[row][index].words[word / 4][at][word % 4]);
                        for vector in 0..VECTORS {
                            sums[row][vector] = Self::dot(simd, sums[row][vector], weights[vector], codes);
                        }
                    }
                }
                for row in 0..ROWS {
                    let span = &rows[row][index];
                    for vector in 0..VECTORS {
                        let term =
                            Self::zero_point_term(simd, simd.splat(span.offsets[at]), block[ZEROS][vector]);
                        let sums = simd.i32_to_f32(simd.add_i32(Self::widen(simd, sums[row][vector]), term));
                        let scales = simd.mul_f32(block[SCALES][vector], simd.splat_f32(span.scales[at]));
                        totals[row][vector] = simd.mul_add_f32(sums, scales, totals[row][vector]);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn copy_shorter(source: &[f32], target: &mut [f32]) {
    let count = source.len().min(target.len());
    target[..count].copy_from_slice(&source[..count]);
}
