//! Argsort and top-k of long rows. Radix select first drops the keys that cannot be among the results. What is left is
//! sorted in tiles, which are then merged.

use crate::ops::args::SortParams;
use crate::ops::*;

pub(crate) const SELECT: Kernel = Kernel::new("sort_select", Vec::new());
pub(crate) const TILES: Kernel = Kernel::new("sort_tiles", Vec::new());
pub(crate) const MERGE: Kernel = Kernel::new("sort_merge", Vec::new());

const SELECT_THREADS: u32 = 1024;
/// Rows are split until about this many CTAs select, but not into parts of fewer keys than the second number.
const SELECT_BLOCKS: usize = 256;
const MIN_SELECT_KEYS: usize = 4096;
const TILE_KEYS: usize = 2048;
const THREAD_KEYS: usize = 4;
const MERGE_THREADS: u32 = 256;
const MERGED_RUNS: usize = 4;
/// Each launch reads the keys from one half of the scratch, and writes them to the other.
const SCRATCH_BYTES_PER_KEY: usize = 2 * size_of::<u64>();

/// One launch for each pass of rows. The fields are those of [`SortParams`].
struct Stage {
    kernel: Kernel,
    threads: u32,
    length: usize,
    parts: usize,
    run: usize,
}

fn stages(rows: usize, width: usize, wanted: usize) -> Vec<Stage> {
    let (mut stages, mut length) = (Vec::new(), width);
    if width > TILE_KEYS && wanted <= width / 2 {
        // At the square root, the parts' survivors are as many as the keys of one part.
        let parts = (width / wanted).isqrt().min(SELECT_BLOCKS / rows).min(width / MIN_SELECT_KEYS);
        for parts in [parts].into_iter().filter(|&parts| parts > 1).chain([1]) {
            if parts == 1 && length <= TILE_KEYS / 2 {
                break;
            }
            stages.push(Stage { kernel: SELECT, threads: SELECT_THREADS, length, parts, run: 0 });
            length = parts * wanted;
        }
    }
    let threads = count(length.min(TILE_KEYS).next_power_of_two() / THREAD_KEYS).max(WARP);
    stages.push(Stage { kernel: TILES, threads, length, parts: length.div_ceil(TILE_KEYS), run: 0 });
    let runs = std::iter::successors(Some(TILE_KEYS), |run| Some(run * MERGED_RUNS));
    stages.extend(runs.take_while(|&run| run < length).map(|run| {
        let parts = length.div_ceil(MERGE_THREADS as usize);
        Stage { kernel: MERGE, threads: MERGE_THREADS, length, parts, run }
    }));
    stages
}

struct Sort {
    stages: Vec<Stage>,
    /// With what all stages share, but for the addresses.
    params: SortParams,
    rows: usize,
    pass_rows: usize,
    /// The most keys of a row that one stage leaves to the next.
    kept_keys: usize,
}

pub(super) fn plan(signature: &Signature, flip: u32) -> PlanResult {
    let (x, wanted) = (&signature.inputs()[0], signature.output().width());
    let stages = stages(x.rows(), x.width(), wanted);
    let kept_keys = stages[1..].iter().map(|stage| stage.length).max().unwrap_or(0);
    check_limits([(
        "the number of sorted values in a row",
        kept_keys,
        ACTIVATION_BYTES / SCRATCH_BYTES_PER_KEY,
    )])?;
    let params = SortParams {
        x_rows: Indexer::rows(x),
        count: count(wanted),
        flip,
        column_bits: x.width().next_power_of_two().ilog2(),
        ..Zeroable::zeroed()
    };
    let pass_rows = pass_rows(x.rows(), kept_keys * SCRATCH_BYTES_PER_KEY);
    Ok(Box::new(Sort { stages, params, rows: x.rows(), pass_rows, kept_keys }))
}

impl Launcher for Sort {
    fn kernels(&self) -> Vec<Kernel> {
        let mut kernels: Vec<_> = self.stages.iter().map(|stage| stage.kernel.clone()).collect();
        kernels.dedup();
        kernels
    }

    fn scratch_bytes(&self) -> usize {
        self.pass_rows * self.kept_keys * SCRATCH_BYTES_PER_KEY
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        for rows in passes(self.rows, self.pass_rows) {
            let first_row = rows.start as u64;
            let mut params = SortParams { x: at.inputs[0], results: at.outputs[0], first_row, ..self.params };
            for (index, stage) in self.stages.iter().enumerate() {
                let half = after(at.scratch, index % 2 * self.scratch_bytes() / 2);
                (params.keys, params.next_keys) =
                    (params.next_keys, if index + 1 < self.stages.len() { half } else { 0 });
                [params.length, params.parts, params.run] = [stage.length, stage.parts, stage.run].map(count);
                stream.launch(&stage.kernel, blocks(rows.len() * stage.parts, stage.threads), &params)?;
            }
        }
        Ok(())
    }
}
