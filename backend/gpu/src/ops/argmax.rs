//! Argmax of rows.

use super::args::{ArgmaxParams, RowParts};
use super::indexer::grid_stride;
use super::single::launch_with;
use super::*;

const MAX_THREADS: u32 = 1024;

pub(crate) const KERNEL: Kernel = Kernel::new("argmax", Vec::new());

fn geometry(split: RowParts) -> Geometry {
    let threads = split.part_width.div_ceil(4).next_multiple_of(WARP).clamp(WARP, MAX_THREADS);
    grid_stride(split.count as usize, 1, threads)
}

pub(crate) fn plan(signature: &Signature) -> PlanResult {
    let (x, rows) = (&signature.inputs()[0], signature.output().values());
    let (x_rows, split) = (Indexer::rows(x), RowParts::split(rows, x.width()));
    launch_with(KERNEL, split.scratch_bytes(), move |stream, kernel, at| {
        let (results, partials) = (at.outputs[0], at.scratch);
        let mut params = ArgmaxParams { x: at.inputs[0], results, partials, x_rows, split };
        if split.parts > 1 {
            params.split.is_partial = 1;
            stream.launch(kernel, geometry(split), &params)?;
            (params.x, params.split) = (0, RowParts::whole(rows, split.parts as usize));
        }
        stream.launch(kernel, geometry(params.split), &params)
    })
}
