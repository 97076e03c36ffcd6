//! Products of weights and activations, dense or by expert: GGUF's types, floats and grouped W4A8.
//!
//! `layout` says which rows meet which weights and `schedule` how blocks cover them, whatever the types.

pub mod blocks;
mod floats;
mod layout;
mod schedule;
mod vendor;

use gyre_ops::{Refusal, Signature};
pub use schedule::Engine;

use super::Launcher;
use crate::kernel::Kernel;
use crate::target::Target;

/// For `MatMul` and `MatMulId`.
pub(super) fn plan(target: &Target, signature: &Signature) -> Result<Box<dyn Launcher>, Refusal> {
    Ok(if signature.inputs()[0].dtype().is_block() {
        Box::new(blocks::Layer::gguf(signature)?)
    } else {
        Box::new(floats::Layer::plan(target, signature)?)
    })
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    [blocks::catalog(), floats::catalog(), vendor::catalog(target), vec![schedule::sort_kernel()]].concat()
}
