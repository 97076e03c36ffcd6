//! Flash attention. A task takes the query rows that share a KV head through one split of the keys.
//!
//! The split into tasks follows from the shapes alone, so the thread count changes no bit of the result.

mod kv_cache;
mod matmul;
mod tile;

use gyre_ops::Attention;
use gyre_ops::attention::{Inputs, Sizes};
use tile::{KEYS, Tile};

use super::*;

/// Query rows in a task. Decoding a tile of the KV cache costs about as much as multiplying it by eight rows.
const ROWS: usize = 64;
/// Split-KV divides the keys until there are about this many tasks, but into no fewer than `MIN_SPLIT_KEYS` each.
const TASKS: usize = 64;
const MIN_SPLIT_KEYS: usize = 4 * KEYS;
/// A split's row holds its unnormalized result, then its maximum score and its softmax denominator.
const STATISTICS: usize = 2;

pub(super) fn plan(op: Attention, signature: &Signature) -> Result<Kernel, Refusal> {
    let sizes = op.sizes(&op.inputs(signature.inputs())?);
    let Sizes { key_width, value_width, positions, cache_heads, sequences, .. } = sizes;
    // Each key and value is read once, and multiplied by each query row.
    let passes = 4 * cache_heads * sequences + signature.output().rows() / 2;
    let cost = (positions * (key_width + value_width)).saturating_mul(passes);
    let run = move |call: Call| with_simd!(call.level, |simd| run(simd.floats(), op, call));
    Ok(Kernel::new(cost, run).named("attention"))
}

struct Job<'a> {
    op: Attention,
    sizes: Sizes,
    descs: Inputs<TensorDesc>,
    data: Inputs<&'a [u8]>,
    splits: usize,
}

impl Job<'_> {
    /// The cache row at `position` of `sequence`, if there is one.
    #[inline(always)]
    fn cache_row(&self, sequence: usize, position: usize) -> Option<usize> {
        if position >= self.sizes.positions {
            return None;
        }
        let Some((table, size)) = self.data.page_table.zip(self.op.page_size) else { return Some(position) };
        let page = cast_slice::<_, i32>(table)[(sequence * self.sizes.positions + position) / size];
        let row = usize::try_from(page).ok()? * size.get() + position % size;
        (row < self.sizes.rows).then_some(row)
    }
}

/// Rows count through the query heads of one KV head first, and then through the queries.
#[derive(Clone, Copy)]
struct Task {
    sequence: usize,
    cache_head: usize,
    first_row: usize,
    rows: usize,
    split: usize,
}

impl Task {
    /// The indices of its keys and values along the cache's axes 2 and 3.
    fn cache(&self, sizes: &Sizes) -> [usize; 2] {
        [self.cache_head, self.sequence / (sizes.sequences / sizes.caches)]
    }

    /// The query and the head of the task's row `row`.
    fn query_and_head(&self, sizes: &Sizes, row: usize) -> (usize, usize) {
        let (row, group) = (self.first_row + row, sizes.group());
        (row / group, self.cache_head * group + row % group)
    }
}

fn run<S: Simd>(simd: S, op: Attention, call: Call) -> Result<(), Error> {
    let Call { signature, cost, operands, threads, workspace, .. } = call;
    let output: &mut [f32] = cast_slice_mut(operands.output);
    let descs = op.inputs(signature.inputs())?;
    let sizes = op.sizes(&descs);
    let Sizes { value_width, queries, heads, sequences, cache_heads, positions, .. } = sizes;
    let rows = queries * sizes.group();
    let (tiles, caches) = (rows.div_ceil(ROWS), cache_heads * sequences);
    let splits = (TASKS / (tiles * caches)).min(positions / MIN_SPLIT_KEYS).max(1);
    let job = Job { op, sizes, descs, data: op.inputs(operands.inputs)?, splits };

    // Later queries see more keys, so they go first.
    let tasks = (0..caches * tiles * splits).map(|index| {
        let (cache, first_row) = (index / splits / tiles, (tiles - 1 - index / splits % tiles) * ROWS);
        Task {
            sequence: cache / cache_heads,
            cache_head: cache % cache_heads,
            first_row,
            rows: ROWS.min(rows - first_row),
            split: index % splits,
        }
    });
    let partial_width = value_width + STATISTICS;
    let partial_bytes = if splits > 1 { signature.output().rows() * splits * partial_width * 4 } else { 0 };
    workspace.buffer.reserve(partial_bytes)?;
    let partials: &mut [f32] = cast_slice_mut(&mut workspace.buffer.bytes()[..partial_bytes]);
    let (results, width) =
        if splits == 1 { (&mut *output, value_width) } else { (&mut *partials, partial_width) };
    let (results, row_bytes) = (SharedOperands::new(&[], cast_slice_mut(results)), width * size_of::<f32>());
    threads.for_each(cost, Tile::<S>::scratch_bytes(&sizes), tasks, |task, scratch| {
        let mut tile = Tile::new(simd, &job, task, scratch);
        tile.attend();
        for row in 0..task.rows {
            let (query, head) = task.query_and_head(&sizes, row);
            let index = (task.sequence * queries + query) * heads + head;
            let start = (index * splits + task.split) * row_bytes;
            // SAFETY: each split of each row belongs to one task.
            let result: &mut [f32] = cast_slice_mut(unsafe { results.write(start..start + row_bytes) });
            let (acc, [max, denominator]) = tile.result(row);
            let (result, statistics) = result.split_at_mut(value_width);
            result.copy_from_slice(acc);
            match statistics {
                [] => normalize(result, denominator),
                _ => statistics.copy_from_slice(&[max, denominator]),
            }
        }
    })?;
    if splits == 1 {
        return Ok(());
    }
    let rows = output.chunks_mut(value_width).zip(partials.chunks(splits * partial_width));
    threads.for_each(partial_bytes, 0, rows, |(result, partials), _| merge_splits(result, partials))
}

fn merge_splits(result: &mut [f32], partials: &[f32]) {
    let width = result.len();
    let splits = partials.chunks_exact(width + STATISTICS);
    let max = splits.clone().fold(f32::MIN, |max, split| max.max(split[width]));
    let mut denominator = 0.0;
    result.fill(0.0);
    for split in splits {
        let weight = tile::weight(split[width] - max, false);
        denominator += weight * split[width + 1];
        result.iter_mut().zip(split).for_each(|(sum, part)| *sum += weight * part);
    }
    normalize(result, denominator);
}

fn normalize(acc: &mut [f32], denominator: f32) {
    let factor = if denominator == 0.0 { 0.0 } else { 1.0 / denominator };
    acc.iter_mut().for_each(|sum| *sum *= factor);
}
