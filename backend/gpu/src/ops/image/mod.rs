//! Unfolding, resizing, group norm and the timestep's waves.

use std::array;

use bytemuck::{Pod, Zeroable};
use gyre_graph::Error;
use gyre_ops::convolution::Patches;
use gyre_ops::elementwise::Element;
use gyre_ops::{GroupNorm, Refusal, Resize, Sampling, Signature, Timesteps, Unfold};

use super::{Addresses, Launcher, blocks, check_width, count, passes};
use crate::jit::Kernel;
use crate::ops::args::Divisor;
use crate::ops::conv::Slide;
use crate::ops::dispatch::Dispatch;

const THREADS: u32 = 256;
/// Threads in one launch, which keeps its grid within both vendors' limits.
const PASS_THREADS: usize = 1 << 30;
/// Values for each thread of `resize`.
const RESIZED_COLUMNS: usize = 4;
/// Values for each block of `group_norm`.
const PART: usize = 8192;

const UNFOLD: Kernel = Kernel::new("im2col", Vec::new());
const RESIZE: Kernel = Kernel::new("resize", Vec::new());
const TIMESTEPS: Kernel = Kernel::new("timesteps", Vec::new());
const GROUP_NORM: Kernel = Kernel::new("group_norm", Vec::new());

pub(super) fn catalog() -> Vec<Kernel> {
    vec![UNFOLD, RESIZE, TIMESTEPS, GROUP_NORM]
}

/// Makes a kernel's argument, complete but for `x`, `results` and `first`, the launcher of `count` threads.
macro_rules! launches_by_threads {
    ($($params:ty: $kernel:expr),*) => {$(
        impl Launcher for $params {
            fn kernels(&self) -> Vec<Kernel> {
                vec![$kernel]
            }

            fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
                passes(self.count as usize, PASS_THREADS).try_for_each(|threads| {
                    let params = Self { x: at.inputs[0], results: at.outputs[0], first: threads.start as u64, ..*self };
                    stream.launch(&$kernel, blocks(threads.len().div_ceil(THREADS as usize), THREADS), &params)
                })
            }
        }
    )*};
}

launches_by_threads!(Unfolding: UNFOLD, Resizing: RESIZE, Embedding: TIMESTEPS);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Unfolding {
    x: u64,
    results: u64,
    slides: [Slide; 3],
    by_taps: [Divisor; 3],
    by_channels: Divisor,
    by_places: [Divisor; 3],
    strides: [u64; 5],
    first: u64,
    count: u64,
    channels: u32,
    from: u32,
    to: u32,
    unused: u32,
}

impl Unfolding {
    pub fn plan(signature: &Signature, op: Unfold) -> Result<Self, Refusal> {
        let patches = Patches::new(op.window, op.space, &signature.inputs()[0])?;
        Ok(Self {
            slides: array::from_fn(|axis| Slide::new(&patches, axis)),
            by_taps: op.window.size.map(|taps| Divisor::new(taps as usize)),
            by_channels: Divisor::new(patches.channels),
            by_places: patches.places.map(Divisor::new),
            strides: patches.strides.map(|stride| stride as u64),
            count: signature.output().values() as u64,
            channels: count(patches.channels),
            from: Element::of(signature.inputs()[0].dtype()) as u32,
            to: Element::of(op.to) as u32,
            ..Self::zeroed()
        })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ResizedAxis {
    stride: u64,
    size: u32,
    new_size: u32,
    start: i32,
    ratio: f32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Resizing {
    x: u64,
    results: u64,
    axes: [ResizedAxis; 4],
    divisors: [Divisor; 4],
    first: u64,
    count: u64,
    lanes: u32,
    sampling: u32,
}

impl Resizing {
    pub fn plan(signature: &Signature, op: Resize) -> Self {
        let (x, lanes) = (&signature.inputs()[0], op.shape[0].div_ceil(RESIZED_COLUMNS));
        let (sampling, start) = match op.sampling {
            Sampling::Padded(start) => (0, start),
            Sampling::Wrapped(start) => (1, start),
            Sampling::Nearest => (2, [0; 4]),
        };
        Self {
            axes: array::from_fn(|axis| ResizedAxis {
                stride: x.strides()[axis] as u64,
                size: count(x.shape()[axis]),
                new_size: count(op.shape[axis]),
                start: start[axis],
                ratio: op.shape[axis] as f32 / x.shape()[axis] as f32,
            }),
            divisors: [lanes, op.shape[1], op.shape[2], op.shape[3]].map(Divisor::new),
            count: (lanes * signature.output().rows()) as u64,
            lanes: count(lanes),
            sampling,
            ..Self::zeroed()
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Embedding {
    x: u64,
    results: u64,
    by_width: Divisor,
    ratio: f64,
    first: u64,
    count: u64,
    width: u32,
    unused: u32,
}

impl Embedding {
    pub fn plan(signature: &Signature, op: Timesteps) -> Result<Self, Refusal> {
        check_width("the width", op.width as usize)?;
        let (by_width, count) = (Divisor::new(op.width as usize), signature.output().values() as u64);
        Ok(Self { by_width, ratio: op.ratio(), count, width: op.width, ..Self::zeroed() })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NormParams {
    x: u64,
    results: u64,
    moments: u64,
    group_values: u64,
    image_values: u64,
    groups: u32,
    parts: u32,
    phase: u32,
    epsilon: f32,
}

pub(super) struct Normalizing {
    /// Complete but for its addresses and its phase.
    params: NormParams,
    /// The blocks of each phase, by its number in the kernel.
    phases: [usize; 4],
}

impl Normalizing {
    pub fn plan(signature: &Signature, op: GroupNorm) -> Result<Self, Refusal> {
        let x = &signature.inputs()[0];
        let [group_values, image_values] = op.sizes(x);
        let (groups, parts) = (image_values.div_ceil(group_values), group_values.div_ceil(PART));
        let all_groups = groups * x.shape()[3];
        let (found, limit) = (all_groups * parts, PASS_THREADS / THREADS as usize);
        if found > limit {
            return Err(Refusal::TooLarge { what: "the number of parts of groups", found, limit });
        }
        let params = NormParams {
            group_values: group_values as u64,
            image_values: image_values as u64,
            groups: count(groups),
            parts: count(parts),
            epsilon: op.epsilon,
            ..NormParams::zeroed()
        };
        Ok(Self { params, phases: if parts == 1 { [found, 0, 0, 0] } else { [0, found, all_groups, found] } })
    }
}

impl Launcher for Normalizing {
    fn kernels(&self) -> Vec<Kernel> {
        vec![GROUP_NORM]
    }

    fn scratch_bytes(&self) -> usize {
        self.phases[1] * size_of::<[f32; 2]>()
    }

    fn launch(&self, stream: &mut dyn Dispatch, at: &Addresses<'_>) -> Result<(), Error> {
        let params =
            NormParams { x: at.inputs[0], results: at.outputs[0], moments: at.scratch, ..self.params };
        (0..).zip(self.phases).filter(|&(_, needed)| needed > 0).try_for_each(|(phase, needed)| {
            stream.launch(&GROUP_NORM, blocks(needed, THREADS), &NormParams { phase, ..params })
        })
    }
}
