//! Padding, rolling and resampling.

use bytemuck::Zeroable;
use gyre_ops::{Resize, Sampling, Signature};

use crate::jit::Kernel;
use crate::ops::args::{Divisor, ResizeAxis, ResizeParams};
use crate::ops::count;
use crate::ops::single::{PlanResult, launch_threads};

const THREADS: u32 = 256;
const THREAD_COLUMNS: usize = 4;
const THREAD_ROWS: usize = 4;

pub(crate) const KERNEL: Kernel = Kernel::new("resize", Vec::new());

pub(crate) fn plan(signature: &Signature, op: Resize) -> PlanResult {
    let (x, lanes) = (&signature.inputs()[0], op.shape[0].div_ceil(THREAD_COLUMNS));
    let bands = op.shape[1].div_ceil(THREAD_ROWS);
    let start = op.sampling.start().unwrap_or_default();
    let sampling = match op.sampling {
        Sampling::Padded(_) => 0,
        Sampling::Wrapped(_) => 1,
        Sampling::Reflected(_) => 2,
        Sampling::Nearest => 3,
        Sampling::Bilinear { antialias: false, .. } => 4,
        Sampling::Bilinear { antialias: true, .. } => 5,
        Sampling::Bicubic { .. } => 6,
    };
    let params = ResizeParams {
        axes: [0, 1, 2, 3].map(|axis| ResizeAxis {
            stride: x.strides()[axis] as u64,
            size: count(x.shape()[axis]),
            new_size: count(op.shape[axis]),
            start: start[axis].cast_unsigned(),
            ratio: op.ratio(axis, x.shape()[axis]),
        }),
        divisors: [lanes, bands, op.shape[2], op.shape[3]].map(Divisor::new),
        count: (lanes * bands * op.shape[2] * op.shape[3]) as u64,
        lanes: count(lanes),
        bands: count(bands),
        sampling,
        centre: op.sampling.centre(),
        ..Zeroable::zeroed()
    };
    launch_threads(KERNEL, params.count as usize, THREADS, move |at, first| ResizeParams {
        x: at.inputs[0],
        results: at.outputs[0],
        first,
        ..params
    })
}
