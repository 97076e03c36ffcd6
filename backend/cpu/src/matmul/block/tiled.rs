//! The block kernel for many rows, which unpacks weights into panels that have a column in each lane.

use std::ptr;

use bytemuck::cast_slice_mut;

use super::codes::Codes;
use super::{BlockProduct, Place, SPAN_BLOCKS, Source, Span, spans};
use crate::matmul::{TILE_COLUMNS, TILE_ROWS, Tile};
use crate::simd::{MAX_LANES, Simd, array};

/// The blocks that one pass over a tile covers. Their panels take 192 KB, to stay in the second-level
/// cache. Between passes the totals rest in the output.
const PASS_BLOCKS: usize = 64;

/// Vectors across a panel.
const VECTORS: usize = 2;

/// One block of a panel: eight words of codes, then the scales and the shifts of each part.
type PanelBlock<S> = [[<S as Simd>::Vector; VECTORS]; 12];
const WORDS: usize = 8;
const SCALES: usize = WORDS;
const SHIFTS: usize = WORDS + 2;

impl<S: Simd, F: Source> BlockProduct<S, F> {
    pub(super) const PANEL_COLUMNS: usize = VECTORS * S::LANES;

    pub(super) fn panel_scratch_bytes(&self) -> usize {
        self.blocks().min(PASS_BLOCKS) * size_of::<PanelBlock<S>>() * (TILE_COLUMNS / Self::PANEL_COLUMNS)
    }

    pub(super) fn tile(&self, tile: &mut Tile, scratch: &mut [u8]) {
        let panels = cast_slice_mut(&mut scratch[..self.panel_scratch_bytes()]);
        let matrix = tile.matrix();
        let pack = |column, first_block, panel: &mut [PanelBlock<S>]| {
            self.simd.enter(
                #[inline(always)]
                || self.pack(matrix, column, first_block, panel),
            );
        };
        multiply_tile::<S, F::Codes>(self.simd, tile, self.blocks(), self.source.bias(matrix), panels, &pack);
    }

    /// Fills `panel` with the weights from `column` and `first_block` on. Columns past the end repeat the last.
    #[inline(always)]
    fn pack(&self, matrix: usize, column: usize, first_block: usize, panel: &mut [PanelBlock<S>]) {
        let simd = self.simd;
        for vector in 0..VECTORS {
            let rows: [F::Row; MAX_LANES] = array(|lane| {
                self.source.row(matrix, (column + vector * S::LANES + lane).min(self.source.outputs() - 1))
            });
            for (block, packed) in (first_block..self.blocks()).zip(panel.iter_mut()) {
                // SAFETY: the loop ends with the row.
                let place = |lane: usize| unsafe { Place::new(rows[lane], block) };
                if block % 2 == 0 {
                    for &row in &rows[..S::LANES] {
                        simd.prefetch(F::address(row, S::LANES * self.blocks() + block));
                    }
                }
                let mut codes = [[simd.zero(); 2]; 4];
                for (lane, codes) in codes.iter_mut().enumerate() {
                    *codes =
                        F::Codes::prepare(simd, self.source.codes(simd, |segment| place(4 * segment + lane)));
                }
                for half in 0..2 {
                    for (word, codes) in
                        simd.transpose(array(|lane| codes[lane][half])).into_iter().enumerate()
                    {
                        packed[4 * half + word][vector] = codes;
                    }
                }
                let factors = self.source.factors(simd, place);
                for part in 0..F::Codes::PARTS {
                    packed[SCALES + part][vector] = factors.scales[part];
                    if F::Codes::zero::<S>().is_none() {
                        packed[SHIFTS + part][vector] = factors.shifts[part];
                    }
                }
            }
        }
    }
}

/// [`BlockProduct::pack`] for one matrix.
type Pack<'a, S> = &'a dyn Fn(usize, usize, &mut [PanelBlock<S>]);

fn multiply_tile<S: Simd, C: Codes>(
    simd: S,
    tile: &mut Tile,
    blocks: usize,
    bias: Option<&[f32]>,
    panels: &mut [PanelBlock<S>],
    pack: Pack<S>,
) {
    let pass_blocks = blocks.div_ceil(blocks.div_ceil(PASS_BLOCKS)).next_multiple_of(SPAN_BLOCKS);
    let columns = tile.columns().step_by(VECTORS * S::LANES);
    let height = if is_cramped::<S, C>() { 4 } else { TILE_ROWS };
    for first_block in (0..blocks).step_by(pass_blocks) {
        let pass = first_block..blocks.min(first_block + pass_blocks);
        for (column, panel) in columns.clone().zip(panels.chunks_exact_mut(pass.len())) {
            pack(column, first_block, panel);
        }
        for row in (0..tile.height()).step_by(height) {
            let spans = array(|at| &spans(tile, row + at, blocks)[first_block / SPAN_BLOCKS..]);
            let multiply = match tile.height() - row {
                ..=2 => multiply_panel::<S, C, 2>,
                3..=4 => multiply_panel::<S, C, 4>,
                _ if const { is_cramped::<S, C>() } => multiply_panel::<S, C, 4>,
                _ => multiply_panel::<S, C, TILE_ROWS>,
            };
            for (column, panel) in columns.clone().zip(panels.chunks_exact(pass.len())) {
                let start = match bias {
                    _ if first_block > 0 => Start::Output,
                    bias => Start::Bias(bias.map_or(&[], |bias| &bias[column..])),
                };
                multiply(simd, tile, [row, column], start, &spans, panel);
            }
        }
    }
}

/// Without VNNI, a product of more than nibbles needs registers of its own, which leaves room for four rows.
const fn is_cramped<S: Simd, C: Codes>() -> bool {
    !S::VNNI && C::BITS > 4
}

/// What a pass adds to.
#[derive(Clone, Copy)]
enum Start<'a> {
    /// From the panel's first column on. Without a bias it is empty, which loads as zeros.
    Bias(&'a [f32]),
    Output,
}

/// Adds one pass to `ROWS` rows of one panel.
fn multiply_panel<S: Simd, C: Codes, const ROWS: usize>(
    simd: S,
    tile: &mut Tile,
    [first_row, column]: [usize; 2],
    start: Start,
    spans: &[&[Span]; TILE_ROWS],
    panel: &[PanelBlock<S>],
) {
    simd.enter(
        #[inline(always)]
        || {
            let rows = first_row..tile.height().min(first_row + ROWS);
            let mut totals = [[simd.zero(); VECTORS]; ROWS];
            for (row, totals) in rows.clone().zip(&mut totals) {
                let earlier = match start {
                    Start::Bias(bias) => bias,
                    Start::Output => tile.output(row, column),
                };
                for (total, earlier) in totals.iter_mut().zip(earlier.chunks(S::LANES)) {
                    *total = simd.load(earlier);
                }
            }

            let count = panel.len().div_ceil(SPAN_BLOCKS);
            let spans: [_; ROWS] = array(|row| &spans[row][..count]);
            for (index, blocks) in (0..count).zip(panel.chunks(SPAN_BLOCKS)) {
                for (at, block) in (0..SPAN_BLOCKS).zip(blocks) {
                    let spans = array(|row| &spans[row][index]);
                    for span in spans {
                        let ahead = ROWS * tile.staged_bytes + at * size_of::<Span>() / SPAN_BLOCKS;
                        simd.prefetch(ptr::from_ref(span).cast::<u8>().wrapping_add(ahead));
                    }
                    for part in 0..C::PARTS {
                        add_part::<S, C, ROWS>(simd, &mut totals, spans, [at, part], block);
                    }
                }
            }

            for (row, totals) in rows.zip(&totals) {
                for (&total, output) in totals.iter().zip(tile.output(row, column).chunks_mut(S::LANES)) {
                    simd.store(total, output);
                }
            }
        },
    );
}

/// Multiplies a part of block `at` of each row's span by that part of one block of a panel.
#[inline(always)]
fn add_part<S: Simd, C: Codes, const ROWS: usize>(
    simd: S,
    totals: &mut [[S::Vector; VECTORS]; ROWS],
    spans: [&Span; ROWS],
    [at, part]: [usize; 2],
    block: &PanelBlock<S>,
) {
    let shifts = &block[SHIFTS + part];
    let mut sums = [[simd.zero(); VECTORS]; ROWS];
    for (sums, span) in sums.iter_mut().zip(&spans) {
        for (sum, &shifts) in sums.iter_mut().zip(shifts) {
            *sum = C::zero_point_term(simd, simd.splat(span.sums[part][at]), shifts);
        }
    }
    let words = WORDS / C::PARTS;
    // With VNNI the sums are 32 bits wide throughout, so the zero points come free as their first value.
    let dots = if S::VNNI { words } else { words.min(C::DOTS) };
    for round in 0..words / dots {
        let mut narrow = if S::VNNI { sums } else { [[simd.zero(); VECTORS]; ROWS] };
        for dot in 0..dots {
            let word = part * words + round * dots + dot;
            for (narrow, span) in narrow.iter_mut().zip(&spans) {
                let codes = simd.splat(span.words[word / 4][at][word % 4]);
                for vector in 0..VECTORS {
                    narrow[vector] = C::dot(simd, narrow[vector], block[word][vector], codes);
                }
            }
        }
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                let (sum, narrow) = (&mut sums[row][vector], narrow[row][vector]);
                *sum = if S::VNNI { narrow } else { simd.add_i32(C::widen(simd, narrow), *sum) };
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            let scales = simd.mul_f32(block[SCALES + part][vector], simd.splat_f32(spans[row].scales[at]));
            let total = simd.mul_add_f32(simd.i32_to_f32(sums[row][vector]), scales, totals[row][vector]);
            totals[row][vector] =
                C::add_offsets(simd, total, simd.splat(spans[row].sums[part][at]), shifts[vector]);
        }
    }
}
