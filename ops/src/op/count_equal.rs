//! How many values of two tensors are equal, as an accuracy needs.

use super::*;

// | `count_equal` | a, b | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("count_equal", |_| Ok(Op::CountEqual))];

pub(super) struct CountEqual;

impl Definition for CountEqual {
    fn properties(&self) -> Properties {
        Properties::new("count_equal")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [a, b] = exactly(inputs)?;
        a.operand("the first input").typed(&[DType::I32])?.contiguous()?;
        b.operand("the second input").typed(&[DType::I32])?.contiguous()?.shaped(a.shape())?;
        TensorDesc::contiguous(DType::I64, &[1])
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], _: TensorDesc) -> Reference<'a> {
        Reference::row_bytes(move |_| {
            let equal =
                (0..inputs[0].desc.values()).filter(|&at| inputs[0].at::<i32>(at) == inputs[1].at::<i32>(at));
            (equal.count() as i64).to_le_bytes().to_vec()
        })
    }
}
