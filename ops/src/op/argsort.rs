//! Sorting the columns of each row by their values.

use super::*;

/// A number that sorts upward as `value` does in the given direction. The two zeros are equal, and a NaN lies
/// beyond the infinity of its sign.
#[inline]
pub fn sort_key(value: f32, descending: bool) -> u32 {
    let bits = if value == 0.0 { 0 } else { value.to_bits() };
    let ascending = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
    if descending { !ascending } else { ascending }
}

/// The indices of `values` in sorted order. Equal values keep their order.
pub(super) fn order(values: &[f32], descending: bool) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by_key(|&index| sort_key(values[index], descending));
    order
}

pub(super) fn i32_bytes(indices: &[usize]) -> Vec<u8> {
    indices.iter().flat_map(|&index| (index as i32).to_ne_bytes()).collect()
}

// | `argsort` | x | **`count`**, `descending` |
pub(super) const CONSTRUCTORS: &[Constructor] =
    &[("argsort", |p| Ok(Op::ArgSort { descending: p.flag("descending")?, count: p.required("count")? }))];

pub(super) struct ArgSort {
    pub descending: bool,
    pub count: usize,
}

impl Definition for ArgSort {
    fn properties(&self) -> Properties {
        Properties::new("argsort")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        x.operand("the input").typed(&[DType::F32])?.contiguous_rows()?;
        let [width, rows, planes, volumes] = x.shape();
        for (what, found, limit) in
            [("the width", width, i32::MAX as usize), ("the count", self.count, width)]
        {
            Refusal::check_limit(what, found, limit)?;
        }
        TensorDesc::contiguous(DType::I32, &[self.count, rows, planes, volumes])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], _: TensorDesc) -> Reference<'a> {
        Reference::row_bytes(move |row| i32_bytes(&order(&inputs[0].row(row), self.descending)[..self.count]))
    }
}
