//! Norms, sums, softmax and sorting.

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::elementwise::{Axis, Element};
use gyre_ops::{Reduction, Refusal, Signature};

use super::{Addresses, Launcher, WARP, check_width, count};
use crate::jit::Kernel;
use crate::ops::args::{Divisor, Indexer};
use crate::ops::dispatch::Dispatch;
use crate::ops::indexer::grid_stride;

const THREADS: u32 = 128;
const MAX_THREADS: u32 = 1024;
/// A row gets threads enough for each to have about this many values.
const VALUES_PER_THREAD: usize = 4;
/// Ranking takes time by the square of the width.
const MAX_SORTED_WIDTH: usize = 1 << 14;

const REDUCE: Kernel = Kernel::new("reduce_rows", Vec::new());
const RANK: Kernel = Kernel::new("argsort", Vec::new());

pub(super) fn catalog() -> Vec<Kernel> {
    vec![REDUCE, RANK]
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ReduceParams {
    x: u64,
    results: u64,
    mask: u64,
    sinks: u64,
    x_rows: Indexer,
    result_rows: Indexer,
    mask_rows: Indexer,
    heads: Indexer,
    rows: u64,
    width: u32,
    lanes: u32,
    reduction: u32,
    mask_type: u32,
    epsilon: f32,
    scale: f32,
    slope_step: f32,
    whole_heads: u32,
}

pub(super) struct Reduce {
    optional_inputs: [Option<usize>; 2],
    /// Complete but for its addresses.
    params: ReduceParams,
}

impl Reduce {
    pub fn plan(signature: &Signature, reduction: Reduction) -> Result<Self, Refusal> {
        let (x, optional_inputs) = (&signature.inputs()[0], reduction.optional_inputs());
        let [width, queries, heads, batches] = x.shape();
        check_width("the width", width)?;
        let mut params = ReduceParams {
            x_rows: Indexer::rows(x),
            result_rows: Indexer::rows(signature.output()),
            rows: x.rows() as u64,
            width: count(width),
            lanes: count((width / VALUES_PER_THREAD).next_power_of_two()).clamp(WARP, MAX_THREADS),
            ..ReduceParams::zeroed()
        };
        let axis = |(size, stride)| Axis { size, stride };
        (params.reduction, params.epsilon) = match reduction {
            Reduction::RmsNorm { epsilon } => (0, epsilon),
            Reduction::LayerNorm { epsilon } => (1, epsilon),
            Reduction::Sum => (2, 0.0),
            Reduction::SoftMax(options) => {
                check_width("the number of heads", heads)?;
                params.heads = Indexer::new(&[(queries, 0), (heads, 1), (batches, 0)].map(axis));
                params.scale = options.scale;
                params.whole_heads = 1 << heads.ilog2();
                params.slope_step = -options.max_bias.max(0.0) / params.whole_heads as f32;
                (3, 0.0)
            }
        };
        if let Some(mask) = optional_inputs[0].map(|index| &signature.inputs()[index]) {
            let ([_, _, mask_heads, mask_batches], strides) = (mask.shape(), mask.strides());
            let axes = [
                (queries, strides[1]),
                (mask_heads, strides[2]),
                (heads / mask_heads, 0),
                (mask_batches, strides[3]),
                (batches / mask_batches, 0),
            ];
            params.mask_rows = Indexer::new(&axes.map(axis));
            params.mask_type = Element::of(mask.dtype()) as u32;
        }
        Ok(Self { optional_inputs, params })
    }
}

impl Launcher for Reduce {
    fn kernels(&self) -> Vec<Kernel> {
        vec![REDUCE]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let [mask, sinks] = self.optional_inputs.map(|index| index.map_or(0, |index| at.inputs[index]));
        let params = ReduceParams { x: at.inputs[0], results: at.outputs[0], mask, sinks, ..self.params };
        let threads = if params.lanes == WARP { THREADS } else { params.lanes };
        stream.launch(
            &REDUCE,
            grid_stride(params.rows as usize, (threads / params.lanes) as usize, threads),
            &params,
        )
    }
}

/// Is its kernel's argument, but for the addresses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rank {
    x: u64,
    results: u64,
    x_rows: Indexer,
    by_width: Divisor,
    values: u64,
    width: u32,
    count: u32,
    flip: u32,
    unused: u32,
}

impl Rank {
    pub fn plan(signature: &Signature, descending: bool) -> Result<Self, Refusal> {
        let x = &signature.inputs()[0];
        if x.width() > MAX_SORTED_WIDTH {
            return Err(Refusal::TooLarge {
                what: "the width of a sorted row",
                found: x.width(),
                limit: MAX_SORTED_WIDTH,
            });
        }
        Ok(Self {
            x_rows: Indexer::rows(x),
            by_width: Divisor::new(x.width()),
            values: x.values() as u64,
            width: count(x.width()),
            count: count(signature.output().width()),
            flip: if descending { u32::MAX } else { 0 },
            ..Self::zeroed()
        })
    }
}

impl Launcher for Rank {
    fn kernels(&self) -> Vec<Kernel> {
        vec![RANK]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let params = Self { x: at.inputs[0], results: at.outputs[0], ..*self };
        stream.launch(&RANK, grid_stride(self.values as usize, THREADS as usize, THREADS), &params)
    }
}
