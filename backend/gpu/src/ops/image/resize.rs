//! Padding, rolling and nearest-neighbour scaling.

use bytemuck::Zeroable;
use gyre_ops::{Resize, Sampling, Signature};

use crate::jit::Kernel;
use crate::ops::args::{Divisor, ResizeAxis, ResizeParams};
use crate::ops::count;
use crate::ops::single::{PlanResult, launch_threads};

const THREADS: u32 = 256;
const THREAD_COLUMNS: usize = 4;

pub(crate) const KERNEL: Kernel = Kernel::new("resize", Vec::new());

pub(crate) fn plan(signature: &Signature, op: Resize) -> PlanResult {
    let (x, lanes) = (&signature.inputs()[0], op.shape[0].div_ceil(THREAD_COLUMNS));
    let (sampling, start) = match op.sampling {
        Sampling::Padded(start) => (0, start),
        Sampling::Wrapped(start) => (1, start),
        Sampling::Nearest => (2, [0; 4]),
    };
    let params = ResizeParams {
        axes: [0, 1, 2, 3].map(|axis| ResizeAxis {
            stride: x.strides()[axis] as u64,
            size: count(x.shape()[axis]),
            new_size: count(op.shape[axis]),
            start: start[axis].cast_unsigned(),
            ratio: op.shape[axis] as f32 / x.shape()[axis] as f32,
        }),
        divisors: [lanes, op.shape[1], op.shape[2], op.shape[3]].map(Divisor::new),
        count: (lanes * signature.output().rows()) as u64,
        lanes: count(lanes),
        sampling,
        ..Zeroable::zeroed()
    };
    launch_threads(KERNEL, params.count as usize, THREADS, move |at, first| ResizeParams {
        x: at.inputs[0],
        results: at.outputs[0],
        first,
        ..params
    })
}
