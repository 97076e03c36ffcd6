//! What every matmul shares: staging activations in bounded scratch, and dealing the output to threads.
//!
//! A row of the output is one row of activations times one matrix of weights. Rows are sorted by matrix,
//! which serves batches and experts alike, and staged a slab at a time. Each run of rows that share a
//! matrix is then cut into tiles. A tile holds whole sums, so no result depends on the cut.

mod batched;
mod block;
pub(super) mod float;
mod float_bands;
pub(super) mod int8;
pub(super) mod prefetch;
pub(super) mod tiled;

use std::iter;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use bytemuck::cast_slice_mut;
use gyre_graph::Error;
use gyre_ops::Signature;

pub(super) use self::batched::plan;
pub(super) use self::block::w4a8;
use self::prefetch::Coming;
use self::tiled::{Panels, Patch};
use super::kernel::{Call, Workspace, memory_cost};
use crate::simd::{MAX_LANES, array};
use crate::threads::{MIN_TASK_COST, Threads};

/// Staged activations take at most this, or one row. Weights are unpacked once per slab, so it holds some
/// hundreds of rows; they are read once per tile, so it should stay in the last-level cache.
const SLAB_BYTES: usize = 8 << 20;

/// How many rows are sorted together.
const WINDOW_ROWS: usize = 1 << 16;

/// Runs of at most this many rows read the weights where they lie, as unpacking would not pay.
const FEW_ROWS: usize = 3;

/// The most output rows that a kernel holds in registers.
pub(crate) const BAND_ROWS: usize = 6;

/// Neighbouring columns that the kernels for few rows take together.
const STREAMS: usize = 4;

/// The work of a matmul's larger phase, for [`Threads`]. With few outputs that is the staging.
fn cost(signature: &Signature) -> usize {
    let (inputs, output) = (signature.inputs(), signature.output());
    let ([_, _, planes, volumes], m, k) = (inputs[0].shape(), output.rows(), inputs[1].width());
    multiply_work((planes * volumes).min(m), m, k, output.width()).max(memory_cost(m.saturating_mul(k)))
}

/// A multiply-add costs about a sixteenth of fetching its weight, and a vector costs the same however few of
/// its lanes are used.
fn multiply_work(matrices: usize, rows: usize, inputs: usize, outputs: usize) -> usize {
    inputs.saturating_mul(outputs.max(MAX_LANES)).saturating_mul(matrices + rows / 16)
}

/// The sizes of a [`Product`]. None is zero.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    /// One staged row, in whole cache lines.
    pub(crate) staged_bytes: usize,
    /// The scratch for [`Product::stage`].
    pub(crate) stage_scratch_bytes: usize,
    /// Runs of at most this many rows go to [`Product::multiply_streaming`].
    pub(crate) few_rows: usize,
    pub(crate) panels: Panels,
}

/// One matmul's operands and kernels.
pub(crate) trait Product: Sync {
    fn layout(&self) -> Layout;

    /// Which matrix of weights gives this output row. With none, the row is zero.
    fn matrix(&self, row: usize) -> Option<usize>;

    /// Writes the activations of an output row in the form that the kernels read.
    fn stage(&self, row: usize, staged: &mut [u8], scratch: &mut [u8]);

    /// Fills a tile of few rows, straight from the weights.
    fn multiply_streaming(&self, tile: &mut Tile);

    /// The bulk of one column's weights, for prefetching.
    fn weights(&self, matrix: usize, column: usize) -> &[u8];

    /// Fills the panel of a `pass` over the columns from `column` on. Those past the end repeat the last. Nothing is
    /// `coming` unless the panels say that packing prefetches.
    fn pack(&self, matrix: usize, column: usize, pass: Range<usize>, panel: &mut [u8], coming: Coming);

    /// Adds a patch to the tile's output.
    fn multiply_patch(&self, tile: &mut Tile, patch: &Patch);
}

type Row = (usize, usize);

/// An output that threads write through disjoint [`Tile`]s.
struct SharedOutput<'a> {
    values: NonNull<[f32]>,
    width: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the values are reached only through tiles, and no two tiles overlap.
unsafe impl Sync for SharedOutput<'_> {}

/// One thread's rectangle of the output, with the staged activations of its rows.
pub(crate) struct Tile<'a> {
    output: &'a SharedOutput<'a>,
    rows: &'a [Row],
    columns: Range<usize>,
    staged: &'a [u8],
    pub(crate) staged_bytes: usize,
}

impl<'a> Tile<'a> {
    #[inline(always)]
    fn matrix(&self) -> usize {
        self.rows[0].0
    }

    #[inline(always)]
    fn height(&self) -> usize {
        self.rows.len()
    }

    #[inline(always)]
    fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// A row's activations. Rows past the end repeat the last, so that kernels can run at full height.
    #[inline(always)]
    fn staged(&self, row: usize) -> &'a [u8] {
        &self.staged[row.min(self.height() - 1) * self.staged_bytes..][..self.staged_bytes]
    }

    /// A row's results from `column` to the tile's edge.
    #[inline(always)]
    fn output(&mut self, row: usize, column: usize) -> &mut [f32] {
        let start = self.rows[row].1 * self.output.width + self.columns.start;
        let width = self.columns.len();
        assert!(start + width <= self.output.values.len());
        // SAFETY: the range is in bounds and inside this tile, which `&mut self` holds alone.
        let row =
            unsafe { NonNull::slice_from_raw_parts(self.output.values.cast().add(start), width).as_mut() };
        &mut row[(column - self.columns.start).min(width)..]
    }

    /// Every column, in sets of neighbours. The last column may repeat.
    #[inline(always)]
    fn column_sets(&self) -> impl Iterator<Item = [usize; STREAMS]> + use<> {
        let Range { start, end } = self.columns();
        (start..end).step_by(STREAMS).map(move |first| array(|at| (first + at).min(end - 1)))
    }

    /// Writes a row's results for one of the [`Tile::column_sets`].
    #[inline(always)]
    fn put(&mut self, row: usize, [first, ..]: [usize; STREAMS], results: [f32; STREAMS]) {
        let output = self.output(row, first);
        match output.first_chunk_mut() {
            Some(whole) => *whole = results,
            None => output.iter_mut().zip(results).for_each(|(output, result)| *output = result),
        }
    }
}

/// Computes every row of `output`.
pub(super) fn run(
    product: &dyn Product,
    Call { operands, threads, workspace, .. }: Call,
) -> Result<(), Error> {
    let output: &mut [f32] = cast_slice_mut(operands.output);
    let layout = product.layout();
    let height = output.len() / layout.outputs;
    for first in (0..height).step_by(WINDOW_ROWS) {
        let Workspace { sorted_rows: rows, buffer: slab } = workspace;
        rows.clear();
        for index in first..height.min(first + WINDOW_ROWS) {
            match product.matrix(index) {
                Some(matrix) => rows.push((matrix, index)),
                None => output[index * layout.outputs..][..layout.outputs].fill(0.0),
            }
        }
        rows.sort_unstable();

        let slabs = rows.len().div_ceil((SLAB_BYTES / layout.staged_bytes).max(1)).max(1);
        for rows in rows.chunks(rows.len().div_ceil(slabs).max(1)) {
            slab.reserve(rows.len() * layout.staged_bytes)?;
            stage(product, threads, rows, slab.bytes())?;
            multiply(product, threads, rows, slab.bytes(), output)?;
        }
    }
    Ok(())
}

fn stage(product: &dyn Product, threads: &mut Threads, rows: &[Row], slab: &mut [u8]) -> Result<(), Error> {
    let layout = product.layout();
    let cost = memory_cost(rows.len() * layout.inputs);
    let height = rows.len().div_ceil(threads.task_count(cost));
    let tasks = rows.chunks(height).zip(slab.chunks_mut(height * layout.staged_bytes));
    threads.for_each(cost, layout.stage_scratch_bytes, tasks, |(rows, staged), scratch| {
        for (row, staged) in rows.iter().zip(staged.chunks_mut(layout.staged_bytes)) {
            product.stage(row.1, staged, scratch);
        }
    })
}

/// `rows` are sorted and distinct, which makes the tiles disjoint.
fn multiply(
    product: &dyn Product,
    threads: &mut Threads,
    rows: &[Row],
    slab: &[u8],
    output: &mut [f32],
) -> Result<(), Error> {
    let layout = product.layout();
    let Layout { inputs, outputs, staged_bytes, .. } = layout;
    let runs = rows.chunk_by(|a, b| a.0 == b.0);
    let matrices = runs.clone().count();
    let cost = multiply_work(matrices, rows.len(), inputs, outputs);
    let thread_count = threads.thread_count(cost);
    let tiled = runs.clone().any(|run| run.len() > layout.few_rows);
    // Each cut across the rows unpacks the weights again, so it is made only for want of columns.
    let strips =
        (threads.task_count(cost) / 2).div_ceil(matrices * outputs.div_ceil(layout.panels.columns)).max(1);
    let narrowest =
        (matrices * outputs).div_ceil(thread_count * (cost / thread_count / MIN_TASK_COST).max(1));

    let output = &SharedOutput { values: NonNull::from(output), width: outputs, borrow: PhantomData };
    let mut rest = slab;
    let tasks = runs.zip((0..matrices).rev()).flat_map(move |(run, later_runs)| {
        let staged;
        (staged, rest) = rest.split_at(run.len() * staged_bytes);
        let tiled = run.len() > layout.few_rows;
        // Streaming kernels go by the height of their tile, which therefore must not depend on the threads.
        let height = if tiled { run.len().div_ceil(strips).next_multiple_of(BAND_ROWS) } else { run.len() };
        let granule = match run.len() {
            _ if tiled => layout.panels.columns,
            ..FEW_ROWS => STREAMS,
            _ => MAX_LANES,
        };
        let strips = run.chunks(height).zip(staged.chunks(height * staged_bytes));
        let later_strips = (0..strips.len()).rev();
        strips.zip(later_strips).flat_map(move |((rows, staged), later_strips)| {
            let later = (later_runs + later_strips) * outputs;
            cut(outputs, move |left| {
                ((left + later) / (2 * thread_count)).max(narrowest).next_multiple_of(granule)
            })
            .map(move |columns| (Tile { output, rows, columns, staged, staged_bytes }, tiled))
        })
    });
    let scratch_bytes = if tiled { layout.panels.scratch_bytes() } else { 0 };
    threads.for_each(cost, scratch_bytes, tasks, |(mut tile, tiled), scratch| match tiled {
        true => tiled::multiply(product, layout, &mut tile, scratch),
        false => product.multiply_streaming(&mut tile),
    })
}

/// Cuts `0..count` into ranges whose `width` follows from how much is left. Wide tiles first keep memory streaming,
/// and narrow ones last let the threads end together.
fn cut(count: usize, width: impl Fn(usize) -> usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    iter::from_fn(move || {
        let start = end;
        end = count.min(start + width(count - start));
        (start < count).then_some(start..end)
    })
}
