//! What every matmul shares: packing activations into a bounded buffer, and splitting the output among threads.
//!
//! An output row is one row of activations times one weight matrix. Rows are sorted by matrix, which serves batches and
//! experts alike, and are packed a bufferful at a time. Each group of rows with one matrix is then split into tiles. A
//! tile covers all of K, so no result depends on the split.

use std::iter;
use std::marker::PhantomData;
use std::ptr::NonNull;

use super::gemm::{MR, MicroTile, PanelSource, Panels};
use super::*;
use crate::threads::MIN_TASK_COST;

/// Packed activations take at most this, or one row. Weights are packed once per bufferful, so it holds some hundreds
/// of rows. It is read once per tile, so it should stay in the last-level cache.
const MAX_PACKED_BYTES: usize = 8 << 20;

/// How many rows are sorted together.
const SORT_ROWS: usize = 1 << 16;

/// Up to this many rows, every type reads its weights in place, as packing them would not pay.
pub(super) const GEMV_ROWS: usize = 3;

/// The cost of a matmul's larger phase. With a small N that is packing the activations.
pub(super) fn cost(signature: &Signature) -> usize {
    let (descs, output) = (signature.inputs(), signature.output());
    let ([_, _, planes, volumes], m, k) = (descs[0].shape(), output.rows(), descs[1].width());
    multiply_cost((planes * volumes).min(m), m, k, output.width()).max(memory_cost(m.saturating_mul(k)))
}

/// A multiply-add costs about a sixteenth of fetching its weight, and a vector costs the same however few of
/// its lanes are used.
fn multiply_cost(matrices: usize, m: usize, k: usize, n: usize) -> usize {
    k.saturating_mul(n.max(MAX_LANES)).saturating_mul(matrices + m / 16)
}

/// The sizes and the blocking of a [`Matmul`]. No size is zero.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) k: usize,
    pub(crate) n: usize,
    /// One packed row of activations, in whole cache lines.
    pub(crate) packed_row_bytes: usize,
    /// The scratch for [`Matmul::pack_activations`].
    pub(crate) pack_scratch_bytes: usize,
    /// Groups of at most this many rows go to [`Matmul::gemv`].
    pub(crate) max_gemv_rows: usize,
    pub(crate) panels: Panels,
}

/// One matmul's operands and kernels.
pub(crate) trait Matmul: Sync {
    fn layout(&self) -> Layout;

    /// The weight matrix of this output row. With none, the row is zero.
    fn matrix(&self, row: usize) -> Option<usize>;

    /// Writes the activations of an output row in the form that the kernels read.
    fn pack_activations(&self, row: usize, packed: &mut [u8], scratch: &mut [u8]);

    /// Computes a tile with a small M, reading the weights in place.
    fn gemv(&self, tile: &mut Tile);

    /// The bulk of one output column's weights, for prefetching.
    fn weight_bytes(&self, matrix: usize, column: usize) -> &[u8];

    fn pack_weights(&self, source: PanelSource, panel: &mut [u8]);

    /// Adds the products of one K tile to a micro-tile of the output.
    fn microkernel(&self, tile: &mut Tile, micro: &MicroTile);
}

/// A weight matrix and an output row.
type Row = (usize, usize);

/// An output that threads write through disjoint [`Tile`]s. The alignment and range checks of `SharedOperands` would
/// make the GEMV kernels spill registers.
struct SharedOutput<'a> {
    values: NonNull<[f32]>,
    width: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the values are reached only through tiles, and no two tiles overlap.
unsafe impl Sync for SharedOutput<'_> {}

/// One thread's rectangle of the output, with the packed activations of its rows.
pub(crate) struct Tile<'a> {
    output: &'a SharedOutput<'a>,
    rows: &'a [Row],
    columns: Range<usize>,
    packed: &'a [u8],
    pub(crate) packed_row_bytes: usize,
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub(super) fn matrix(&self) -> usize {
        self.rows[0].0
    }

    /// The index in the whole output of the tile's `row`.
    #[inline(always)]
    pub(super) fn row_index(&self, row: usize) -> usize {
        self.rows[row].1
    }

    #[inline(always)]
    pub(super) fn height(&self) -> usize {
        self.rows.len()
    }

    #[inline(always)]
    pub(super) fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// A row's packed activations. Rows past the end repeat the last, so that kernels can run at full height.
    #[inline(always)]
    pub(super) fn activations(&self, row: usize) -> &'a [u8] {
        &self.packed[row.min(self.height() - 1) * self.packed_row_bytes..][..self.packed_row_bytes]
    }

    /// A row's results from `column` to the tile's edge.
    #[inline(always)]
    pub(super) fn output(&mut self, row: usize, column: usize) -> &mut [f32] {
        let start = self.row_index(row) * self.output.width + self.columns.start;
        let width = self.columns.len();
        assert!(start + width <= self.output.values.len());
        // SAFETY: the range is in bounds and inside this tile, which `&mut self` holds alone.
        let row =
            unsafe { NonNull::slice_from_raw_parts(self.output.values.cast().add(start), width).as_mut() };
        &mut row[(column - self.columns.start).min(width)..]
    }

    /// Every column, in groups of neighbours. The last column may repeat.
    #[inline(always)]
    pub(super) fn column_groups(&self) -> impl Iterator<Item = [usize; GEMV_COLUMNS]> + use<> {
        let Range { start, end } = self.columns();
        (start..end).step_by(GEMV_COLUMNS).map(move |first| array(|at| (first + at).min(end - 1)))
    }

    /// Writes a row's results for one of the [`Tile::column_groups`].
    #[inline(always)]
    pub(super) fn store(
        &mut self,
        row: usize,
        [first, ..]: [usize; GEMV_COLUMNS],
        results: [f32; GEMV_COLUMNS],
    ) {
        let output = self.output(row, first);
        match output.first_chunk_mut() {
            Some(whole) => *whole = results,
            None => output.iter_mut().zip(results).for_each(|(output, result)| *output = result),
        }
    }
}

/// Computes the whole output.
pub(in crate::ops) fn run(
    matmul: &dyn Matmul,
    Call { operands, threads, workspace, .. }: Call,
) -> Result<(), Error> {
    let output: &mut [f32] = cast_slice_mut(operands.output);
    let layout = matmul.layout();
    let m = output.len() / layout.n;
    for first in (0..m).step_by(SORT_ROWS) {
        let Workspace { sorted_rows: rows, buffer } = workspace;
        rows.clear();
        for index in first..m.min(first + SORT_ROWS) {
            match matmul.matrix(index) {
                Some(matrix) => rows.push((matrix, index)),
                None => output[index * layout.n..][..layout.n].fill(0.0),
            }
        }
        rows.sort_unstable();

        let batches = rows.len().div_ceil((MAX_PACKED_BYTES / layout.packed_row_bytes).max(1)).max(1);
        for rows in rows.chunks(rows.len().div_ceil(batches).max(1)) {
            let bytes = rows.len() * layout.packed_row_bytes;
            buffer.reserve(bytes)?;
            let (packed, cost) = (&mut buffer.bytes()[..bytes], memory_cost(rows.len() * layout.k));
            threads.for_each_row(
                cost,
                layout.pack_scratch_bytes,
                (packed, layout.packed_row_bytes),
                |at, packed, scratch| {
                    matmul.pack_activations(rows[at].1, packed, scratch);
                },
            )?;
            multiply(matmul, threads, rows, packed, output)?;
        }
    }
    Ok(())
}

/// `rows` are sorted and distinct, which makes the tiles disjoint.
fn multiply(
    matmul: &dyn Matmul,
    threads: &mut Threads,
    rows: &[Row],
    buffer: &[u8],
    output: &mut [f32],
) -> Result<(), Error> {
    let layout = matmul.layout();
    let Layout { k, n, packed_row_bytes, .. } = layout;
    let groups = rows.chunk_by(|a, b| a.0 == b.0);
    let matrices = groups.clone().count();
    let cost = multiply_cost(matrices, rows.len(), k, n);
    let thread_count = threads.thread_count(cost);
    let is_gemm = groups.clone().any(|group| group.len() > layout.max_gemv_rows);
    // Each split along M packs the weights again, so it is made only when N gives too few tasks.
    let strips = (threads.task_count(cost) / 2).div_ceil(matrices * n.div_ceil(layout.panels.nr)).max(1);
    let min_width = (matrices * n).div_ceil(thread_count * (cost / thread_count / MIN_TASK_COST).max(1));

    let output = &SharedOutput { values: NonNull::from(output), width: n, borrow: PhantomData };
    let mut rest = buffer;
    let tasks = groups.zip((0..matrices).rev()).flat_map(move |(group, later_groups)| {
        let packed;
        (packed, rest) = rest.split_at(group.len() * packed_row_bytes);
        let is_gemm = group.len() > layout.max_gemv_rows;
        // The height of a tile selects the GEMV kernel, so it must not depend on the number of threads.
        let height = if is_gemm { group.len().div_ceil(strips).next_multiple_of(MR) } else { group.len() };
        let multiple = match group.len() {
            _ if is_gemm => layout.panels.nr,
            ..GEMV_ROWS => GEMV_COLUMNS,
            _ => MAX_LANES,
        };
        let strips = group.chunks(height).zip(packed.chunks(height * packed_row_bytes));
        let later_strips = (0..strips.len()).rev();
        strips.zip(later_strips).flat_map(move |((rows, packed), later_strips)| {
            let later = (later_groups + later_strips) * n;
            split(n, move |left| {
                ((left + later) / (2 * thread_count)).max(min_width).next_multiple_of(multiple)
            })
            .map(move |columns| (Tile { output, rows, columns, packed, packed_row_bytes }, is_gemm))
        })
    });
    let scratch_bytes = if is_gemm { layout.panels.scratch_bytes() } else { 0 };
    threads.for_each(cost, scratch_bytes, tasks, |(mut tile, is_gemm), scratch| match is_gemm {
        true => gemm::multiply(matmul, layout, &mut tile, scratch),
        false => matmul.gemv(&mut tile),
    })
}

/// Splits `0..count` into ranges whose `width` follows from how much is left, as in guided scheduling. Wide tiles first
/// keep memory streaming, and narrow ones last let the threads end together.
fn split(count: usize, width: impl Fn(usize) -> usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    iter::from_fn(move || {
        let start = end;
        end = count.min(start + width(count - start));
        (start < count).then_some(start..end)
    })
}
