//! Products of weights and activations, dense or by expert: GGUF's types, floats and grouped W4A8.
//!
//! `layout` says which rows meet which weights and `schedule` how blocks cover them, whatever the types.

pub mod blocks;
mod floats;
mod gate;
mod gemm;
mod gemv;
mod halves;
pub mod int8;
mod layout;
mod schedule;
mod skinny;
mod vendor;

use gyre_ops::{Linear, Op, Refusal, Signature};
pub use schedule::Engine;

use super::Launcher;
use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;

/// For `MatMul`, `MatMulId` and `Linear`.
pub(super) fn plan(props: &DeviceProps, signature: &Signature) -> Result<Box<dyn Launcher>, Refusal> {
    let target = &props.target;
    let layer = match signature.op() {
        Op::Linear(layer) => layer,
        op => Linear { experts: op == Op::MatMulId, ..Linear::PLAIN },
    };
    if let Some(planned) = gemv::plan(props, signature, layer)? {
        return Ok(planned);
    }
    if let Some(planned) = gemm::Layer::plan(props, signature, layer)? {
        return Ok(Box::new(planned));
    }
    if let op @ Op::Linear(_) = signature.op() {
        let planned = halves::Layer::plan(target, signature, layer)?;
        return Ok(Box::new(planned.ok_or(Refusal::Op { name: op.name().into() })?));
    }
    Ok(if signature.inputs()[0].dtype().is_block() {
        Box::new(blocks::Layer::gguf(signature)?)
    } else if let Some(planned) = skinny::Layer::plan(signature.inputs())? {
        Box::new(planned)
    } else {
        Box::new(floats::Layer::plan(target, signature.inputs())?)
    })
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    [
        blocks::catalog(),
        gemv::catalog(target),
        floats::catalog(),
        gemm::catalog(target),
        vendor::catalog(target),
        vec![schedule::sort_kernel(), skinny::KERNEL],
    ]
    .concat()
}
