//! Sinusoidal timestep embeddings.

use bytemuck::Zeroable;
use gyre_ops::{Signature, Timesteps};

use crate::jit::Kernel;
use crate::ops::args::{Divisor, TimestepsParams};
use crate::ops::check_width;
use crate::ops::single::{PlanResult, launch_threads};

const THREADS: u32 = 256;

pub(crate) const KERNEL: Kernel = Kernel::new("timesteps", Vec::new());

pub(crate) fn plan(signature: &Signature, op: Timesteps) -> PlanResult {
    check_width("the width", op.width as usize)?;
    let (by_width, values) = (Divisor::new(op.width as usize), signature.output().values());
    let params = TimestepsParams {
        by_width,
        ratio: op.ratio(),
        count: values as u64,
        width: op.width,
        ..Zeroable::zeroed()
    };
    launch_threads(KERNEL, values, THREADS, move |at, first| TimestepsParams {
        times: at.inputs[0],
        results: at.outputs[0],
        first,
        ..params
    })
}
