//! Rotary position embedding.

pub(super) mod cache;

use gyre_ops::{Rope, RopeMode};

use super::*;
use crate::ops::args::{RopeAngles, RopeParams};
use crate::ops::indexer::grid_stride;

const THREADS: u32 = 128;
/// A thread takes several heads only if that leaves this many threads, enough to fill a large card.
const ENOUGH_THREADS: usize = 1 << 17;
const MAX_GROUP_HEADS: usize = 8;

pub(crate) const KERNEL: Kernel = Kernel::new("rope", Vec::new());

impl RopeAngles {
    fn new(rope: &Rope, tokens: usize) -> Self {
        let [yarn_mix, yarn_start, yarn_slope] =
            rope.yarn.map_or([0.0; 3], |yarn| [yarn.share.into(), yarn.start.into(), yarn.fall()]);
        Self {
            tokens: tokens as u64,
            ratio: rope.ratio(),
            frequency_scale: rope.frequency_scale.into(),
            yarn_mix,
            yarn_start,
            yarn_slope,
            sections: rope.mode.sections().unwrap_or_default().map(u32::from),
            mode: match rope.mode {
                RopeMode::Adjacent => 0,
                RopeMode::Halves => 1,
                RopeMode::Sections(_) => 2,
                RopeMode::Interleaved(_) => 3,
                RopeMode::Vision(_) => 4,
            },
            first: rope.first,
            pairs: rope.pairs,
            magnitude: rope.magnitude,
            ..Self::zeroed()
        }
    }

    fn at(self, positions: u64, frequency_factors: Option<u64>) -> Self {
        Self { positions, frequency_factors: frequency_factors.unwrap_or(0), ..self }
    }
}

pub(super) fn plan(signature: &Signature, rope: &Rope) -> PlanResult {
    let x = &signature.inputs()[0];
    let [width, heads, tokens, batches] = x.shape();
    check_width("the width", width)?;
    let slots = width - rope.pairs as usize;
    let group_heads = (slots * x.rows() / ENOUGH_THREADS).clamp(1, MAX_GROUP_HEADS);
    let groups = heads.div_ceil(group_heads);
    let strides = |desc: &TensorDesc| [1, 2, 3].map(|axis| desc.strides()[axis] as u64);
    let params = RopeParams {
        x_strides: strides(x),
        result_strides: strides(signature.output()),
        by_slots: Divisor::new(slots),
        by_groups: Divisor::new(groups),
        by_tokens: Divisor::new(tokens),
        slots: slots as u64,
        groups: groups as u64,
        heads: heads as u64,
        group_heads: group_heads as u64,
        count: (slots * groups * tokens * batches) as u64,
        angles: RopeAngles::new(rope, tokens),
        dtype: Element::of(x.dtype()) as u32,
        ..Zeroable::zeroed()
    };
    launch_once(KERNEL, grid_stride(params.count as usize, THREADS as usize, THREADS), move |at| {
        let angles = params.angles.at(at.inputs[1], at.inputs.get(2).copied());
        RopeParams { x: at.inputs[0], results: at.outputs[0], angles, ..params }
    })
}
