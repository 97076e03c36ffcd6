//! Windows that slide over each channel apart: depthwise convolution and pooling.

use gyre_ops::convolution::Patches;
use gyre_ops::{Pooling, Space, Window};

use super::*;
use crate::ops::args::{ConvDepthwiseParams, PoolParams, WindowAxis};
use crate::ops::formats::outer_strides;
use crate::ops::single::launch_threads;

const THREADS: u32 = 256;
/// The results of one thread of the convolution.
const ROWS: usize = 4;
/// A lane takes at least this many columns of a pooling window.
const LANE_COLUMNS: u32 = 4;

pub(super) const CONVOLUTION: Kernel = Kernel::new("conv_depthwise", Vec::new());
pub(super) const POOL: Kernel = Kernel::new("pool", Vec::new());

pub(crate) fn plan_convolution(signature: &Signature, window: Window) -> PlanResult {
    let (weights, x, output) = (&signature.inputs()[0], &signature.inputs()[1], signature.output());
    let (patches, [width, height, channels, images]) =
        (Patches::new(window, Space::Plane, x)?, output.shape());
    let strides = |desc: &TensorDesc| desc.strides().map(|stride| stride as u64);
    let threads = width * height.div_ceil(ROWS) * channels * images;
    let params = ConvDepthwiseParams {
        weight_strides: [0, 1, 3].map(|axis| strides(weights)[axis]),
        x_strides: strides(x),
        result_strides: strides(output),
        horizontal: WindowAxis::new(&patches, 0),
        vertical: WindowAxis::new(&patches, 1),
        by_width: Divisor::new(width),
        by_row_groups: Divisor::new(height.div_ceil(ROWS)),
        by_channels: Divisor::new(channels),
        count: threads as u64,
        channels: count(channels),
        is_channels_last: (output.strides()[2] < output.strides()[0]).into(),
        weight_type: Element::of(weights.dtype()) as u32,
        ..Zeroable::zeroed()
    };
    launch_threads(CONVOLUTION, threads, THREADS, move |at, first| ConvDepthwiseParams {
        weights: at.inputs[0],
        x: at.inputs[1],
        results: at.outputs[0],
        first,
        ..params
    })
}

pub(crate) fn plan_pool(signature: &Signature, window: Window, pooling: Pooling) -> PlanResult {
    let (x, results) = (&signature.inputs()[0], signature.output().values());
    let patches = Patches::new(window, Space::Plane, x)?;
    let lane_bits = (window.size[0] / LANE_COLUMNS).clamp(1, WARP).ilog2();
    let params = PoolParams {
        strides: outer_strides(x),
        horizontal: WindowAxis::new(&patches, 0),
        vertical: WindowAxis::new(&patches, 1),
        by_width: Divisor::new(patches.places[0]),
        by_height: Divisor::new(patches.places[1]),
        by_channels: Divisor::new(patches.channels),
        count: results as u64,
        channels: count(patches.channels),
        lane_bits,
        is_max: (pooling == Pooling::Max).into(),
        counts_padding: (pooling == Pooling::Mean).into(),
        ..Zeroable::zeroed()
    };
    launch_threads(POOL, results.saturating_mul(1 << lane_bits), THREADS, move |at, first| PoolParams {
        x: at.inputs[0],
        results: at.outputs[0],
        first,
        ..params
    })
}
