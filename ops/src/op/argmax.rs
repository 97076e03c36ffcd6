//! The column of each row's largest value, as greedy sampling needs.

use super::argsort::i32_bytes;
use super::*;

// | `argmax` | x | |
pub(super) const CONSTRUCTORS: &[Constructor] = &[("argmax", |_| Ok(Op::ArgMax))];

pub(super) struct ArgMax;

impl Definition for ArgMax {
    fn properties(&self) -> Properties {
        Properties::new("argmax")
    }

    fn output(&self, inputs: &[TensorDesc], _: Option<[usize; 4]>) -> Result<TensorDesc, Refusal> {
        let [x] = exactly(inputs)?;
        x.operand("the input").typed(&[DType::F32])?.contiguous_rows()?;
        let [width, rows @ ..] = x.shape();
        Refusal::check_limit("the width", width, i32::MAX as usize)?;
        TensorDesc::contiguous(DType::I32, &rows)
    }

    fn reference<'a>(&'a self, inputs: &'a [Tensor<'a>], output: TensorDesc) -> Reference<'a> {
        Reference::row_bytes(move |plane| {
            let columns = (plane * output.width()..).take(output.width()).map(|row| {
                let values = inputs[0].row(row);
                let numbers = (0..values.len()).filter(|&column| !values[column].is_nan());
                numbers.max_by_key(|&column| sort_key(values[column], false)).unwrap_or(0)
            });
            i32_bytes(&columns.collect::<Vec<_>>())
        })
    }
}
