//! MoE top-k: each token's experts and their weights.

use bytemuck::Zeroable;
use gyre_ops::{MoeTopK, Signature};

use crate::jit::Kernel;
use crate::ops::args::MoeTopKParams;
use crate::ops::single::{PlanResult, launch_once};
use crate::ops::{MAX_PASS_ROWS, WARP, blocks, check_limits, count};

const THREADS: u32 = 128;
/// Experts per lane, in each configuration.
const LANE_EXPERTS: [u32; 2] = [4, 16];
const MAX_EXPERTS: usize = (LANE_EXPERTS[1] * WARP) as usize;

fn kernel(lane_experts: u32) -> Kernel {
    Kernel::new("moe_top_k", vec![("LANE_EXPERTS", lane_experts)])
}

pub(crate) fn catalog() -> Vec<Kernel> {
    LANE_EXPERTS.map(kernel).into()
}

pub(crate) fn plan(signature: &Signature, op: MoeTopK) -> PlanResult {
    let (logits, ids) = (&signature.inputs()[0], &signature.outputs()[1]);
    check_limits([
        ("the number of experts", logits.width(), MAX_EXPERTS),
        ("the number of experts used", ids.width(), WARP as usize),
        ("the number of tokens", logits.rows(), MAX_PASS_ROWS),
    ])?;
    let [low, high] = op.normalize.unwrap_or_default();
    let params = MoeTopKParams {
        id_stride: ids.strides()[1] as u64,
        tokens: count(logits.rows()),
        experts: count(logits.width()),
        used: count(ids.width()),
        is_sigmoid: op.sigmoid.into(),
        normalizes: op.normalize.is_some().into(),
        low,
        high,
        ..Zeroable::zeroed()
    };
    let kernel = kernel(LANE_EXPERTS[usize::from(params.experts > LANE_EXPERTS[0] * WARP)]);
    let geometry = blocks(logits.rows().div_ceil((THREADS / WARP) as usize), THREADS);
    launch_once(kernel, geometry, move |at| MoeTopKParams {
        logits: at.inputs[0],
        bias: at.inputs.get(1).copied().unwrap_or(0),
        ids: at.outputs[1],
        weights: at.outputs[0],
        ..params
    })
}
