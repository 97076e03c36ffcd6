//! Row updates in which a number may repeat. Threads write in no order, so all but its last use are struck out first.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::elementwise::Axis;
use gyre_ops::{DType, Op, Refusal, Signature, TensorDesc};

use crate::jit::Kernel;
use crate::ops::args::Indexer;
use crate::ops::dispatch::Dispatch;
use crate::ops::pointwise::elementwise::Sweeps;
use crate::ops::{Addresses, Launcher, Scratch, WARP, blocks, check_limits, count};

const THREADS: u32 = 1024;
const PHASES: u32 = 3;
/// Slots are counted in 32 bits.
const MAX_NUMBERS: usize = 1 << 30;

pub(crate) const KERNEL: Kernel = Kernel::new("last_rows", Vec::new());

/// Is its kernel's argument, but for the addresses and the phases.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LastRows {
    numbers: u64,
    walk: Indexer,
    results: u64,
    slots: u64,
    count: u32,
    list_length: u32,
    has_long_numbers: u32,
    phases: [u32; 2],
    unused: u32,
}

impl LastRows {
    pub fn plan(numbers: &TensorDesc) -> Result<Self, Refusal> {
        check_limits([("the count of row numbers", numbers.values(), MAX_NUMBERS)])?;
        let axes =
            [0, 1, 2, 3].map(|axis| Axis { size: numbers.shape()[axis], stride: numbers.strides()[axis] });
        Ok(Self {
            walk: Indexer::new(&axes),
            count: count(numbers.values()),
            list_length: count(numbers.width()),
            has_long_numbers: (numbers.dtype() == DType::I64).into(),
            ..Self::zeroed()
        })
    }
}

impl Launcher for LastRows {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn scratch_bytes(&self) -> usize {
        2 * size_of::<u32>() * self.count as usize
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let grid = self.count.div_ceil(THREADS) as usize;
        let at_once = if grid == 1 { PHASES } else { 1 };
        (0..PHASES).step_by(at_once as usize).try_for_each(|first| {
            let phases = [first, first + at_once - 1];
            let params =
                Self { numbers: at.inputs[0], results: at.outputs[0], slots: at.scratch, phases, ..*self };
            stream.launch(&KERNEL, blocks(grid, self.count.next_multiple_of(WARP).min(THREADS)), &params)
        })
    }
}

/// [`Op::SetRows`], as [`Op::LastRows`] into scratch and then [`Op::SetDistinctRows`].
pub(crate) struct Update {
    last_rows: LastRows,
    sweeps: Sweeps,
    /// Where in scratch the distinct numbers go, after the hash table.
    distinct: u64,
    scratch: Scratch,
}

impl Update {
    pub fn plan(signature: &Signature) -> Result<Self, Refusal> {
        let mut inputs = signature.inputs().to_vec();
        let last_rows = LastRows::plan(&inputs[1])?;
        inputs[1] = Op::LastRows.output(&inputs[1..2], None)?;
        let mut scratch = Scratch::default();
        scratch.reserve(last_rows.scratch_bytes());
        let distinct = scratch.reserve(inputs[1].span());
        let sweeps = Sweeps::plan(&Signature::new(Op::SetDistinctRows, inputs, *signature.output())?);
        Ok(Self { last_rows, sweeps, distinct, scratch })
    }
}

impl Launcher for Update {
    fn kernels(&self) -> Vec<Kernel> {
        [self.last_rows.kernels(), self.sweeps.kernels()].concat()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let distinct = at.scratch + self.distinct;
        self.last_rows
            .launch(stream, &Addresses { inputs: &at.inputs[1..2], outputs: &[distinct], ..*at })?;
        self.sweeps.launch(stream, &Addresses { inputs: &[at.inputs[0], distinct, at.inputs[2]], ..*at })
    }
}
