//! The shape rules of the ops that read weights of any type, and which rows of them each result takes.

use crate::{DType, Refusal, TensorDesc};

fn check_weights(weights: &TensorDesc) -> Result<(), Refusal> {
    let types = if weights.dtype().is_block() { DType::BLOCKS } else { DType::FLOATS };
    weights.operand("the weights").typed(types)?.contiguous_rows()?.wide().map(drop)
}

pub(crate) fn output([weights, activations]: &[TensorDesc; 2]) -> Result<TensorDesc, Refusal> {
    let [depth, columns, weight_planes, weight_volumes] = weights.shape();
    let [_, rows, planes, volumes] = activations.shape();
    check_weights(weights)?;
    let types: &[_] = if weights.dtype().is_block() { &[DType::F32] } else { &[DType::F32, DType::F16] };
    let rule = activations.operand("the activations").typed(types)?.contiguous_rows()?;
    rule.shaped([depth, rows, planes, volumes])?;
    if !planes.is_multiple_of(weight_planes) || !volumes.is_multiple_of(weight_volumes) {
        let required = "batched in a multiple of the weights' batches";
        return Err(Refusal::Layout { operand: "the activations", required });
    }
    TensorDesc::contiguous(DType::F32, &[columns, rows, planes, volumes])
}

pub(crate) fn experts_output([weights, activations, ids]: &[TensorDesc; 3]) -> Result<TensorDesc, Refusal> {
    let [depth, columns, experts, _] = weights.shape();
    let [used, tokens, ..] = ids.shape();
    let inputs = activations.shape()[1];
    check_weights(weights)?;
    weights.operand("the weights").shaped([depth, columns, experts, 1])?;
    ids.operand("the expert ids").typed(&[DType::I32])?.contiguous_rows()?.shaped([used, tokens, 1, 1])?;
    let rule = activations.operand("the activations").typed(&[DType::F32])?.contiguous_rows()?;
    rule.shaped([depth, inputs, tokens, 1])?;
    if !used.is_multiple_of(inputs) {
        let required = "shared evenly among a token's experts";
        return Err(Refusal::Layout { operand: "the activations", required });
    }
    TensorDesc::contiguous(DType::F32, &[columns, used, tokens])
}

pub(crate) fn rows_output([table, indices]: &[TensorDesc; 2]) -> Result<TensorDesc, Refusal> {
    let [width, _, planes, volumes] = table.shape();
    let dtype = if table.dtype() == DType::I32 { DType::I32 } else { DType::F32 };
    let types = match table.dtype() {
        DType::I32 => &[DType::I32],
        found if found.is_block() => DType::BLOCKS,
        _ => DType::FLOATS,
    };
    table.operand("the table").typed(types)?.contiguous_rows()?;
    let rule = indices.operand("the row indices").typed(&[DType::I32])?.contiguous_rows()?;
    rule.shaped([indices.width(), planes, volumes, 1])?;
    TensorDesc::contiguous(dtype, &[width, indices.width(), planes, volumes])
}

/// The index at position `at` of an I32 tensor with contiguous rows, if it is one of `0..count`.
pub fn index_below(count: usize, desc: &TensorDesc, bytes: &[u8], at: usize) -> Option<usize> {
    let offset = desc.row_offset(at / desc.width()) + at % desc.width() * size_of::<i32>();
    let index: i32 = bytemuck::pod_read_unaligned(&bytes[offset..][..size_of::<i32>()]);
    usize::try_from(index).ok().filter(|&index| index < count)
}

/// Which matrix of weights gives row `row` of [`crate::Op::MatMul`].
pub fn batch_matrix(weights: &TensorDesc, activations: &TensorDesc, row: usize) -> usize {
    let [_, _, weight_planes, weight_volumes] = weights.shape();
    let [_, rows, planes, volumes] = activations.shape();
    let plane = row / rows % planes / (planes / weight_planes);
    let volume = row / (rows * planes) / (volumes / weight_volumes);
    volume * weight_planes + plane
}

/// Which row of activations gives row `row` of [`crate::Op::MatMulId`].
pub fn expert_input(activations: &TensorDesc, ids: &TensorDesc, row: usize) -> usize {
    let inputs = activations.shape()[1];
    row / ids.width() * inputs + row % inputs
}

/// Which row of the table is row `row` of [`crate::Op::GetRows`], if any.
pub fn table_row(table: &TensorDesc, indices: &TensorDesc, index_bytes: &[u8], row: usize) -> Option<usize> {
    let height = table.shape()[1];
    index_below(height, indices, index_bytes, row).map(|index| row / indices.width() * height + index)
}
