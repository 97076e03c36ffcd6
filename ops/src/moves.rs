//! The shape rules of ops that move values, and at most change their type.

use crate::attention::CACHE_TYPES;
use crate::{DType, Refusal, TensorDesc};

/// Any type may be copied to itself.
fn check_conversion(from: DType, to: DType) -> Result<(), Refusal> {
    let converts = |dtype| CACHE_TYPES.contains(&dtype) || dtype == DType::I32;
    if from == to {
        Ok(())
    } else if !converts(from) && !DType::FP8.contains(&from) {
        Err(Refusal::Type { operand: "the source", found: from })
    } else if !converts(to) {
        Err(Refusal::Type { operand: "the result", found: to })
    } else {
        Ok(())
    }
}

pub(crate) fn copy_output(
    to: DType,
    [source]: &[TensorDesc; 1],
    shape: Option<[usize; 4]>,
) -> Result<TensorDesc, Refusal> {
    check_conversion(source.dtype(), to)?;
    let holds_all =
        |shape: &[usize; 4]| shape.iter().copied().fold(1, usize::saturating_mul) == source.values();
    TensorDesc::contiguous(to, &shape.filter(holds_all).unwrap_or(source.shape()))
}

pub(crate) fn set_rows_output([source, indices, table]: &[TensorDesc; 3]) -> Result<TensorDesc, Refusal> {
    check_conversion(source.dtype(), table.dtype())?;
    let [width, rows, planes, volumes] = source.shape();
    let [_, index_planes, index_volumes, _] = indices.shape();
    table.operand("the table").shaped([width, table.shape()[1], planes, volumes])?;
    indices
        .operand("the row numbers")
        .typed(&[DType::I32, DType::I64])?
        .shaped([rows, index_planes, index_volumes, 1])?
        .tiling([rows, planes, volumes, 1])?;
    Ok(*table)
}

pub(crate) fn last_rows_output([numbers]: &[TensorDesc; 1]) -> Result<TensorDesc, Refusal> {
    let [length, planes, volumes, _] = numbers.shape();
    numbers
        .operand("the row numbers")
        .typed(&[DType::I32, DType::I64])?
        .shaped([length, planes, volumes, 1])?;
    numbers.compacted()
}

pub(crate) fn repeat_output(shape: [usize; 4], [source]: &[TensorDesc; 1]) -> Result<TensorDesc, Refusal> {
    source.operand("the source").tiling(shape)?;
    TensorDesc::contiguous(source.dtype(), &shape)
}

pub(crate) fn concat_output(axis: usize, [first, second]: &[TensorDesc; 2]) -> Result<TensorDesc, Refusal> {
    Refusal::check_limit("the axis", axis, 3)?;
    let mut shape = first.shape();
    shape[axis] = second.shape()[axis];
    second.operand("the second part").typed(&[first.dtype()])?.shaped(shape)?;
    shape[axis] += first.shape()[axis];
    TensorDesc::contiguous(first.dtype(), &shape)
}
