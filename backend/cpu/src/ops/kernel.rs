//! What an op's planner returns, and what its kernel is called with.

use super::*;
use crate::threads::Scratch;

type Run = dyn Fn(Call) -> Result<(), Error> + Send + Sync;

/// The function that computes one signature.
pub(super) struct Kernel {
    /// For diagnostics. The default is the op's name.
    pub(super) name: Option<&'static str>,
    /// The bytes that one core could stream in the same time. It decides how many threads take part.
    pub(super) cost: usize,
    /// Never called for an empty output.
    pub(super) run: Box<Run>,
}

impl Kernel {
    pub(super) fn new(cost: usize, run: impl Fn(Call) -> Result<(), Error> + Send + Sync + 'static) -> Self {
        Kernel { name: None, cost, run: Box::new(run) }
    }

    pub(super) fn named(self, name: &'static str) -> Self {
        Kernel { name: Some(name), ..self }
    }
}

/// The cost of reading and writing so many F32 values.
pub(super) fn memory_cost(values: usize) -> usize {
    values.saturating_mul(2 * size_of::<f32>())
}

/// The bytes of a contiguous row.
pub(super) fn row_range(desc: &TensorDesc, row: usize) -> Range<usize> {
    let start = desc.row_offset(row);
    start..start + desc.row_bytes()
}

/// The arguments of a kernel.
pub(super) struct Call<'a, 'pool> {
    pub(super) level: IsaLevel,
    pub(super) signature: &'a Signature,
    pub(super) cost: usize,
    pub(super) operands: Operands<'a>,
    pub(super) threads: &'a mut Threads<'pool>,
    pub(super) workspace: &'a mut Workspace,
}

/// Memory that a queue keeps between kernels, and that all threads of a kernel share.
#[derive(Default)]
pub(crate) struct Workspace {
    pub(super) buffer: Scratch,
    /// A matmul's output rows as (weight matrix, row), sorted.
    pub(super) sorted_rows: Vec<(usize, usize)>,
}
