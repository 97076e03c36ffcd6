//! Rotary position embedding.

pub(super) mod cache;

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::elementwise::Element;
use gyre_ops::{Refusal, Rope, RopeMode, Signature, TensorDesc};

use super::{Addresses, Launcher, check_width};
use crate::jit::Kernel;
use crate::ops::dispatch::Dispatch;
use crate::ops::indexer::{Divisor, looping};

const THREADS: u32 = 128;
/// A thread takes several heads only while this many threads are left, enough to fill a large card.
const ENOUGH_THREADS: usize = 1 << 17;
const MAX_GROUP_HEADS: usize = 8;

pub(super) const KERNEL: Kernel = Kernel::new("rope", Vec::new());

/// The host's side of `ops/rope/angles.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Angles {
    positions: u64,
    divisors: u64,
    tokens: u64,
    ratio: f64,
    frequency_scale: f64,
    yarn_share: f64,
    yarn_start: f64,
    yarn_fall: f64,
    sections: [u32; 4],
    mode: u32,
    first: u32,
    pairs: u32,
    magnitude: f32,
}

impl Angles {
    pub fn new(rope: &Rope, tokens: usize) -> Self {
        let [yarn_share, yarn_start, yarn_fall] =
            rope.yarn.map_or([0.0; 3], |yarn| [yarn.share.into(), yarn.start.into(), yarn.fall()]);
        Self {
            tokens: tokens as u64,
            ratio: rope.ratio(),
            frequency_scale: rope.frequency_scale.into(),
            yarn_share,
            yarn_start,
            yarn_fall,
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

    pub fn at(self, positions: u64, divisors: Option<u64>) -> Self {
        Self { positions, divisors: divisors.unwrap_or(0), ..self }
    }
}

/// Is its kernel's argument, but for the addresses.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rotation {
    x: u64,
    results: u64,
    x_strides: [u64; 3],
    result_strides: [u64; 3],
    by_slots: Divisor,
    by_groups: Divisor,
    by_tokens: Divisor,
    slots: u64,
    groups: u64,
    heads: u64,
    group_heads: u64,
    count: u64,
    angles: Angles,
    element: u32,
    unused: u32,
}

impl Rotation {
    pub fn plan(signature: &Signature, rope: &Rope) -> Result<Self, Refusal> {
        let x = &signature.inputs()[0];
        let [width, heads, tokens, batches] = x.shape();
        check_width("the width", width)?;
        let slots = width - rope.pairs as usize;
        let group_heads = (slots * x.rows() / ENOUGH_THREADS).clamp(1, MAX_GROUP_HEADS);
        let groups = heads.div_ceil(group_heads);
        let strides = |desc: &TensorDesc| [1, 2, 3].map(|axis| desc.strides()[axis] as u64);
        Ok(Self {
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
            angles: Angles::new(rope, tokens),
            element: Element::of(x.dtype()) as u32,
            ..Self::zeroed()
        })
    }
}

impl Launcher for Rotation {
    fn kernels(&self) -> Vec<Kernel> {
        vec![KERNEL]
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let angles = self.angles.at(at.inputs[1], at.inputs.get(2).copied());
        let params = Self { x: at.inputs[0], results: at.outputs[0], angles, ..*self };
        stream.launch(&KERNEL, looping(self.count as usize, THREADS as usize, THREADS), &params)
    }
}
