//! Norms, sums, running sums and softmax.

use bytemuck::Zeroable;
use gyre_ops::elementwise::{Axis, Element};
use gyre_ops::{Reduction, Signature};

use crate::jit::Kernel;
use crate::ops::args::{Indexer, ReduceRowsParams, RowParts};
use crate::ops::indexer::grid_stride;
use crate::ops::single::{PlanResult, launch_with};
use crate::ops::{WARP, check_limits, check_width};

/// The CTA size when each row takes one warp.
const THREADS: u32 = 128;
const MAX_THREADS: u32 = 1024;
/// A row gets enough threads that each has about this many values.
const VALUES_PER_THREAD: u32 = 4;
/// The kernel counts columns in an `int`.
const MAX_WIDTH: usize = 1 << 30;

pub(crate) const KERNEL: Kernel = Kernel::new("reduce_rows", Vec::new());

pub(crate) fn plan(signature: &Signature, reduction: Reduction) -> PlanResult {
    let (x, optional_inputs) = (&signature.inputs()[0], reduction.optional_inputs());
    let (x, [_, queries, heads, batches]) = (&reduction.rows(x), x.shape());
    check_limits([("the width", x.width(), MAX_WIDTH)])?;
    let split = if reduction.is_norm() { RowParts::whole } else { RowParts::split }(x.rows(), x.width());
    let mut params = ReduceRowsParams {
        x_rows: Indexer::rows(x),
        result_rows: Indexer::rows(signature.output()),
        split,
        lanes: (split.part_width / VALUES_PER_THREAD).next_power_of_two().clamp(WARP, MAX_THREADS),
        dtype: Element::of(x.dtype()) as u32,
        scale: if reduction == Reduction::Mean { x.width() as f32 } else { 1.0 },
        ..Zeroable::zeroed()
    };
    let axis = |(size, stride)| Axis { size, stride };
    (params.reduction, params.epsilon) = match reduction {
        Reduction::RmsNorm { epsilon } => (0, epsilon),
        Reduction::LayerNorm { epsilon } => (1, epsilon),
        Reduction::L2Norm { epsilon } => (2, epsilon),
        Reduction::Sum | Reduction::Mean | Reduction::Total => (3, 0.0),
        Reduction::CumSum => (4, 0.0),
        Reduction::SoftMax(options) => {
            check_width("the number of heads", heads)?;
            params.heads = Indexer::new(&[(queries, 0), (heads, 1), (batches, 0)].map(axis));
            params.scale = options.scale;
            params.heads_pow2 = 1 << heads.ilog2();
            params.slope_step = -options.max_bias.max(0.0) / params.heads_pow2 as f32;
            (5, 0.0)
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
    let geometry = grid_stride(split.count as usize, (threads / params.lanes) as usize, threads);
    launch_with(KERNEL, split.scratch_bytes(), move |stream, kernel, at| {
        let [mask, sinks] = optional_inputs.map(|index| index.map_or(0, |index| at.inputs[index]));
        let (x, results, partials) = (at.inputs[0], at.outputs[0], at.scratch);
        let params = ReduceRowsParams { x, results, mask, sinks, partials, ..params };
        if split.parts > 1 {
            stream.launch(
                kernel,
                geometry,
                &ReduceRowsParams { split: RowParts { is_partial: 1, ..split }, ..params },
            )?;
        }
        stream.launch(kernel, geometry, &params)
    })
}
