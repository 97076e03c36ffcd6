//! The ops of recurrent layers.

mod chunked;
mod conv;
mod recurrence;
mod states;

use gyre_ops::recurrent::{Sizes, States};
use gyre_ops::{Recurrence, UpdateRule};

use super::args::{RecurrenceParams, StateRows};
use super::*;

pub(super) fn plan(props: &DeviceProps, signature: &Signature) -> PlanResult {
    match signature.op() {
        Op::Recurrence(op) => recurrence::plan(props, signature, op),
        Op::SsmConv(op) => conv::plan(signature, op),
        op => Err(Refusal::Op { name: op.name().into() }),
    }
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    [vec![conv::KERNEL, states::SAVE], recurrence::catalog(), chunked::catalog(&target.caps())].concat()
}

/// The most that a grid's second and third axes count.
const MAX_GRID_AXIS: usize = u16::MAX as usize;

/// A rule as `kernels/ops/recurrent/problem.cuh` numbers it, and whether each channel has its own decay.
type Variant = (u32, bool);

const GATED_DELTA: u32 = 0;
const MAMBA: u32 = 1;

fn kernel(file: &'static str, (rule, has_channel_decay): Variant) -> Kernel {
    Kernel::new(file, vec![("UPDATE_RULE", rule), ("CHANNEL_DECAY", has_channel_decay.into())])
}

/// Bytes as F32 values.
fn floats(bytes: usize) -> u64 {
    (bytes / size_of::<f32>()) as u64
}
