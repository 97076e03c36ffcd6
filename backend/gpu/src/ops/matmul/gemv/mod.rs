//! Products of a few rows, with their norm and their epilogue, in kernels that start on the weights early.

mod cutting;
mod small;
mod streamed;

use gyre_ops::{DType, Linear, Refusal, Signature, TensorDesc};

use crate::arch::DeviceProps;
use crate::arch::Target;
use crate::jit::Kernel;
use crate::ops::Launcher;
use crate::ops::formats::has_aligned_rows;

/// The most rows of a dense layer.
const MAX_ROWS: usize = 16;
/// The most rows of results with experts, each of which reads its weights anew.
const MAX_EXPERT_ROWS: usize = 64;

/// Returns None for a layer that is left to other kernels.
pub(super) fn plan(
    props: &DeviceProps,
    signature: &Signature,
    layer: Linear,
) -> Result<Option<Box<dyn Launcher>>, Refusal> {
    let inputs = layer.inputs(signature.inputs())?;
    let activations = inputs.activations;
    let is_few = match inputs.expert_ids {
        Some(ids) => ids.values() <= MAX_EXPERT_ROWS,
        None => activations.rows() <= MAX_ROWS && inputs.weights.iter().all(|it| it.shape()[2..] == [1, 1]),
    };
    let is_readable = activations.dtype() == DType::F32
        && inputs.weights.iter().chain([activations]).all(|desc| !desc.is_empty())
        && inputs.norm_weights.into_iter().chain([activations]).all(|desc| has_aligned_rows(desc, 16));
    let Some(stride) = even_stride(activations).filter(|_| is_few && is_readable) else { return Ok(None) };
    if let Some(planned) = small::Layer::plan(layer, &inputs, stride) {
        return Ok(Some(Box::new(planned)));
    }
    Ok(streamed::Layer::plan(props, layer, &inputs, stride).map(|planned| Box::new(planned) as _))
}

pub(super) fn catalog(target: &Target) -> Vec<Kernel> {
    [vec![small::kernel()], streamed::catalog(target)].concat()
}

/// The bytes from each row to the next over all outer axes, if they are always the same.
fn even_stride(desc: &TensorDesc) -> Option<u64> {
    let stride = if desc.rows() > 1 { desc.row_offset(1) } else { 0 };
    let mut rows = 1;
    let mut axes = desc.shape().into_iter().zip(desc.strides()).skip(1);
    let is_even = axes.all(|(size, step)| {
        let follows = size == 1 || Some(step) == stride.checked_mul(rows);
        rows *= size;
        follows
    });
    is_even.then_some(stride as u64)
}

fn address(operand: Option<&u64>) -> u64 {
    operand.copied().unwrap_or(0)
}
