//! Argmax of rows.

use super::args::ArgmaxParams;
use super::indexer::grid_stride;
use super::*;

const MAX_THREADS: u32 = 1024;

pub(crate) const KERNEL: Kernel = Kernel::new("argmax", Vec::new());

pub(crate) fn plan(signature: &Signature) -> PlanResult {
    let x = &signature.inputs()[0];
    let (rows, width) = (signature.output().values(), count(x.width()));
    let params = ArgmaxParams { x_rows: Indexer::rows(x), rows: rows as u64, width, ..Zeroable::zeroed() };
    let threads = width.div_ceil(4).next_multiple_of(WARP).clamp(WARP, MAX_THREADS);
    launch_once(KERNEL, grid_stride(rows, 1, threads), move |at| ArgmaxParams {
        x: at.inputs[0],
        results: at.outputs[0],
        ..params
    })
}
