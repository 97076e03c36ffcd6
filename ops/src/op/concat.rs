//! Concatenation of two tensors.

use super::*;

// | `concat` | x, y | **`axis`** |
pub(super) const CONSTRUCTORS: &[Constructor] =
    &[("concat", |p| Ok(Op::Concat { axis: p.required("axis")? }))];

pub(super) struct Concat {
    pub axis: usize,
}

impl Definition for Concat {
    fn properties(&self) -> Properties {
        Properties::new("concat").layout(Layout::Strided)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let ([first, second], axis) = (exactly(inputs)?, self.axis);
        Refusal::check_limit("the axis", axis, 3)?;
        let mut shape = first.shape();
        shape[axis] = second.shape()[axis];
        second.operand("the second part").typed(&[first.dtype()])?.shaped(shape)?;
        shape[axis] += first.shape()[axis];
        TensorDesc::contiguous(first.dtype(), &shape)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let first_size = inputs[0].desc.shape()[self.axis];
        Reference::row_bytes(move |row| {
            let Some(outer_axis) = self.axis.checked_sub(1) else {
                return [inputs[0].gather(row), inputs[1].gather(row)].concat();
            };
            let mut coordinates = output.coordinates(row);
            let part = usize::from(coordinates[outer_axis] >= first_size);
            coordinates[outer_axis] -= part * first_size;
            inputs[part].gather(inputs[part].desc.broadcast_row(coordinates))
        })
    }
}
