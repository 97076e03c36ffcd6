//! Decode: fused linear layers with a small M. With PDL, the kernels start on the weights early.

mod dp4a;
mod dp4a_tiling;
mod mma;
mod small;
mod square;
pub(super) mod tiling;

pub(super) use self::dp4a::CANDIDATE as DP4A;
pub(super) use self::mma::CANDIDATE as MMA;
pub(super) use self::small::CANDIDATE as SMALL;
pub(super) use self::square::CANDIDATE as SQUARE;
use super::problem::as_linear;
use super::*;

/// A layer that these kernels can read.
struct Decode<'a> {
    layer: Linear,
    inputs: Inputs<'a, TensorDesc>,
    /// In bytes, over all outer axes.
    activation_stride: u64,
}

impl<'a> Decode<'a> {
    fn of(signature: &'a Signature) -> Option<Self> {
        let layer = as_linear(signature);
        let inputs = layer.inputs(signature.inputs()).ok()?;
        let Inputs { weights, activations, norm_weights, .. } = inputs;
        let suits = (layer.experts || weights.iter().all(|it| it.shape()[2..] == [1, 1]))
            && activations.dtype() == DType::F32
            && weights.iter().chain([activations]).all(|desc| !desc.is_empty())
            && norm_weights.into_iter().chain([activations]).all(|desc| has_aligned_rows(desc, 16));
        Some(Self { layer, inputs, activation_stride: even_stride(activations).filter(|_| suits)? })
    }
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
