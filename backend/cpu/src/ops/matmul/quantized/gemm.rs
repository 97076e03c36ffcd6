//! The quantized GEMM: packing of weights into panels that have a column in each lane, and the microkernel.

use super::*;
use crate::formats::quants::QuantKind;
use crate::ops::matmul::driver::Tile;
use crate::ops::matmul::gemm::{Accumulators, MR, MicroTile, PanelSource, Panels, write_back};
use crate::simd::math::ROUNDER;

/// The sub-blocks in a K tile. Its panels take 192 KB.
const K_TILE_SUB_BLOCKS: usize = 64;

/// Vectors across a panel.
const VECTORS: usize = 2;

/// One sub-block of a panel: eight words of quants, then two scales and two offsets. Where the activations' sums
/// [carry the rounder](QuantKind::sums_carry_rounder), an offset is what cancels it after scaling.
pub(super) type PanelSubtile<S, const WIDTH: usize = VECTORS> = [[<S as Simd>::Vector; WIDTH]; 12];
const WORDS: usize = 8;
const SCALES_AT: usize = WORDS;
const OFFSETS_AT: usize = WORDS + 2;

/// A K subtile is a sub-block.
pub(super) fn panels<S: Int8Dot, C: QuantKind>(subtiles: usize) -> Panels {
    Panels {
        nr: VECTORS * S::LANES,
        subtiles,
        k_tile_subtiles: K_TILE_SUB_BLOCKS,
        subtile_bytes: size_of::<PanelSubtile<S>>(),
        mr: mr::<S, C>(),
        packing_prefetches: true,
    }
}

impl<S: Int8Dot, F: QuantizedOperands> QuantizedMatmul<S, F> {
    #[inline(always)]
    pub(super) fn pack_panel(&self, source: PanelSource, panel: &mut [PanelSubtile<S>]) {
        let PanelSource { matrix, column, k_tile, next } = source;
        let mut prefetcher = next.spread_over(VECTORS * panel.len());
        for vector in 0..VECTORS {
            let rows = self.rows_from(matrix, column + vector * S::LANES);
            for (index, packed) in (k_tile.start..self.sub_blocks()).zip(panel.iter_mut()) {
                prefetcher.step();
                // SAFETY: the loop ends with the row.
                self.pack_subtile(|lane| unsafe { SubBlockIndex::new(rows[lane], index) }, packed, vector);
            }
        }
    }

    /// The weights of the columns from `column` on. Those past the end repeat the last.
    #[inline(always)]
    pub(super) fn rows_from(&self, matrix: usize, column: usize) -> [F::Row; MAX_LANES] {
        array(|lane| self.operands.row(matrix, (column + lane).min(self.operands.n() - 1)))
    }

    /// Fills one `vector` of a panel's subtile from the `position` of each lane.
    #[inline(always)]
    pub(super) fn pack_subtile<const WIDTH: usize>(
        &self,
        position: impl Fn(usize) -> SubBlockIndex<F::Row>,
        packed: &mut PanelSubtile<S, WIDTH>,
        vector: usize,
    ) {
        let simd = self.simd;
        let mut quants = [[simd.zero(); 2]; 4];
        for (lane, quants) in quants.iter_mut().enumerate() {
            *quants =
                F::Kind::prepare(simd, self.operands.quants(simd, |segment| position(4 * segment + lane)));
        }
        for half in 0..2 {
            for (word, quants) in simd.transpose(array(|lane| quants[lane][half])).into_iter().enumerate() {
                packed[4 * half + word][vector] = quants;
            }
        }
        let scales = self.operands.scales(simd, position);
        for part in 0..F::Kind::SCALES {
            packed[SCALES_AT + part][vector] = scales.scales[part];
            if F::Kind::zero_point::<S>().is_none() {
                packed[OFFSETS_AT + part][vector] = scales.offsets[part];
            } else if F::Kind::sums_carry_rounder::<S>() {
                packed[OFFSETS_AT + part][vector] =
                    simd.mul_f32(scales.scales[part], simd.splat_f32(-ROUNDER));
            }
        }
    }
}

/// Without a dot instruction, multiplying more than nibbles needs spare registers, which leaves room for four rows.
const fn mr<S: Int8Dot, C: QuantKind>() -> usize {
    if !S::HAS_DOT_INSTRUCTION && C::BITS > 4 { 4 } else { MR }
}

pub(super) fn multiply<S: Int8Dot, C: QuantKind>(
    simd: S,
    tile: &mut Tile,
    micro: &MicroTile,
    bias: Option<&[f32]>,
) {
    let acc = match tile.height() - micro.row {
        ..=2 => multiply_rows::<S, C, 2>(simd, tile, micro),
        3..=4 => multiply_rows::<S, C, 4>(simd, tile, micro),
        _ if const { mr::<S, C>() == 4 } => multiply_rows::<S, C, 4>(simd, tile, micro),
        _ => multiply_rows::<S, C, MR>(simd, tile, micro),
    };
    write_back(simd, tile, micro, bias, &acc[..mr::<S, C>()], VECTORS);
}

fn multiply_rows<S: Int8Dot, C: QuantKind, const ROWS: usize>(
    simd: S,
    tile: &Tile,
    micro: &MicroTile,
) -> Accumulators<S, VECTORS> {
    vectorized!(simd, {
        let (subtiles, panel) = (micro.k_tile.clone(), cast_slice::<_, PanelSubtile<S>>(micro.panel));
        let bytes = subtiles.end.div_ceil(SUB_BLOCKS) * size_of::<ActivationBlock>();
        let rows: [&[ActivationBlock]; ROWS] = array(
            #[inline(always)]
            |row| cast_slice(&tile.activations(micro.row + row)[..bytes]),
        );
        let mut acc = [[simd.zero(); VECTORS]; MR];
        let mut prefetcher = micro.next.spread_over(panel.len());
        for (index, subtile) in subtiles.zip(panel) {
            prefetcher.step();
            // SAFETY: every row was sliced to the end of the K tile.
            let x_blocks = array(|row| unsafe { rows[row].get_unchecked(index / SUB_BLOCKS) });
            for part in 0..C::SCALES {
                add_part::<S, C, ROWS, VECTORS>(
                    simd,
                    &mut acc,
                    x_blocks,
                    [index % SUB_BLOCKS, part],
                    subtile,
                );
            }
        }
        acc
    })
}

/// Multiplies one `part` of sub-block `at` of each row's block by that part of a panel's subtile. A part is the quants
/// that share a scale.
#[inline(always)]
pub(super) fn add_part<S: Int8Dot, C: QuantKind, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    acc: &mut [[S::Vector; WIDTH]],
    x_blocks: [&ActivationBlock; ROWS],
    [at, part]: [usize; 2],
    subtile: &PanelSubtile<S, WIDTH>,
) {
    let offsets = &subtile[OFFSETS_AT + part];
    let mut dots = [[simd.zero(); WIDTH]; ROWS];
    for (dots, x_block) in dots.iter_mut().zip(&x_blocks) {
        for (dot, &offsets) in dots.iter_mut().zip(offsets) {
            *dot = C::zero_point_term(simd, simd.splat(x_block.sums[part][at]), offsets);
        }
    }
    let words = WORDS / C::SCALES;
    // Accumulators that are 32 bits wide throughout take the zero points' term for free, as their first value.
    let round_words = if S::I16_ACCUMULATORS { words.min(C::MAX_DOTS) } else { words };
    for round in 0..words / round_words {
        let mut partial = if S::I16_ACCUMULATORS { [[simd.zero(); WIDTH]; ROWS] } else { dots };
        for group in 0..round_words.div_ceil(4) {
            // Unrolled by hand, as the compiler would leave a loop that computes each word's address.
            let first = part * words + round * round_words + 4 * group;
            add_word::<S, C, ROWS, WIDTH>(simd, &mut partial, x_blocks, [at, first], subtile);
            add_word::<S, C, ROWS, WIDTH>(simd, &mut partial, x_blocks, [at, first + 1], subtile);
            if round_words > 2 {
                add_word::<S, C, ROWS, WIDTH>(simd, &mut partial, x_blocks, [at, first + 2], subtile);
                add_word::<S, C, ROWS, WIDTH>(simd, &mut partial, x_blocks, [at, first + 3], subtile);
            }
        }
        for row in 0..ROWS {
            for vector in 0..WIDTH {
                let (dot, partial) = (&mut dots[row][vector], partial[row][vector]);
                *dot =
                    if S::I16_ACCUMULATORS { simd.add_i32(C::widen(simd, partial), *dot) } else { partial };
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..WIDTH {
            let (dot, scale) = (dots[row][vector], subtile[SCALES_AT + part][vector]);
            let x_scale = simd.splat_f32(x_blocks[row].scales[at]);
            let total = if C::sums_carry_rounder::<S>() {
                simd.mul_add_f32(simd.mul_add_f32(dot, scale, offsets[vector]), x_scale, acc[row][vector])
            } else {
                simd.mul_add_f32(simd.i32_to_f32(dot), simd.mul_f32(scale, x_scale), acc[row][vector])
            };
            acc[row][vector] =
                C::add_offsets(simd, total, simd.splat(x_blocks[row].sums[part][at]), offsets[vector]);
        }
        keep_order(simd, &mut acc[row]);
    }
}

#[inline(always)]
fn add_word<S: Int8Dot, C: QuantKind, const ROWS: usize, const WIDTH: usize>(
    simd: S,
    dots: &mut [[S::Vector; WIDTH]; ROWS],
    x_blocks: [&ActivationBlock; ROWS],
    [at, word]: [usize; 2],
    subtile: &PanelSubtile<S, WIDTH>,
) {
    for row in 0..ROWS {
        let quants = simd.splat(x_blocks[row].words[word / 4][at][word % 4]);
        for vector in 0..WIDTH {
            dots[row][vector] = C::dot(simd, dots[row][vector], subtile[word][vector], quants);
        }
        keep_order(simd, &mut dots[row]);
    }
}

/// Keeps the compiler from starting on later rows early, for which it would have to spill accumulators.
#[inline(always)]
fn keep_order<S: Int8Dot, const WIDTH: usize>(simd: S, row: &mut [S::Vector; WIDTH]) {
    if S::HAS_DOT_INSTRUCTION {
        for vector in row {
            simd.black_box(vector);
        }
    }
}
