//! The shape rule of the product with block-quantized weights.

use crate::{DType, Refusal, TensorDesc};

pub(crate) fn output([weights, activations]: &[TensorDesc; 2]) -> Result<TensorDesc, Refusal> {
    let [depth, columns, weight_planes, weight_volumes] = weights.shape();
    let [_, rows, planes, volumes] = activations.shape();
    weights.operand("the weights").typed(&[DType::Q8_0, DType::Q4_0])?.contiguous_rows()?.wide()?;
    let rule = activations.operand("the activations").typed(&[DType::F32])?.contiguous_rows()?;
    rule.shaped([depth, rows, planes, volumes])?;
    if !planes.is_multiple_of(weight_planes) || !volumes.is_multiple_of(weight_volumes) {
        let required = "batched in a multiple of the weights' batches";
        return Err(Refusal::Layout { operand: "the activations", required });
    }
    TensorDesc::contiguous(DType::F32, &[columns, rows, planes, volumes])
}
