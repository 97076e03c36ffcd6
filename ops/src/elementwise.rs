//! The shape rule of ops that work value by value.

use crate::{DType, Refusal, TensorDesc};

pub(crate) fn output<const N: usize>(inputs: &[TensorDesc; N]) -> Result<TensorDesc, Refusal> {
    let shape = inputs[0].shape();
    for input in inputs {
        input.operand("an input").typed(&[DType::F32])?.shaped(shape)?.contiguous_rows()?;
    }
    TensorDesc::contiguous(DType::F32, &shape)
}
