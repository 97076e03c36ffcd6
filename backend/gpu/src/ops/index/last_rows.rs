//! `SetRows` with indices that may repeat. Threads write in no fixed order, so every use of an index but the last is
//! first replaced by -1.

use bytemuck::Zeroable;
use gyre_graph::Error;
use gyre_ops::elementwise::Axis;
use gyre_ops::{DType, Op, Signature, TensorDesc};

use crate::jit::Kernel;
use crate::ops::args::{Indexer, LastRowsParams};
use crate::ops::dispatch::Dispatch;
use crate::ops::pointwise::elementwise;
use crate::ops::single::{PlanResult, launch_with};
use crate::ops::{Addresses, Launcher, Scratch, WARP, blocks, check_limits, count};

const THREADS: u32 = 1024;
const PHASES: u32 = 3;
/// Slots are counted in 32 bits.
const MAX_INDICES: usize = 1 << 30;

pub(crate) const KERNEL: Kernel = Kernel::new("last_rows", Vec::new());

pub(crate) fn plan(indices: &TensorDesc) -> PlanResult {
    check_limits([("the count of row numbers", indices.values(), MAX_INDICES)])?;
    let axes = [0, 1, 2, 3].map(|axis| Axis { size: indices.shape()[axis], stride: indices.strides()[axis] });
    let params = LastRowsParams {
        indexer: Indexer::new(&axes),
        count: count(indices.values()),
        list_length: count(indices.width()),
        has_i64_indices: (indices.dtype() == DType::I64).into(),
        ..Zeroable::zeroed()
    };
    let grid = params.count.div_ceil(THREADS) as usize;
    let geometry = blocks(grid, params.count.next_multiple_of(WARP).min(THREADS));
    let phases_per_launch = if grid == 1 { PHASES } else { 1 };
    launch_with(KERNEL, 2 * size_of::<u32>() * indices.values(), move |stream, kernel, at| {
        let params =
            LastRowsParams { indices: at.inputs[0], results: at.outputs[0], slots: at.scratch, ..params };
        (0..PHASES).step_by(phases_per_launch as usize).try_for_each(|first_phase| {
            let last_phase = first_phase + phases_per_launch - 1;
            stream.launch(kernel, geometry, &LastRowsParams { first_phase, last_phase, ..params })
        })
    })
}

/// [`Op::SetRows`], as [`Op::LastRows`] into scratch and then [`Op::SetDistinctRows`].
struct SetRows {
    last_rows: Box<dyn Launcher>,
    scatter: Box<dyn Launcher>,
    /// Where in scratch the distinct indices go, after the hash table.
    distinct: u64,
    scratch: Scratch,
}

pub(crate) fn plan_set_rows(signature: &Signature) -> PlanResult {
    let mut inputs = signature.inputs().to_vec();
    let last_rows = plan(&inputs[1])?;
    inputs[1] = Op::LastRows.output(&inputs[1..2], None)?;
    let mut scratch = Scratch::default();
    scratch.reserve(last_rows.scratch_bytes());
    let distinct = scratch.reserve(inputs[1].span());
    let scatter = elementwise::plan(&Signature::new(Op::SetDistinctRows, inputs, *signature.output())?)?;
    Ok(Box::new(SetRows { last_rows, scatter, distinct, scratch }))
}

impl Launcher for SetRows {
    fn kernels(&self) -> Vec<Kernel> {
        [self.last_rows.kernels(), self.scatter.kernels()].concat()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let distinct = at.scratch + self.distinct;
        self.last_rows
            .launch(stream, &Addresses { inputs: &at.inputs[1..2], outputs: &[distinct], ..*at })?;
        self.scatter.launch(stream, &Addresses { inputs: &[at.inputs[0], distinct, at.inputs[2]], ..*at })
    }
}
