//! The walk over a tile of many rows, and the kernel of the products that only add as they go.
//!
//! Weights are unpacked into *panels*, which have a column in each lane. A *pass* is as many inputs as let the panels
//! of a group of columns stay in the second-level cache. Each *band* of a few rows then runs against each panel, with
//! its sums in registers. Between passes the sums rest in the output.

use std::ops::Range;

use bytemuck::cast_slice;

use super::prefetch::Coming;
use super::{BAND_ROWS, Layout, Product, Tile};
use crate::simd::{Simd, array};

/// The columns that are unpacked together. Every kernel's panel width divides it.
const GROUP_COLUMNS: usize = 64;

/// The most vectors across a panel.
pub(crate) const MAX_VECTORS: usize = 4;

/// The words of activations that [`dot_panel`] takes at a time.
pub(crate) const STEP_WORDS: usize = 4;

/// A band's results for one panel.
pub(crate) type Sums<S, const VECTORS: usize = MAX_VECTORS> = [[<S as Simd>::Vector; VECTORS]; BAND_ROWS];

/// How a product unpacks its weights.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub(crate) columns: usize,
    /// A row of weights is so many steps, which the product defines.
    pub(crate) steps: usize,
    /// The most steps in a pass.
    pub(crate) pass_steps: usize,
    /// One step of one panel.
    pub(crate) step_bytes: usize,
    pub(crate) band_rows: usize,
    /// Whether packing takes a share of the prefetches, as it should where it may take longer than the bands.
    pub(crate) packing_prefetches: bool,
}

impl Panels {
    pub(crate) fn scratch_bytes(&self) -> usize {
        self.steps.min(self.pass_steps) * self.step_bytes * (GROUP_COLUMNS / self.columns)
    }
}

/// Where a band meets a panel.
pub(crate) struct Patch<'a> {
    pub(crate) row: usize,
    pub(crate) column: usize,
    /// In steps.
    pub(crate) pass: Range<usize>,
    pub(crate) panel: &'a [u8],
    pub(crate) coming: Coming<'a>,
}

pub(crate) fn multiply(
    product: &dyn Product,
    Layout { panels, .. }: Layout,
    tile: &mut Tile,
    scratch: &mut [u8],
) {
    let (matrix, Range { start, end }, steps) = (tile.matrix(), tile.columns(), panels.steps);
    let pass_steps = steps.div_ceil(steps.div_ceil(panels.pass_steps));
    let passes = (0..steps).step_by(pass_steps).map(|first| first..steps.min(first + pass_steps));
    let groups = (start..end).step_by(GROUP_COLUMNS).map(|first| first..end.min(first + GROUP_COLUMNS));
    let mut rounds =
        groups.flat_map(|group| passes.clone().map(move |pass| (group.clone(), pass))).peekable();
    // Columns past the group's end have no bytes.
    let weights_of = |(group, pass): &(Range<usize>, Range<usize>)| -> [&[u8]; GROUP_COLUMNS] {
        array(|at| {
            let weights = group.clone().nth(at).map_or(&[][..], |column| product.weights(matrix, column));
            &weights[weights.len() * pass.start / steps..weights.len() * pass.end / steps]
        })
    };
    rounds.peek().inspect(|first| Coming(&weights_of(first)).over(1).step());
    while let Some((group, pass)) = rounds.next() {
        let (columns, panel_bytes) = (group.step_by(panels.columns), pass.len() * panels.step_bytes);
        let (bands, coming) = ((0..tile.height()).step_by(panels.band_rows), rounds.peek().map(weights_of));
        let share =
            GROUP_COLUMNS.div_ceil((bands.len() + usize::from(panels.packing_prefetches)) * columns.len());
        let mut shares = coming.iter().flat_map(|coming| coming.chunks(share).map(Coming));
        for (column, panel) in columns.clone().zip(scratch.chunks_exact_mut(panel_bytes)) {
            let coming = panels.packing_prefetches.then(|| shares.next()).flatten().unwrap_or_default();
            product.pack(matrix, column, pass.clone(), panel, coming);
        }
        for row in bands {
            for (column, panel) in columns.clone().zip(scratch.chunks_exact(panel_bytes)) {
                let coming = shares.next().unwrap_or_default();
                product.multiply_patch(tile, &Patch { row, column, pass: pass.clone(), panel, coming });
            }
        }
    }
}

/// A multiply-add of lanes.
pub(crate) trait Dot {
    fn dot<S: Simd>(simd: S, sums: S::Vector, weights: S::Vector, words: S::Vector) -> S::Vector;
}

/// Vectors across a panel for [`dot_panel`]. With six rows, the sums take three quarters of the registers.
pub(crate) const fn vectors<S: Simd>() -> usize {
    S::REGISTERS / 8
}

/// Multiplies a panel, which has [`vectors`] for each word, by the band's staged words from `first_word` on.
pub(crate) fn dot_panel<S: Simd, D: Dot>(simd: S, tile: &Tile, patch: &Patch, first_word: usize) -> Sums<S> {
    match tile.height() - patch.row {
        ..=2 => dot_rows::<S, D, 2>(simd, tile, patch, first_word),
        3..=4 => dot_rows::<S, D, 4>(simd, tile, patch, first_word),
        _ => dot_rows::<S, D, BAND_ROWS>(simd, tile, patch, first_word),
    }
}

fn dot_rows<S: Simd, D: Dot, const ROWS: usize>(
    simd: S,
    tile: &Tile,
    patch: &Patch,
    first_word: usize,
) -> Sums<S> {
    simd.enter(
        #[inline(always)]
        || {
            let vectors = const { vectors::<S>() };
            let steps = cast_slice::<_, S::Vector>(patch.panel).chunks_exact(STEP_WORDS * vectors);
            let (count, ahead) = (steps.len(), BAND_ROWS * tile.staged_bytes);
            let rows: [&[[[u8; 4]; STEP_WORDS]]; ROWS] = array(
                #[inline(always)]
                |row| &tile.staged(patch.row + row).as_chunks().0[first_word..].as_chunks().0[..count],
            );
            let mut sums = [[simd.zero(); MAX_VECTORS]; BAND_ROWS];
            let mut prefetcher = patch.coming.over(count);
            for (step, weights) in (0..count).zip(steps) {
                prefetcher.step();
                for row in &rows {
                    simd.prefetch(row[step].as_ptr().cast::<u8>().wrapping_add(ahead));
                }
                for word in 0..STEP_WORDS {
                    for (sums, row) in sums.iter_mut().zip(&rows) {
                        let words = simd.splat(i32::from_ne_bytes(row[step][word]));
                        for vector in 0..vectors {
                            sums[vector] =
                                D::dot(simd, sums[vector], weights[word * vectors + vector], words);
                        }
                    }
                }
            }
            sums
        },
    )
}

/// Adds the first `vectors` of each row of F32 `sums` to the output, or in the first pass to the matrix's `bias`.
pub(crate) fn settle<S: Simd, const VECTORS: usize>(
    simd: S,
    tile: &mut Tile,
    patch: &Patch,
    bias: Option<&[f32]>,
    sums: &[[S::Vector; VECTORS]],
    vectors: usize,
) {
    simd.enter(
        #[inline(always)]
        || {
            for (row, sums) in (patch.row..tile.height()).zip(sums) {
                let (output, sums) = (tile.output(row, patch.column), cast_slice::<_, f32>(&sums[..vectors]));
                match bias {
                    _ if patch.pass.start > 0 => combine(simd, output, sums, None),
                    Some(bias) => combine(simd, output, sums, Some(&bias[patch.column..])),
                    None => combine(simd, output, sums, Some(&[0.0; GROUP_COLUMNS])),
                }
            }
        },
    );
}

/// Makes `output` the total of `sums` and of `start`, or without that of `sums` and itself.
#[inline(always)]
fn combine<S: Simd>(simd: S, output: &mut [f32], sums: &[f32], start: Option<&[f32]>) {
    for first in (0..sums.len().min(output.len())).step_by(S::LANES) {
        let earlier = simd.load(&start.unwrap_or(output)[first..]);
        simd.store(simd.add_f32(simd.load(&sums[first..][..S::LANES]), earlier), &mut output[first..]);
    }
}
