//! The block kernel for many rows, which unpacks weights into panels that have a column in each lane.

use bytemuck::cast_slice;

use super::codes::Codes;
use super::{BlockProduct, Place, SPAN_BLOCKS, Source, Span};
use crate::ops::matmul::prefetch::Coming;
use crate::ops::matmul::tiled::{Panels, Patch, Sums, settle};
use crate::ops::matmul::{BAND_ROWS, Tile};
use crate::simd::{MAX_LANES, Simd, array};

/// The blocks that one pass covers. Their panels take 192 KB.
const PASS_BLOCKS: usize = 64;

/// Vectors across a panel.
const VECTORS: usize = 2;

/// One block of a panel: eight words of codes, then the scales and the shifts of each part.
pub(super) type PanelBlock<S, const WIDTH: usize = VECTORS> = [[<S as Simd>::Vector; WIDTH]; 12];
const WORDS: usize = 8;
const SCALES: usize = WORDS;
const SHIFTS: usize = WORDS + 2;

/// A step is a block.
pub(super) fn panels<S: Simd, C: Codes>(blocks: usize) -> Panels {
    Panels {
        columns: VECTORS * S::LANES,
        steps: blocks,
        pass_steps: PASS_BLOCKS,
        step_bytes: size_of::<PanelBlock<S>>(),
        band_rows: band_rows::<S, C>(),
        packing_prefetches: true,
    }
}

impl<S: Simd, F: Source> BlockProduct<S, F> {
    /// Fills `panel` with the weights from `column` and `first_block` on. Columns past the end repeat the last.
    pub(super) fn unpack(
        &self,
        matrix: usize,
        column: usize,
        first_block: usize,
        panel: &mut [PanelBlock<S>],
        coming: Coming,
    ) {
        self.simd.enter(
            #[inline(always)]
            || self.unpack_inlined(matrix, column, first_block, panel, coming),
        );
    }

    #[inline(always)]
    fn unpack_inlined(
        &self,
        matrix: usize,
        column: usize,
        first_block: usize,
        panel: &mut [PanelBlock<S>],
        coming: Coming,
    ) {
        let mut prefetcher = coming.over(VECTORS * panel.len());
        for vector in 0..VECTORS {
            let rows = self.rows_from(matrix, column + vector * S::LANES);
            for (block, packed) in (first_block..self.blocks()).zip(panel.iter_mut()) {
                prefetcher.step();
                // SAFETY: the loop ends with the row.
                self.unpack_block(|lane| unsafe { Place::new(rows[lane], block) }, packed, vector);
            }
        }
    }

    /// The weights of the columns from `column` on. Those past the end repeat the last.
    #[inline(always)]
    pub(super) fn rows_from(&self, matrix: usize, column: usize) -> [F::Row; MAX_LANES] {
        array(|lane| self.source.row(matrix, (column + lane).min(self.source.outputs() - 1)))
    }

    /// Fills one `vector` of a panel's block from the `place` of each lane.
    #[inline(always)]
    pub(super) fn unpack_block<const WIDTH: usize>(
        &self,
        place: impl Fn(usize) -> Place<F::Row>,
        packed: &mut PanelBlock<S, WIDTH>,
        vector: usize,
    ) {
        let simd = self.simd;
        let mut codes = [[simd.zero(); 2]; 4];
        for (lane, codes) in codes.iter_mut().enumerate() {
            *codes = F::Codes::prepare(simd, self.source.codes(simd, |segment| place(4 * segment + lane)));
        }
        for half in 0..2 {
            for (word, codes) in simd.transpose(array(|lane| codes[lane][half])).into_iter().enumerate() {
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

/// Without VNNI, a product of more than nibbles needs registers of its own, which leaves room for four rows.
const fn band_rows<S: Simd, C: Codes>() -> usize {
    if !S::VNNI && C::BITS > 4 { 4 } else { BAND_ROWS }
}

pub(super) fn multiply<S: Simd, C: Codes>(simd: S, tile: &mut Tile, patch: &Patch, bias: Option<&[f32]>) {
    let totals = match tile.height() - patch.row {
        ..=2 => multiply_rows::<S, C, 2>(simd, tile, patch),
        3..=4 => multiply_rows::<S, C, 4>(simd, tile, patch),
        _ if const { band_rows::<S, C>() == 4 } => multiply_rows::<S, C, 4>(simd, tile, patch),
        _ => multiply_rows::<S, C, BAND_ROWS>(simd, tile, patch),
    };
    settle(simd, tile, patch, bias, &totals[..band_rows::<S, C>()], VECTORS);
}

fn multiply_rows<S: Simd, C: Codes, const ROWS: usize>(
    simd: S,
    tile: &Tile,
    patch: &Patch,
) -> Sums<S, VECTORS> {
    simd.enter(
        #[inline(always)]
        || {
            let (blocks, panel) = (patch.pass.clone(), cast_slice::<_, PanelBlock<S>>(patch.panel));
            let bytes = blocks.end.div_ceil(SPAN_BLOCKS) * size_of::<Span>();
            let rows: [&[Span]; ROWS] = array(
                #[inline(always)]
                |row| cast_slice(&tile.staged(patch.row + row)[..bytes]),
            );
            let mut totals = [[simd.zero(); VECTORS]; BAND_ROWS];
            let mut prefetcher = patch.coming.over(panel.len());
            for (index, block) in blocks.zip(panel) {
                prefetcher.step();
                // SAFETY: every row reaches to the end of the blocks.
                let spans = array(|row| unsafe { rows[row].get_unchecked(index / SPAN_BLOCKS) });
                for part in 0..C::PARTS {
                    add_part::<S, C, ROWS, VECTORS>(
                        simd,
                        &mut totals,
                        spans,
                        [index % SPAN_BLOCKS, part],
                        block,
                    );
                }
            }
            totals
        },
    )
}

/// Multiplies a part of block `at` of each row's span by that part of one block of a panel.
#[inline(always)]
pub(super) fn add_part<S: Simd, C: Codes, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    totals: &mut [[S::Vector; WIDTH]],
    spans: [&Span; ROWS],
    [at, part]: [usize; 2],
    block: &PanelBlock<S, WIDTH>,
) {
    let shifts = &block[SHIFTS + part];
    let mut sums = [[simd.zero(); WIDTH]; ROWS];
    for (sums, span) in sums.iter_mut().zip(&spans) {
        for (sum, &shifts) in sums.iter_mut().zip(shifts) {
            *sum = C::zero_point_term(simd, simd.splat(span.sums[part][at]), shifts);
        }
    }
    let words = WORDS / C::PARTS;
    // With VNNI the sums are 32 bits wide throughout, so the zero points come free as their first value.
    let dots = if S::VNNI { words } else { words.min(C::DOTS) };
    for round in 0..words / dots {
        let mut narrow = if S::VNNI { sums } else { [[simd.zero(); WIDTH]; ROWS] };
        for quad in 0..dots.div_ceil(4) {
            // Written out, as the compiler would leave a loop that works out each word's place.
            let first = part * words + round * dots + 4 * quad;
            add_word::<S, C, ROWS, WIDTH>(simd, &mut narrow, spans, [at, first], block);
            add_word::<S, C, ROWS, WIDTH>(simd, &mut narrow, spans, [at, first + 1], block);
            if dots > 2 {
                add_word::<S, C, ROWS, WIDTH>(simd, &mut narrow, spans, [at, first + 2], block);
                add_word::<S, C, ROWS, WIDTH>(simd, &mut narrow, spans, [at, first + 3], block);
            }
        }
        for row in 0..ROWS {
            for vector in 0..WIDTH {
                let (sum, narrow) = (&mut sums[row][vector], narrow[row][vector]);
                *sum = if S::VNNI { narrow } else { simd.add_i32(C::widen(simd, narrow), *sum) };
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..WIDTH {
            let scales = simd.mul_f32(block[SCALES + part][vector], simd.splat_f32(spans[row].scales[at]));
            let total = simd.mul_add_f32(simd.i32_to_f32(sums[row][vector]), scales, totals[row][vector]);
            totals[row][vector] =
                C::add_offsets(simd, total, simd.splat(spans[row].sums[part][at]), shifts[vector]);
        }
        keep_order(simd, &mut totals[row]);
    }
}

#[inline(always)]
fn add_word<S: Simd, C: Codes, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    sums: &mut [[S::Vector; WIDTH]; ROWS],
    spans: [&Span; ROWS],
    [at, word]: [usize; 2],
    block: &PanelBlock<S, WIDTH>,
) {
    for row in 0..ROWS {
        let codes = simd.splat(spans[row].words[word / 4][at][word % 4]);
        for vector in 0..WIDTH {
            sums[row][vector] = C::dot(simd, sums[row][vector], block[word][vector], codes);
        }
        keep_order(simd, &mut sums[row]);
    }
}

/// Keeps the compiler from starting on later rows early, for which it would have to spill sums.
#[inline(always)]
fn keep_order<S: Simd, const WIDTH: usize>(simd: S, row: &mut [S::Vector; WIDTH]) {
    if S::VNNI {
        for vector in row {
            simd.conceal(vector);
        }
    }
}
