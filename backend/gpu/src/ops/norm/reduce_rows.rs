//! RMS norm, layer norm, row sums and softmax.

use bytemuck::Zeroable;
use gyre_ops::elementwise::{Axis, Element};
use gyre_ops::{Reduction, Signature};

use crate::jit::Kernel;
use crate::ops::args::{Indexer, ReduceRowsParams};
use crate::ops::indexer::grid_stride;
use crate::ops::single::{PlanResult, launch_once};
use crate::ops::{WARP, check_width, count};

/// The CTA size when each row takes one warp.
const THREADS: u32 = 128;
const MAX_THREADS: u32 = 1024;
/// A row gets enough threads that each has about this many values.
const VALUES_PER_THREAD: usize = 4;

pub(crate) const KERNEL: Kernel = Kernel::new("reduce_rows", Vec::new());

pub(crate) fn plan(signature: &Signature, reduction: Reduction) -> PlanResult {
    let (x, optional_inputs) = (&signature.inputs()[0], reduction.optional_inputs());
    let [width, queries, heads, batches] = x.shape();
    check_width("the width", width)?;
    let mut params = ReduceRowsParams {
        x_rows: Indexer::rows(x),
        result_rows: Indexer::rows(signature.output()),
        rows: x.rows() as u64,
        width: count(width),
        lanes: count((width / VALUES_PER_THREAD).next_power_of_two()).clamp(WARP, MAX_THREADS),
        ..Zeroable::zeroed()
    };
    let axis = |(size, stride)| Axis { size, stride };
    (params.reduction, params.epsilon) = match reduction {
        Reduction::RmsNorm { epsilon } => (0, epsilon),
        Reduction::LayerNorm { epsilon } => (1, epsilon),
        Reduction::Sum => (2, 0.0),
        Reduction::L2Norm { epsilon } => (4, epsilon),
        Reduction::SoftMax(options) => {
            check_width("the number of heads", heads)?;
            params.heads = Indexer::new(&[(queries, 0), (heads, 1), (batches, 0)].map(axis));
            params.scale = options.scale;
            params.heads_pow2 = 1 << heads.ilog2();
            params.slope_step = -options.max_bias.max(0.0) / params.heads_pow2 as f32;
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
    let threads = if params.lanes == WARP { THREADS } else { params.lanes };
    launch_once(KERNEL, grid_stride(x.rows(), (threads / params.lanes) as usize, threads), move |at| {
        let [mask, sinks] = optional_inputs.map(|index| index.map_or(0, |index| at.inputs[index]));
        ReduceRowsParams { x: at.inputs[0], results: at.outputs[0], mask, sinks, ..params }
    })
}
