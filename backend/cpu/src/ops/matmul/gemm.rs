//! GEMM's cache blocking of one tile, and the microkernel for the types that need no scaling along K.
//!
//! As in BLIS, weights are packed into *panels*, which have a column in each lane. A *K tile* is as much of K as lets
//! the panels of [`NC`] columns stay in L2, and consists of *subtiles*, whose size the matmul defines. The microkernel
//! multiplies up to [`MR`] rows by one panel, with its accumulators in registers. Between K tiles the partial results
//! are kept in the output.

use super::driver::{Layout, Matmul, Tile};
use super::*;
use crate::formats::prefetch::NextWeights;
use crate::simd::prefetch_l1;

/// The most rows in a micro-tile.
pub(crate) const MR: usize = 6;

/// The columns that are packed together. Every kernel's panel width divides it.
const NC: usize = 64;

/// The most vectors across a panel.
pub(crate) const MAX_VECTORS: usize = 4;

/// The 32-bit words of activations in a subtile of [`dot_panel`].
pub(crate) const SUBTILE_WORDS: usize = 4;

/// The results of one micro-tile.
pub(crate) type Accumulators<S, const VECTORS: usize = MAX_VECTORS> = [[<S as Simd>::Vector; VECTORS]; MR];

/// How a matmul packs its weights.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    /// Columns in a panel.
    pub(crate) nr: usize,
    /// The subtiles in all of K.
    pub(crate) subtiles: usize,
    /// The most subtiles in a K tile.
    pub(crate) k_tile_subtiles: usize,
    /// One subtile of one panel.
    pub(crate) subtile_bytes: usize,
    /// Rows in a micro-tile.
    pub(crate) mr: usize,
    /// Whether packing issues a share of the prefetches, as it should where it may take longer than the microkernels.
    pub(crate) packing_prefetches: bool,
}

impl Panels {
    /// The panels of [`dot_panel`], for rows of so many `words`.
    pub(crate) fn of_words<S: Simd>(words: usize, subtile_words: usize, k_tile_words: usize) -> Self {
        Panels {
            nr: vectors::<S>() * S::LANES,
            subtiles: words.div_ceil(subtile_words),
            k_tile_subtiles: k_tile_words / subtile_words,
            subtile_bytes: subtile_words * vectors::<S>() * S::BYTES,
            mr: MR,
            packing_prefetches: false,
        }
    }

    pub(crate) fn scratch_bytes(&self) -> usize {
        self.subtiles.min(self.k_tile_subtiles) * self.subtile_bytes * (NC / self.nr)
    }
}

/// The weights that go into a panel: a K tile of the columns from `column` on. Those past the end repeat the last.
pub(crate) struct PanelSource<'a> {
    pub(crate) matrix: usize,
    pub(crate) column: usize,
    /// In subtiles.
    pub(crate) k_tile: Range<usize>,
    /// Empty unless [`Panels::packing_prefetches`] is set.
    pub(crate) next: NextWeights<'a>,
}

/// The arguments of a microkernel: the micro-tile's first row and column, and its panel.
pub(crate) struct MicroTile<'a> {
    pub(crate) row: usize,
    pub(crate) column: usize,
    /// In subtiles.
    pub(crate) k_tile: Range<usize>,
    pub(crate) panel: &'a [u8],
    pub(crate) next: NextWeights<'a>,
}

pub(crate) fn multiply(
    matmul: &dyn Matmul,
    Layout { panels, .. }: Layout,
    tile: &mut Tile,
    scratch: &mut [u8],
) {
    let (matrix, Range { start, end }, subtiles) = (tile.matrix(), tile.columns(), panels.subtiles);
    let k_tile_subtiles = subtiles.div_ceil(subtiles.div_ceil(panels.k_tile_subtiles));
    let k_tiles =
        (0..subtiles).step_by(k_tile_subtiles).map(|first| first..subtiles.min(first + k_tile_subtiles));
    let groups = (start..end).step_by(NC).map(|first| first..end.min(first + NC));
    let mut blocks =
        groups.flat_map(|group| k_tiles.clone().map(move |k_tile| (group.clone(), k_tile))).peekable();
    // Columns past the group's end have no bytes.
    let weights_of = |(group, k_tile): &(Range<usize>, Range<usize>)| -> [&[u8]; NC] {
        array(|at| {
            let weights = group.clone().nth(at).map_or(&[][..], |column| matmul.weight_bytes(matrix, column));
            &weights[weights.len() * k_tile.start / subtiles..weights.len() * k_tile.end / subtiles]
        })
    };
    blocks.peek().inspect(|first| NextWeights(&weights_of(first)).spread_over(1).step());
    while let Some((group, k_tile)) = blocks.next() {
        let (columns, panel_bytes) = (group.step_by(panels.nr), k_tile.len() * panels.subtile_bytes);
        let (micro_rows, next) = ((0..tile.height()).step_by(panels.mr), blocks.peek().map(weights_of));
        let share = NC.div_ceil((micro_rows.len() + usize::from(panels.packing_prefetches)) * columns.len());
        let mut shares = next.iter().flat_map(|next| next.chunks(share).map(NextWeights));
        for (column, panel) in columns.clone().zip(scratch.chunks_exact_mut(panel_bytes)) {
            let next = panels.packing_prefetches.then(|| shares.next()).flatten().unwrap_or_default();
            matmul.pack_weights(PanelSource { matrix, column, k_tile: k_tile.clone(), next }, panel);
        }
        for row in micro_rows {
            for (column, panel) in columns.clone().zip(scratch.chunks_exact(panel_bytes)) {
                let next = shares.next().unwrap_or_default();
                matmul.microkernel(tile, &MicroTile { row, column, k_tile: k_tile.clone(), panel, next });
            }
        }
    }
}

/// A multiply-add of 32-bit lanes.
pub(crate) trait Dot<S: Simd> {
    fn dot(simd: S, acc: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector;
}

/// Vectors across a panel for [`dot_panel`]. With six rows, the accumulators take three quarters of the registers.
pub(crate) const fn vectors<S: Simd>() -> usize {
    S::REGISTERS / 8
}

/// Multiplies a panel, which has [`vectors`] for each word, by the rows' packed words from `first_word` on.
pub(crate) fn dot_panel<S: Simd, D: Dot<S>>(
    simd: S,
    tile: &Tile,
    micro: &MicroTile,
    first_word: usize,
) -> Accumulators<S> {
    match tile.height() - micro.row {
        ..=2 => dot_rows::<S, D, 2>(simd, tile, micro, first_word),
        3..=4 => dot_rows::<S, D, 4>(simd, tile, micro, first_word),
        _ => dot_rows::<S, D, MR>(simd, tile, micro, first_word),
    }
}

fn dot_rows<S: Simd, D: Dot<S>, const ROWS: usize>(
    simd: S,
    tile: &Tile,
    micro: &MicroTile,
    first_word: usize,
) -> Accumulators<S> {
    vectorized!(simd, {
        let vectors = const { vectors::<S>() };
        let subtiles = cast_slice::<_, S::Vector>(micro.panel).chunks_exact(SUBTILE_WORDS * vectors);
        let (count, ahead) = (subtiles.len(), MR * tile.packed_row_bytes);
        let rows: [&[[[u8; 4]; SUBTILE_WORDS]]; ROWS] = array(
            #[inline(always)]
            |row| &tile.activations(micro.row + row).as_chunks().0[first_word..].as_chunks().0[..count],
        );
        let mut acc = [[simd.zero(); MAX_VECTORS]; MR];
        let mut prefetcher = micro.next.spread_over(count);
        for (subtile, weights) in (0..count).zip(subtiles) {
            prefetcher.step();
            for row in &rows {
                prefetch_l1(row[subtile].as_ptr().cast::<u8>().wrapping_add(ahead));
            }
            for word in 0..SUBTILE_WORDS {
                for (acc, row) in acc.iter_mut().zip(&rows) {
                    let words = simd.splat(i32::from_ne_bytes(row[subtile][word]));
                    for vector in 0..vectors {
                        acc[vector] = D::dot(simd, acc[vector], weights[word * vectors + vector], words);
                    }
                }
            }
        }
        acc
    })
}

/// Adds the first `vectors` of each row of F32 `acc` to the output, or in the first K tile to the matrix's `bias`.
pub(crate) fn write_back<S: Simd, const VECTORS: usize>(
    simd: S,
    tile: &mut Tile,
    micro: &MicroTile,
    bias: Option<&[f32]>,
    acc: &[[S::Vector; VECTORS]],
    vectors: usize,
) {
    vectorized!(simd, {
        for (row, acc) in (micro.row..tile.height()).zip(acc) {
            let (output, acc) = (tile.output(row, micro.column), cast_slice::<_, f32>(&acc[..vectors]));
            match bias {
                _ if micro.k_tile.start > 0 => add_or_store(simd, output, acc, None),
                Some(bias) => add_or_store(simd, output, acc, Some(&bias[micro.column..])),
                None => add_or_store(simd, output, acc, Some(&[0.0; NC])),
            }
        }
    });
}

/// Sets `output` to `acc + start`, or without a `start` adds `acc` to it.
#[inline(always)]
fn add_or_store<S: Simd>(simd: S, output: &mut [f32], acc: &[f32], start: Option<&[f32]>) {
    for first in (0..acc.len().min(output.len())).step_by(S::LANES) {
        let previous = simd.load(&start.unwrap_or(output)[first..]);
        simd.store(simd.add_f32(simd.load(&acc[first..][..S::LANES]), previous), &mut output[first..]);
    }
}
