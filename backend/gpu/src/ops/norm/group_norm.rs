//! Group norm.

use bytemuck::Zeroable;
use gyre_ops::{GroupNorm, Signature};

use crate::jit::Kernel;
use crate::ops::args::GroupNormParams;
use crate::ops::single::{MAX_GRID_THREADS, PlanResult, launch_with};
use crate::ops::{blocks, check_limits, count};

const THREADS: u32 = 256;
/// Values per CTA.
const PART: usize = 8192;

pub(crate) const KERNEL: Kernel = Kernel::new("group_norm", Vec::new());

pub(crate) fn plan(signature: &Signature, op: GroupNorm) -> PlanResult {
    let x = &signature.inputs()[0];
    let [group_values, image_values] = op.sizes(x);
    let (groups, parts) = (image_values.div_ceil(group_values), group_values.div_ceil(PART));
    let all_groups = groups * x.shape()[3];
    let all_parts = all_groups * parts;
    check_limits([("the number of parts of groups", all_parts, MAX_GRID_THREADS / THREADS as usize)])?;
    let params = GroupNormParams {
        group_values: group_values as u64,
        image_values: image_values as u64,
        groups: count(groups),
        parts: count(parts),
        epsilon: op.epsilon,
        ..Zeroable::zeroed()
    };
    // The CTAs of each phase, in the order of the kernel's enum.
    let grids = if parts == 1 { [all_parts, 0, 0, 0] } else { [0, all_parts, all_groups, all_parts] };
    launch_with(KERNEL, grids[1] * size_of::<[f32; 2]>(), move |stream, kernel, at| {
        let params =
            GroupNormParams { x: at.inputs[0], results: at.outputs[0], moments: at.scratch, ..params };
        (0..).zip(grids).filter(|&(_, grid)| grid > 0).try_for_each(|(phase, grid)| {
            stream.launch(kernel, blocks(grid, THREADS), &GroupNormParams { phase, ..params })
        })
    })
}
