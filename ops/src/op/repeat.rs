//! Broadcasting a tensor to a larger shape.

use super::*;

// | `repeat` | x | the list `shape` = 1 |
pub(super) const CONSTRUCTORS: &[Constructor] =
    &[("repeat", |p| Ok(Op::Repeat { shape: p.list("shape", 1)? }))];

pub(super) struct Repeat {
    pub shape: [usize; 4],
}

impl Definition for Repeat {
    fn properties(&self) -> Properties {
        Properties::new("repeat").layout(Layout::Strided).in_place(0..1)
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [source] = exactly(inputs)?;
        source.operand("the source").tiling(self.shape)?;
        TensorDesc::contiguous(source.dtype(), &self.shape)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        let (source, repeats) = (inputs[0], output.width() / inputs[0].desc.width());
        Reference::row_bytes(move |row| {
            source.gather(source.desc.broadcast_row(output.coordinates(row))).repeat(repeats)
        })
    }
}
