//! Matmuls with float weights. Both operands are widened to F32, so only the sums round.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::batched::Batched;
use super::{Layout, PREFETCH_BYTES, Product, STREAMS, TILE_COLUMNS, TILE_ROWS, Tile};
use crate::get_rows::decode_row;
use crate::scratch::CACHE_LINE;
use crate::simd::{MAX_LANES, Segment, Simd, array};

/// The inputs that one pass over a tile covers. Each pass sums from zero, which keeps rounding errors small.
const PASS_INPUTS: usize = 256;

/// Vectors across a panel.
const VECTORS: usize = 2;

/// A panel's weights for one input, with a column in each lane.
type PanelRow<S> = [<S as Simd>::Vector; VECTORS];

/// A type of weight.
pub(super) trait Float: Pod + Sync {
    /// How many fit a lane.
    const IN_LANE: usize = 4 / size_of::<Self>();

    /// The first vector's worth of `values`, as F32.
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector;

    /// The values in each lane, as F32. Only the first [`Float::IN_LANE`] results count.
    fn split<S: Simd>(simd: S, lanes: S::Vector) -> [S::Vector; 2];
}

impl Float for f32 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.load(values)
    }

    #[inline(always)]
    fn split<S: Simd>(_: S, lanes: S::Vector) -> [S::Vector; 2] {
        [lanes; 2]
    }
}

impl Float for f16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.load_f16(values)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector) -> [S::Vector; 2] {
        simd.f16_pairs(lanes)
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self]) -> S::Vector {
        simd.shift_left(simd.gather(|lane| values[lane].to_bits().into()), 16)
    }

    #[inline(always)]
    fn split<S: Simd>(simd: S, lanes: S::Vector) -> [S::Vector; 2] {
        [simd.shift_left(lanes, 16), simd.and(lanes, simd.splat(-1 << 16))]
    }
}

/// The product of operands whose weights have the type `W`.
pub(super) struct FloatProduct<'a, S, W> {
    simd: S,
    operands: Batched<'a>,
    weight: PhantomData<W>,
}

impl<S: Simd, W: Float> Product for FloatProduct<'_, S, W> {
    fn layout(&self) -> Layout {
        let inputs = self.operands.inputs();
        Layout {
            inputs,
            outputs: self.operands.outputs(),
            // With an odd number of lines, rows do not compete for the same sets of the cache.
            staged_bytes: ((inputs * size_of::<f32>()).div_ceil(CACHE_LINE) | 1) * CACHE_LINE,
            stage_scratch_bytes: 0,
            panel_scratch_bytes: Self::PANEL_BYTES,
            panel_columns: Self::PANEL_COLUMNS,
        }
    }

    fn matrix(&self, row: usize) -> Option<usize> {
        self.operands.matrix(row)
    }

    fn stage(&self, row: usize, staged: &mut [u8], _scratch: &mut [u8]) {
        let (values, padding) = cast_slice_mut(staged).split_at_mut(self.operands.inputs());
        decode_row(self.operands.activation_type(), self.operands.activations(row), values);
        padding.fill(0.0);
    }

    fn multiply_streaming(&self, tile: &mut Tile) {
        self.simd.enter(
            #[inline(always)]
            || {
                for columns in tile.column_streams() {
                    let weights = array(
                        #[inline(always)]
                        |stream| self.row(tile.matrix(), columns[stream]),
                    );
                    for row in 0..tile.height() {
                        let totals = self.dot_rows(weights, cast_slice(tile.staged(row)));
                        for (column, total) in columns.into_iter().zip(totals) {
                            tile.output(row, column)[0] = total;
                        }
                    }
                }
            },
        );
    }

    fn multiply_tiled(&self, tile: &mut Tile, scratch: &mut [u8]) {
        let panels: &mut [PanelRow<S>] = cast_slice_mut(&mut scratch[..Self::PANEL_BYTES]);
        let (inputs, columns) = (self.operands.inputs(), tile.columns().step_by(Self::PANEL_COLUMNS));
        for first in (0..inputs).step_by(PASS_INPUTS) {
            let pass = first..inputs.min(first + PASS_INPUTS);
            for (column, panel) in columns.clone().zip(panels.chunks_exact_mut(PASS_INPUTS)) {
                self.simd.enter(
                    #[inline(always)]
                    || self.pack(tile.matrix(), column, pass.clone(), panel),
                );
            }
            for row in (0..tile.height()).step_by(TILE_ROWS) {
                let multiply = match tile.height() - row {
                    ..=2 => multiply_panel::<S, 2>,
                    3..=4 => multiply_panel::<S, 4>,
                    _ => multiply_panel::<S, TILE_ROWS>,
                };
                for (column, panel) in columns.clone().zip(panels.chunks_exact(PASS_INPUTS)) {
                    multiply(self.simd, tile, [row, column], first, &panel[..pass.len()]);
                }
            }
        }
    }
}

impl<'a, S: Simd, W: Float> FloatProduct<'a, S, W> {
    const PANEL_COLUMNS: usize = VECTORS * S::LANES;
    const PANEL_BYTES: usize = PASS_INPUTS * TILE_COLUMNS * size_of::<f32>();

    pub(super) fn new(simd: S, operands: Batched<'a>) -> Self {
        FloatProduct { simd, operands, weight: PhantomData }
    }

    #[inline(always)]
    fn row(&self, matrix: usize, column: usize) -> &'a [W] {
        self.operands.weights(matrix, column, self.operands.inputs())
    }

    /// The `activations` are padded with zeros to a whole vector.
    #[inline(always)]
    fn dot_rows(&self, weights: [&[W]; STREAMS], activations: &[f32]) -> [f32; STREAMS] {
        let (simd, inputs) = (self.simd, self.operands.inputs());
        let whole = inputs / S::LANES * S::LANES;
        let mut sums = [simd.zero(); STREAMS];
        let [a, b, c, d] = weights;
        let rows = (a.chunks_exact(S::LANES).zip(b.chunks_exact(S::LANES)))
            .zip(c.chunks_exact(S::LANES).zip(d.chunks_exact(S::LANES)));
        for (((a, b), (c, d)), values) in rows.zip(activations.chunks_exact(S::LANES)) {
            let values = simd.load(values);
            for (sum, weights) in sums.iter_mut().zip([a, b, c, d]) {
                simd.prefetch(weights.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES));
                *sum = simd.mul_add_f32(W::load(simd, weights), values, *sum);
            }
        }
        if whole < inputs {
            for (sum, weights) in sums.iter_mut().zip(weights) {
                let rest: [W; MAX_LANES] = padded(&weights[whole..]);
                *sum = simd.mul_add_f32(W::load(simd, &rest), simd.load(&activations[whole..]), *sum);
            }
        }
        let [a, b, c, d] = simd.transpose(sums);
        let totals = simd.add_f32(simd.add_f32(a, b), simd.add_f32(c, d));
        let segments: &[[f32; STREAMS]] = cast_slice(bytes_of(&totals));
        array(|stream| segments.iter().map(|segment| segment[stream]).sum())
    }

    /// Fills `panel` with the weights of `pass`, from `column` on. Columns past the end repeat the last.
    #[inline(always)]
    fn pack(&self, matrix: usize, column: usize, pass: Range<usize>, panel: &mut [PanelRow<S>]) {
        let (simd, last) = (self.simd, self.operands.outputs() - 1);
        let whole = pass.len() / (4 * W::IN_LANE);
        for vector in 0..VECTORS {
            let rows: [&[u8]; MAX_LANES] = array(
                #[inline(always)]
                |lane| {
                    cast_slice(&self.row(matrix, (column + vector * S::LANES + lane).min(last))[pass.clone()])
                },
            );
            let mut packed = panel.chunks_exact_mut(4 * W::IN_LANE);
            for (index, packed) in (0..whole).zip(&mut packed) {
                // One row's line at a time, what the next pass reads or, after the last, the next tile.
                let ahead = if pass.end < self.operands.inputs() { 1 } else { TILE_COLUMNS };
                for row in &rows[index % 4 * S::SEGMENTS..][..S::SEGMENTS] {
                    simd.prefetch(row.as_ptr().wrapping_add(ahead * row.len() + index / 4 * CACHE_LINE));
                }
                self.pack_segments(|lane| rows[lane].as_chunks().0[index], vector, packed);
            }
            if let Some(packed) = packed.next().filter(|_| whole * size_of::<Segment>() < rows[0].len()) {
                let rest: [Segment; MAX_LANES] = array(|lane| padded(rows[lane].as_chunks::<16>().1));
                self.pack_segments(|lane| rest[lane], vector, packed);
            }
        }
    }

    /// Turns one segment of each lane's weights into a panel's rows.
    #[inline(always)]
    fn pack_segments(&self, segment: impl Fn(usize) -> Segment, vector: usize, packed: &mut [PanelRow<S>]) {
        let simd = self.simd;
        let mut rows = [simd.zero(); 4];
        for (lane, row) in rows.iter_mut().enumerate() {
            *row = simd.gather_segments(|at| segment(4 * at + lane));
        }
        for (lanes, packed) in simd.transpose(rows).into_iter().zip(packed.chunks_exact_mut(W::IN_LANE)) {
            for (values, packed) in W::split(simd, lanes).into_iter().zip(packed) {
                packed[vector] = values;
            }
        }
    }
}

/// `values`, followed by zeros.
#[inline(always)]
fn padded<T: Pod, const N: usize>(values: &[T]) -> [T; N] {
    let mut all = [T::zeroed(); N];
    all[..values.len()].copy_from_slice(values);
    all
}

/// Adds the pass from input `first` on to `ROWS` rows of one panel.
fn multiply_panel<S: Simd, const ROWS: usize>(
    simd: S,
    tile: &mut Tile,
    [first_row, column]: [usize; 2],
    first: usize,
    panel: &[PanelRow<S>],
) {
    simd.enter(
        #[inline(always)]
        || {
            let activations: [&[f32]; ROWS] = array(
                #[inline(always)]
                |row| &cast_slice(tile.staged(first_row + row))[first..][..panel.len()],
            );
            let mut sums = [[simd.zero(); VECTORS]; ROWS];
            for (input, weights) in panel.iter().enumerate() {
                for (sums, activations) in sums.iter_mut().zip(&activations) {
                    let value = simd.splat_f32(activations[input]);
                    for (sum, &weights) in sums.iter_mut().zip(weights) {
                        *sum = simd.mul_add_f32(weights, value, *sum);
                    }
                }
            }
            for (row, sums) in (first_row..tile.height()).zip(sums) {
                for (sum, output) in sums.into_iter().zip(tile.output(row, column).chunks_mut(S::LANES)) {
                    simd.store(if first == 0 { sum } else { simd.add_f32(simd.load(output), sum) }, output);
                }
            }
        },
    );
}
