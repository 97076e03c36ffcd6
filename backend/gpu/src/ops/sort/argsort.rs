//! Argsort of rows, whole or cut to the top k.

use bytemuck::Zeroable;
use gyre_ops::Signature;

use super::long_rows;
use crate::jit::Kernel;
use crate::ops::args::{ArgsortParams, Divisor, Indexer};
use crate::ops::count;
use crate::ops::indexer::grid_stride;
use crate::ops::single::{PlanResult, launch_once};

const THREADS: u32 = 128;
/// The kernel's time is quadratic in the width, so wider rows go to [`long_rows`].
const MAX_WIDTH: usize = 256;

pub(crate) const KERNEL: Kernel = Kernel::new("argsort", Vec::new());

pub(crate) fn plan(signature: &Signature, descending: bool) -> PlanResult {
    let (x, flip) = (&signature.inputs()[0], if descending { u32::MAX } else { 0 });
    if x.width() > MAX_WIDTH {
        return long_rows::plan(signature, flip);
    }
    let params = ArgsortParams {
        x_rows: Indexer::rows(x),
        by_width: Divisor::new(x.width()),
        values: x.values() as u64,
        width: count(x.width()),
        count: count(signature.output().width()),
        flip,
        ..Zeroable::zeroed()
    };
    launch_once(KERNEL, grid_stride(x.values(), THREADS as usize, THREADS), move |at| ArgsortParams {
        x: at.inputs[0],
        results: at.outputs[0],
        ..params
    })
}
